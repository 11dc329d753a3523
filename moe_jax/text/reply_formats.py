"""The families' ways of writing a reply, from `reply_formats.yaml`, and which of them a model has."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from moe_jax.files import read_yaml
from moe_jax.text.calls.nested import UnfinishedCallError, read_braces, read_elements, write_braces, write_elements
from moe_jax.text.schemas import DECODER, JsonObject, Parameters, as_text, type_of

_SPACE, _CONTAINER = re.compile(r"\s*"), re.compile(r"\s*(?=[\[{])")


class Writing(NamedTuple):
    """The literal text with which a family writes a reply. `reply_formats.yaml` describes the fields."""

    call: str
    begin: str = ""
    other_begins: Sequence[str] = ()
    between: str | None = ""
    end: str = ""
    parameter: str | None = None
    string_parameter: str | None = None
    escapes_keys: bool = False
    quote: str = ""
    namespace: str = ""
    first_index: int = 0
    reasoning_begin: str = "<think>"
    reasoning_end: str = "</think>"
    no_reasoning: str = ""
    content_begin: str = ""
    content_end: str = ""
    message_end: str = ""
    preamble_begin: str = ""
    answer_begin: str = ""

    @property
    def has_json_arguments(self) -> bool:
        return not (self.parameter or self.quote or self.namespace)

    @property
    def frame(self) -> tuple[str, ...]:
        """The tags around a reply's content and at its end, which belong to none of its parts."""
        return tuple(filter(None, (self.content_begin, self.content_end, self.message_end)))

    @property
    def parameter_tags(self) -> tuple[str, ...]:
        """A parameter's opening and closing tags, or () if the family has none."""
        return (self.parameter.split("KEY")[0], self.parameter.split("VALUE")[1].strip()) if self.parameter else ()

    @property
    def padding(self) -> str:
        """What stands on both sides of a parameter's value, and is no part of it."""
        return "\n" if "\nVALUE\n" in str(self.parameter) else ""

    def parameter_head(self, key: str, type: str) -> str:
        """Return what comes before a parameter's value, given the value's JSON type."""
        form = (self.string_parameter if type == "string" else None) or self.parameter or ""
        key = key.replace("&", "&amp;").replace('"', "&quot;") if self.escapes_keys else key
        return fill(form.split("VALUE")[0], {"KEY": key, "TYPE": "number" if type == "integer" else type})

    def read_key(self, written: str) -> str:
        return written.replace("&quot;", '"').replace("&amp;", "&") if self.escapes_keys else written

    def arguments(self, given: object) -> str:
        """Write a call's arguments. Any that are not an object are written as they are."""
        if self.has_json_arguments or not isinstance(given, Mapping):
            return as_text(given)
        if self.parameter is None:
            return write_braces(given, self.quote) if self.quote else write_elements(given, self.namespace)
        after = self.parameter.split("VALUE")[1]
        return "".join(self.parameter_head(str(key), type_of(v)) + as_text(v) + after for key, v in given.items())


class ToolCall(NamedTuple):
    """A parsed tool call."""

    name: str
    arguments: JsonObject
    id: str | None = None


class ReplyFormat(NamedTuple):
    """One family's syntax for reasoning and tool calls: an entry of `reply_formats.yaml`."""

    title: str
    model_types: Sequence[str]
    marker: str
    turn_start: str
    opens: Sequence[str]
    writing: Writing
    around: Sequence[str] = ()
    untagged: str = ""
    name: str | None = None
    key: str | None = None
    efforts: Sequence[str] = ()
    sorts_schemas: bool = False

    def is_shown_by(self, chat_template: str) -> bool:
        return all(word in chat_template for word in self.marker.split())

    @property
    def frames_answers(self) -> bool:
        """Whether even an answer with no reasoning comes with tags."""
        return self.has_channels or bool(self.writing.frame or self.writing.no_reasoning)

    @property
    def has_channels(self) -> bool:
        return bool(self.writing.answer_begin)

    @property
    def section(self) -> str | None:
        """The tag that opens the section with all of a reply's calls, if the family has one."""
        return tag if (tag := self.writing.begin.strip()) in self.around else None

    @property
    def call_starts(self) -> tuple[str, ...]:
        """The tags with which a reply's calls can start."""
        return (*self.opens, self.section) if self.section else tuple(self.opens)

    def tags(self, *, has_tools: bool) -> tuple[str, ...]:
        """Return every tag that divides a reply into its parts."""
        if self.has_channels:
            return (*self.opens, *self.around)
        untagged = filter(None, [self.untagged])
        of_calls = (*self.opens, *self.around, *self.writing.parameter_tags, *untagged) if has_tools else ()
        return (self.writing.reasoning_begin, self.writing.reasoning_end, *self.writing.frame, *of_calls)

    def opening(self, prompt: str) -> str:
        """The part of the reply that the prompt holds already, such as an opening `<think>`."""
        starts = [found.end() for found in re.finditer(self.turn_start, prompt)]
        if starts:
            return prompt[starts[-1] :]
        return self.writing.reasoning_begin if prompt.rstrip().endswith(self.writing.reasoning_begin) else ""

    def is_reasoning(self, opening: str) -> bool:
        _, begun, since = opening.rpartition(self.writing.reasoning_begin)
        return bool(begun) and self.writing.reasoning_end not in since

    def write_calls(self, calls: Sequence[Mapping[str, object]]) -> str:
        """Write tool calls, each a function's name and arguments, as the model would have written them."""

        def one(index: int, call: Mapping[str, object]) -> str:
            arguments = writing.arguments(call.get("arguments") or {})
            return fill(writing.call, {"NAME": str(call.get("name")), "INDEX": str(index), "ARGUMENTS": arguments})

        writing = self.writing
        written = (one(index, call) for index, call in enumerate(calls, writing.first_index))
        return writing.begin + (writing.between or "").join(written) + writing.end

    def read_calls(self, text: str, schemas: Mapping[str, object]) -> list[ToolCall]:
        """Parse the text after a tag in `opens`, given the tools' schemas by name. Returns [] if any is invalid."""
        try:
            if self.name is None:
                return calls_in(_json_values(text))
            if not (head := re.match(self.name, text)):
                return []
            name, rest = head["name"], text[head.end() :]
            if quote := self.writing.quote:
                return [ToolCall(name, read_braces(rest, quote))]
            if namespace := self.writing.namespace:
                return [ToolCall(name, read_elements(rest, namespace, Parameters(schemas.get(name))))]
            if self.key:
                return [ToolCall(name, self._bare_arguments(rest, Parameters(schemas.get(name))))]
            (arguments,) = _json_values(rest.rstrip().removesuffix("```"))
            return calls_in([{"name": name, "arguments": arguments, "id": head.groupdict().get("id")}])
        except (ValueError, RecursionError):
            return []

    def holds_json(self, key: str, said: Mapping[str, object], parameters: Parameters) -> bool:
        """Whether a tagged parameter cannot be a free string. `said` has the groups of the pattern `key`."""
        return bool(said.get("json")) or not (said.get("string") or parameters.may_be_string(key))

    def parameter_value(self, key: str, said: Mapping[str, object], text: str, parameters: Parameters) -> object:
        if said.get("json"):
            return DECODER.decode(text)
        return text if said.get("string") else parameters.value(key, text)

    def _bare_arguments(self, text: str, parameters: Parameters) -> JsonObject:
        """Parse arguments written as tagged parameters. Tags in a value must pair, so a missing end is an error."""
        arguments: JsonObject = {}
        padding = self.writing.padding
        tags = re.compile(f"{self.key}|(?P<end>{re.escape(self.writing.parameter_tags[1])})")
        end = 0
        while head := tags.search(text, end):
            key = self.writing.read_key(head["key"] or "")
            if head["end"] or text[end : head.start()].strip() or key in arguments:
                raise ValueError("the parameters are not a list of different keys")
            said = head.groupdict()
            depth, end = 1, past_json(text, head.end(), must_be=self.holds_json(key, said, parameters))
            while depth:
                if not (tag := tags.search(text, end)):
                    raise ValueError("a parameter has no end")
                depth, end = depth + (-1 if tag["end"] else 1), tag.end()
                value_end = tag.start()
            value = text[head.end() : value_end].removeprefix(padding).removesuffix(padding)
            arguments[key] = self.parameter_value(key, said, value, parameters)
        if text[end:].strip():
            raise ValueError("something follows the last parameter")
        return arguments


def past_json(text: str, start: int, *, must_be: bool) -> int:
    """Return the end of a JSON list or object at `start`, whose strings may hold tags. If there is none, `start`."""
    try:
        return DECODER.raw_decode(text, found.end())[1] if (found := _CONTAINER.match(text, start)) else start
    except json.JSONDecodeError as error:
        if must_be and error.msg.startswith("Unterminated string"):
            raise UnfinishedCallError from None
        return start


def _json_values(text: str) -> list[object]:
    """Parse a series of JSON values that are separated by white space or by nothing."""
    values, end = [], 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        value, end = DECODER.raw_decode(text, space.end())
        values.append(value)
    return values


def calls_in(values: Sequence[object]) -> list[ToolCall]:
    """Return the calls in JSON values that are each a call or a list of calls, or [] if any is something else."""
    calls = []
    for item in (item for value in values for item in (value if isinstance(value, list) else [value])):
        id = item["id"] if isinstance(item, dict) and isinstance(item.get("id"), str) else None
        match item:
            case {"function": {"name": str(name), "arguments": dict(arguments)}}:
                calls.append(ToolCall(name, arguments, id))
            case {"name": str(name), "arguments": dict(arguments), **rest} if rest.keys() <= {"id", "type"}:
                calls.append(ToolCall(name, arguments, id))
            case {"name": str(name), **rest} if not rest:
                calls.append(ToolCall(name, {}))
            case _:
                return []
    return calls


def fill(form: str, values: Mapping[str, str]) -> str:
    """Replace the placeholders, such as NAME, in one of `Writing`'s forms."""
    return re.sub("|".join(values), lambda found: values[found[0]], form)


@functools.cache
def formats() -> dict[str, ReplyFormat]:
    stored = read_yaml(Path(__file__).with_suffix(".yaml"))
    return {name: ReplyFormat(name, **own | {"writing": Writing(**own["writing"])}) for name, own in stored.items()}


def format_of(model_type: str | None, chat_template: str) -> ReplyFormat:
    """Choose a format by its marker in the template, the family's first; else the family's default; else Hermes."""
    own = [one for one in formats().values() if model_type in one.model_types]
    shown = [one for one in (*own, *formats().values()) if one.is_shown_by(chat_template)]
    return (shown or own or [formats()["hermes"]])[0]
