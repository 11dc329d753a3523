"""OpenAI's API, for the server and batch jobs: reading a request's fields, and writing outputs as its response."""

import codecs
import collections
import functools
import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from moe_jax.engine.frontend.outputs import Completion, Delta, Logprob, RequestOutput
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.errors import MoEJaxError, suggest
from moe_jax.text.chat import EFFORTS
from moe_jax.text.events import Arguments, CallStart, Event
from moe_jax.text.replies import openai_call
from moe_jax.text.schemas import JsonObject
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.text.tool_choice import ToolUse

# Fields that do not change the answer, and are ignored.
_IGNORED = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "session_id", "stream_interval"),
    *("truncation_side", "mm_payload"),
)
# Unsupported fields, each accepted only with the value at which it has no effect.
_NEUTRAL = {
    **dict.fromkeys(["stream", "echo", "use_beam_search", "include_stop_str_in_output", "routed_experts"], False),
    **dict.fromkeys(["early_stopping", "watermarking", "return_tokens_as_token_ids", "return_token_offsets"], False),
    **dict.fromkeys(["return_prompt_text", "return_weight_versions", "return_mm_kwargs", "add_special_tokens"], False),
    **{name: [] for name in ("bad_words", "documents", "functions", "logprob_token_ids")},
    **{name: {} for name in ("mm_processor_kwargs", "media_io_kwargs", "vllm_xargs")},
    **{"best_of": 1, "length_penalty": 1, "priority": 0, "routed_experts_prompt_start": 0, "suffix": ""},
    **{"modalities": ["text"], "verbosity": "medium", "function_call": "none", "spaces_between_special_tokens": True},
}
_TEMPLATE_FIELDS = {"add_generation_prompt": bool, "continue_final_message": bool}
_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}
_RENAMED = ("max_completion_tokens", "top_logprobs", "response_format")

type _Entries = Sequence[dict[int, Logprob] | None]  # For each token, the logprobs that were asked for, by id.


def take(body: JsonObject, name: str, kind: type, default: Any = ...) -> Any:
    """Pop a field, checking its type, from a body that has no nulls. Without a `default`, the field is required."""
    if name not in body and default is ...:
        raise MoEJaxError(f"The field {name!r} is missing.", field=name)
    if name in body and not isinstance(body[name], kind):
        raise MoEJaxError(f"{name} must be {_KINDS[kind]}, not {body[name]!r}.", field=name)
    return body.pop(name, default)


def take_effort(fields: JsonObject, name: str, path: str) -> str | None:
    """Pop a level of reasoning effort, which the request has at `path`."""
    if (effort := fields.pop(name, None)) not in (None, *EFFORTS):
        raise MoEJaxError(f"Unknown {path} {effort!r}. {suggest(effort, EFFORTS)}", field=path)
    return effort


def take_chat_fields(body: JsonObject) -> tuple[JsonObject, ToolUse]:
    """Pop a chat request's template arguments and tool settings from its body, and return them."""
    arguments = take(body, "chat_template_kwargs", dict, {})
    if effort := take_effort(body, "reasoning_effort", "reasoning_effort"):
        arguments = arguments | {"reasoning_effort": effort}
    arguments = arguments | {name: take(body, name, kind) for name, kind in _TEMPLATE_FIELDS.items() if name in body}
    tools = []
    for tool in take(body, "tools", list, []):
        match tool:
            case {"function": {"name": str()}} if tool.get("type", "function") == "function":
                tools.append({"type": "function"} | tool if "type" not in tool else tool)
            case _:
                message = "Each of tools must have the type 'function', and a function with a name."
                raise MoEJaxError(message, field="tools")
    use = ToolUse(tools or None, body.pop("tool_choice", None), take(body, "parallel_tool_calls", bool, True))
    return arguments, use


def sampling_fields(body: Mapping[str, Any], *, is_chat: bool) -> JsonObject:
    """Return the arguments of `SamplingParams`, from a body whose prompt fields have been removed."""
    fields = {
        name: value
        for name, value in body.items()
        if value is not None and name not in _IGNORED and value != _NEUTRAL.get(name)
    }
    for name in fields:
        if name in _NEUTRAL:
            raise MoEJaxError(f"The field {name!r} is not supported, but as {json.dumps(_NEUTRAL[name])}.", field=name)
        if name not in (known := [*SamplingParams.model_fields, *_RENAMED]):
            raise MoEJaxError(f"The field {name!r} is not supported. {suggest(name, known)}", field=name)
    if type(seed := fields.get("seed")) is int and seed != -1:  # OpenAI's may be negative. In vLLM, -1 is none.
        fields["seed"] %= 2**64
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    top = fields.pop("top_logprobs", None)
    if is_chat and not isinstance(wanted := fields.pop("logprobs", False), bool):
        message = f"In a chat, logprobs must be true or false, not {wanted!r}. Give a count as top_logprobs."
        raise MoEJaxError(message, field="logprobs")
    if is_chat and wanted:
        fields["logprobs"] = top or 0
    elif top:
        raise MoEJaxError("top_logprobs is for a chat whose logprobs is true.", field="top_logprobs")
    if structure := _structure_of(fields.pop("response_format", {"type": "text"})):
        if "structured_outputs" in fields:
            raise MoEJaxError("Give either response_format or structured_outputs, not both.", field="response_format")
        fields["structured_outputs"] = structure
    return fields


def _structure_of(response_format: object) -> JsonObject | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return {"json": schema}
    raise MoEJaxError(
        "response_format must have the type 'text' or 'json_object', or 'json_schema' with a json_schema.schema.",
        field="response_format",
    )


class ParsedRequest(NamedTuple):
    """A parsed OpenAI completion or chat request: its prompts, and what the response must include.

    Attributes:
        echo: Each prompt's text, if the response must repeat it.
        only_echoes: The request has `echo` and `max_tokens` = 0. One token is sampled, and not shown.
        names_tool: `tool_choice` named a function. OpenAI then gives the `finish_reason` as "stop".
    """

    prompts: list[Prompt]
    is_chat: bool
    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    return_token_ids: bool = False
    wants_prompt_logprobs: bool = False
    echo: list[str] | None = None
    only_echoes: bool = False
    include_reasoning: bool = True
    names_tool: bool = False

    @property
    def samples(self) -> int:
        return sum(prompt.params.n for prompt in self.prompts)

    def writer(self, tokenizer: Tokenizer, model_name: str) -> "ResponseWriter":
        return (_ChatWriter if self.is_chat else _CompletionWriter)(self, tokenizer, model_name)


def token_name(data: bytes, id: int) -> str:
    """Return a token's name in OpenAI's logprobs. One that is only part of a character is spelt as its bytes."""
    try:
        return data.decode() or f"token_id:{id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ResponseWriter:
    """Builds one request's response, whole or as stream chunks. Choices are numbered across all its prompts."""

    id_prefix, kind, chunk_kind = "", "", ""

    def __init__(self, request: ParsedRequest, tokenizer: Tokenizer, model_name: str) -> None:
        self._request, self._tokenizer, self._params = request, tokenizer, request.prompts[0].params
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self._written = collections.Counter[int]()  # The tokens that have been streamed, for each choice.

    def whole(self, outputs: Sequence[RequestOutput]) -> JsonObject:
        choices = [
            self._choice(index, output, sample) | self._extras(output, sample)
            for index, (output, sample) in enumerate((one, sample) for one in outputs for sample in one.outputs)
        ]
        body = self._head | {"object": self.kind, "choices": choices, "usage": self._usage(outputs)}
        return body | (self._of_prompt(outputs[0]) if self._request.is_chat else {})

    def chunks(self, delta: Delta) -> Iterator[JsonObject]:
        """Yield a delta's stream chunks, if any. The prompt's ids go in the first, and its logprobs in the last."""
        index, ids = delta.index * self._params.n + delta.sample, self._request.prompts[delta.index].ids
        is_first = not (self._written if self._request.is_chat else self._written[index])
        for choice in self._pieces(index, delta):
            chunk = self.chunk([choice | ({"stop_reason": delta.stop_reason} if choice["finish_reason"] else {})])
            if is_first and self._request.return_token_ids:
                (chunk if self._request.is_chat else chunk["choices"][0])["prompt_token_ids"], is_first = ids, False
            if delta.output and choice["finish_reason"] and self._request.wants_prompt_logprobs:
                chunk["prompt_logprobs"] = self._of_prompt(delta.output)["prompt_logprobs"]
            if self._request.continuous_usage:
                chunk["usage"] = _counts(len(ids), self._written[index] + ("role" not in choice.get("delta", ())))
            yield chunk
        self._written[index] += 1

    def chunk(self, choices: list[JsonObject]) -> JsonObject:
        usage = {"usage": None} if self._request.include_usage else {}
        return self._head | {"object": self.chunk_kind, "choices": choices} | usage

    def usage_chunk(self, outputs: Sequence[RequestOutput]) -> JsonObject:
        return self.chunk([]) | {"usage": self._usage(outputs)}

    def _choice(self, index: int, output: RequestOutput, sample: Completion) -> JsonObject:
        raise NotImplementedError

    def _pieces(self, index: int, delta: Delta) -> Iterator[JsonObject]:
        raise NotImplementedError

    def _extras(self, output: RequestOutput, sample: Completion) -> JsonObject:
        """Return the fields that vLLM adds to OpenAI's choice."""
        ids = {"token_ids": self._shown(sample.token_ids)} if self._request.return_token_ids else {}
        return {"stop_reason": sample.stop_reason} | self._of_prompt(output) | ids

    def _of_prompt(self, output: RequestOutput) -> JsonObject:
        extras: JsonObject = {}
        if self._request.return_token_ids:
            extras["prompt_token_ids"] = output.prompt_token_ids
        if self._request.wants_prompt_logprobs:
            extras["prompt_logprobs"] = [
                entry and {id: self._ranked(id, one) for id, one in entry.items()}
                for entry in output.prompt_logprobs or ()
            ]
        return extras

    def _ranked(self, id: int, one: Logprob) -> JsonObject:
        return {"logprob": _finite(one), "rank": one.rank, "decoded_token": self._name(id)}

    def _token_ids(self, delta: Delta) -> JsonObject:
        return {"token_ids": [delta.token_id]} if self._request.return_token_ids else {}

    def _usage(self, outputs: Sequence[RequestOutput]) -> JsonObject:
        read = sum(len(output.prompt_token_ids) for output in outputs)
        written = sum(len(self._shown(sample.token_ids)) for output in outputs for sample in output.outputs)
        details = {"cached_tokens": sum(output.num_cached_tokens for output in outputs)}
        return _counts(read, written) | {"prompt_tokens_details": details}

    def _shown(self, ids: list[int]) -> list[int]:
        return [] if self._request.only_echoes else ids

    def _name(self, id: int) -> str:
        return token_name(self._tokenizer.token_bytes(id), id)


class _ChatWriter(ResponseWriter):
    """The writer for `/v1/chat/completions`."""

    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ParsedRequest, tokenizer: Tokenizer, model_name: str) -> None:
        super().__init__(request, tokenizer, model_name)
        self._calls_sent: dict[int, int] = {}  # Tool calls started so far, for each choice that has begun.
        self._whole_calls = collections.Counter[int]()

    def _choice(self, index: int, output: RequestOutput, sample: Completion) -> JsonObject:
        calls = [{name: call[name] for name in call if name != "index"} for call in _calls(sample.events, 0)]
        content = None if calls and not sample.content else sample.content
        message = {"role": "assistant", "content": content, "refusal": None} | self._reasoning(sample.reasoning)
        message |= {"tool_calls": calls} if calls else {}
        reason = self._finish_reason(sample.finish_reason, len(sample.tool_calls))
        return _choice_of(index, self._logprobs(sample.token_ids, sample.logprobs), reason, message=message)

    def _pieces(self, index: int, delta: Delta) -> Iterator[JsonObject]:
        if index not in self._calls_sent:
            self._calls_sent[index] = 0
            yield _choice_of(index, None, None, delta={"role": "assistant", "content": ""})
        new = ({"content": delta.content} if delta.content else {}) | self._reasoning(delta.reasoning)
        if calls := _calls(delta.events, self._calls_sent[index]):
            new["tool_calls"], self._calls_sent[index] = calls, calls[-1]["index"] + 1
        self._whole_calls[index] += len(delta.tool_calls)
        if new or delta.logprobs or delta.finish_reason or self._request.return_token_ids:
            logprobs = self._logprobs([delta.token_id], [delta.logprobs] if delta.logprobs else None)
            reason = self._finish_reason(delta.finish_reason, self._whole_calls[index])
            yield _choice_of(index, logprobs, reason, delta=new) | self._token_ids(delta)

    def _reasoning(self, text: str | None) -> JsonObject:
        """Return the reasoning under both of the field names that clients look for."""
        return {"reasoning": text, "reasoning_content": text} if text and self._request.include_reasoning else {}

    def _finish_reason(self, reason: str | None, calls: int) -> str | None:
        return "tool_calls" if reason == "stop" and calls and not self._request.names_tool else reason

    def _logprobs(self, ids: list[int], entries: Sequence[dict[int, Logprob]] | None) -> JsonObject | None:
        def described(id: int, entry: dict[int, Logprob]) -> JsonObject:
            data = self._tokenizer.token_bytes(id)
            return {"token": token_name(data, id), "logprob": _finite(entry[id]), "bytes": list(data)}

        def with_best(id: int, entry: dict[int, Logprob]) -> JsonObject:
            best = sorted(entry, key=lambda other: entry[other].rank)[: self._params.logprobs]
            return described(id, entry) | {"top_logprobs": [described(other, entry) for other in best]}

        return {"content": list(map(with_best, ids, entries)), "refusal": None} if entries else None


class _CompletionWriter(ResponseWriter):
    """The writer for `/v1/completions`."""

    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: ParsedRequest, tokenizer: Tokenizer, model_name: str) -> None:
        super().__init__(request, tokenizer, model_name)
        self._offsets = collections.Counter[int]()  # For each choice, how long its text is so far.
        decoder = functools.partial(codecs.getincrementaldecoder("utf-8"), "replace")
        self._decoders = collections.defaultdict[int, codecs.IncrementalDecoder](decoder)

    def _choice(self, index: int, output: RequestOutput, sample: Completion) -> JsonObject:
        ids, entries, text = self._shown(sample.token_ids), list(sample.logprobs or ()), sample.text
        if self._request.only_echoes:
            entries, text = [], ""
        if self._request.echo:
            ids, text = output.prompt_token_ids + ids, self._request.echo[index // self._params.n] + text
            entries = [*(output.prompt_logprobs or ()), *entries]
        reason = "length" if self._request.only_echoes else sample.finish_reason
        return _choice_of(index, self._logprobs(index, ids, entries), reason, text=text)

    def _pieces(self, index: int, delta: Delta) -> Iterator[JsonObject]:
        text = delta.text
        if self._request.echo and not self._written[index]:
            text = self._request.echo[delta.index] + text
        if text or delta.logprobs or delta.finish_reason or self._request.return_token_ids:
            logprobs = self._logprobs(index, [delta.token_id], [delta.logprobs])
            yield _choice_of(index, logprobs, delta.finish_reason, text=text) | self._token_ids(delta)

    def _logprobs(self, index: int, ids: list[int], entries: _Entries) -> JsonObject | None:
        if self._params.logprobs is None:
            return None
        values = [{id: _finite(one) for id, one in own.items()} if own else None for own in entries]
        offsets = []
        for id in ids:
            offsets.append(self._offsets[index])
            if not (self._params.skip_special_tokens and id in self._tokenizer.special_tokens):
                self._offsets[index] += len(self._decoders[index].decode(self._tokenizer.token_bytes(id)))
        return {
            "tokens": [self._name(id) for id in ids],
            "token_logprobs": [own and own[id] for id, own in zip(ids, values, strict=True)],
            "top_logprobs": [own and {self._name(id): value for id, value in own.items()} for own in values],
            "text_offset": offsets,
        }


def _calls(events: Sequence[Event], started: int) -> list[JsonObject]:
    """Return what the events add to a choice's tool calls, of which `started` have begun before them."""
    calls: list[JsonObject] = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append(openai_call(event, "") | {"index": started})
            started += 1
        elif isinstance(event, Arguments) and calls:
            calls[-1]["function"]["arguments"] += event.text
        elif isinstance(event, Arguments):
            calls.append({"index": started - 1, "function": {"arguments": event.text}})
    return calls


def _choice_of(index: int, logprobs: JsonObject | None, finish_reason: str | None, **content: object) -> JsonObject:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _finite(one: Logprob) -> float:
    return max(one.logprob, -9999.0)  # JSON has no infinity.


def _counts(read: int, written: int) -> JsonObject:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
