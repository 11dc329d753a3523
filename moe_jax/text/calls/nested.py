"""Reading and writing the two notations in which a call's arguments nest without being JSON.

Gemma 4's has braces, bare keys, and a token on both sides of a string: `{days:[1,2],port:<|"|>Oban<|"|>}`.
MiniMax-M3's has an element for each member and each `item` of a list, with a token before every tag. Its values have no
quotes, so their types come from the tool's schema.
"""

import re
from collections.abc import Mapping

from moe_jax.text.schemas import DECODER, Branch, JsonObject, Parameters, as_text, bare_value

BRACED_KEY = r'[^\s:,{}\[\]<"](?:[^\n:,{}\[\]<"]*[^\s:,{}\[\]<"])?'
ELEMENT_NAME = r"[^<>/\n][^<>\n]*"
ITEM = "item"
_SPACE, _BRACED_KEY, _TAG = re.compile(r"\s*"), re.compile(BRACED_KEY), re.compile(rf"\s*<(/?)({ELEMENT_NAME})>")
PYTHON_WORDS = {"None": None, "True": True, "False": False}  # Gemma's first templates write Python's None.

type _Element = str | list[tuple[str, _Element]]  # Its text, or its children with their names.


class UnfinishedCallError(Exception):
    """A call's text ends inside a value, so the tag that seemed to end the call is part of that value."""


def write_braces(value: object, quote: str) -> str:
    """Write a value in Gemma's notation, with its keys sorted as Gemma's template sorts them."""
    if isinstance(value, Mapping):
        keys = sorted(value, key=lambda key: str(key).lower())
        return "{" + ",".join(f"{key}:{write_braces(value[key], quote)}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_braces(item, quote) for item in value) + "]"
    return f"{quote}{value}{quote}" if isinstance(value, str) else as_text(value)


def read_braces(text: str, quote: str) -> JsonObject:
    """Parse an object in Gemma's notation. JSON's strings are accepted too. Raises `ValueError` if it is invalid."""
    reader = _BraceReader(text, quote)
    if not reader.skip("{"):
        raise ValueError("the arguments are not an object")
    members = reader.members()
    if text[reader.place :].strip() or len(arguments := dict(members)) < len(members):
        raise ValueError("the arguments are not one object with different keys")
    return arguments


class _BraceReader:
    """A recursive-descent parser of Gemma's notation."""

    def __init__(self, text: str, quote: str) -> None:
        self._text, self._quote, self.place = text, quote, 0

    def skip(self, literal: str) -> bool:
        """Pass any white space, and then `literal` if it comes next."""
        space = _SPACE.match(self._text, self.place)
        assert space
        is_next = self._text.startswith(literal, space.end())
        self.place = space.end() + (len(literal) if is_next else 0)
        return is_next

    def members(self) -> list[tuple[str, object]]:
        members: list[tuple[str, object]] = []
        while self._has_more("}", is_first=not members):
            if bare := _BRACED_KEY.match(self._text, self.place):
                self.place = bare.end()
            if not isinstance(key := bare[0] if bare else self._value(), str) or not self.skip(":"):
                raise ValueError("a member has no key")
            members.append((key, self._value()))
        return members

    def _has_more(self, closer: str, *, is_first: bool) -> bool:
        has_comma = is_first or self.skip(",")
        if self.skip(closer):
            return False
        if not has_comma:
            raise ValueError("a comma is missing")
        return True

    def _value(self) -> object:
        if self.skip(self._quote):
            if (end := self._text.find(self._quote, self.place)) < 0:
                raise UnfinishedCallError
            string, self.place = self._text[self.place : end], end + len(self._quote)
            return string
        if self.skip("{"):
            return dict(self.members())
        if self.skip("["):
            items: list[object] = []
            while self._has_more("]", is_first=not items):
                items.append(self._value())
            return items
        for word, value in PYTHON_WORDS.items():
            if self.skip(word):
                return value
        scalar, self.place = DECODER.raw_decode(self._text, self.place)
        return scalar


def write_elements(value: object, namespace: str) -> str:
    """Write what is inside a value's element, in MiniMax-M3's notation."""

    def written(element: _Element) -> str:
        if isinstance(element, str):
            return element
        return "".join(f"{namespace}<{name}>{written(child)}{namespace}</{name}>" for name, child in element)

    return written(_element_of(value))


def _element_of(value: object) -> _Element:
    if isinstance(value, Mapping):
        return [(str(key), _element_of(member)) for key, member in value.items()] or ""
    return ([(ITEM, _element_of(item)) for item in value] or "") if isinstance(value, list) else as_text(value)


def read_elements(text: str, namespace: str, parameters: Parameters) -> JsonObject:
    """Parse arguments in MiniMax-M3's notation. Raises `ValueError` if they are invalid.

    Inside a parameter, tags pair by depth alone, since no grammar can make a model repeat a key of its own choice.
    """
    before, *pieces = text.split(namespace)
    root: list[tuple[str, _Element]] = []
    # Each element that is still open: its name, the text after its tag, and its children so far.
    unclosed, stray = [("", "", root)], before
    for piece in pieces:
        if stray.strip() or not (tag := _TAG.match(piece)):
            raise ValueError("text is outside the elements")
        if not tag[1]:
            stray = unclosed[-1][1]
            unclosed.append((tag[2], piece[tag.end() :], []))
        elif len(unclosed) == 1 or (len(unclosed) == 2 and tag[2] != unclosed[1][0]):
            raise ValueError("an element has no start")
        else:
            name, own_text, children = unclosed.pop()
            unclosed[-1][2].append((name, children or own_text))
            stray = piece[tag.end() :]
    if stray.strip() or len(dict(root)) < len(root):
        raise ValueError("the parameters are not a list of different keys")
    if len(unclosed) > 1:
        raise UnfinishedCallError
    return _typed_members(root, parameters.outermost, parameters)


def typed_element(element: _Element, branches: list[Branch], parameters: Parameters) -> object:
    """Return the value that an element stands for, among those that its schema's branches allow."""
    for choice in (choice for branch in branches for choice in branch.choices or ()):
        if _element_of(choice) == element:
            return choice
    if isinstance(element, str):
        return bare_value(element, branches) if element else _empty_value(branches)
    arrays, objects = ([branch for branch in branches if type in branch.types] for type in ("array", "object"))
    if all(name == ITEM for name, _ in element) and (arrays or not objects):
        children = enumerate(child for _, child in element)
        return [typed_element(child, parameters.inside(arrays, index), parameters) for index, child in children]
    return _typed_members(element, objects, parameters)


def _typed_members(children: list[tuple[str, _Element]], objects: list[Branch], parameters: Parameters) -> JsonObject:
    """In a union of objects, the members that are present and any listed values say which branch gives the types."""
    members = dict(children)

    def fits(branch: Branch) -> bool:
        for key, child in members.items():
            own = parameters.inside([branch], key)
            if not any(one.choices is None or child in map(_element_of, one.choices) for one in own):
                return False
        return members.keys() >= set(branch.required)

    if len(objects) > 1:
        objects = list(filter(fits, objects)) or objects
    return {key: typed_element(child, parameters.inside(objects, key), parameters) for key, child in members.items()}


def _empty_value(branches: list[Branch]) -> object:
    """An empty element is an empty string, list or object, or a null in a list."""
    forbidding = {"string": ("minLength", "pattern", "format"), "array": ("minItems",), "object": ("required",)}
    values: JsonObject = {"string": "", "array": [], "object": {}, "null": None}
    for type, value in values.items():
        for branch in (branch for branch in branches if type in branch.types and branch.choices is None):
            if not any(any(branch.values_of(keyword)) for keyword in forbidding.get(type, ())):
                return value
    return ""
