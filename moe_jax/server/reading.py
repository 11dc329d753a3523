"""From a request's body to checked prompts, on a worker thread, within the server's limits."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from moe_jax.engine.frontend.openai import ParsedRequest, sampling_fields, take, take_chat_fields, token_name
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt, PromptReader
from moe_jax.errors import MoEJaxError
from moe_jax.files import json_object
from moe_jax.server import messages, responses
from moe_jax.server.chats import BlockWriter, ChatRequest, refuse_the_rest
from moe_jax.server.errors import ApiError
from moe_jax.text.conversation import without_nulls
from moe_jax.text.schemas import JsonObject, member
from moe_jax.text.tokenizer import encode_windows
from moe_jax.text.tool_choice import with_both_options

MAX_N = 128
MAX_PROMPTS = 1024
MAX_STOPS = 64
MAX_TOKENISED = 2**20
MAX_REPEATED = 2**22  # Tokens that a request has repeated for its samples, with each alternative that is scored.
MAX_BRACKETS = 2**19  # Each list or object in a body takes some fifty times its bytes.
SMALL_BODY = 2**16
# Arguments that no client may give: a template is a program, and the others could inject control tokens.
_SERVERS_OWN = ("chat_template", "sanitize_control_tokens", "bos_token", "eos_token", "tools")
_SLOW_FIELDS = ("structured_outputs", "response_format", "output_format", "format", "tool_choice", "strict", "image")
_TOO_LONG = "context_length_exceeded"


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
        shown, request = _shown_fields(body), _chat_fields(body)
        shown |= {"include_reasoning": take(body, "include_reasoning", bool, True), "names_tool": request.use.names_one}
        with _blaming("messages", request.names):
            request = request._replace(sampling=sampling_fields(body, is_chat=True))
        prompt = self._chat_prompt(request)
        shown["wants_prompt_logprobs"] = prompt.params.prompt_logprobs is not None
        return self._within_limits(ParsedRequest([prompt], is_chat=True, **shown), "messages")

    def response(self, data: bytes) -> tuple[BlockWriter, bool]:
        """Read a request of the Responses API. Returns its writer, and whether to stream."""
        body = self._body(data)
        stream, (request, shown) = take(body, "stream", bool, False), responses.read_request(body)
        prompt = self._chat_prompt(request)
        self._check_length(prompt, "input", "max_output_tokens")
        return responses.ResponseItemWriter(prompt, self.model_name, shown), stream

    def message(self, data: bytes) -> tuple[BlockWriter, bool]:
        """Read a request of the Messages API. Returns its writer, and whether to stream."""
        body = self._body(data)
        stream, shows = take(body, "stream", bool, False), member(body.get("thinking"), "display", str) != "omitted"
        # Claude Code shortens its conversation, or asks for fewer tokens, when an error has these words.
        with _too_long_as("prompt is too long"):
            prompt = self._chat_prompt(messages.read_request(body))
        sizes = f"{len(prompt.ids)} + {prompt.params.max_tokens} > {self.prompts.max_seq_len}"
        with _too_long_as(f"input length and `max_tokens` exceed context limit: {sizes}"):
            self._check_length(prompt, "messages")
        return messages.MessageWriter(prompt, self.model_name, shows_thinking=shows), stream

    def count_tokens(self, data: bytes) -> JsonObject:
        """Count a Messages request's prompt. One of only text may be longer than the context."""
        request = messages.read_request(self._body(data))
        _check_arguments(request.arguments)
        with _blaming("messages", request.names):
            structure = self._params(request.sampling).structured_outputs
            conversation = with_both_options(request.messages, request.use, structure)
            chat = self.prompts.chat.read("messages", conversation, request.use.tools, request.arguments)
            ids = self._chat_prompt(request).ids if chat.images else _joined_ids(chat.encode(chat.prompt()))
        return {"input_tokens": len(ids)}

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
        with _blaming("prompt", _names_in(body)):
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
            request = _chat_fields(body)
            _check_arguments(request.arguments)
            if take(body, "add_special_tokens", bool, False):
                raise MoEJaxError("A chat's template writes its own special tokens.", field="add_special_tokens")
            with _blaming("messages", request.names):
                chat = self.prompts.chat.read("messages", request.messages, request.use.tools, request.arguments)
                if chat.images:
                    raise MoEJaxError("An image has no tokens to list. Give /tokenize only text.")
                ids = _joined_ids(chat.encode(chat.prompt()))
        else:
            with _blaming("prompt", {}):
                ids = self._encode(take(body, "prompt", str), take(body, "add_special_tokens", bool, True))
        refuse_the_rest(body)
        names = [token_name(self.prompts.tokenizer.token_bytes(id), id) for id in ids] if shows_tokens else None
        return {"count": len(ids), "max_model_len": self.prompts.max_seq_len, "tokens": ids, "token_strs": names}

    def detokenize(self, data: bytes) -> JsonObject:
        body, size = self._body(data), self.prompts.model.vocab_size
        ids = take(body, "tokens", list)
        if len(ids) > MAX_TOKENISED or not all(type(id) is int and 0 <= id < size for id in ids):
            raise MoEJaxError(f"tokens must be at most {MAX_TOKENISED:,} ids from 0 to {size - 1}.", field="tokens")
        refuse_the_rest(body)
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

    def _chat_prompt(self, request: ChatRequest) -> Prompt:
        """The way of every protocol's chat to its prompt."""
        _check_arguments(request.arguments)
        given = {name: name for name in request.sampling}
        with _blaming("messages", {**given, **request.names}):
            params = self._params(request.sampling)
            return self.prompts.chats([request.messages], params, request.arguments, request.use)[0]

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

    def _check_length(self, prompt: Prompt, field: str, limit: str = "max_tokens") -> None:
        """Refuse a sample that might not fit, as OpenAI does. The engine would end it early."""
        if (wanted := len(prompt.ids) + (prompt.params.max_tokens or 0)) > self.prompts.max_seq_len:
            message = (
                f"The prompt's {len(prompt.ids):,} tokens and {limit} make {wanted:,}, and this model's "
                f"maximum context length is {self.prompts.max_seq_len:,}. Lower either."
            )
            raise ApiError(400, message, param=field, code=_TOO_LONG)

    def _within_limits(self, request: ParsedRequest, field: str) -> ParsedRequest:
        params = request.prompts[0].params
        for prompt in request.prompts:
            self._check_length(prompt, field)
        if len(params.allowed_token_ids or ()) * request.samples > MAX_REPEATED:  # The ids are sent for each sample.
            message = f"allowed_token_ids times the samples must be at most {MAX_REPEATED:,}."
            raise ApiError(400, message, param="allowed_token_ids")
        if request.echo or request.return_token_ids or request.wants_prompt_logprobs:
            count = sum(len(prompt.ids) for prompt in request.prompts) * params.n * (1 + (params.prompt_logprobs or 0))
            if count > MAX_REPEATED:
                message = f"The reply would list {count:,} tokens for its prompts, and the limit is {MAX_REPEATED:,}."
                raise ApiError(400, f"{message} Ask for fewer samples, prompts or logprobs at once.", param=field)
        return request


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


def _chat_fields(body: JsonObject) -> ChatRequest:
    """Pop the conversation of a body in the form of Chat Completions. Its sampling values are left there."""
    conversation, (arguments, use) = take(body, "messages", list), take_chat_fields(body)
    if "chat_template" in body:
        raise MoEJaxError(
            "A client cannot give a chat_template. The server takes --chat-template.", field="chat_template"
        )
    return ChatRequest(conversation, arguments, use, {}, _names_in(body))


def _check_arguments(arguments: JsonObject) -> None:
    for name in (name for name in _SERVERS_OWN if name in arguments):
        raise MoEJaxError(f"A client cannot give {name} in chat_template_kwargs.", field="chat_template_kwargs")


def _names_in(body: JsonObject) -> dict[str, str]:
    """Return the names that a completion's body has for sampling values, by ours."""
    names = {"max_tokens": "max_completion_tokens", "logprobs": "top_logprobs"}
    names["structured_outputs"] = "response_format" if "response_format" in body else "structured_outputs"
    return {ours: theirs for ours, theirs in names.items() if theirs in body}


@contextlib.contextmanager
def _blaming(default: str, names: Mapping[str, str]) -> Iterator[None]:
    """Report an error as 400, for its field under the name that this request used. With no field, it is `default`'s."""
    names = {"structured_outputs": "tools", **names}  # A grammar that was not given has been made of the tools.
    try:
        yield
    except MoEJaxError as error:
        field = names.get(error.field or default, error.field or default)
        message = str(error) if error.field in (None, field) else f"{field}: {error}"
        raise ApiError(400, message, param=field, code=_TOO_LONG if "is too long" in str(error) else None) from None


@contextlib.contextmanager
def _too_long_as(words: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise (ApiError(400, f"{words}. {error}") if error.code == _TOO_LONG else error) from None


def _joined_ids(pieces: Iterable[list[int]]) -> list[int]:
    """Join the pieces of token ids. Raises as soon as they are too many, so the rest is never tokenised."""
    ids: list[int] = []
    for piece in pieces:
        ids += piece
        if len(ids) > MAX_TOKENISED:
            raise MoEJaxError(f"The text has more than {MAX_TOKENISED:,} tokens, which is the limit.")
    return ids
