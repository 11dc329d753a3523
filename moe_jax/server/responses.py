"""OpenAI's Responses API, with no state: reading its request as a chat, and writing a reply as its items and events."""

import itertools
import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from moe_jax.engine.frontend.openai import take, take_effort
from moe_jax.engine.frontend.outputs import RequestOutput
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.errors import MoEJaxError
from moe_jax.server.chats import (
    Block,
    BlockWriter,
    ChatRequest,
    pack,
    refuse_the_rest,
    take_sampling,
    unpack,
    unreadable,
)
from moe_jax.server.errors import ApiError
from moe_jax.text.conversation import without_nulls
from moe_jax.text.schemas import JsonObject, member
from moe_jax.text.tool_choice import ToolUse

# Fields that do not change the answer. `max_tool_calls` counts only the tools that a server runs.
_IGNORED = (
    *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "storage_routing", "max_tool_calls"),
)
_NEUTRAL = {"background": False, "truncation": "disabled", "top_logprobs": 0, "context_management": []}
_STATEFUL = ("previous_response_id", "conversation", "prompt")
_NO_STATE = "This server stores nothing, so send the whole conversation as input, with each reply's output in it."
# The settings that a response repeats, with their defaults.
_REPEATED = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}, "reasoning": None}
_REPEATED |= {"instructions": None, "max_output_tokens": None, "text": {"format": {"type": "text"}}}
_ITEMS = "a message, reasoning, a function_call or a custom_tool_call, or a call's output"
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "message": "output_text"}
_TEXT_EVENTS |= {"function_call": "function_call_arguments", "custom_tool_call": "custom_tool_call_input"}
_INPUT_START, _IN_STRING = '{"input": "', re.compile(r'(?:[^"\\]+|\\.)*+')


class Tool(NamedTuple):
    """A tool as the client knows it. The model sees each as a function, and a custom one's text as its `input`."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class Shown(NamedTuple):
    """What a request says about its response.

    Attributes:
        settings: The request's fields that the response repeats.
        tools: By their functions' names.
        packs_reasoning: Reasoning is also in `encrypted_content`.
    """

    settings: JsonObject
    tools: Mapping[str, Tool]
    packs_reasoning: bool


def read_request(body: JsonObject) -> tuple[ChatRequest, Shown]:
    """Read all of a body but for its `model` and `stream`."""
    for name in (name for name in _STATEFUL if name in body):
        raise MoEJaxError(f"The field {name!r} is not supported. {_NO_STATE}", field=name)
    settings = {name: body.get(name, default) for name, default in _REPEATED.items()}
    if "message.output_text.logprobs" in (included := take(body, "include", list, [])):
        raise MoEJaxError("Log-probabilities cannot be included. /v1/chat/completions has them.", field="include")
    items = [{"role": "user", "content": body.pop("input")}] if isinstance(body.get("input"), str) else None
    messages = _messages(items or take(body, "input", list))
    if instructions := take(body, "instructions", str, ""):
        messages.insert(0, {"role": "system", "content": instructions})

    arguments, reasoning = (
        take(body, "chat_template_kwargs", dict, {}),
        without_nulls(take(body, "reasoning", dict, {})),
    )
    if effort := take_effort(reasoning, "effort", "reasoning.effort"):
        arguments["reasoning_effort"] = effort
    refuse_the_rest(reasoning, ("summary", "generate_summary"), {"context": "auto", "mode": "standard"}, "reasoning")

    names = {"messages": "input", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}
    sampling, text = take_sampling(body, names), take(body, "text", dict, {})
    refuse_the_rest(text, ("format",), {"verbosity": "medium"}, "text")
    if structure := _structure(text.get("format") or {"type": "text"}):
        if "structured_outputs" in sampling:
            raise MoEJaxError("Give either text.format or structured_outputs, not both.", field="text.format")
        sampling["structured_outputs"], names["structured_outputs"] = structure, "text.format"

    tools, functions = _tools(take(body, "tools", list, []))
    choice = _tool_choice(body.pop("tool_choice", "auto"))
    use = ToolUse(functions or None, choice, take(body, "parallel_tool_calls", bool, True))
    refuse_the_rest(body, _IGNORED, _NEUTRAL)
    shown = Shown(settings, tools, "reasoning.encrypted_content" in included)
    return ChatRequest(messages, arguments, use, sampling, names), shown


def _messages(items: list[Any]) -> list[JsonObject]:
    """Join the items of each reply, its reasoning, text and calls, into one message."""
    messages: list[JsonObject] = []
    follows_text = False
    for message in map(_message, items):
        has_text = "content" in message
        if messages and messages[-1]["role"] == message["role"] == "assistant" and not (follows_text and has_text):
            for name in message.keys() - {"role"}:
                messages[-1][name] = messages[-1][name] + message[name] if name in messages[-1] else message[name]
        else:
            messages.append(message)
        follows_text = has_text
    return messages


def _message(item: Any) -> JsonObject:
    match without_nulls(item) if isinstance(item, dict) else item:
        case {"role": str(role), "content": content, **rest} if rest.get("type", "message") == "message":
            return {"role": role, "content": _parts(content)}
        case {"type": "reasoning", **rest}:
            return {"role": "assistant", "reasoning": _reasoning(rest)}
        case {"type": "function_call", "call_id": str(id), "name": str(), "arguments": str(arguments)}:
            return _call(id, item, arguments)
        case {"type": "custom_tool_call", "call_id": str(id), "name": str(), "input": str(text)}:
            return _call(id, item, {"input": text})
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output, **rest}:
            return {"role": "tool", "tool_call_id": rest.get("call_id"), "content": _parts(output)}
        case {"id": id, **rest} if rest.get("type", "item_reference") == "item_reference":
            raise MoEJaxError(f"input refers to the item {id!r}. {_NO_STATE}", field="input")
    raise unreadable("An item", item, "input", _ITEMS)


def _parts(content: object) -> list[object]:
    """Text parts have the same form in a chat."""
    parts: list[Any] = content if isinstance(content, list) else [content]
    return [
        {"type": "image_url", "image_url": one.get("image_url")} if member(one, "type", str) == "input_image" else one
        for one in parts
    ]


def _reasoning(item: Mapping[Any, object]) -> str:
    def texts(name: str) -> str:
        return "\n\n".join(member(part, "text", str) for part in member(item, name, list))

    packed = item.get("encrypted_content")
    if not (text := texts("content") or unpack(packed) or texts("summary")) and packed:
        raise MoEJaxError("A reasoning item has only another server's encrypted_content. Leave it out.", field="input")
    return text


def _call(id: str, item: object, arguments: object) -> JsonObject:
    function = {"name": _named(item).function_name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]}


def _named(given: object) -> Tool:
    return Tool(member(given, "name", str), member(given, "namespace", str))


def _structure(format: object) -> JsonObject | None:
    match format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"json": schema}
    raise unreadable("A format", format, "text.format", "'text', 'json_object', or 'json_schema' with a schema")


def _tools(given: list[object]) -> tuple[dict[str, Tool], list[JsonObject]]:
    """Return the tools by their functions' names, and those functions."""
    found: list[tuple[Tool, JsonObject]] = []
    for one in given:
        match one:
            case {"type": "web_search", "external_web_access": False}:
                pass  # Codex always offers a search of the server's own copies of pages, and this server has none.
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                about = member(one, "description", str)  # It goes with the first tool alone, since it may be long.
                found += [_tool(own, name, "" if index else about) for index, own in enumerate(members)]
            case _:
                found.append(_tool(one))
    tools: dict[str, Tool] = {}
    for tool, _ in found:
        if tools.setdefault(tool.function_name, tool) != tool:
            raise MoEJaxError(f"Two of tools would both be the function {tool.function_name!r}.", field="tools")
    return tools, [{"type": "function", "function": function} for _, function in found]


def _tool(given: Any, namespace: str | None = None, about: str = "") -> tuple[Tool, JsonObject]:
    notes = [about, member(given, "description", str)]
    match given:
        case {"type": "function", "name": str(name), **rest}:
            tool, parameters, is_strict = Tool(name, namespace), rest.pop("parameters", None), rest.pop("strict", None)
        case {"type": "custom", "name": str(name), **rest}:
            tool, text, is_strict = Tool(name, namespace, is_custom=True), {"type": "string"}, False
            match rest.pop("format", None) or {"type": "text"}:
                case {"type": "text"}:
                    pass
                case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
                    text["pattern"], is_strict = f"^(?:{pattern})$", True
                case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
                    notes.append(f"Its input must be text in this Lark grammar:\n{grammar}")
                case other:
                    raise unreadable("A tool's format", other, "tools", "'text', or a 'grammar' in 'lark' or 'regex'")
            required = {"required": ["input"], "additionalProperties": False}
            parameters = {"type": "object", "properties": {"input": text}, **required}
        case _:
            raise unreadable(
                "A tool", given, "tools", "tools that the client runs: 'function', 'custom' or 'namespace'"
            )
    neutral = {"allowed_callers": ["direct"], "async": False}
    refuse_the_rest(rest, ("description", "defer_loading", "output_schema"), neutral, "tools")
    function = {"name": tool.function_name, "description": "\n\n".join(filter(None, notes)) or None}
    return tool, without_nulls(function | {"parameters": parameters, "strict": is_strict or None})


def _tool_choice(given: object) -> str | JsonObject:
    def function(one: object) -> JsonObject:
        return {"type": "function", "function": {"name": _named(one).function_name}}

    match given:
        case "auto" | "none" | "required":
            return str(given)
        case {"type": "function" | "custom", "name": str()}:
            return function(given)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [_, *_] as tools}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(function, tools))}}
    raise MoEJaxError(
        f"tool_choice must be 'auto', 'none', 'required', a tool's type and name, or allowed_tools, not {given!r}.",
        field="tool_choice",
    )


class _CustomInput:
    """Takes a custom tool's text out of its function's arguments, as they arrive."""

    def __init__(self) -> None:
        self._start, self._has_ended = "", False
        self.pieces: list[str] = []

    def read(self, text: str) -> str:
        if len(self._start) < len(_INPUT_START):
            both = self._start + text
            self._start, text = both[: len(_INPUT_START)], both[len(_INPUT_START) :]
        if self._has_ended or self._start != _INPUT_START or not (found := _IN_STRING.match(text)):
            return ""
        self._has_ended = found.end() < len(text)
        self.pieces.append(json.loads(f'"{found[0]}"'))
        return self.pieces[-1]

    def finish(self, block: Block) -> str:
        """Return the text of a call that was not written as asked: its only string, or else all of its arguments."""
        if self._start == _INPUT_START or block.state != "whole":
            return ""
        values = list(json.loads(block.text).values())
        self.pieces.append(values[0] if len(values) == 1 and isinstance(values[0], str) else block.text)
        return self.pieces[-1]


class ResponseItemWriter(BlockWriter):
    """The writer for `/v1/responses`."""

    def __init__(self, prompt: Prompt, model_name: str, shown: Shown) -> None:
        super().__init__(prompt, model_name)
        self._shown, self._id, self._created = shown, uuid.uuid4().hex, int(time.time())
        self._numbers = itertools.count()
        self._inputs: dict[int, _CustomInput] = {}  # For each block that calls a custom tool.

    def whole(self) -> JsonObject:
        is_cut, params = self._output is not None and self._output.finish_reason == "length", self.prompt.params
        return self._shown.settings | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model_name,
            "status": "incomplete" if is_cut else "completed" if self._output else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": list(map(self._item, self._blocks)),
            "usage": self._usage(self._output) if self._output else None,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "truncation": "disabled",
            "store": False,
        }

    def _usage(self, output: RequestOutput) -> JsonObject:
        return {
            "input_tokens": len(self.prompt.ids),
            "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": len(self.prompt.ids) + self._tokens,
        }

    def _tool(self, block: Block) -> Tool:
        return self._shown.tools.get(block.name) or Tool(block.name)

    def _type(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if self._tool(block).is_custom else "function_call"
        return "message" if block.kind == "content" else "reasoning"

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._type(block)]}_{self._id}{block.index}"

    def _text(self, block: Block) -> JsonObject:
        """Return a block's text under its type's name for it."""
        if block.index in self._inputs:
            return {"input": "".join(self._inputs[block.index].pieces)}
        return {"arguments" if block.kind == "call" else "text": block.text}

    def _part(self, block: Block) -> JsonObject:
        extras: JsonObject = {"annotations": [], "logprobs": []} if block.kind == "content" else {}
        return {"type": _TEXT_EVENTS[self._type(block)], "text": block.text} | extras

    def _item(self, block: Block) -> JsonObject:
        status = {"open": "in_progress", "whole": "completed", "cut": "incomplete"}[block.state]
        item: JsonObject = {"id": self._item_id(block), "type": self._type(block), "status": status}
        if block.kind == "call":
            name, namespace, _ = self._tool(block)
            return item | without_nulls({"call_id": block.id, "name": name, "namespace": namespace}) | self._text(block)
        item["content"] = [self._part(block)] if block.pieces else []
        if block.kind == "content":
            return item | {"role": "assistant"}
        packs = self._shown.packs_reasoning and block.state != "open"
        return item | {"summary": [], "encrypted_content": pack(block.text) if packs else None}

    def _event(self, block: Block, name: str, **fields: object) -> JsonObject:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return {"type": f"response.{name}", **place, **({} if block.kind == "call" else {"content_index": 0}), **fields}

    def _text_event(self, block: Block, step: str, **fields: object) -> JsonObject:
        extras: JsonObject = {"logprobs": []} if block.kind == "content" else {}
        return self._event(block, f"{_TEXT_EVENTS[self._type(block)]}.{step}", **fields, **extras)

    def _numbered(self, events: list[JsonObject]) -> list[JsonObject]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    def _started(self) -> Iterator[JsonObject]:
        yield {"type": "response.created", "response": self.whole()}
        yield self._still_working()

    def _opened(self, block: Block) -> Iterator[JsonObject]:
        if self._type(block) == "custom_tool_call":
            self._inputs[block.index] = _CustomInput()
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block)}
        if block.kind != "call":
            yield self._event(block, "content_part.added", part=self._part(block))

    def _grown(self, block: Block, text: str) -> Iterator[JsonObject]:
        if text := self._inputs[block.index].read(text) if block.index in self._inputs else text:
            yield self._text_event(block, "delta", delta=text)

    def _closed(self, block: Block) -> Iterator[JsonObject]:
        if block.index in self._inputs and (rest := self._inputs[block.index].finish(block)):
            yield self._text_event(block, "delta", delta=rest)
        yield self._text_event(block, "done", **self._text(block))
        if block.kind != "call":
            yield self._event(block, "content_part.done", part=self._part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _ended(self, output: RequestOutput) -> Iterator[JsonObject]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _still_working(self) -> JsonObject:
        """Codex counts only events as signs of life, not comments."""
        return {"type": "response.in_progress", "response": self.whole()}

    def _failed(self, error: ApiError) -> Iterator[JsonObject]:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        yield {"type": "error", "param": error.param, **cause}
        yield {"type": "response.failed", "response": self.whole() | {"status": "failed", "error": cause}}
