"""Finding the assistant's turns in a rendered conversation, to train on them.

Templates rewrite earlier turns: they drop thinking, or end the last turn with another token. So the start of a
conversation, rendered alone, need not be the start of the whole. Instead a mark is put in each message that is not the
assistant's. A turn starts where the text after the mark before it stops agreeing with the prompt that asks for the
turn. It ends with the last end-of-turn token before the next mark.
"""

import bisect
import itertools
import re
from collections.abc import Container
from typing import NamedTuple

from moe_jax.errors import MoEJaxError
from moe_jax.text.chat import Chat
from moe_jax.text.control import ESCAPE, any_of
from moe_jax.text.conversation import Message
from moe_jax.text.tokenizer import Tokenizer

MAX_CHARACTERS = 2**22  # A conversation is tokenised whole.

_MARK = re.compile(f"{ESCAPE}#([0-9]+);")
_ANSWER = f"{ESCAPE}answer;"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Turns(NamedTuple):
    ids: list[int]
    targets: list[bool]
    without_reasoning: int  # Turns whose reasoning the template leaves out.


class _Marked(NamedTuple):
    text: str  # Without the marks.
    marks: dict[int, int]  # Where each marked message is in it.


def encode_turns(chat: Chat, tokenizer: Tokenizer, untrained: Container[int] = ()) -> Turns:
    """The conversation's tokens, up to the one that ends its last answer. No message in `untrained` is a target."""
    turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if not turns:
        raise MoEJaxError("The conversation has no assistant's answer to learn from.")
    whole = _render_marked(chat, len(chat.messages), add_generation_prompt=False)
    if len(whole.text) > MAX_CHARACTERS:
        raise MoEJaxError(f"The conversation is above the limit of {MAX_CHARACTERS:,} characters.")
    if whole.text != chat.render(chat.messages, add_generation_prompt=False):
        raise MoEJaxError("The chat template rewrites what users say, so the assistant's turns cannot be found.")

    eos = {name for name, token in tokenizer.require("Chat").added.items() if token.id in tokenizer.eos_ids}
    closers = any_of(eos | {token for role in (None, "user") if (token := _token_after_answer(chat, role))})
    starts = [_turn_start(chat, index, whole) for index in turns]
    pieces, end, without_reasoning = [], 0, 0  # Context and answers, in turn.
    for index, start, following in zip(turns, starts, [*starts[1:], len(whole.text)], strict=True):
        message, start = chat.messages[index], max(start, end)
        limit = min(place for place in (*whole.marks.values(), following, len(whole.text) + 1) if place > start)
        context, closed = whole.text[end:start], list(closers.finditer(whole.text, start, limit))
        end = closed[-1].end() if closed else _open_turn_end(chat, index, whole, start, limit)
        answer = whole.text[start:end]
        if (reasoning := _reasoning(message)) not in answer and index == turns[-1]:
            answer = _with_reasoning(context, answer, message)
        without_reasoning += index not in untrained and reasoning not in answer
        _check_written(message, index, answer)
        if not closed and index == turns[-1]:
            answer += _closer(chat, message, eos, tokenizer)
        pieces += [context, answer] if index not in untrained else [context + answer, ""]

    pieces, locate = chat.template.control.encodable(pieces)
    ids, ends = locate("".join(pieces))
    edges = _running_lengths(pieces)
    return Turns(ids, [bisect.bisect_left(edges, end) % 2 == 1 for end in ends], without_reasoning)


def _render_marked(chat: Chat, count: int, *, add_generation_prompt: bool) -> _Marked:
    marked = [_with_mark(message, index) for index, message in enumerate(chat.messages[:count])]
    parts = _MARK.split(chat.render(marked, add_generation_prompt=add_generation_prompt))
    return _Marked("".join(parts[::2]), dict(zip(map(int, parts[1::2]), _running_lengths(parts[::2]), strict=False)))


def _running_lengths(texts: list[str]) -> list[int]:
    return list(itertools.accumulate(map(len, texts)))


def _with_mark(message: Message, index: int) -> Message:
    """It goes before the last word, since templates strip spaces and look at how a message ends."""
    content = message.get("content")
    if message["role"] == "assistant" or not content or content.isspace():
        return message
    place = len(content.rstrip()) - len(content.rsplit(maxsplit=1)[-1])
    return message | {"content": f"{content[:place]}{ESCAPE}#{index};{content[place:]}"}


def _turn_start(chat: Chat, index: int, whole: _Marked) -> int:
    if index == 0:  # No template takes an empty conversation.
        alone = chat.render([{"role": "assistant", "content": _ANSWER}], add_generation_prompt=False)
        return _agreement(chat, whole, _Marked(alone.partition(_ANSWER)[0], {}))
    return _agreement(chat, whole, _render_marked(chat, index, add_generation_prompt=True))


def _agreement(chat: Chat, whole: _Marked, part: _Marked) -> int:
    """How far `whole` agrees with `part`, from the last mark that both have. A tag agrees wholly or not at all."""
    shared = part.marks.keys() & whole.marks.keys()
    last = max(shared, key=part.marks.__getitem__, default=-1)
    place, units = whole.marks.get(last, 0), f"(?s){chat.template.control.pattern.pattern}|<[^<>\\s]*>|."
    for unit in re.compile(units).finditer(part.text, part.marks.get(last, 0)):
        if not whole.text.startswith(unit[0], place):
            break
        place += len(unit[0])
    return place


def _open_turn_end(chat: Chat, index: int, whole: _Marked, start: int, limit: int) -> int:
    """For a turn that no token ends."""
    end = _agreement(chat, whole, _render_marked(chat, index + 1, add_generation_prompt=False))
    content = (chat.messages[index].get("content") or "").rpartition("</think>")[2].strip()
    found = whole.text.find(content, start, limit)
    return min(max(end, found + len(content) if found >= 0 else start), limit)


def _token_after_answer(chat: Chat, role: str | None) -> str | None:
    """The control token that follows an answer when `role` speaks next, or when nobody does."""
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANSWER}]
    try:
        text = chat.render(messages + ([{"role": role, "content": "b"}] if role else []), add_generation_prompt=False)
    except MoEJaxError:
        return None
    found = chat.template.control.pattern.match(text.partition(_ANSWER)[2].lstrip())
    return found[0] if found else None


def _closer(chat: Chat, message: Message, eos: set[str], tokenizer: Tokenizer) -> str:
    """For a template that leaves the last turn open. GLM's answers end with the next speaker's token."""
    token = _token_after_answer(chat, "tool" if message.get("tool_calls") else "user")
    return token if token in eos else tokenizer.decode(tokenizer.document_end, skip_special_tokens=False)


def _reasoning(message: Message) -> str:
    inline = (message.get("content") or "").rpartition("</think>")[0].rpartition("<think>")[2]
    given = (message.get(field) for field in _REASONING_FIELDS)
    return next((text for text in given if text and isinstance(text, str)), inline).strip()


def _with_reasoning(context: str, answer: str, message: Message) -> str:
    """Some templates take even the last answer to be history. Kimi's empties its think block, and R1's removes it."""
    before, tag, after = answer.partition("</think>")
    if tag:
        return before + _reasoning(message) + tag + after if (context + before).endswith("<think>") else answer
    thought, tag, _ = (message.get("content") or "").rpartition("</think>")
    return answer if context.rstrip().endswith("</think>") else thought + tag + answer


def _check_written(message: Message, index: int, answer: str) -> None:
    """A template with no form for part of an answer would otherwise teach the model to say nothing."""
    calls = message.get("tool_calls") or []
    for call in calls if isinstance(calls, list) else []:
        match call:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                if name not in answer and str(call.get("id")) not in answer:
                    raise MoEJaxError(
                        f"The chat template leaves out message {index}'s call to {name!r}. Write the call in its "
                        "content, or give another template."
                    )
    if not answer and message.get("content"):
        raise MoEJaxError(f"The chat template leaves out message {index}, which is an answer.")
