"""Reading a tool call while the model is still writing it, so that its arguments can be streamed as JSON.

`ReplyFormat.read_calls` has the last word, once the call has ended. This only runs ahead of it, and stops for good
where what comes next is invalid or could be read in two ways. It reads one character at a time, so what it finds does
not depend on how the text was cut into tokens.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Generator, Mapping, Sequence

import regex

from moe_jax.text.calls.nested import BRACED_KEY, ELEMENT_NAME, PYTHON_WORDS, UnfinishedCallError, typed_element
from moe_jax.text.events import Arguments, CallStart
from moe_jax.text.reply_formats import ReplyFormat, ToolCall, past_json
from moe_jax.text.schemas import DECODER, Branch, Parameters, as_json, starts_a_string

_LONGEST_MATCH = 512  # In characters, of a name or a key with its tags, and of a value whose type is still in doubt.
_MAX_DEPTH = 64
_LABELS = r'(?:\s*"(?:id|type)"\s*:\s*"[^"\\]*"\s*,)*'
_LISTED_HEAD = rf'\{{{_LABELS}\s*"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,{_LABELS}\s*"arguments"\s*:\s*(?P<next>\{{)'
_LISTED_END = r'(?:\s*,\s*"(?:id|type)"\s*:\s*"[^"\\]*")*\s*\}(?P<next>\s*,?\s*\{)'
_HIGH_SURROGATE, _LOW_SURROGATE = re.compile(r"\\u[dD][89abAB]"), re.compile(r"\\u[dD][c-fC-F]")
_compiled = functools.cache(regex.compile)

type _Reading[T] = Generator[None, None, T]  # It yields to wait for more text, and raises `ValueError` to stop.


class CallPreview:
    """Reads the text after a tag that opens a call.

    The arguments' last brace is left for the caller to write, so a call that proves to be broken is never valid JSON.

    Attributes:
        settled_calls: How many calls of a list have ended, with another begun after them.
        settled_length: Where the text after those calls starts.
    """

    def __init__(self, format: ReplyFormat, schemas: Mapping[str, object]) -> None:
        self._format, self._writing, self._schemas = format, format.writing, schemas
        self._characters: list[str] = []
        self._found: list[CallStart | ToolCall | str] = []
        self._place = self.settled_calls = self.settled_length = 0
        self._steps = self._listed_calls() if format.name is None else self._named_call(format.name)

    def feed(self, text: str) -> list[CallStart | Arguments | ToolCall]:
        """Read more text. Returns calls' starts, with any id of the model's, their arguments, and settled calls."""
        self._characters += text
        with contextlib.suppress(StopIteration, ValueError, RecursionError, UnfinishedCallError):
            next(self._steps)
        found = [Arguments(one) if isinstance(one, str) else one for one in self._found]
        self._found.clear()  # In place, since a step that is waiting may hold the list.
        return found

    def _listed_calls(self) -> _Reading[None]:
        """Read calls that are each a JSON object with a name and arguments."""
        yield from self._space()
        yield from self._skip("[")
        yield from self._space()
        while True:
            start = self._place
            yield from self._head(_LISTED_HEAD)
            yield from self._members(0)
            end = yield from self._match(_LISTED_END)
            (call,) = self._format.read_calls(self._since(start), self._schemas)
            self._place += len(end["next"]) - 1
            self._found.append(call)
            self.settled_calls, self.settled_length = self.settled_calls + 1, self._place

    def _named_call(self, name: str) -> _Reading[None]:
        """Read a call whose name comes first. It starts only with its arguments, since a tag may just be mentioned."""
        if namespace := self._writing.namespace:
            parameters = yield from self._head(rf"{name}\s*(?P<next>{re.escape(namespace)}<[^/])")
            yield from self._children(parameters, parameters.outermost, 0, is_list=False)
        elif self._writing.parameter:
            parameters = yield from self._head(rf"{name}\s*(?P<next>{re.escape(self._writing.parameter_tags[0])})")
            for separator in itertools.chain([""], itertools.repeat(", ")):
                yield from self._parameter(parameters, separator)
        else:
            yield from self._head(rf"{name}\s*(?P<next>\{{)")
            yield from self._members(0)

    def _head(self, pattern: str) -> _Reading[Parameters]:
        head = yield from self._match(pattern)
        if head["name"] not in self._schemas:
            raise ValueError("the name is no tool's")
        self._found += [CallStart(head.groupdict().get("id") or "", head["name"]), "{"]
        return Parameters(self._schemas[head["name"]])

    # JSON, and Gemma's notation, which adds to it.

    def _value(self, depth: int) -> _Reading[None]:
        if depth > _MAX_DEPTH:
            raise ValueError("the value is too deep")
        yield from self._space()
        if (quote := self._writing.quote) and (yield from self._skip(quote)):
            yield from self._bare_value([quote], lambda start: True, str)
        elif (first := (yield from self._peek())) == '"':
            yield from self._string()
        elif first == "{":
            self._found.append("{")
            yield from self._members(depth)
            self._found.append("}")
        elif first == "[":
            self._found.append("[")
            yield from self._series("]", lambda: self._value(depth + 1))
            self._found.append("]")
        else:
            word = (yield from self._match(r"([-+.\w]+)(?P<next>[^-+.\w])"))[1]
            self._found.append(as_json(PYTHON_WORDS[word] if quote and word in PYTHON_WORDS else DECODER.decode(word)))

    def _members(self, depth: int) -> _Reading[None]:
        def member() -> _Reading[None]:
            if (yield from self._peek()) == '"':
                yield from self._string()
            elif (quote := self._writing.quote) and (yield from self._skip(quote)):
                yield from self._bare_value([quote], lambda start: True, str)
            else:
                self._found.append(as_json((yield from self._match(rf"({BRACED_KEY})\s*(?P<next>:)"))[1]))
            yield from self._expect(":")
            self._found.append(": ")
            yield from self._value(depth + 1)

        yield from self._series("}", member)

    def _series(self, closer: str, item: Callable[[], _Reading[None]]) -> _Reading[None]:
        """Read from an opening bracket to its closer, and write what is between them."""
        self._place += 1
        yield from self._space()
        separator = ""
        while not (yield from self._skip(closer)):
            self._found.append(separator)
            yield from item()
            yield from self._space()
            if (yield from self._peek()) != closer:
                yield from self._expect(",")
                yield from self._space()
            separator = ", "

    def _string(self) -> _Reading[None]:
        self._found.append((yield from self._take()))
        while (character := (yield from self._take())) != '"':
            if character == "\\":
                character += yield from self._take(5 if (yield from self._peek()) == "u" else 1)
                may_be_pair = _HIGH_SURROGATE.match(character) and (yield from self._is_next("\\u"))
                if may_be_pair and _LOW_SURROGATE.match((yield from self._peek(6))):
                    character += yield from self._take(6)
                character = json.loads(f'"{character}"')
            self._found.append(as_json(character)[1:-1])
        self._found.append('"')

    # Tagged parameters, and MiniMax-M3's elements.

    def _parameter(self, parameters: Parameters, separator: str) -> _Reading[None]:
        yield from self._space()
        head = yield from self._match(str(self._format.key))
        key, said = self._writing.read_key(head["key"]), head.groupdict()
        self._found.append(f"{separator}{as_json(key)}: ")
        (opener, end), padding = self._writing.parameter_tags, self._writing.padding
        yield from self._skip(padding)
        start = self._place
        yield from self._space()
        if self._format.holds_json(key, said, parameters) and (yield from self._peek()) in "[{":
            yield from self._value(1)
            yield from self._expect(end)
            return

        def is_string(start: str) -> bool:
            return bool(said.get("string")) or (
                not said.get("json") and starts_a_string(start, parameters.branches_of(key))
            )

        def read(text: str) -> object:
            past_json(text, 0, must_be=True)  # Raises if the closing tag may be inside a string of JSON.
            if opener in text:
                raise ValueError("the closing tag may pair with one in the value")
            return self._format.parameter_value(key, said, text, parameters)

        self._place = start
        yield from self._bare_value([padding + end, end], is_string, read)

    def _children(self, parameters: Parameters, branches: list[Branch], depth: int, *, is_list: bool) -> _Reading[None]:
        if len(branches) != 1 or branches[0].choices is not None or depth > _MAX_DEPTH:
            raise ValueError("the children's types depend on which of them come")
        for index in itertools.count():
            yield from self._expect(self._writing.namespace)
            tag = yield from self._match(rf"\s*<(/?)({ELEMENT_NAME})>")
            if tag[1]:
                return
            self._found.append((", " if index else "") + ("" if is_list else f"{as_json(tag[2])}: "))
            yield from self._element(parameters, parameters.inside(branches, index if is_list else tag[2]), depth + 1)

    def _element(self, parameters: Parameters, branches: list[Branch], depth: int) -> _Reading[None]:
        start, namespace = self._place, self._writing.namespace
        yield from self._space()
        has_children = (yield from self._skip(namespace)) and (yield from self._match(r"\s*<(.)"))[1] != "/"
        self._place = start
        if not has_children:
            is_string = functools.partial(starts_a_string, branches=branches)
            yield from self._bare_value([namespace], is_string, lambda text: typed_element(text, branches, parameters))
            yield from self._match(rf"\s*</{ELEMENT_NAME}>")
            return
        containers = [branch for branch in branches if branch.types & {"array", "object"}]
        (kind,) = {type for branch in containers for type in branch.types & {"array", "object"}}
        self._found.append("[" if kind == "array" else "{")
        yield from self._children(parameters, containers, depth, is_list=kind == "array")
        self._found.append("]" if kind == "array" else "}")

    def _bare_value(
        self, ends: Sequence[str], is_string: Callable[[str], bool], read: Callable[[str], object]
    ) -> _Reading[None]:
        """Read a value that has no escapes, up to one of `ends`. It is held back until its start shows it a string."""
        start, is_open = self._place, False
        while True:
            character = yield from self._peek()
            for end in ends:
                if character == end[0] and (yield from self._skip(end)):
                    value = read(self._since(start)[: -len(end)])
                    self._found.append('"' if is_open else as_json(value))
                    return
            self._place += 1
            if is_open:
                self._found.append(as_json(character)[1:-1])
            elif is_open := self._place - start <= _LONGEST_MATCH and is_string(self._since(start)):
                self._found.append(as_json(self._since(start))[:-1])

    # The text.

    def _since(self, start: int) -> str:
        return "".join(self._characters[start : self._place])

    def _peek(self, count: int = 1) -> _Reading[str]:
        while len(self._characters) < self._place + count:
            yield
        return "".join(self._characters[self._place : self._place + count])

    def _take(self, count: int = 1) -> _Reading[str]:
        text = yield from self._peek(count)
        self._place += count
        return text

    def _space(self) -> _Reading[None]:
        while (yield from self._peek()).isspace():
            self._place += 1

    def _is_next(self, literal: str) -> _Reading[bool]:
        for count in range(1, len(literal) + 1):
            if (yield from self._peek(count)) != literal[:count]:
                return False
        return True

    def _skip(self, literal: str) -> _Reading[bool]:
        is_next = yield from self._is_next(literal)
        self._place += len(literal) if is_next else 0
        return is_next

    def _expect(self, literal: str) -> _Reading[None]:
        yield from self._space()
        if not (yield from self._skip(literal)):
            raise ValueError(f"{literal} is missing")

    def _match(self, pattern: str) -> _Reading["regex.Match[str]"]:
        """Take the shortest text that matches, but for its group `next`, which is left to be read."""
        for count in range(1, _LONGEST_MATCH):
            if not (found := _compiled(pattern).fullmatch((yield from self._peek(count)), partial=True)):
                break
            if not found.partial:
                self._place += count - len(found.groupdict().get("next", ""))
                return found
        raise ValueError("the text does not match")
