"""JSON Schema: the form that llguidance needs, the types of a tool's parameters, and Kimi's form in TypeScript.

A schema comes from a client unchecked, so any part of it may have any type. `member` reads one safely.
"""

import functools
import json
import logging
import sys
import urllib.parse
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from moe_jax.errors import MoEJaxError

logger = logging.getLogger(__name__)

type JsonObject = dict[str, Any]  # Its values are JSON too. Code that needs one of a certain type checks it.

_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
MAX_BRANCHES = 256

_PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_PYTHON_TYPES |= {"dict": "object", "list": "array"}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalItems", "additionalProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# The keywords that restrict a value of each type.
CONSTRAINTS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": (*_BOUNDS, "multipleOf"),
    "number": (*_BOUNDS, "multipleOf"),
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
}
_KEYWORDS = {"type", "enum", "const", "$ref", "not", "if", *_SCHEMAS}.union(*CONSTRAINTS.values())
_NOTES = {"$schema", "$id", "$comment", "title", "description", "default", "examples", "x-guidance"}
_HOLD_A_SCHEMA = ("schema", "parameters", "input_schema", "inputSchema")
_WRAPPERS = ("response_format", "format", "json_schema", "function", *_HOLD_A_SCHEMA)
_EXACT, _INT64 = 2**53, 2**63  # llguidance holds a schema's numbers as floats, and its integers in 64 bits.


def unwrapped(schema: object) -> object:
    """Return the schema inside OpenAI's `response_format` or a tool. Read as a schema, a wrapper allows any JSON."""
    if not isinstance(schema, dict):
        return schema
    keys = schema.keys() - ({"type"} if schema.get("type") in ("json_schema", "function") else set())
    wrappers = [key for key in _WRAPPERS if isinstance(schema.get(key), dict)]
    if wrappers and keys.difference(wrappers).isdisjoint(_KEYWORDS):
        return unwrapped(schema[wrappers[0]])
    if schema.keys().isdisjoint(_KEYWORDS) and (unknown := sorted(keys - _NOTES)):
        raise ValueError(f"the schema has {unknown[0]!r} but no keyword such as 'type', so it would allow any JSON")
    return schema


def for_grammar(schema: object, refer: Callable[[str], str] = str) -> Any:
    """Adapt a schema for llguidance: expand `nullable`, refuse numbers it would round, and map `$ref` by `refer`."""
    if isinstance(schema, list):
        return [for_grammar(one, refer) for one in schema]
    if not isinstance(schema, Mapping):
        return schema
    own = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMAS:
            own[key] = for_grammar(value, refer)
        elif key in _NAMED_SCHEMAS and isinstance(value, Mapping):
            own[key] = {name: for_grammar(one, refer) for name, one in value.items()}
        elif key == "$ref" and isinstance(value, str):
            own[key] = refer(value)
        elif key in ("minimum", "maximum") and value in (-_INT64, -_INT64 + 1, _INT64 - 1):
            own[key] = (_INT64 - 1024) * (1 if value > 0 else -1)  # The nearest float within a 64-bit type's range.
        elif key in ("enum", "const", *_BOUNDS):
            _check_exact(key, value)
    if own.pop("nullable", None) is True:
        definitions = {key: own.pop(key) for key in ("$defs", "definitions", "x-guidance") if key in own}
        return definitions | {"anyOf": [own, {"type": "null"}]}
    return own


def _check_exact(keyword: str, value: object) -> None:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_exact(keyword, item)
    elif isinstance(value, int) and abs(value) > _EXACT:
        is_exact_bound = keyword in ("minimum", "maximum") and abs(value) < _INT64 and float(value) == value
        if not is_exact_bound:
            raise MoEJaxError(
                f"The schema's {keyword} has {value}, and a grammar would round an integer above 2^53. Make it a "
                "string, or leave the keyword out.",
                field="structured_outputs",
            )


def _not_a_number(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _finite(text: str) -> float:
    return max(-sys.float_info.max, min(sys.float_info.max, float(text)))


def _members(pairs: list[tuple[str, object]]) -> JsonObject:
    if "arguments" in (members := dict(pairs)) and len(members) < len(pairs):
        raise ValueError("two calls are in one object")
    return members


# The decoder for JSON that a model writes. Whatever it returns can be written as JSON again.
DECODER = json.JSONDecoder(parse_constant=_not_a_number, parse_float=_finite, object_pairs_hook=_members, strict=False)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def as_text(value: object) -> str:
    """Write a value as tagged parameters hold it: a string without quotes, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_json(value: object) -> str:
    """Write a call's arguments, or a part of them. Half of a surrogate pair, which no request could hold, is "?"."""
    return _ENCODER.encode(value).encode(errors="replace").decode()


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {str: "string", int: "integer", bool: "boolean", dict: "object", list: "array"}.get(type(value), "null")


def member[T](schema: object, key: str, kind: type[T]) -> T:
    """Return `schema[key]`, or an empty `kind` if it is absent or of another type. Schemas may be unchecked."""
    return schema[key] if isinstance(schema, Mapping) and isinstance(schema.get(key), kind) else kind()


class Branch(NamedTuple):
    """One of the alternatives that a schema allows, with its references and unions resolved.

    Attributes:
        types: The allowed JSON types. "number" always comes with "integer".
        choices: The only values that it allows, if it lists them.
        parts: The schemas whose other keywords all apply.
    """

    types: frozenset[str]
    choices: list[object] | None
    parts: tuple[Mapping[str, object], ...]

    @property
    def size(self) -> int:
        return len(self.parts) + len(self.choices or ())

    @property
    def required(self) -> list[str]:
        return [str(key) for part in self.parts for key in member(part, "required", list)]

    @property
    def keys(self) -> list[str]:
        """The members that an object's schema names, in its order."""
        described = [key for part in self.parts for key in member(part, "properties", dict)]
        return list(dict.fromkeys(described + self.required))

    @property
    def prefix_length(self) -> int:
        """How many of a list's first items have schemas of their own."""
        return max((len(_item_schemas(part)[0]) for part in self.parts), default=0)

    def item_schema(self, index: int) -> JsonObject:
        own = (prefix[index] if index < len(prefix) else rest for prefix, rest in map(_item_schemas, self.parts))
        return {"allOf": [schema for schema in own if schema is not None]}

    def values_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def allows_every(self, type: str) -> bool:
        return type in self.types and self.choices is None and not any(map(self.values_of, CONSTRAINTS[type]))

    def meet(self, other: "Branch") -> "Branch":
        types, choices = self.types & other.types, other.choices if self.choices is None else self.choices
        if self.choices is not None and other.choices is not None:
            theirs = set(map(json.dumps, other.choices))
            choices = [one for one in self.choices if json.dumps(one) in theirs]
        parts = tuple({id(part): part for part in self.parts + other.parts}.values())
        return Branch(types, choices and [one for one in choices if type_of(one) in types], parts)


_ANYTHING = Branch(_TYPES, None, ())


def _item_schemas(schema: Mapping[str, object]) -> tuple[list[object], object]:
    """Return the schemas of a list's first items, and that of the rest. Older drafts list the first under `items`."""
    if isinstance(items := schema.get("items"), list):
        return items, schema.get("additionalItems")
    return member(schema, "prefixItems", list), items


def bare_value(text: str, branches: list[Branch]) -> object:
    """Parse a value that has no quotes: as a listed choice, else as JSON of an allowed type, else as a string."""
    choices = {as_text(one): one for branch in branches for one in branch.choices or ()}
    types = {type for branch in branches if branch.choices is None for type in branch.types}
    if text in choices:
        return choices[text]
    word = text.strip().lower()  # Qwen's templates write Python's True and None.
    try:
        value = DECODER.decode({"true": word, "false": word, "none": "null"}.get(word, text))
    except (ValueError, RecursionError):
        return text if "string" in types else choices.get(text.strip(), text)
    if isinstance(value, str):
        return text if "string" in types else choices.get(value, text)
    return value if type_of(value) in types or "string" not in types else text


def starts_a_string(start: str, branches: list[Branch]) -> bool:
    """Whether `bare_value` reads every text that has this start as that text itself."""
    types = {type for branch in branches if branch.choices is None for type in branch.types}
    if "string" not in types or any(as_text(one).startswith(start) for own in branches for one in own.choices or ()):
        return False
    word = start.strip().lower()
    if word.startswith(("[", "{")):
        return ("array" if word[0] == "[" else "object") not in types
    may_be_word = any(whole.startswith(word) for whole in ("true", "false", "null", "none"))
    return types == {"string"} or not (may_be_word or set(word) <= set("0123456789+-.e"))


class Parameters:
    """Resolves the types of a tool's parameters. Where strings have no quotes, only the type tells "7" from 7."""

    def __init__(self, root: object) -> None:
        self.root, self._referred = root, dict[str, list[Branch]]()
        self._inside: dict[tuple[str | int, ...], list[Branch]] = {}
        # References let a short schema stand for a huge one, so the work is held in proportion to its length.
        self._work_left = 2**14 + 4 * len(json.dumps(root, default=str))

    def branches(self, schema: object, depth: int = 0) -> list[Branch]:
        if not isinstance(schema, Mapping):
            return [] if schema is False else [_ANYTHING]
        if depth > 64:
            raise MoEJaxError("A tool's references and unions are more than 64 deep.", field="tools")
        groups = [self.branches(one, depth + 1) for one in member(schema, "allOf", list)]
        for union in filter(None, (member(schema, key, list) for key in ("anyOf", "oneOf"))):
            groups.append([branch for one in union for branch in self.branches(one, depth + 1)])
        if reference := member(schema, "$ref", str):
            if reference not in self._referred:
                self._referred[reference] = []  # A reference to itself adds nothing.
                self._referred[reference] = self.branches(self._target(reference), depth + 1)
            groups.append(self._referred[reference])
        if "const" in schema:
            groups.append([Branch(_TYPES, [schema["const"]], ())])
        found = [Branch(_types_of(schema), None, (schema,))]
        for group in [*groups, [Branch(_TYPES, member(schema, "enum", list) or None, ())]]:
            if len(found) * len(group) > MAX_BRANCHES:
                raise MoEJaxError(f"A tool's parameter has more than {MAX_BRANCHES} alternatives.", field="tools")
            self._spend(sum(one.size + other.size for one in found for other in group))
            found = [both for one in found for other in group if (both := one.meet(other)).types]
        return found + ([Branch(frozenset({"null"}), None, ())] if schema.get("nullable") is True else [])

    @functools.cached_property
    def roots(self) -> list[Branch]:
        return self.branches(self.root)

    def schema_of(self, key: str, branch: Branch) -> JsonObject:
        """Return the schema of parameter `key` in one of the root's branches."""
        self._spend(len(branch.parts))
        listed = [own[key] for part in branch.parts if key in (own := member(part, "properties", dict))]
        return {"allOf": listed or [one for one in branch.values_of("additionalProperties") if one is not False]}

    def branches_of(self, key: str) -> list[Branch]:
        return self.inside(self.outermost, key)

    def may_be_string(self, key: str) -> bool:
        return any("string" in branch.types and branch.choices is None for branch in self.branches_of(key))

    def value(self, key: str, text: str) -> object:
        return bare_value(text, self.branches_of(key))

    @functools.cached_property
    def outermost(self) -> list[Branch]:
        """`roots` for reading a call, where a schema that cannot be resolved allows anything."""
        try:
            return self.roots
        except MoEJaxError:
            return [_ANYTHING]

    def inside(self, containers: list[Branch], place: str | int) -> list[Branch]:
        """Return the branches of a member or an item of any of these containers, for reading a call.

        A value with no schema, or with one that cannot be resolved, may be anything.
        """
        if isinstance(place, int):  # Items after the prefix are all alike.
            place = min(place, max((branch.prefix_length for branch in containers), default=0))
        if (key := (place, *map(id, containers))) not in self._inside:
            own = (self.schema_of(place, b) if isinstance(place, str) else b.item_schema(place) for b in containers)
            try:
                schemas = [schema for schema in own if schema["allOf"]]
                self._inside[key] = self.branches({"anyOf": schemas}) if schemas else [_ANYTHING]
            except MoEJaxError:
                self._inside[key] = [_ANYTHING]
        return self._inside[key]

    def self_contained(self, schema: JsonObject) -> JsonObject:
        """Return `for_grammar` of a part of the root schema, with all that it refers to copied into `$defs`."""
        names: dict[str, str] = {}
        waiting: list[str] = []

        def refer(reference: str) -> str:
            if reference not in names:
                names[reference] = str(len(names))
                waiting.append(reference)
            return f"#/$defs/{names[reference]}"

        whole, definitions = for_grammar(schema, refer), {}
        while waiting:
            target = self._target(reference := waiting.pop())
            if isinstance(target, Mapping):
                target = {key: value for key, value in target.items() if key not in ("$defs", "definitions", "$id")}
            definitions[names[reference]] = for_grammar(target, refer)
        return whole | {"$defs": definitions}

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise MoEJaxError(
                "A tool's schema is too large, with its references and unions written out.", field="tools"
            )

    def _target(self, reference: str) -> object:
        anchor, *path = urllib.parse.unquote(reference).split("/")
        defined = member(self.root, "$defs", dict).values() if anchor != "#" else ()
        self._spend(len(defined))
        found = next((one for one in defined if f"#{member(one, '$anchor', str)}" == anchor), None)
        found = self.root if anchor == "#" else found
        for step in path:
            self._spend(len(found) if isinstance(found, list) else 0)
            items = {str(index): item for index, item in enumerate(found)} if isinstance(found, list) else found
            found = items.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(items, Mapping) else None
        if found is None:
            raise MoEJaxError(f"A tool's schema refers to {reference!r}, which is not in it.", field="tools")
        return found


def _types_of(schema: Mapping[str, object]) -> frozenset[str]:
    given = [str(name).lower() for name in member(schema, "type", list) or [member(schema, "type", str)]]
    types = _TYPES.intersection(_PYTHON_TYPES.get(name, name) for name in given) or _TYPES
    return types | {"integer"} if "number" in types else types


_INDENT = "  "
# The keywords that Kimi's tokenizer writes in a comment above a value of each type.
_COMMENTED = {
    "array": ("maxItems", "minItems"),
    "integer": ("maximum", "minimum"),
    "number": ("maximum", "minimum"),
    "string": ("maxLength", "minLength", "pattern"),
}
_TYPESCRIPT_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"}


def kimi_tool_arguments(tools: list[JsonObject], template: str) -> JsonObject:
    """Return the template arguments that Kimi's tokenizer makes of tools: keys sorted and, from K2.5, in TypeScript."""
    tools = json.loads(json.dumps(tools, sort_keys=True))
    if "tools_ts_str" not in template:
        return {"tools": tools}
    try:
        functions = [_TypeScript(tool["function"]).declaration() for tool in tools if tool.get("type") == "function"]
    except (LookupError, TypeError, AttributeError) as error:
        logger.warning("A tool has no TypeScript form (%r), so all go as JSON, as in Kimi's own tokenizer.", error)
        return {"tools": tools}
    lines = ["# Tools", "", "## functions", "namespace functions {", *functions, "}", ""]
    return {"tools": tools, "tools_ts_str": "\n".join(lines) if functions else ""}


class _TypeScript:
    """Renders one tool's JSON schema as a TypeScript declaration."""

    def __init__(self, function: JsonObject) -> None:
        self._function = function
        self._definitions: JsonObject = {}
        self._is_recursive = False

    def declaration(self) -> str:
        schema, interfaces = self._function.get("parameters") or {}, ""
        argument = self._object(schema, "")
        if self._is_recursive:
            fields = self._fields(schema, schema.get("properties", ()), _INDENT)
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
                return " | ".join(_TYPESCRIPT_TYPES.get(name, name) for name in names)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                item, inner = schema.get("items") or {}, indent + _INDENT
                if comment := _comment(item, inner):
                    return f"Array<\n{comment}{inner}{self._type(item, inner)}\n{indent}>"
                return f"Array<{self._type(item, indent)}>"
        return _TYPESCRIPT_TYPES.get(schema["type"], schema["type"]) if schema else "any"

    def _object(self, schema: JsonObject, indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner, required = indent + _INDENT, set(schema.get("required", ()))
        fields = self._fields(schema, sorted(schema.get("properties", ()), key=lambda key: key not in required), inner)
        if (rest := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if rest is False else self._type(rest, inner)}")
        return _braces(fields, indent)

    def _fields(self, schema: JsonObject, names: Iterable[str], indent: str) -> list[str]:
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


def _description(schema: JsonObject, indent: str) -> str:
    lines = schema["description"].split("\n") if schema.get("description") else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _comment(schema: JsonObject | bool, indent: str) -> str:
    """A type's description, and its limits if it is a plain type."""
    if isinstance(schema, bool):
        return ""
    names = _COMMENTED.get(str(schema.get("type")), ()) if schema.keys().isdisjoint(("$ref", "anyOf", "enum")) else ()
    limits = ", ".join(f"{name}: {schema[name]}" for name in names if name in schema)
    return _description(schema, indent) + (f"{indent}// {limits}\n" if limits else "")
