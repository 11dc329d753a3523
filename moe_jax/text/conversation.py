"""Checking the messages and tools that users give."""

import inspect
import itertools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.files import check_depth
from moe_jax.text.schemas import JsonObject

type Conversation = Sequence[Mapping[str, object]]
type Message = JsonObject
type Tools = Sequence[object] | None

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MAX_MESSAGES = 10_000  # Also the limit on tool calls, and on the parts of one message.
MAX_TOOLS = 1024
_IMAGE_PARTS = ("image_url", "image", "image_pil")  # Each has its image under a key of its own name.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def plain_role(role: str) -> str:
    return unicodedata.normalize("NFKC", role).strip().lower()


def read_messages(name: str, conversation: object) -> tuple[list[Message], list[object]]:
    """Return normalised copies of the messages, and their images as they were given.

    Each message gets a `content`, with its text parts joined. A message with an image keeps its parts, and each image
    part gets an `index` into the images. Null fields are dropped, since templates test whether a field is present. Tool
    calls are put in OpenAI's form, with their arguments as they were given.
    """
    if not (
        isinstance(conversation, list | tuple)
        and all(isinstance(message, Mapping) and isinstance(message.get("role"), str) for message in conversation)
    ):
        raise MoEJaxError(f"{name} must be a list of messages such as {{'role': 'user', 'content': 'Hi'}}.")
    if len(conversation) > MAX_MESSAGES:
        raise MoEJaxError(f"{name} has {len(conversation):,} messages, and the limit is {MAX_MESSAGES:,}.")
    check_depth(name, messages := [without_nulls(message) for message in conversation])
    images: list[object] = []
    for message in messages:
        if (role := plain_role(message["role"])) in (*ROLES, "function"):  # OpenAI's older name for "tool".
            message["role"] = "tool" if role == "function" else role
        content, before = message.get("content", []), len(images)
        content = list(content) if isinstance(content, list | tuple) else [content]
        if len(content) > MAX_MESSAGES:
            raise MoEJaxError(f"{name} has a message of {len(content):,} parts, and the limit is {MAX_MESSAGES:,}.")
        parts = [_read_part(name, part, images) for part in (*content, message.pop("refusal", ""))]
        text = "".join(part.get("text", "") for part in parts)
        message["content"] = [part for part in parts if part.get("text") != ""] if len(images) > before else text
        if calls := _read_calls(name, message.pop("tool_calls", []), message.pop("function_call", None)):
            message["tool_calls"] = calls
    if (count := sum(len(message.get("tool_calls", ())) for message in messages)) > MAX_MESSAGES:
        raise MoEJaxError(f"{name} has {count:,} tool calls, and the limit is {MAX_MESSAGES:,}.")
    if not any(message["content"] for message in messages):
        raise MoEJaxError(f"{name} is empty. Give it a message with some content.")
    return _with_results_in_order(messages), images


def without_nulls(fields: Mapping[str, object]) -> JsonObject:
    return {key: value for key, value in fields.items() if value is not None}


def _read_part(name: str, part: Any, images: list[object]) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if (kind := str(part.get("type")) if isinstance(part, Mapping) else type(part).__name__) in _IMAGE_PARTS:
        source = part.get(kind, part.get("url"))
        images.append(source.get("url") if isinstance(source, Mapping) else source)
        return {"type": "image_url" if kind == "image_url" else "image", "index": len(images) - 1}
    if kind not in _TEXT_PARTS:
        raise MoEJaxError(f"{name} has content of type {kind!r}. Only text is supported, and images by some models.")
    if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        raise MoEJaxError(f"{name} has a part of type {kind!r} whose {_TEXT_PARTS[kind]!r} is not a string.")
    return {"type": "text", "text": text}


def _read_calls(name: str, given: Any, older: Any) -> list[JsonObject]:
    """Normalise tool calls, with or without the `function` wrapper. `older` is OpenAI's `function_call` field."""
    calls = []
    for call in [*(given if isinstance(given, list | tuple) else [given]), *([older] if older else [])]:
        function = without_nulls(function_of(call)) if isinstance(call, Mapping) else {}
        if not isinstance(function.get("name"), str):
            raise MoEJaxError(f"{name} has a tool call with no function's name: {call!r}.")
        rest = (
            without_nulls(call) if "function" in call else {k: function.pop(k) for k in ("id", "type") if k in function}
        )
        function["arguments"] = {} if function.get("arguments", "") in ("", "null") else function["arguments"]
        calls.append(rest | {"type": rest.get("type", "function"), "function": function})
    return calls


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Sort tool results into their calls' order. Most templates write no ids, so only position links the two."""
    ordered: list[Message] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run, calls = list(group), ordered[-1].get("tool_calls", ()) if ordered else ()
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        if is_result:
            run.sort(key=lambda one: places.get(str(one.get("tool_call_id")), len(calls)))
        ordered += run
    return ordered


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the function of a tool or a tool call, whether or not it has OpenAI's `function` wrapper."""
    return tool["function"] if isinstance(tool.get("function"), Mapping) else tool


def read_tools(tools: object) -> list[JsonObject] | None:
    """Return the tools as JSON schemas. Python functions are converted by transformers' `get_json_schema`."""
    if tools is None:
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(t, Mapping) or inspect.isroutine(t) for t in tools):
        raise MoEJaxError(f"tools must be a list such as [{{'type': 'function', 'function': ...}}], not {tools!r}.")
    if len(tools) > MAX_TOOLS:
        raise MoEJaxError(f"There are {len(tools):,} tools, and the limit is {MAX_TOOLS:,}.", field="tools")
    from transformers.utils import get_json_schema

    check_depth("tools", schemas := [dict(t) if isinstance(t, Mapping) else get_json_schema(t) for t in tools])
    return schemas or None
