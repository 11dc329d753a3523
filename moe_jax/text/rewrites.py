"""Rewriting a conversation so that a template which assumes one shape of chat still writes all of it.

Published templates pass over what they do not expect: a second system message, a second call, the text before a call.
Whether a template writes all of a conversation is found by rendering it with a probe in place of each text. What helps
is found by trying the rewrites on the small conversations in `_SHAPES`, once for each template.
"""

import hashlib
import itertools
import json
import re
import uuid
from collections.abc import Callable, Collection, Container
from typing import NamedTuple

from moe_jax.errors import MoEJaxError
from moe_jax.text.conversation import REASONING_FIELDS, Message, function_of, without_nulls
from moe_jax.text.reply_formats import ReplyFormat
from moe_jax.text.schemas import JsonObject, member

ORIGIN = "\0origin"  # A key of each message here: its index before any rewrite.
_INSTRUCTS = ("system", "developer")
_PROBE = re.compile("probe([0-9]+)x", re.IGNORECASE)
_TOOLS_PROMPT = "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}"


class Draft(NamedTuple):
    """A conversation that is being rewritten for a chat template. It is unrelated to speculative drafts."""

    messages: list[Message]
    tools: list[JsonObject] | None
    format: ReplyFormat

    def each(self, change: Callable[[Message], Message]) -> "Draft":
        return self._replace(messages=[change(message) for message in self.messages])

    def rewritten(self, rewrites: Collection["Rewrite"]) -> "Draft":
        draft = self
        for rewrite in (rewrite for rewrite in _IN_ORDER if rewrite in rewrites):
            draft = rewrite(draft)
        return draft


type Rewrite = Callable[[Draft], Draft]
type _Content = str | list[JsonObject]  # A list of parts if the message has an image.


def _joined(contents: list[_Content], between: str = "\n\n") -> _Content:
    """Join messages' contents. The result is a list of parts only if one of them is."""
    contents = [content for content in contents if content]
    if len(texts := [content for content in contents if isinstance(content, str)]) == len(contents):
        return between.join(texts)
    spaced = [piece for content in contents for piece in (between, content)][1:]
    return [part for one in spaced for part in ([{"type": "text", "text": one}] if isinstance(one, str) else one)]


def _merged(messages: list[Message]) -> Message:
    return messages[0] | {"content": _joined([message["content"] for message in messages])}


def _less(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _developer_as_system(draft: Draft) -> Draft:
    return draft.each(lambda message: message | {"role": "system"} if message["role"] == "developer" else message)


def _tools_in_full(draft: Draft) -> Draft:
    def in_full(tool: JsonObject) -> JsonObject:
        function = without_nulls(function_of(tool))
        absent = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return {"type": "function", "function": function | _less(absent, *function)}

    return draft._replace(tools=draft.tools and list(map(in_full, draft.tools)))


def _tools_in_system(draft: Draft) -> Draft:
    if not draft.tools:
        return draft
    listed = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in draft.tools)
    example = draft.format.write_calls([{"name": "NAME", "arguments": {"KEY": "VALUE"}}])
    messages = [{"role": "system", "content": _TOOLS_PROMPT.format(tools=listed, example=example), ORIGIN: 0}]
    if draft.messages[0]["role"] in _INSTRUCTS:
        return draft._replace(messages=[_merged([draft.messages[0], *messages]), *draft.messages[1:]], tools=None)
    return draft._replace(messages=messages + draft.messages, tools=None)


def _one_system(draft: Draft) -> Draft:
    instructions = [message for message in draft.messages if message["role"] in _INSTRUCTS]
    others = [message for message in draft.messages if message["role"] not in _INSTRUCTS]
    return draft._replace(messages=[_merged(instructions), *others]) if instructions else draft


def _system_as_user(draft: Draft) -> Draft:
    return draft.each(lambda message: message | {"role": "user"} if message["role"] in _INSTRUCTS else message)


def _with_ids(draft: Draft, make: Callable[[str, int], str]) -> Draft:
    """Give each call the id `make(name, number)`, and each result the new id of its call."""
    numbers, renamed, waiting = itertools.count(), dict[str, str](), iter(list[str]())

    def change(message: Message) -> Message:
        nonlocal waiting
        if message["role"] == "tool":
            by_place = next(waiting, make(str(message.get("name")), 0))
            return message | {"tool_call_id": renamed.get(str(message.get("tool_call_id")), by_place)}
        if not (old := message.get("tool_calls")):
            return message
        calls = [call | {"id": make(call["function"]["name"], next(numbers))} for call in old]
        renamed.update({str(was["id"]): now["id"] for was, now in zip(old, calls, strict=True) if "id" in was})
        waiting = (call["id"] for call in calls)
        return message | {"tool_calls": calls}

    return draft.each(change)


def _named_ids(draft: Draft) -> Draft:
    """Put the function's name in each call's id, since Kimi's template writes only the id."""
    return _with_ids(draft, lambda name, number: f"functions.{name}:{number}")


def _short_ids(draft: Draft) -> Draft:
    """Give each call an id of 9 letters and digits, the only kind that Mistral's template takes."""
    return _with_ids(draft, lambda name, number: hashlib.sha256(b"%d" % number).hexdigest()[:9])


def _preambles_apart(draft: Draft, before: int | None = None) -> Draft:
    """Move the text that comes with tool calls (a preamble) into an assistant message of its own."""
    messages = []
    for index, message in enumerate(draft.messages):
        if message["content"] and "tool_calls" in message and (before is None or index < before):
            messages += [_less(message, "tool_calls"), _less(message, *REASONING_FIELDS) | {"content": ""}]
        else:
            messages.append(message)
    return draft._replace(messages=messages)


def _earlier_preambles_apart(draft: Draft) -> Draft:
    """Split off preambles before the last answer. gpt-oss's template takes them for reasoning, and drops them."""
    answers = [i for i, one in enumerate(draft.messages) if one["role"] == "assistant" and "tool_calls" not in one]
    return _preambles_apart(draft, max(answers, default=0))


def _preambles_in_reasoning(draft: Draft) -> Draft:
    """Append a preamble to the reasoning, under its channel's header: gpt-oss's template has one place for both."""
    writing = draft.format.writing
    between = writing.reasoning_end + writing.preamble_begin if writing.preamble_begin else "\n\n"

    def change(message: Message) -> Message:
        reasoning = next((message[field] for field in REASONING_FIELDS if message.get(field)), None)
        if not (isinstance(reasoning, str) and message["content"] and "tool_calls" in message):
            return message
        both = _joined([reasoning, message["content"]], between)
        return _less(message, *REASONING_FIELDS) | {"content": "", "reasoning_content": both}

    return draft.each(change)


def _one_call_each(draft: Draft) -> Draft:
    """Split parallel tool calls into one message each, followed by its result. Results are already in order."""
    messages, waiting = [], draft.messages[::-1]
    while waiting:
        if len(calls := (message := waiting.pop()).get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        ids = {str(call["id"]) for call in calls if "id" in call}
        for call in calls:
            messages.append(message | {"tool_calls": [call]})
            message = {"role": message["role"], "content": "", ORIGIN: message[ORIGIN]}
            answers = str(waiting[-1].get("tool_call_id")) if waiting and waiting[-1]["role"] == "tool" else None
            if answers is not None and (answers == str(call.get("id")) or answers not in ids):
                messages.append(waiting.pop())
    return draft._replace(messages=messages)


def _calls_in_content(draft: Draft) -> Draft:
    def change(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        written = draft.format.write_calls([call["function"] for call in message["tool_calls"]])
        return _less(message, "tool_calls") | {"content": _joined([message["content"], written], "")}

    return draft.each(change)


def _results_as_user(draft: Draft) -> Draft:
    def change(message: Message) -> Message:
        content = _joined(["<tool_response>", message["content"], "</tool_response>"], "\n")
        return {"role": "user", "content": content, ORIGIN: message[ORIGIN]} if message["role"] == "tool" else message

    return draft.each(change)


def _users_joined(draft: Draft) -> Draft:
    runs = [(is_user, list(run)) for is_user, run in itertools.groupby(draft.messages, lambda m: m["role"] == "user")]
    return draft._replace(messages=[one for is_user, run in runs for one in ([_merged(run)] if is_user else run)])


_IN_ORDER = (
    *(_developer_as_system, _tools_in_full, _tools_in_system, _one_system, _system_as_user, _named_ids, _short_ids),
    *(_preambles_apart, _earlier_preambles_apart, _preambles_in_reasoning, _one_call_each, _calls_in_content),
    *(_results_as_user, _users_joined),
)
_AS_TEXT: list[tuple[Rewrite, ...]] = [(_calls_in_content,), (_calls_in_content, _results_as_user)]
# Conversations, and for each the rewrites to try, the mildest first. Besides the roles there are `tools`, which offers
# one; `call` and `calls`; `preamble`, a call with text; and `reasoned`, which has reasoning too.
_SHAPES: dict[str, list[tuple[Rewrite, ...]]] = {
    "user user": [(_users_joined,)],
    "system user assistant": [(_system_as_user, _users_joined)],
    "developer user": [(_developer_as_system,)],
    "system system user assistant system user": [(_one_system,)],
    "developer developer user assistant developer user": [(_developer_as_system,), (_one_system,)],
    "tools user": [(_tools_in_full,), (_tools_in_system,)],
    "tools user call": [(_named_ids,), (_short_ids,), *_AS_TEXT],
    "tools user call tool": [(_results_as_user,), *_AS_TEXT],
    "tools user calls tool tool": [(_one_call_each,), *_AS_TEXT],
    "tools user call tool call tool assistant user": _AS_TEXT,
    "tools user preamble tool": [(_preambles_apart,), *_AS_TEXT],
    "tools user preamble tool assistant user": [(_earlier_preambles_apart,), *_AS_TEXT],
    "tools user call tool preamble tool": _AS_TEXT,
    "tools user reasoned tool": [(_preambles_in_reasoning,)],
}


def _example(shape: str, format: ReplyFormat) -> Draft:
    messages: list[Message] = []
    for word in shape.removeprefix("tools ").split():
        message: Message = {"role": word, "content": "a", ORIGIN: 0}
        if word in ("call", "calls", "preamble", "reasoned"):
            function, places = {"name": "f", "arguments": {"k": "v"}}, range(2 if word == "calls" else 1)
            calls = [{"id": f"call_{len(messages) + i}", "type": "function", "function": function} for i in places]
            message |= {"role": "assistant", "content": "" if word in ("call", "calls") else "a", "tool_calls": calls}
            message |= {"reasoning_content": "r"} if word == "reasoned" else {}
        messages.append(message | ({"tool_call_id": f"call_{len(messages) - 1}"} if word == "tool" else {}))
    tools = [{"type": "function", "function": {"name": "f"}}] if shape.startswith("tools ") else None
    return Draft(messages, tools, format)


def needed_rewrites(format: ReplyFormat, render: Callable[[Draft], str]) -> frozenset[Rewrite]:
    """Return the mildest rewrites with which a template writes all of each conversation in `_SHAPES`."""
    needed = frozenset[Rewrite]()
    for shape, options in _SHAPES.items():
        example = _example(shape, format)
        attempts = (needed.union(option) for option in [(), *options])
        needed = next((one for one in attempts if not first_loss(example, one, render)), needed)
    return needed


def with_names(
    draft: Draft, rewrites: Collection[Rewrite], render: Callable[[Draft], str], exempt: Container[int]
) -> Draft:
    """Move each `name` that the template would drop into its message's content. A result's only repeats its call's."""
    named = {m[ORIGIN] for m in draft.messages if m.get("name") and m["role"] != "tool" and m[ORIGIN] not in exempt}
    if not named:
        return draft
    probe = uuid.uuid4().hex  # The messages keep their text, which must not pass for a name.
    probed = draft.each(lambda m: m | {"name": f"{probe}{m[ORIGIN]}x"} if m[ORIGIN] in named else m)
    dropped = named - set(map(int, re.findall(f"(?i){probe}([0-9]+)x", render(probed.rewritten(rewrites)))))

    def change(message: Message) -> Message:
        if message[ORIGIN] not in dropped:
            return message
        content, label = message["content"], f"{message['name']}:"
        if message["role"] == "assistant" and isinstance(content, str):  # Templates drop what precedes `</think>`.
            thought, tag, answer = content.rpartition("</think>")
            return _less(message, "name") | {"content": thought + tag + (f"{label} {answer}" if answer else label)}
        return _less(message, "name") | {"content": _joined([label, content], " ")}

    return draft.each(change)


def first_loss(
    draft: Draft, rewrites: Collection[Rewrite], render: Callable[[Draft], str], unwritten: Collection[str] = ()
) -> str | None:
    """Describe the first thing that the template would drop or refuse, or return None. `unwritten` roles may drop."""
    subjects: list[str] = []
    spare_numbers = itertools.count(10**9)

    def probe(subject: str) -> str:
        subjects.append(subject)
        return f"probe{len(subjects) - 1}x"

    def probed_call(call: JsonObject, index: int) -> JsonObject:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        subject = f"message {index}'s call to {name!r}"
        function = {"name": probe(subject)}
        of_call = f"an argument of {subject}"
        given = {key: probe(of_call) for key in arguments} if isinstance(arguments, dict) else probe(of_call)
        renamed = str(call.get("id")).replace(f"functions.{name}:", f"functions.{function['name']}:")
        return call | {"function": function | {"arguments": given}} | ({"id": renamed} if "id" in call else {})

    def probed(message: Message) -> Message:
        role, index, content = message["role"], message[ORIGIN], message["content"]
        if role in unwritten:
            return message
        subject = f"message {index}, whose role is {role!r}"
        if isinstance(content, list):
            content = [part | {"text": probe(subject)} if "text" in part else part for part in content]
        elif content.strip():
            content = probe(subject)
        elif role == "tool":  # An empty result may be dropped. Its probe only shows where it is written.
            content = f"probe{next(spare_numbers)}x"
        calls = [probed_call(call, index) for call in message.get("tool_calls", ())]
        return message | {"content": content} | ({"tool_calls": calls} if calls else {})

    def probed_tool(tool: JsonObject) -> JsonObject:
        """A template has a place for a tool if it writes its name or its parameters."""
        name = probe(f"the tool {function_of(tool).get('name')!r}")
        function = {**function_of(tool), "name": name}
        if parameters := member(function, "parameters", dict):
            properties = member(parameters, "properties", dict) | {name: {"type": "string", "description": ""}}
            function["parameters"] = parameters | {"properties": properties}
        return function if function_of(tool) is tool else tool | {"function": function}

    filled = _tools_in_full(draft) if _tools_in_full in rewrites else draft
    skeleton = draft.each(probed)._replace(tools=filled.tools and list(map(probed_tool, filled.tools)))
    try:
        rendered = render(skeleton.rewritten(rewrites))
    except MoEJaxError as error:
        return str(error)
    places = {f"probe{found[1]}x": found.start() for found in reversed(list(_PROBE.finditer(rendered)))}
    lost = [subject for number, subject in enumerate(subjects) if f"probe{number}x" not in places]
    # Gemma's template writes the text that comes with calls after their results, as an answer that ends the turn.
    for message, result in itertools.pairwise(skeleton.messages):
        own, theirs = (places.get(str(one["content"]), 0) for one in (message, result))
        if "tool_calls" in message and result["role"] == "tool" and own > theirs > 0:
            lost.append(f"message {message[ORIGIN]}'s text before the results of its calls")
    return next((f"The chat template has no place for {subject}." for subject in lost), None)
