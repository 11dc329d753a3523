"""A conversation through the model's chat template, to tokens."""

import contextlib
import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from moe_jax.errors import MoEJaxError, suggest
from moe_jax.files import check_depth
from moe_jax.text.conversation import REASONING_FIELDS, ROLES, Message, Tools, read_messages, read_tools
from moe_jax.text.reply_formats import format_of
from moe_jax.text.rewrites import ORIGIN, Draft, Rewrite, first_loss, needed_rewrites, with_names
from moe_jax.text.schemas import JsonObject, kimi_tool_arguments
from moe_jax.text.templates import effort_prompts, tools_preamble
from moe_jax.text.tokenizer import ESCAPE, ControlTokens, Tokenizer, encode_windows, is_kimi

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SPLITS_AT_THINK = re.compile(r"""(split|partition)\(\s*["']</think>""")
_PROBE, _ARGUMENTS_PROBE = "probe0", '{"probe":  "probe"}'
_QUESTION = {"role": "user", "content": "a"}
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The arguments with which templates turn reasoning off and on, and their two values.
_THINKING_SWITCHES = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("disabled", "enabled"),
}
_EFFORT_ARGUMENTS = ("reasoning_effort", "thinking_effort")
_EFFORT_FLAGS = {"low_effort": "low", "medium_effort": "medium"}  # Nemotron's. Each is set up to its level.


class Template:
    """One Jinja chat template, and what probing has shown about the conversations that it can render."""

    def __init__(self, tokenizer: Tokenizer, source: str, date: datetime.date | None) -> None:
        vocabulary, self._folder = tokenizer.require("Chat"), tokenizer.folder
        self._renderer, self.control = vocabulary.renderer, ControlTokens(vocabulary, source)
        self._is_kimi = tokenizer.model_type in ("kimi_k2", "kimi_linear") or bool(
            self._folder and is_kimi(self._folder)
        )
        self._effort_prompts = effort_prompts(self._folder) if self._folder and "effort_prompts" in source else {}
        self.reply_format = format_of(tokenizer.model_type, source)
        self.response_template: JsonObject | None = getattr(self._renderer, "response_template", None)
        self.is_dated = bool(_CLOCK.search(source))
        # transformers passes only data to a template, so the date cannot be given as a function.
        self.source = _CLOCK.sub(lambda call: json.dumps(date.strftime(call[2])), source) if date else source

    def render(self, messages: list[Message], arguments: Mapping[str, object]) -> str:
        return self._render([_with_parts(m) for m in messages] if self._reads_only_parts else messages, arguments)

    def fit(self, draft: Draft, arguments: Mapping[str, object], targets: Container[int] = ()) -> Draft:
        """Return the conversation, rewritten if this template would drop part of it. Raises if rewriting fails.

        No name is written into `targets`, the answers to train on, since the model would learn to say it.
        """
        own = {name: value for name, value in arguments.items() if name != "continue_final_message"}
        render = functools.partial(self._render_draft, arguments=own)
        roles = {message["role"] for message in draft.messages}.difference(ROLES)
        # A template may read a message with an unusual role that it names as a setting, and not write it.
        known = set(filter(self.knows_role, roles))

        def rewrites_for(draft: Draft) -> frozenset[Rewrite]:
            if not first_loss(draft, (), render, known):
                return frozenset()
            if loss := first_loss(draft, self._rewrites, render, known):
                hints = (f" {suggest(role, ROLES)}" for role in roles if repr(role) in loss)
                raise MoEJaxError(loss + next(hints, ""))
            return self._rewrites

        named = with_names(draft, rewrites := rewrites_for(draft), render, targets)
        # A name may be the only text of a message with calls, which then needs a place too.
        return named.rewritten(rewrites if named is draft else rewrites or rewrites_for(named))

    def knows_role(self, role: str) -> bool:
        return f"'{role}'" in self.source or f'"{role}"' in self.source

    def tool_arguments(self, tools: list[JsonObject] | None) -> JsonObject:
        if tools and self._is_kimi:
            return kimi_tool_arguments(tools, self.source)
        if tools and self._folder and "tools_preamble" in self.source:
            return {"tools": tools, "tools_preamble": self._tools_preamble}
        return {"tools": tools}

    def merged_arguments(self, defaults: JsonObject, own: JsonObject) -> JsonObject:
        """Put a conversation's arguments over the defaults. Any thinking switch of its own replaces all of theirs."""
        defaults, own = self._with_effort(defaults), self._with_effort(own)
        if own.keys() & _THINKING_SWITCHES.keys() and not own.keys().isdisjoint(self._thinking_switches):
            defaults = {name: value for name, value in defaults.items() if name not in self._thinking_switches}
        return defaults | own

    def _with_effort(self, arguments: JsonObject) -> JsonObject:
        """Translate OpenAI's `reasoning_effort` into this template's thinking switch and its nearest level."""
        if (effort := arguments.get("reasoning_effort")) not in EFFORTS:
            return arguments
        switches = self._thinking_switches if arguments.keys().isdisjoint(self._thinking_switches) else ()
        own: JsonObject = {name: _THINKING_SWITCHES[name][effort != "none"] for name in switches}
        rank, name = EFFORTS.index(effort), next((name for name in _EFFORT_ARGUMENTS if name in self.source), None)
        if name and (levels := [level for level in self._levels(name) if level != "none" or effort == "none"]):
            # Of two that are equally near, the higher is taken.
            effort = own[name] = min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - rank))
        elif effort == "none" and not self._thinking_switches and self.opens_reasoning({}):
            message = "This model's chat template always starts reasoning, so reasoning_effort cannot be 'none'."
            raise MoEJaxError(message, field="reasoning_effort")
        own |= {flag: 0 < rank <= EFFORTS.index(level) for flag, level in _EFFORT_FLAGS.items() if flag in self.source}
        return own | arguments | {"reasoning_effort": effort}

    def _levels(self, name: str) -> Sequence[str]:
        """The levels of effort that the template takes in its argument `name`, the lowest first."""
        if known := self.reply_format.efforts or self._effort_prompts:
            return [level for level in EFFORTS if level in known]
        if self._writes_probe(_QUESTION, arguments={name: _PROBE}):
            return EFFORTS
        return [level for level in EFFORTS if re.search(f"['\"]{level}['\"]", self.source)]

    def opens_reasoning(self, arguments: Mapping[str, object]) -> bool:
        switches = {name: arguments[name] for name in _THINKING_SWITCHES if name in arguments}
        prompt = self.render([_QUESTION], switches | {"add_generation_prompt": True})
        return self.reply_format.is_reasoning(self.reply_format.opening(prompt))

    @functools.cached_property
    def _thinking_switches(self) -> list[str]:
        def prompt(name: str, value: object) -> str:
            return self.render([_QUESTION], {name: value, "add_generation_prompt": True})

        return [name for name, (off, on) in _THINKING_SWITCHES.items() if prompt(name, on) != prompt(name, off)]

    @functools.cached_property
    def _tools_preamble(self) -> str:
        assert self._folder
        return tools_preamble(self._folder, self.reply_format.title)

    @functools.cached_property
    def _rewrites(self) -> frozenset[Rewrite]:
        return needed_rewrites(self.reply_format, functools.partial(self._render_draft, arguments={}))

    def _render_draft(self, draft: Draft, arguments: Mapping[str, object]) -> str:
        messages = [_with_arguments(one, as_strings=self.reads_argument_strings) for one in draft.messages]
        return self.render(messages, {**arguments, **self.tool_arguments(draft.tools)})

    @functools.cached_property
    def reads_argument_strings(self) -> bool:
        # A template that turns an object into its model's own notation may pass a string of JSON through unchanged.
        has_notation = not self.reply_format.writing.has_json_arguments
        prefers_objects = has_notation and self._writes_arguments({"key": _PROBE}, _PROBE)
        return not prefers_objects and self._writes_arguments(_ARGUMENTS_PROBE, _ARGUMENTS_PROBE)

    @functools.cached_property
    def reads_only_argument_objects(self) -> bool:
        return self._writes_arguments({"key": _PROBE}, _PROBE) and not self._writes_arguments(_PROBE, _PROBE)

    def _writes_arguments(self, arguments: object, probe: str) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return self._writes_probe(_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, probe=probe)

    @functools.cached_property
    def _reads_only_parts(self) -> bool:
        message = {"role": "user", "content": _PROBE}
        return not self._writes_probe(message) and self._writes_probe(_with_parts(message))

    def _writes_probe(self, *messages: Message, probe: str = _PROBE, arguments: JsonObject | None = None) -> bool:
        try:
            return probe in self._render(list(messages), arguments or {})
        except MoEJaxError:
            return False

    def _render(self, messages: list[Message], arguments: Mapping[str, object]) -> str:
        options = {**arguments, "chat_template": self.source, "tokenize": False}
        options |= {"effort_prompts": self._effort_prompts} if self._effort_prompts else {}
        try:
            return self._renderer.apply_chat_template(messages, **options)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise MoEJaxError(f"The model's chat template refused the conversation: {error}") from None


@dataclasses.dataclass(frozen=True)
class Chat:
    """A conversation that is ready for its template: checked, and with users' control tokens escaped."""

    template: Template
    messages: list[Message]
    origins: list[int]  # Each message's index in the given conversation, before any rewrite.
    arguments: JsonObject
    tools: list[JsonObject] | None = None  # As they were given.
    images: Sequence[object] = ()  # As they were given, in the order of `messages`.

    def render(self, messages: list[Message], *, add_generation_prompt: bool) -> str:
        return self.template.render(messages, self.arguments | {"add_generation_prompt": add_generation_prompt})

    def prompt(self) -> str:
        """Render the prompt for the next answer, or for continuing the last one with `continue_final_message`."""
        asks = not self.arguments.get("continue_final_message")
        return self.template.render(self.messages, {"add_generation_prompt": asks} | self.arguments)

    def encode(self, rendered: str) -> Iterator[list[int]]:
        """Yield the rendered text's tokens in pieces. No special token is added: the template writes its own."""
        pieces, locate = self.template.control.encodable([rendered])
        return encode_windows(locate, pieces)


class ChatReader:
    """Checks conversations and prepares them for a model's chat template.

    Args:
        arguments: Default template arguments, which a conversation's own override.
        date: The date that templates use as today, so that work resumed on another day gets the same tokens.
    """

    def __init__(
        self, tokenizer: Tokenizer, arguments: Mapping[str, object] | None = None, date: datetime.date | None = None
    ) -> None:
        self.tokenizer, self.arguments, self.date = tokenizer, dict(arguments or {}), date
        self._templates: dict[str, Template] = {}

    @property
    def used_date(self) -> bool:
        """Whether any template used so far reads the date."""
        return any(template.is_dated for template in self._templates.values())

    def read(
        self,
        name: str,
        conversation: object,
        tools: Tools = None,
        arguments: object = None,
        *,
        untrained: Container[int] | None = None,
    ) -> Chat:
        """Prepare a conversation. `untrained` is given only for training data: the answers that are not targets."""
        messages, images = read_messages(name, conversation)
        if not isinstance(arguments, Mapping | None):
            raise MoEJaxError(f"chat_template_kwargs must be a mapping of names to values, not {arguments!r}.")
        check_depth("chat_template_kwargs", given := self.arguments | dict(arguments or {}))
        tools = read_tools(given.get("tools") if tools is None else tools)
        template = self._template(given.get("chat_template"), tools)
        given = template.merged_arguments(self.arguments, dict(arguments or {}))
        given = {name: value for name, value in given.items() if name not in ("tools", "chat_template")}
        if not isinstance(sanitize := given.pop("sanitize_control_tokens", True), bool):
            raise MoEJaxError(f"sanitize_control_tokens must be true or false, not {sanitize!r}.")
        escape = functools.partial(template.control.escape, trusted=not sanitize)
        # `bos_token` and `eos_token` replace the tokenizer's own, so they are control tokens, and are not escaped.
        own = {name: given.pop(name) for name in ("bos_token", "eos_token") if name in given}
        given = escape(given) | own
        # Training data is what the model writes, which may start inside a think block. A reply's content never does.
        opens_reasoning = functools.cache(lambda: untrained is not None and template.opens_reasoning(given))

        def prepared(index: int, message: Message) -> Message:
            is_reply = message["role"] == "assistant"
            message = _with_arguments(message, as_strings="tool_calls" in message and template.reads_argument_strings)
            message = _with_broken_calls_wrapped(message, template)
            message = _with_reasoning_field(message, template, opens_reasoning) if is_reply else message
            message = escape(message, is_reply=is_reply) | {ORIGIN: index}
            return _with_answer_whole(message, opens_reasoning) if is_reply else message

        template.tool_arguments(tools)  # A checkpoint that lacks its own instructions for tools is refused here.
        draft = Draft(list(map(prepared, range(len(messages)), messages)), escape(tools), template.reply_format)
        answers = (index for index, message in enumerate(messages) if message["role"] == "assistant")
        draft = template.fit(draft, given, () if untrained is None else {i for i in answers if i not in untrained})
        origins = [message.pop(ORIGIN) for message in draft.messages]
        parts = [part for one in draft.messages if isinstance(one["content"], list) for part in one["content"]]
        images = [images[part.pop("index")] for part in parts if "index" in part]
        return Chat(template, draft.messages, origins, template.tool_arguments(draft.tools) | given, tools, images)

    def _template(self, chosen: object, tools: Tools) -> Template:
        """Return the `Template` for `chosen`: Jinja source, the name of one of the model's, or None."""
        renderer = self.tokenizer.require("Chat").renderer
        if not isinstance(chosen, str | None):
            raise MoEJaxError(f"chat_template must be a string, not {chosen!r}.")
        if not renderer.chat_template and not chosen:
            raise MoEJaxError(
                "This model has no chat template. Use generate(), or on the command line --raw or --chat-template."
            )
        try:
            source = renderer.get_chat_template(chosen, tools)
        except ValueError as error:
            raise MoEJaxError(str(error)) from None
        if source not in self._templates:
            self._templates[source] = Template(self.tokenizer, source, self.date)
        return self._templates[source]


def _with_parts(message: Message) -> Message:
    """Spell a message's text as a list of parts, which is the only form that some templates read."""
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_arguments(message: Message, *, as_strings: bool) -> Message:
    """Convert tool calls' arguments to JSON strings, as OpenAI's clients send, or objects, as most templates need."""
    calls = [
        call | {"function": call["function"] | {"arguments": _respelled(call["function"]["arguments"], as_strings)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_broken_calls_wrapped(message: Message, template: Template) -> Message:
    """Put arguments that are not JSON, as those of a call that was cut, in an object if the template needs one."""

    def wrapped(call: JsonObject) -> JsonObject:
        if isinstance(text := call["function"]["arguments"], str) and template.reads_only_argument_objects:
            return call | {"function": call["function"] | {"arguments": {"invalid_json": text}}}
        return call

    return message | {"tool_calls": list(map(wrapped, message["tool_calls"]))} if "tool_calls" in message else message


def _respelled(arguments: object, as_string: bool) -> object:
    with contextlib.suppress(ValueError, TypeError, RecursionError, MoEJaxError):  # A model may have written anything.
        if as_string and not isinstance(arguments, str):
            return json.dumps(arguments, ensure_ascii=False)
        if not as_string and isinstance(arguments, str):
            check_depth("A tool call", parsed := json.loads(arguments))
            return parsed
    return arguments


def _with_reasoning_field(message: Message, template: Template, opens_reasoning: Callable[[], bool]) -> Message:
    """Put an answer's reasoning in `reasoning_content`, if the template would not find it where it is."""
    content, writing = message["content"], template.reply_format.writing
    if "reasoning_content" not in template.source:
        return message
    if given := next((message[field] for field in REASONING_FIELDS if message.get(field)), None):
        return message | {"reasoning_content": given}
    if isinstance(content, str) and not _SPLITS_AT_THINK.search(template.source):
        for begin, end in (("<think>", "</think>"), (writing.reasoning_begin, writing.reasoning_end)):
            reasoning, has_end, answer = content.lstrip().partition(end)
            if has_end and (reasoning.startswith(begin) or opens_reasoning()):
                reasoning = reasoning.removeprefix(begin).strip()
                return message | {"reasoning_content": reasoning, "content": answer.lstrip()}
    return message


def _with_answer_whole(message: Message, opens_reasoning: Callable[[], bool]) -> Message:
    """Escape any `</think>` that an answer only mentions, since templates drop the text before that tag."""
    if not isinstance(content := message["content"], str) or "</think>" not in content:
        return message
    is_apart = any(message.get(field) for field in REASONING_FIELDS)
    is_inline = not is_apart and (content.lstrip().startswith("<think>") or opens_reasoning())
    start = content.index("</think>") + 1 if is_inline else 0
    return message | {"content": content[:start] + content[start:].replace("</think>", f"{ESCAPE}{ord('<')};/think>")}
