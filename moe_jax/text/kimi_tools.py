"""Tools as Kimi's tokenizer gives them to its template: keys sorted and, from K2.5 on, declared in TypeScript."""

import json
import logging
from collections.abc import Iterable
from typing import Any

logger = logging.getLogger(__name__)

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
