"""Checking the messages and tools that users give, and the other spellings of them that templates need."""

import contextlib
import inspect
import itertools
import json
import logging
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.files.reading import check_depth

logger = logging.getLogger(__name__)

type Conversation = Sequence[Mapping[str, Any]]
type Message = dict[str, Any]
type Tools = Sequence[Any] | None

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MAX_MESSAGES = 10_000  # Also the limit on tool calls, and on the parts of one message.
MAX_TOOLS = 1024
_IMAGE_PARTS = ("image_url", "image", "image_pil")  # Each has its image under a key of its own name.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def plain_role(role: str) -> str:
    return unicodedata.normalize("NFKC", role).strip().lower()


def read_messages(name: str, conversation: Any) -> tuple[list[Message], list[Any]]:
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
    check_depth(name, messages := [_without_nulls(message) for message in conversation])
    images: list[Any] = []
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


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _read_part(name: str, part: Any, images: list[Any]) -> dict[str, Any]:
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


def _read_calls(name: str, given: Any, older: Any) -> list[dict[str, Any]]:
    """Normalise tool calls, with or without the `function` wrapper. `older` is OpenAI's `function_call` field."""
    calls = []
    for call in [*(given if isinstance(given, list | tuple) else [given]), *([older] if older else [])]:
        function = _without_nulls(function_of(call)) if isinstance(call, Mapping) else {}
        if not isinstance(function.get("name"), str):
            raise MoEJaxError(f"{name} has a tool call with no function's name: {call!r}.")
        rest = (
            _without_nulls(call)
            if "function" in call
            else {k: function.pop(k) for k in ("id", "type") if k in function}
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
        ordered += (
            sorted(run, key=lambda one: places.get(str(one.get("tool_call_id")), len(calls))) if is_result else run
        )
    return ordered


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the function of a tool or a tool call, whether or not it has OpenAI's `function` wrapper."""
    return tool["function"] if isinstance(tool.get("function"), Mapping) else tool


def read_tools(tools: Any) -> list[Any] | None:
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


def with_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def with_arguments(message: Message, *, as_strings: bool) -> Message:
    """Convert tool calls' arguments to JSON strings, as OpenAI's clients send, or objects, as most templates need."""
    calls = [
        call | {"function": call["function"] | {"arguments": _respelled(call["function"]["arguments"], as_strings)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _respelled(arguments: Any, as_string: bool) -> Any:
    with contextlib.suppress(ValueError, TypeError, RecursionError, MoEJaxError):  # A model may have written anything.
        if as_string and not isinstance(arguments, str):
            return json.dumps(arguments, ensure_ascii=False)
        if not as_string and isinstance(arguments, str):
            check_depth("A tool call", parsed := json.loads(arguments))
            return parsed
    return arguments


_STEP = "  "
_NUMBER_LIMITS = ("maximum", "minimum")
_LIMITS = {
    "array": ("maxItems", "minItems"),
    "integer": _NUMBER_LIMITS,
    "number": _NUMBER_LIMITS,
    "string": ("maxLength", "minLength", "pattern"),
}
_SIMPLE_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"}


def template_arguments(tools: Any, template: str) -> dict[str, Any]:
    tools = json.loads(json.dumps(tools, sort_keys=True))
    if "tools_ts_str" not in template:
        return {"tools": tools}
    try:
        functions = [_Function(tool["function"]).declaration() for tool in tools if tool.get("type") == "function"]
    except (LookupError, TypeError, AttributeError) as error:
        logger.warning("A tool has no TypeScript form (%r), so all go as JSON, as in Kimi's own tokenizer.", error)
        return {"tools": tools}
    lines = ["# Tools", "", "## functions", "namespace functions {", *functions, "}", ""]
    return {"tools": tools, "tools_ts_str": "\n".join(lines) if functions else ""}


class _Function:
    """Renders one tool's JSON schema as a TypeScript declaration."""

    def __init__(self, function: dict[str, Any]) -> None:
        self._function = function
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False

    def declaration(self) -> str:
        schema, interfaces = self._function.get("parameters") or {}, ""
        argument = self._object(schema, "")
        if self._is_recursive:
            fields = self._fields(schema, schema.get("properties", ()), _STEP)
            argument, interfaces = "parameters", f"interface parameters {_braces(fields, '')}\n"
        for name, defined in list(self._definitions.items()):
            interfaces += f"{_description(defined, '')}interface {name} {self._type(defined, '')}\n"
        name = self._function.get("name", "function")
        return f"{interfaces}{_description(self._function, '')}type {name} = (_: {argument}) => any;"

    def _type(self, schema: Any, indent: str) -> str:
        match schema:
            case bool():
                return "any" if schema else "null"
            case {"$ref": "#"}:
                self._is_recursive = True
                return "parameters"
            case {"$ref": reference}:
                if (name := reference.removeprefix("#/$defs/")) not in self._definitions:
                    raise LookupError(reference)
                return name
            case {"anyOf": options}:
                return " | ".join(self._type(option, indent) for option in options)
            case {"enum": values}:
                return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
            case {"type": [*names]}:
                return " | ".join(_SIMPLE_TYPES.get(name, name) for name in names)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                item, inner = schema.get("items") or {}, indent + _STEP
                if comment := _comment(item, inner):
                    return f"Array<\n{comment}{inner}{self._type(item, inner)}\n{indent}>"
                return f"Array<{self._type(item, indent)}>"
        return _SIMPLE_TYPES.get(schema["type"], schema["type"]) if schema else "any"

    def _object(self, schema: dict[str, Any], indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner, required = indent + _STEP, set(schema.get("required", ()))
        fields = self._fields(schema, sorted(schema.get("properties", ()), key=lambda key: key not in required), inner)
        if (rest := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if rest is False else self._type(rest, inner)}")
        return _braces(fields, indent)

    def _fields(self, schema: dict[str, Any], names: Iterable[str], indent: str) -> list[str]:
        fields, required = [], set(schema.get("required", ()))
        for name in names:
            comment = _comment(field := schema["properties"][name], indent)
            if isinstance(field, dict) and (default := field.get("default")) is not None:
                shown = default if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
                comment += f"{indent}// Default: {shown}\n"
            colon = ":" if name in required else "?:"
            fields.append(f"{comment}{indent}{name}{colon} {self._type(field, indent)}")
        return fields


def _braces(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _description(schema: dict[str, Any], indent: str) -> str:
    lines = schema["description"].split("\n") if schema.get("description") else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _comment(schema: Any, indent: str) -> str:
    """A type's description, and its limits if it is a plain type."""
    if isinstance(schema, bool):
        return ""
    names = _LIMITS.get(str(schema.get("type")), ()) if schema.keys().isdisjoint(("$ref", "anyOf", "enum")) else ()
    limits = ", ".join(f"{name}: {schema[name]}" for name in names if name in schema)
    return _description(schema, indent) + (f"{indent}// {limits}\n" if limits else "")
