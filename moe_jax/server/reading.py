"""From a request's body to checked prompts, on a worker thread, and the errors with which the server refuses one."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from starlette.responses import Response

from moe_jax.engine.frontend.openai import ParsedRequest, sampling_fields, take, take_chat_fields, token_name
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import PromptReader
from moe_jax.errors import MoEJaxError, printable
from moe_jax.files import json_object
from moe_jax.text.conversation import without_nulls
from moe_jax.text.schemas import JsonObject
from moe_jax.text.tokenizer import encode_windows
from moe_jax.text.tool_choice import ToolUse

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
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error in OpenAI's shape, with its HTTP status. `param` is the request's field that is at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param and printable(param[:200]), code

    def body(self) -> JsonObject:
        kind = _ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _ERROR_HEADERS.get(self.status))


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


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

    def chat(self, data: bytes) -> ParsedRequest:
        body = self._body(data)
        shown, (messages, arguments, use) = _shown_fields(body), _conversation_fields(body)
        shown |= {"include_reasoning": take(body, "include_reasoning", bool, True), "names_tool": use.names_one}
        with _blaming("messages", body):
            params = self._params(sampling_fields(body, is_chat=True))
            prompts = self.prompts.chats([messages], params, arguments, use)
        shown["wants_prompt_logprobs"] = params.prompt_logprobs is not None
        return self._within_limits(ParsedRequest(prompts, is_chat=True, **shown), "messages")

    def completion(self, data: bytes) -> ParsedRequest:
        body = self._body(data)
        shown, echo, given = _shown_fields(body), take(body, "echo", bool, False), body.pop("prompt", None)
        if not isinstance(given, str | list) or not given or any(isinstance(one, dict) for one in given):
            raise MoEJaxError("prompt must be a string, token ids, or a list of either, and not empty.", field="prompt")
        given = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if len(given) > MAX_PROMPTS:
            raise MoEJaxError(f"prompt has {len(given):,} prompts, and the limit is {MAX_PROMPTS:,}.", field="prompt")
        if only_echoes := echo and body.get("max_tokens") == 0:
            body["max_tokens"] = 1
        with _blaming("prompt", body):
            if not take(body, "add_special_tokens", bool, True):
                given = [self._encode(one, False) if isinstance(one, str) else one for one in given]
            params = self._params({"max_tokens": 16} | sampling_fields(body, is_chat=False))  # OpenAI's default.
            wants_scores = params.prompt_logprobs is not None
            if echo and params.logprobs is not None and not wants_scores:
                params = params.model_copy(update={"prompt_logprobs": params.logprobs})
            prompts = self.prompts.completions(given, params)
        decode, skips = self.prompts.tokenizer.decode, params.skip_special_tokens
        texts = [prompt.text or decode(prompt.ids, skip_special_tokens=skips) for prompt in prompts] if echo else None
        shown |= {"echo": texts, "wants_prompt_logprobs": wants_scores, "only_echoes": only_echoes}
        return self._within_limits(ParsedRequest(prompts, is_chat=False, **shown), "prompt")

    def tokenize(self, data: bytes) -> JsonObject:
        body = self._body(data)
        shows_tokens = take(body, "return_token_strs", bool, False)
        if "messages" in body:
            messages, arguments, use = _conversation_fields(body)
            if take(body, "add_special_tokens", bool, False):
                raise MoEJaxError("A chat's template writes its own special tokens.", field="add_special_tokens")
            with _blaming("messages", body):
                chat = self.prompts.chat.read("messages", messages, use.tools, arguments)
                if chat.images:
                    raise MoEJaxError("An image has no tokens to list. Give /tokenize only text.")
                ids = _joined_ids(chat.encode(chat.prompt()))
        else:
            with _blaming("prompt", body):
                ids = self._encode(take(body, "prompt", str), take(body, "add_special_tokens", bool, True))
        _refuse_the_rest(body)
        names = [token_name(self.prompts.tokenizer.token_bytes(id), id) for id in ids] if shows_tokens else None
        return {"count": len(ids), "max_model_len": self.prompts.max_seq_len, "tokens": ids, "token_strs": names}

    def detokenize(self, data: bytes) -> JsonObject:
        body, size = self._body(data), self.prompts.model.vocab_size
        ids = take(body, "tokens", list)
        if len(ids) > MAX_TOKENISED or not all(type(id) is int and 0 <= id < size for id in ids):
            raise MoEJaxError(f"tokens must be at most {MAX_TOKENISED:,} ids from 0 to {size - 1}.", field="tokens")
        _refuse_the_rest(body)
        return {"prompt": self.prompts.tokenizer.require("Text").decode(ids, skip_special_tokens=False)}

    def check_model(self, name: object) -> None:
        if name not in (None, self.model_name):
            message = str(MoEJaxError(f"The model {name!r} is not served here. This server has {self.model_name!r}."))
            raise ApiError(404, message, param="model", code="model_not_found")

    def _body(self, data: bytes) -> JsonObject:
        if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
            raise MoEJaxError(
                f"The request's body has more than {MAX_BRACKETS:,} opening brackets, which is the limit."
            )
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise MoEJaxError("The request's body is not UTF-8 text.") from None
        body = without_nulls(json_object(text, "The request's body"))
        self.check_model(body.pop("model", None))
        return body

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self.prompts.tokenizer
        if add_special_tokens:
            return _joined_ids(tokenizer.encode_lazily(text))
        return _joined_ids(encode_windows(tokenizer.require("Text").locate, [text]))

    def _params(self, fields: JsonObject) -> SamplingParams:
        if (params := SamplingParams(**fields)).n > MAX_N:
            raise MoEJaxError(f"n must be at most {MAX_N}, not {params.n}.", field="n")
        if len(params.stop) > MAX_STOPS:
            raise MoEJaxError(f"stop has {len(params.stop):,} strings, and the limit is {MAX_STOPS}.", field="stop")
        if self.tenant is None:
            return params
        salt = hashlib.sha256(json.dumps([self.tenant, params.cache_salt]).encode()).hexdigest()
        return params.model_copy(update={"cache_salt": salt})

    def _within_limits(self, request: ParsedRequest, field: str) -> ParsedRequest:
        params = request.prompts[0].params
        for prompt in request.prompts:  # The engine would end such a sample early, where OpenAI refuses it.
            if (wanted := len(prompt.ids) + (params.max_tokens or 0)) > self.prompts.max_seq_len:
                message = (
                    f"The prompt's {len(prompt.ids):,} tokens and max_tokens make {wanted:,}, and this model's "
                    f"maximum context length is {self.prompts.max_seq_len:,}. Lower either."
                )
                raise ApiError(400, message, param=field, code="context_length_exceeded")
        if len(params.allowed_token_ids or ()) * request.samples > MAX_REPEATED:  # The ids are sent for each sample.
            message = f"allowed_token_ids times the samples must be at most {MAX_REPEATED:,}."
            raise ApiError(400, message, param="allowed_token_ids")
        if request.echo or request.return_token_ids or request.wants_prompt_logprobs:
            count = sum(len(prompt.ids) for prompt in request.prompts) * params.n * (1 + (params.prompt_logprobs or 0))
            if count > MAX_REPEATED:
                message = f"The reply would list {count:,} tokens for its prompts, and the limit is {MAX_REPEATED:,}."
                raise ApiError(400, f"{message} Ask for fewer samples, prompts or logprobs at once.", param=field)
        return request


def _refuse_the_rest(body: JsonObject) -> None:
    for name in body:
        raise MoEJaxError(f"The field {name!r} is not supported.", field=name)


def _shown_fields(body: JsonObject) -> JsonObject:
    """Pop the streaming and token-id fields that chats and completions share, as arguments of `ParsedRequest`."""
    stream, options = take(body, "stream", bool, False), without_nulls(take(body, "stream_options", dict, {}))
    if options and not stream:
        raise MoEJaxError("stream_options is only for a request whose stream is true.", field="stream_options")
    include_usage = take(options, "include_usage", bool, False)
    return {
        "stream": stream,
        "include_usage": include_usage,
        "continuous_usage": take(options, "continuous_usage_stats", bool, False) and include_usage,
        "return_token_ids": take(body, "return_token_ids", bool, False),
    }


def _conversation_fields(body: JsonObject) -> tuple[list[object], JsonObject, ToolUse]:
    messages, (arguments, use) = take(body, "messages", list), take_chat_fields(body)
    for name in (name for name in _SERVERS_OWN if name in arguments):
        raise MoEJaxError(f"A client cannot give {name} in chat_template_kwargs.", field="chat_template_kwargs")
    if "chat_template" in body:
        raise MoEJaxError(
            "A client cannot give a chat_template. The server takes --chat-template.", field="chat_template"
        )
    return messages, arguments, use


@contextlib.contextmanager
def _blaming(default: str, body: JsonObject) -> Iterator[None]:
    """Report an error as 400, for its field under the name that this request used. With no field, it is `default`'s."""
    names = {"max_tokens": "max_completion_tokens", "logprobs": "top_logprobs", "structured_outputs": "response_format"}
    renamed = {ours: theirs for ours, theirs in names.items() if theirs in body}
    if "structured_outputs" not in body:  # Then a grammar can also have been made of the tools.
        renamed.setdefault("structured_outputs", "tools")
    try:
        yield
    except MoEJaxError as error:
        field = renamed.get(error.field or "", error.field or default)
        message = str(error) if error.field in (None, field) else f"{field}: {error}"
        code = "context_length_exceeded" if "is too long" in str(error) else None
        raise ApiError(400, message, param=field, code=code) from None


def _joined_ids(pieces: Iterable[list[int]]) -> list[int]:
    """Join the pieces of token ids. Raises as soon as they are too many, so the rest is never tokenised."""
    ids: list[int] = []
    for piece in pieces:
        ids += piece
        if len(ids) > MAX_TOKENISED:
            raise MoEJaxError(f"The text has more than {MAX_TOKENISED:,} tokens, which is the limit.")
    return ids
