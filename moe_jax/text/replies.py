"""Splitting a reply into reasoning, content and tool calls as it arrives, in time that grows only with its length."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from moe_jax.errors import MoEJaxError
from moe_jax.text.calls.nested import UnfinishedCallError
from moe_jax.text.calls.preview import CallPreview
from moe_jax.text.conversation import REASONING_FIELDS
from moe_jax.text.events import Arguments, CallEnd, CallStart, Content, Event, Reasoning, joined
from moe_jax.text.reply_formats import ReplyFormat, ToolCall, calls_in, formats
from moe_jax.text.schemas import JsonObject, Parameters, as_json, member
from moe_jax.text.tokenizer import any_of, blank_tokenizer

# A state machine that tracks whether a tool call's text is inside a JSON string. Any character ends "escape".
_JSON_STEPS = {("before", "{"): "json", ("json", '"'): "string", ("string", '"'): "json", ("string", "\\"): "escape"}
_MOST_RETRIES = 64  # How often a reply's calls are read again from their start, which keeps the work linear.
_blank_tokenizer = functools.cache(blank_tokenizer)


class ReplyForm(NamedTuple):
    """The settings for parsing one conversation's replies. It is all JSON data, so it can be sent to other hosts.

    Attributes:
        format: The format's name in `reply_formats.yaml`.
        opening: The start of the reply that is already in the prompt, such as `<think>`.
        schemas: The parameters of each tool that may be called, by its name.
        most_calls: The most tool calls to return. Any further ones are dropped.
        has_grammar: A grammar constrains what follows the reasoning, so nothing inside the reasoning is a tool call.
        is_structured: The grammar allows either calls or a structured answer, so a tag inside the answer is only text.
        response_template: The checkpoint's own template for transformers' parser, used if `format` is only a guess.
    """

    format: str
    opening: str = ""
    schemas: Mapping[str, object] = {}
    most_calls: int | None = None
    has_grammar: bool = False
    is_structured: bool = False
    response_template: JsonObject | None = None

    @property
    def tags(self) -> tuple[str, ...]:
        return formats()[self.format].tags(has_tools=bool(self.schemas))

    def markers_among(self, special_tokens: Mapping[int, str]) -> frozenset[int]:
        """The special tokens that the parser must see."""
        format = formats()[self.format]
        seen = self.response_template or (self.tags, format.writing if self.schemas or format.has_channels else "")
        text = json.dumps(seen, ensure_ascii=False).replace("\\", "")
        return frozenset(id for id, name in special_tokens.items() if name in text)

    def parser(self, name: str = "") -> "ReplyParser":
        """Make a parser for one reply. `name` seeds the ids of its tool calls, so they differ between replies."""
        if self.response_template:
            return _TemplateParser(self, name)
        return (_ChannelParser if formats()[self.format].has_channels else _TagParser)(self, name)


@dataclasses.dataclass
class Parts:
    """A reply, or what one token adds to it. Each tool call is whole, and in OpenAI's form.

    `events` has the same in its order, with each call in pieces from its start, also one that proves to be broken.
    """

    reasoning: str = ""
    content: str = ""
    tool_calls: list[JsonObject] = dataclasses.field(default_factory=list)
    events: list[Event] = dataclasses.field(default_factory=list, compare=False)


class ReplyParser:
    """Base class of the streaming parsers of reasoning and tool calls.

    The parts add up to the same however the text is split. A call that cannot be read is kept as content.

    Attributes:
        answered: How many of the text's last characters are content, with no tag among them.
    """

    def __init__(self, form: ReplyForm, name: str) -> None:
        self._form, self._format, self._name, self.answered = form, formats()[form.format], name, 0
        self._previews = False  # Whether calls are streamed. One that starts in the prompt is not.
        self._preview: CallPreview | None = None
        self._begun: CallStart | None = None  # The call that has started and not ended.
        self._sent: list[str] = []  # Its arguments so far.
        self._events: list[Event] = []
        self._calls: list[JsonObject] = []
        self._ids: set[str] = set()
        self._whole_calls = 0

    def feed(self, text: str, *, ends: bool = False, is_cut: bool = False) -> Parts:
        """Parse more text, and return its new parts. `is_cut` means that the model did not end the reply itself."""
        self._read(text)
        if ends:
            self._end(is_cut=is_cut)
        events, calls, self._events, self._calls = joined(self._events), self._calls, [], []
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        return Parts(reasoning, "".join(event.text for event in events if isinstance(event, Content)), calls, events)

    def _read(self, text: str) -> None:
        raise NotImplementedError

    def _end(self, *, is_cut: bool) -> None:
        raise NotImplementedError

    def _forget(self) -> None:
        self._events, self._calls, self._ids, self._whole_calls = [], [], set(), 0

    def _say(self, field: str, *texts: str) -> None:
        self._events.append((Reasoning if field == "reasoning" else Content)("".join(texts)))

    def _open_preview(self, format: ReplyFormat) -> None:
        self._preview = CallPreview(format, self._form.schemas) if self._previews else None

    def _show(self, text: str) -> None:
        """Stream what more of a call's text makes known."""
        for found in self._preview.feed(text) if self._preview else ():
            if isinstance(found, ToolCall):
                self._add_call(found)
            elif isinstance(found, CallStart):
                self._begin(found.name, found.id)
            elif self._begun:
                self._sent.append(found.text)
                self._events.append(found)

    def _close_calls(self, calls: Sequence[ToolCall]) -> int:
        """Take the calls that a call's whole text held. Returns the length of the text that was settled before."""
        preview, self._preview = self._preview, None
        for call in calls[preview.settled_calls if preview else 0 :]:
            self._add_call(call)
        self._break_off()
        return preview.settled_length if preview else 0

    def _begin(self, name: str, id: str) -> None:
        if self._whole_calls == self._form.most_calls:
            return
        # JSON can spell half of a surrogate pair, which no later request could hold.
        name, id = (text.encode(errors="replace").decode() for text in (name, id))
        if id in self._ids and id.rpartition(":")[2].isdecimal():  # Kimi numbers its calls, and may repeat a number.
            id = f"{id.rpartition(':')[0]}:{len(self._ids)}"
        if not id or id in self._ids:  # Mistral's template takes only ids of 9 letters and digits.
            id = hashlib.sha256(json.dumps([self._name, len(self._ids), name]).encode()).hexdigest()[:9]
        self._ids.add(id)
        self._begun, self._sent = CallStart(id, name), []
        self._events.append(self._begun)

    def _add_call(self, call: ToolCall) -> None:
        """End the call that was begun. If this one does not continue it, it is sent whole, as a call of its own."""
        sent, arguments = "".join(self._sent), as_json(call.arguments)
        if not arguments.startswith(sent):
            with contextlib.suppress(ValueError):  # A key that is repeated has been sent twice, which means the same.
                arguments = sent + "}" if as_json(json.loads(sent + "}")) == arguments else arguments
        if not (self._begun and self._begun.name == call.name and arguments.startswith(sent)):
            self._break_off()
            self._begin(call.name, call.id or "")
            sent = ""
        if begun := self._begun:
            self._events += [Arguments(arguments[len(sent) :]), CallEnd(is_whole=True)]
            self._calls.append(openai_call(begun, arguments))
            self._begun, self._sent, self._whole_calls = None, [], self._whole_calls + 1

    def _break_off(self) -> None:
        if self._begun:
            self._events.append(CallEnd(is_whole=False))
            self._begun, self._sent = None, []


def openai_call(start: CallStart, arguments: str) -> JsonObject:
    return {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": arguments}}


@functools.cache
def _tag_patterns(tags: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern for a whole tag, and one for a partial tag at the end of the text."""
    starts = any_of({tag[:length] for tag in tags for length in range(1, len(tag))})
    return re.compile(f"({any_of(tags).pattern})"), re.compile(f"(?:{starts.pattern})?\\Z")


class _Scanner(ReplyParser):
    """Splits a reply into text and tags for its subclasses. A tag inside a call's JSON string counts as text."""

    def __init__(self, form: ReplyForm, name: str, field: str) -> None:
        super().__init__(form, name)
        self._field, self._tags = field, form.tags  # The field is the part that text now goes to.
        self._unread = ""  # Text held back, since it may be the start of a tag.
        self._call: list[str] | None = None  # The text of the tool call that is being read.
        self._in_json, self._run = "before", 0

    def _read_opening(self) -> None:
        self._read(self._form.opening)
        self._flush()
        self._forget()
        self._previews = True

    def _read(self, text: str) -> None:
        whole, partial = _tag_patterns(self._tags)
        *pieces, last = whole.split(self._unread + text)
        found = partial.search(last, max(0, len(last) - max(map(len, self._tags))))
        assert found
        self._unread = found[0]
        for index, piece in enumerate([*pieces, last[: found.start()]]):
            if index % 2 and self._in_json not in ("string", "escape"):
                self._on_tag(piece)
            elif piece:
                self._take(piece)
        is_answering = self._call is None and self._field != "reasoning"
        self.answered = self._run + len(self._unread) if is_answering else 0

    def _flush(self) -> None:
        unread, self._unread = self._unread, ""
        self._take(unread)

    def _take(self, text: str) -> None:
        if self._call is None:
            self._on_text(text)
            return
        self._call.append(text)
        self._show(text)
        for character in text if self._format.writing.has_json_arguments else ():
            state = self._in_json
            self._in_json = "string" if state == "escape" else _JSON_STEPS.get((state, character), state)

    def _on_text(self, text: str) -> None:
        raise NotImplementedError

    def _on_tag(self, tag: str) -> None:
        raise NotImplementedError


class _TagParser(_Scanner):
    """Parses a reply that has a think block at its start, and tags around its tool calls.

    A call with a missing tag is accepted only if it names one of the tools. `_field` is "start" while a think block can
    still open, and "answer" from then until there is content.
    """

    def __init__(self, form: ReplyForm, name: str, *, doubts_calls: bool = False) -> None:
        super().__init__(form, name, "start")
        self._writing, self._doubts_calls = self._format.writing, doubts_calls
        self._in_section, self._in_value, self._follows_call = self._format.section is None, False, False
        self._retries = 0
        self._gap: list[str] = []  # White space and tags since the last text. A call that follows swallows them.
        self._trimmed: str | None = ""  # The characters that are dropped before the next text. None for white space.
        self._aside: list[str] | None = None  # Reasoning from where a call seems to start, held in case it is one.
        self._read_opening()
        self._gap, self._previews = [], not doubts_calls

    def _on_text(self, text: str) -> None:
        if self._aside is not None and self._field == "reasoning":
            self._aside.append(text)
            return
        if not (text := text.lstrip(self._trimmed)):
            return
        self._close_aside()
        self._trimmed, self._follows_call = "", False
        self._run += len(text) if self._field != "reasoning" else 0
        if words := text.rstrip():
            self._field = "reasoning" if self._field == "reasoning" else "content"
            self._say(self._field, *self._gap, words)
            self._gap = []
        self._gap.append(text[len(words) :])
        if self._field == "content" and not self._form.schemas:
            self._close_gap()

    def _on_tag(self, tag: str) -> None:
        is_of_call = tag in self._format.opens or tag in self._format.around
        if self._field == "reasoning":
            skips_end = tag == self._writing.content_begin and not self._form.has_grammar
            if tag == self._writing.reasoning_end or skips_end:
                self._field, self._gap = "answer", []
                self._trimmed = "\n" if self._form.is_structured else None
                return
            if self._aside is None and not self._form.has_grammar and tag in self._format.call_starts:
                self._aside, self._gap = self._gap, []
            self._on_text(tag)
        elif self._field == "start" and tag == self._writing.reasoning_begin:
            self._field, self._gap, self._trimmed, self._run = "reasoning", [], None, 0
        elif self._field == "start" and tag == self._writing.no_reasoning:
            self._field, self._gap, self._run = "answer", [], 0
        elif self._field == "start" and tag == self._format.untagged and not self._form.is_structured:
            self._field, self._run, self._call = "answer", 0, [""]
            self._open_preview(self._format)
            self._take(tag)
        elif tag in self._writing.frame and not self._in_value and self._end_call(tag):
            self._field, self._run = "answer" if self._field == "start" else self._field, 0
        elif self._call is not None and tag in self._writing.parameter_tags:
            self._take(tag)
            self._in_value = tag == self._writing.parameter_tags[0]
        elif not is_of_call or self._in_value or (self._form.is_structured and self._field == "content"):
            self._take(tag)
        elif self._end_call(tag):
            self._on_call_tag(tag)
        else:
            self._take(tag)

    def _on_call_tag(self, tag: str) -> None:
        self._close_aside()
        self._field, self._run = "answer" if self._field == "start" else self._field, 0
        self._in_section |= tag == self._format.section
        if tag in self._format.opens:
            self._call, self._trimmed, self._follows_call = [tag], "", False
            self._open_preview(self._format)
        elif tag == self._format.section or not self._follows_call:
            self._gap.append(tag)
            self._trimmed, self._follows_call = "", False

    def _end_call(self, tag: str | None, *, is_cut: bool = False) -> bool:
        """Try to end the current call, at a tag or at the reply's end. Returns False if the call goes on."""
        if self._call is None:
            return True
        opener, text = self._call[0], "".join(self._call[1:])
        is_bare, is_closed = bool(self._writing.parameter or self._writing.namespace), tag in self._format.around
        try:
            # Half a list of parameters still parses, where half of a JSON value does not.
            calls = [] if is_cut and is_bare else self._format.read_calls(text, self._form.schemas)
        except UnfinishedCallError:
            self._retries += 1
            if tag and self._retries <= _MOST_RETRIES:
                return False
            calls = []
        self._call, self._in_json = None, "before"
        is_doubtful = self._doubts_calls or not (opener and self._in_section) or (is_bare and not is_closed)
        if is_doubtful and not all(call.name in self._form.schemas for call in calls):
            calls = []
        if is_bare and not is_closed and not any(call.arguments for call in calls):  # The tag may only be mentioned.
            calls = []
        settled = self._close_calls(calls)
        if calls or settled:
            self._gap, self._trimmed, self._follows_call = [], None, True
        if not calls:
            self._on_text(text[settled:] if settled else opener + text)
        return True

    def _end(self, *, is_cut: bool) -> None:
        self._flush()
        self._end_call(None, is_cut=is_cut)
        if self._aside is not None:
            # The reply ended inside its reasoning. If that ends with tool calls, take them as real calls.
            rest = _TagParser(self._form._replace(opening=""), self._name, doubts_calls=True)
            parts = rest.feed("".join(self._aside), ends=True, is_cut=is_cut)
            if rest._follows_call and not is_cut:
                self._calls, self._aside = parts.tool_calls, [parts.content]
                self._close_aside()
                self._events += [event for event in parts.events if not isinstance(event, Reasoning | Content)]
        self._close_aside()
        self._close_gap()

    def _close_aside(self) -> None:
        if self._aside is not None:
            self._say("reasoning", "".join(self._aside).rstrip())
            self._aside = None

    def _close_gap(self) -> None:
        self._say(self._field, *self._gap)
        self._gap = []


class _ChannelParser(_Scanner):
    """Parses gpt-oss's Harmony format, in which each message's header names its channel and any tool it calls."""

    def __init__(self, form: ReplyForm, name: str) -> None:
        super().__init__(form, name, "start")
        self._header: list[str] | None = None
        self._recipient = ""
        self._read_opening()

    def _on_text(self, text: str) -> None:
        if self._header is not None:
            self._header.append(text)
        elif text:
            self._field = "content" if self._field == "start" else self._field
            self._say(self._field, text)
            self._run += len(text) if self._field == "content" else 0

    def _on_tag(self, tag: str) -> None:
        if not tag.startswith("<|") and (self._field != "start" or self._header is not None):
            self._take(tag)
            return
        self._end_call()
        self._field, self._run = "content", 0
        if tag in self._format.opens:
            self._header = self._header or []
            self._header.append(tag)
            return
        header, self._header = "".join(self._header or ()) if tag == "<|message|>" else "", None
        found = re.search(str(self._format.name), header) if self._form.schemas else None
        if found and ("<|channel|>" in header or found["name"] in self._form.schemas):
            self._recipient, self._call = f"{found[0]} ", []
            self._open_preview(self._format)
            self._show(self._recipient)
        elif "<|channel|>analysis" in header:
            self._field = "reasoning"

    def _end_call(self) -> None:
        if self._call is not None:
            text, self._call, self._in_json = "".join(self._call), None, "before"
            self._close_calls(calls := self._format.read_calls(self._recipient + text, {}))
            self._say("content", "" if calls else text)

    def _end(self, *, is_cut: bool) -> None:
        self._flush()
        self._end_call()


class _TemplateParser(ReplyParser):
    """Wraps transformers' parser for a checkpoint's response template. If that fails, the rest is content."""

    def __init__(self, form: ReplyForm, name: str) -> None:
        super().__init__(form, name)
        tools = [_with_plain_types(name, schema) for name, schema in form.schemas.items()]
        self._parser = _blank_tokenizer().get_response_parser(form.response_template, prefix=form.opening, tools=tools)
        self._call: list[str] = []
        self._is_content = True
        self._note(self._parser.initial_events)
        self._forget()
        self._previews = self._holds_json

    @property
    def _holds_json(self) -> bool:
        calls = member(member(self._form.response_template, "fields", dict), "tool_calls", dict)
        return calls.get("content") == "json"

    def _read(self, text: str) -> None:
        for character in text:  # A failure loses what the parser found in the same piece.
            if self._parser is None:
                self._say("content", character)
            else:
                self._run(functools.partial(self._parser.feed, character))
            self.answered = self.answered + 1 if self._is_content else 0

    def _end(self, *, is_cut: bool) -> None:
        if self._parser is not None:
            self._run(lambda: self._parser.finalize()[1], is_whole=not is_cut or self._holds_json)
        self._break_off()

    def _run(self, step: Callable[[], Sequence[JsonObject]], *, is_whole: bool = True) -> None:
        try:
            self._note(step(), is_whole=is_whole)
        except (ValueError, RecursionError):
            self._end_call([])
            self._parser, self._is_content = None, True

    def _note(self, events: Sequence[JsonObject], *, is_whole: bool = True) -> None:
        for event in events:
            field = "reasoning" if event["field"] in REASONING_FIELDS else event["field"]
            self._is_content = event["type"] == "region_close" or field not in ("reasoning", "tool_calls")
            match event:
                case {"type": "region_chunk", "field": "tool_calls", "text": text}:
                    if not self._call:
                        self._open_preview(formats()["hermes"])  # Whose calls are plain JSON.
                    self._call.append(text)
                    self._show(text)
                case {"type": "region_chunk", "text": text}:
                    self._say(field, text)
                case {"type": "region_close", "field": "tool_calls", "value": value}:
                    self._end_call(calls_in([value]) if is_whole else [])

    def _end_call(self, calls: Sequence[ToolCall]) -> None:
        settled = self._close_calls(calls)
        self._say("content", "" if calls else "".join(self._call)[settled:])
        self._call = []


def _with_plain_types(name: str, schema: object) -> JsonObject:
    """Return a tool with its parameters' types resolved, since transformers' parser does not follow `$ref`."""
    parameters, typed = Parameters(schema), {}
    for key, own in member(schema, "properties", dict).items():
        try:
            typed[key] = {"type": sorted({type for branch in parameters.branches(own) for type in branch.types})}
        except MoEJaxError:
            typed[key] = own
    return {"name": name, "parameters": {"properties": typed}}
