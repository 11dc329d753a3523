"""From a request's body to checked prompts. It runs on a worker thread, and raises `MoEJaxError` for a bad field."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from starlette.responses import Response

from moe_jax.engine.frontend.openai import Order, sampling_fields, take, take_chat_fields, token_name
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import PromptReader
from moe_jax.errors import MoEJaxError, printable
from moe_jax.files.reading import json_object
from moe_jax.text.tokenizer import encode_windows
from moe_jax.text.tool_choice import ToolUse

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param and printable(param[:200]), code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


MAX_N = 128
MAX_PROMPTS = 1024
MAX_STOPS = 64
MAX_TOKENISED = 2**20
MAX_REPEATED = 2**22  # Tokens that a request has repeated for its samples, with each alternative that is scored.
MAX_BRACKETS = 2**19  # Each list or object in a body takes some fifty times its bytes.
SMALL_BODY = 2**16
# Arguments that no client may give: a template is a program, and the others could inject control tokens.
_SERVERS_OWN = ("chat_template", "sanitize_control_tokens", "bos_token", "eos_token", "tools")
_SLOW_FIELDS = ("structured_outputs", "response_format", "tool_choice", "strict", "image")


def may_be_slow(data: bytes) -> bool:
    """Whether a body is large, or may hold a grammar or an image."""
    if len(data) > SMALL_BODY:
        return True
    with contextlib.suppress(ValueError, RecursionError):
        plain = json.dumps(json.loads(data))  # Re-encoded, so that escapes cannot hide a field's name.
        return any(f'"{name}' in plain for name in _SLOW_FIELDS)
    return False


class RequestReader(NamedTuple):
    """Parses the body of each route. `tenant` is the API key, which salts the prefix cache to keep keys apart."""

    prompts: PromptReader
    model_name: str
    tenant: str | None = None

    def chat(self, data: bytes) -> Order:
        body = self._body(data)
        shown, (messages, arguments, use) = _shown_fields(body), _conversation_fields(body)
        shown |= {"include_reasoning": take(body, "include_reasoning", bool, True), "names_tool": use.names_one}
        with _blaming("messages", renamed=_renamed(body)):
            params = self._params(sampling_fields(body, is_chat=True))
            prompts = self.prompts.chats([messages], params, arguments, use)
        order = Order(prompts, is_chat=True, wants_prompt_logprobs=params.prompt_logprobs is not None, **shown)
        return self._with_room(order, "messages")

    def completion(self, data: bytes) -> Order:
        body = self._body(data)
        shown, echo, given = _shown_fields(body), take(body, "echo", bool, False), body.pop("prompt", None)
        if not isinstance(given, str | list) or not given or any(isinstance(one, dict) for one in given):
            raise MoEJaxError("prompt must be a string, token ids, or a list of either, and not empty.", field="prompt")
        if isinstance(given, list) and not isinstance(given[0], int) and len(given) > MAX_PROMPTS:
            raise MoEJaxError(f"prompt has {len(given):,} prompts, and the limit is {MAX_PROMPTS:,}.", field="prompt")
        if only_echoes := echo and body.get("max_tokens") == 0:
            body["max_tokens"] = 1
        with _blaming("prompt", renamed=_renamed(body)):
            if not take(body, "add_special_tokens", bool, True):
                given = [self._encode(one, False) if isinstance(one, str) else one for one in _several(given)]
            params = self._params({"max_tokens": 16} | sampling_fields(body, is_chat=False))  # OpenAI's default.
            wants_scores = params.prompt_logprobs is not None
            if echo and params.logprobs is not None and not wants_scores:
                params = params.model_copy(update={"prompt_logprobs": params.logprobs})
            prompts = self.prompts.completions(given, params)
        decode, skips = self.prompts.tokenizer.decode, params.skip_special_tokens
        texts = [prompt.text or decode(prompt.ids, skip_special_tokens=skips) for prompt in prompts] if echo else None
        shown |= {"echo": texts, "wants_prompt_logprobs": wants_scores, "only_echoes": only_echoes}
        return self._with_room(Order(prompts, is_chat=False, **shown), "prompt")

    def tokenize(self, data: bytes) -> dict[str, Any]:
        body = self._body(data)
        shows_tokens = take(body, "return_token_strs", bool, False)
        if "messages" in body:
            messages, arguments, use = _conversation_fields(body)
            if take(body, "add_special_tokens", bool, False):
                raise MoEJaxError("A chat's template writes its own special tokens.", field="add_special_tokens")
            with _blaming("messages"):
                chat = self.prompts.chat.read("messages", messages, use.tools, arguments)
                if chat.images:
                    raise MoEJaxError("An image has no tokens to list. Give /tokenize only text.")
                ids = _at_most(chat.encode(chat.prompt()))
        else:
            with _blaming("prompt"):
                ids = self._encode(take(body, "prompt", str), take(body, "add_special_tokens", bool, True))
        _refuse_the_rest(body)
        names = [token_name(self.prompts.tokenizer.token_bytes(id), id) for id in ids] if shows_tokens else None
        return {"count": len(ids), "max_model_len": self.prompts.max_seq_len, "tokens": ids, "token_strs": names}

    def detokenize(self, data: bytes) -> dict[str, Any]:
        body, size = self._body(data), self.prompts.model.vocab_size
        ids = take(body, "tokens", list)
        if len(ids) > MAX_TOKENISED or not all(type(id) is int and 0 <= id < size for id in ids):
            raise MoEJaxError(f"tokens must be at most {MAX_TOKENISED:,} ids from 0 to {size - 1}.", field="tokens")
        _refuse_the_rest(body)
        return {"prompt": self.prompts.tokenizer.require("Text").decode(ids, skip_special_tokens=False)}

    def check_model(self, name: Any) -> None:
        if name not in (None, self.model_name):
            message = str(MoEJaxError(f"The model {name!r} is not served here. This server has {self.model_name!r}."))
            raise ApiError(404, message, param="model", code="model_not_found")

    def _body(self, data: bytes) -> dict[str, Any]:
        if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
            raise MoEJaxError(
                f"The request's body has more than {MAX_BRACKETS:,} opening brackets, which is the limit."
            )
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise MoEJaxError("The request's body is not UTF-8 text.") from None
        body = {name: value for name, value in json_object(text, "The request's body").items() if value is not None}
        self.check_model(body.pop("model", None))
        return body

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self.prompts.tokenizer
        if add_special_tokens:
            return _at_most(tokenizer.encode_lazily(text))
        return _at_most(encode_windows(tokenizer.require("Text").locate, [text]))

    def _params(self, fields: dict[str, Any]) -> SamplingParams:
        if (params := SamplingParams(**fields)).n > MAX_N:
            raise MoEJaxError(f"n must be at most {MAX_N}, not {params.n}.", field="n")
        if len(params.stop) > MAX_STOPS:
            raise MoEJaxError(f"stop has {len(params.stop):,} strings, and the limit is {MAX_STOPS}.", field="stop")
        if self.tenant is None:
            return params
        salt = hashlib.sha256(json.dumps([self.tenant, params.cache_salt]).encode()).hexdigest()
        return params.model_copy(update={"cache_salt": salt})

    def _with_room(self, order: Order, field: str) -> Order:
        params = order.prompts[0].params
        for prompt in order.prompts:  # The engine would end such a sample early, where OpenAI refuses it.
            if (wanted := len(prompt.ids) + (params.max_tokens or 0)) > self.prompts.max_seq_len:
                message = (
                    f"The prompt's {len(prompt.ids):,} tokens and max_tokens make {wanted:,}, and this model's "
                    f"maximum context length is {self.prompts.max_seq_len:,}. Lower either."
                )
                raise ApiError(400, message, param=field, code="context_length_exceeded")
        if len(params.allowed_token_ids or ()) * order.samples > MAX_REPEATED:  # The ids are sent for each sample.
            message = f"allowed_token_ids times the samples must be at most {MAX_REPEATED:,}."
            raise ApiError(400, message, param="allowed_token_ids")
        if order.echo or order.return_token_ids or order.wants_prompt_logprobs:
            count = sum(len(prompt.ids) for prompt in order.prompts) * params.n * (1 + (params.prompt_logprobs or 0))
            if count > MAX_REPEATED:
                message = f"The reply would list {count:,} tokens for its prompts, and the limit is {MAX_REPEATED:,}."
                raise ApiError(400, f"{message} Ask for fewer samples, prompts or logprobs at once.", param=field)
        return order


def _refuse_the_rest(body: dict[str, Any]) -> None:
    for name in body:
        raise MoEJaxError(f"The field {name!r} is not supported.", field=name)


def _several(prompt: str | list[Any]) -> list[Any]:
    return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt


def _shown_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Pop the streaming and token-id fields that chats and completions share, as arguments of `Order`."""
    stream, given = take(body, "stream", bool, False), take(body, "stream_options", dict, {})
    options = {name: value for name, value in given.items() if value is not None}
    if options and not stream:
        raise MoEJaxError("stream_options is only for a request whose stream is true.", field="stream_options")
    include_usage = take(options, "include_usage", bool, False)
    return {
        "stream": stream,
        "include_usage": include_usage,
        "continuous_usage": take(options, "continuous_usage_stats", bool, False) and include_usage,
        "return_token_ids": take(body, "return_token_ids", bool, False),
    }


def _conversation_fields(body: dict[str, Any]) -> tuple[list[Any], dict[str, Any], ToolUse]:
    messages, (arguments, use) = take(body, "messages", list), take_chat_fields(body)
    for name in (name for name in _SERVERS_OWN if name in arguments):
        raise MoEJaxError(f"A client cannot give {name} in chat_template_kwargs.", field="chat_template_kwargs")
    if "chat_template" in body:
        raise MoEJaxError(
            "A client cannot give a chat_template. The server takes --chat-template.", field="chat_template"
        )
    return messages, arguments, use


def _renamed(body: dict[str, Any]) -> dict[str, str]:
    """Map fields of `SamplingParams` to the names that this request used for them, for error messages."""
    names = {"max_tokens": "max_completion_tokens", "logprobs": "top_logprobs", "structured_outputs": "response_format"}
    renamed = {ours: theirs for ours, theirs in names.items() if theirs in body}
    return renamed if "structured_outputs" in body else {"structured_outputs": "tools"} | renamed


@contextlib.contextmanager
def _blaming(default: str, renamed: dict[str, str] | None = None) -> Iterator[None]:
    try:
        yield
    except MoEJaxError as error:
        field = (renamed or {}).get(error.field or "", error.field or default)
        message = str(error) if error.field in (None, field) else f"{field}: {error}"
        code = "context_length_exceeded" if "is too long" in str(error) else None
        raise ApiError(400, message, param=field, code=code) from None


def _at_most(pieces: Iterable[list[int]]) -> list[int]:
    ids: list[int] = []
    for piece in pieces:
        ids += piece
        if len(ids) > MAX_TOKENISED:
            raise MoEJaxError(f"The text has more than {MAX_TOKENISED:,} tokens, which is the limit.")
    return ids
