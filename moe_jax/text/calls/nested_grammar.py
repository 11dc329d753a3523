"""Grammars for the notations of `nested.py`. llguidance compiles only JSON's, so these walk the schema themselves."""

import re
from collections.abc import Sequence

from moe_jax.errors import MoEJaxError
from moe_jax.text.calls.nested import BRACED_KEY, ELEMENT_NAME, ITEM, write_braces, write_elements
from moe_jax.text.calls.rules import Rules, json_types, quoted, refuse_unenforced, string_terminal, without
from moe_jax.text.grammar import schema_rule
from moe_jax.text.schemas import CONSTRAINTS, Branch, JsonObject, Parameters, as_text, for_grammar

_FREE_KEY = r"/[\w$][\w$.-]{0,127}/"  # A key of an object whose schema names none.


class _NestedGrammar:
    """Builds the rules of one tool's arguments. Subclasses supply the notation.

    Args:
        mark: The notation's token, which no string can hold.
    """

    _key_pattern: str
    _comma: str  # The rule of what separates members, and items.

    def __init__(self, rules: Rules, parameters: Parameters, mark: str) -> None:
        self._rules, self._parameters, self._mark = rules, parameters, mark
        # A schema may refer to itself, so a value's rule is named first and written later.
        self._names: dict[tuple[int, ...], str] = {}
        self._unwritten: list[tuple[str, list[Branch]]] = []

    def arguments(self, roots: Sequence[Branch]) -> str:
        """Return the body of a rule for the members that any of these branches names."""
        body = " | ".join(self._named_members(root) or '""' for root in roots)
        while self._unwritten:
            name, branches = self._unwritten.pop()
            self._rules.define(name, " | ".join(self._alternatives(branches)))
        return body

    def _value(self, schema: JsonObject) -> str | None:
        """Return the name of the rule for a member's or an item's schema, or None if it allows no value."""
        if (key := tuple(map(id, schema["allOf"]))) not in self._names:
            if not (branches := [one for one in self._parameters.branches(schema) if one.choices != []]):
                return None
            self._names[key] = self._rules.new_name()
            self._unwritten.append((self._names[key], branches))
        return self._names[key]

    def _alternatives(self, branches: list[Branch]) -> list[str]:
        choices = [one for branch in branches for one in branch.choices or ()]
        unlisted = [branch for branch in branches if branch.choices is None]
        types = {type for branch in unlisted for type in branch.types}
        options = self._scalars(choices + [None] * ("null" in types) + [True, False] * ("boolean" in types), unlisted)
        for branch in unlisted:
            if "object" in branch.types:
                members = self._named_members(branch) if branch.keys else self._free_members(branch, "array" in types)
                options.append(self._enclosed("{", members, "}"))
            if "array" in branch.types:
                options.append(self._enclosed("[", self._items(branch), "]"))
        return options

    def _named_members(self, branch: Branch) -> str:
        refuse_unenforced(branch, "patternProperties")
        # From the last member back: `first` matches the members from here on, and `later` the same after a comma.
        first, later, required = "", "", set(branch.required)
        for key in reversed(self._in_order(branch.keys)):
            if not re.fullmatch(self._key_pattern, key) or self._mark in key:
                raise MoEJaxError(f"This model's calls cannot have a parameter named {key!r}.", field="tools")
            if not (value := self._value(self._parameters.schema_of(key, branch))):
                if key in required:
                    raise MoEJaxError(f"No value can be written for the parameter {key!r} of a tool.", field="tools")
                continue
            member = self._rules.add(self._member(key, value))
            first = self._rules.add(f"{member} {later}" + ("" if key in required else f" | {first or quoted('')}"))
            later = self._rules.add(f"({self._comma} {member}){'' if key in required else '?'} {later}")
        return first

    def _free_members(self, branch: Branch, may_be_array: bool) -> str:
        refuse_unenforced(branch, "patternProperties")
        if not (value := self._value({"allOf": branch.values_of("additionalProperties")})):
            return ""
        member = self._rules.add(self._free_member(value, may_be_array))
        return f"({member} ({self._comma} {member})*)?"

    def _items(self, branch: Branch) -> str:
        refuse_unenforced(branch, "uniqueItems", "contains")
        counts = branch.values_of("minItems"), branch.values_of("maxItems")
        if not all(type(count) is int and count >= 0 for count in counts[0] + counts[1]):
            raise MoEJaxError("A tool's minItems and maxItems must be whole numbers.", field="tools")
        fewest, most = max(counts[0], default=0), min(counts[1], default=None)
        # The first item has no comma, and `prefixItems` have their own schemas. All from `alike` on are the same.
        alike, body = max(1, branch.prefix_length), ""
        for index in reversed(range(alike + 1)):
            value = self._value(branch.item_schema(index)) if most is None or index < most else None
            if not value:
                if index < fewest or (most is not None and most < fewest):
                    raise MoEJaxError("No list can have as many items as a tool's minItems.", field="tools")
                body = ""
                continue
            item = f"{self._comma if index else ''} {self._item(value)}"
            if index == alike:
                body = f"({item}){{{max(0, fewest - alike)},{'' if most is None else most - alike}}}"
            else:
                body = self._rules.add(f"({item} {body}){'' if index < fewest else '?'}")
        return body

    def _numbers(self, unlisted: list[Branch]) -> list[str]:
        """Return the rule of the numbers that these branches allow, if they allow any."""
        schemas = []
        for branch in (branch for branch in unlisted if "integer" in branch.types):
            limits = [{keyword: value} for keyword in CONSTRAINTS["number"] for value in branch.values_of(keyword)]
            schemas.append({"allOf": [{"type": "number" if "number" in branch.types else "integer"}, *limits]})
        return [self._rules.add(schema_rule(for_grammar({"anyOf": schemas})))] if schemas else []

    def _text_to_mark(self, terminals: list[str]) -> list[str]:
        text = f"({' | '.join(terminals)}) & {without([self._mark])}"
        return [self._rules.until(text, self._mark)] if terminals else []

    def _in_order(self, keys: list[str]) -> list[str]:
        return keys

    def _scalars(self, choices: list[object], unlisted: list[Branch]) -> list[str]:
        """List the alternatives for these listed values, and for the other branches' strings and numbers."""
        raise NotImplementedError

    def _enclosed(self, opener: str, inside: str, closer: str) -> str:
        raise NotImplementedError

    def _member(self, key: str, value: str) -> str:
        raise NotImplementedError

    def _free_member(self, value: str, may_be_array: bool) -> str:
        raise NotImplementedError

    def _item(self, value: str) -> str:
        raise NotImplementedError


class BraceGrammar(_NestedGrammar):
    """Gemma 4's notation. `mark` is its quote."""

    _key_pattern, _comma = BRACED_KEY, '","'

    def arguments(self, roots: Sequence[Branch]) -> str:
        return self._enclosed("{", f"({super().arguments(roots)})", "}")

    def _in_order(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower)

    def _scalars(self, choices: list[object], unlisted: list[Branch]) -> list[str]:
        texts = [string_terminal(branch, ()) for branch in unlisted if "string" in branch.types]
        texts += [quoted(one) for one in choices if isinstance(one, str)]
        others = [self._rules.literal(write_braces(one, self._mark)) for one in choices if not isinstance(one, str)]
        strings = [f"{self._rules.literal(self._mark)} {rest}" for rest in self._text_to_mark(texts)]
        return strings + others + self._numbers(unlisted)

    def _enclosed(self, opener: str, inside: str, closer: str) -> str:
        return f"{quoted(opener)} {inside} {quoted(closer)}"

    def _member(self, key: str, value: str) -> str:
        return f"{quoted(key + ':')} {value}"

    def _free_member(self, value: str, may_be_array: bool) -> str:
        return self._rules.add(f'{_FREE_KEY} ":"', "TEXT") + f" {value}"

    def _item(self, value: str) -> str:
        return value


class ElementGrammar(_NestedGrammar):
    """MiniMax-M3's notation. `mark` comes before every tag, and a value's rule includes the one that follows it."""

    # A parameter named `tool_call` would start another section of calls.
    _key_pattern, _comma = rf"(?!tool_call\Z|invoke name=){ELEMENT_NAME}", ""

    def _scalars(self, choices: list[object], unlisted: list[Branch]) -> list[str]:
        as_json = json_types(unlisted, strings_are_marked=False)
        texts = [string_terminal(branch, as_json) for branch in unlisted if "string" in branch.types]
        texts += [quoted(as_text(one)) for one in choices if not isinstance(one, list | dict)]
        nested = [write_elements(one, self._mark) + self._mark for one in choices if isinstance(one, list | dict)]
        numbers = self._numbers(unlisted) if as_json & {"integer", "number"} else []
        marked = [f"{number} {self._rules.literal(self._mark)}" for number in numbers]
        return self._text_to_mark(texts) + list(map(self._rules.literal, nested)) + marked

    def _enclosed(self, opener: str, inside: str, closer: str) -> str:
        return f"{inside} {self._rules.literal(self._mark)}"

    def _member(self, key: str, value: str) -> str:
        return f"{self._rules.literal(f'{self._mark}<{key}>')} {value} {self._rules.literal(f'</{key}>')}"

    def _free_member(self, value: str, may_be_array: bool) -> str:
        key = f"({_FREE_KEY} & ~{quoted(ITEM)})" if may_be_array else _FREE_KEY
        start, end = (self._rules.add(f'"{bracket}" {key} ">"', "TEXT") for bracket in ("<", "</"))
        return f"{self._rules.literal(self._mark)} {start} {value} {end}"

    def _item(self, value: str) -> str:
        return self._member(ITEM, value)
