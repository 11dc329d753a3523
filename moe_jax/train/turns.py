"""Finding the assistant's turns in a rendered conversation, to train on them.

Templates rewrite earlier turns: they drop thinking, or end the last turn with another token. So the start of a
conversation, rendered alone, need not be the start of the whole. Instead a mark is put in each message that is not the
assistant's. A turn starts where the text after the mark before it stops agreeing with the prompt that asks for the
turn. It ends with the last end-of-turn token before the next mark.
"""

import bisect
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from moe_jax.errors import MoEJaxError
from moe_jax.text.chat import Chat
from moe_jax.text.conversation import REASONING_FIELDS, Message
from moe_jax.text.tokenizer import ESCAPE, Tokenizer, any_of

MAX_CHARACTERS = 2**22  # A conversation is tokenised whole.
MAX_PARTS = 100  # Each repeats the conversation's start, so together they grow with the square of its length.

_MARK = re.compile(f"{ESCAPE}#([0-9]+);")
_FEW_TURNS = 8
_ANSWER = f"{ESCAPE}answer;"


class Turns(NamedTuple):
    """A tokenised conversation, and for each token whether it is a training target."""

    ids: list[int]
    targets: list[bool]
    without_reasoning: list[int]  # The trained messages whose reasoning the template leaves out.


class _Marked(NamedTuple):
    """A rendered conversation, and where its marked messages are."""

    text: str  # Without the marks.
    marks: dict[int, int]  # Each marked message's offset in `text`, by the message's index.


def encode_turns(chat: Chat, tokenizer: Tokenizer, untrained: Container[int] = ()) -> Turns:
    """Tokenise a conversation up to the end of its last answer. Answers not in `untrained` are the targets."""
    turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if not turns:
        raise MoEJaxError("The conversation has no assistant's answer to learn from.")
    whole = _render_marked(chat, range(len(chat.messages)), add_generation_prompt=False)
    if len(whole.text) > MAX_CHARACTERS:
        raise MoEJaxError(f"The conversation is above the limit of {MAX_CHARACTERS:,} characters.")
    if whole.text != chat.render(chat.messages, add_generation_prompt=False):
        raise MoEJaxError("The chat template rewrites what users say, so the assistant's turns cannot be found.")

    eos = {name for name, token in tokenizer.require("Chat").added.items() if token.id in tokenizer.eos_ids}
    closers = any_of(eos | {token for role in (None, "user") if (token := _token_after_answer(chat, role))})
    windows = _windows(chat, turns, whole)
    starts = [_turn_start(chat, windows[index], whole) for index in turns]
    places = sorted([*whole.marks.values(), len(whole.text) + 1])
    pieces, end, without_reasoning = [], 0, list[int]()  # Context and answers, in turn.
    for index, start, following in zip(turns, starts, [*starts[1:], len(whole.text)], strict=True):
        message, start = chat.messages[index], max(start, end)
        limit = min(place for place in (places[bisect.bisect(places, start)], following) if place > start)
        context, closed = whole.text[end:start], list(closers.finditer(whole.text, start, limit))
        end = closed[-1].end() if closed else _open_turn_end(chat, [*windows[index], index], whole, start, limit)
        answer = whole.text[start:end]
        if (reasoning := _reasoning(message)) not in answer and index == turns[-1]:
            answer = _with_reasoning(context, answer, message)
        is_trained = chat.origins[index] not in untrained
        if is_trained and reasoning not in answer:
            without_reasoning.append(index)
        _check_written(message, chat.origins[index], answer)
        if not closed and index == turns[-1]:
            answer += _closer(chat, message, eos, tokenizer)
        pieces += [context, answer] if is_trained else [context + answer, ""]

    pieces, locate = chat.template.control.encodable(pieces)
    ids, ends = locate("".join(pieces))
    edges = _running_lengths(pieces)
    return Turns(ids, [bisect.bisect_left(edges, end) % 2 == 1 for end in ends], without_reasoning)


def encode_parts(chat: Chat, tokenizer: Tokenizer, untrained: Container[int] = ()) -> Iterator[Turns]:
    """As `encode_turns`, but an answer whose reasoning the template drops is trained in a copy that ends with it.

    Each answer is a target in one part alone, where it follows what the model would have read before writing it.
    """
    everything = set(chat.origins)
    for _ in range(MAX_PARTS):
        turns = encode_turns(chat, tokenizer, untrained)
        dropped = turns.without_reasoning
        if not dropped or all(message["role"] != "assistant" for message in chat.messages[dropped[-1] + 1 :]):
            yield turns  # If even the last answer lacks its reasoning, the template has no form for it.
            return
        left, end = {chat.origins[index] for index in dropped}, dropped[-1] + 1
        turns = encode_turns(chat, tokenizer, {index for index in everything if index in left or index in untrained})
        if any(turns.targets):
            yield turns
        chat = dataclasses.replace(chat, messages=chat.messages[:end], origins=chat.origins[:end])
        untrained = everything - left
    raise MoEJaxError(
        "The chat template drops earlier answers' reasoning, so each is trained in its own copy of the conversation. "
        f"This one needs more than the limit of {MAX_PARTS}. Split it, or remove the earlier reasoning."
    )


def _windows(chat: Chat, turns: list[int], whole: _Marked) -> dict[int, Sequence[int]]:
    """Return, for each assistant turn, the messages to render to find the end of the prompt that asks for it.

    Rendering every prefix would take quadratic time. The last question and the last round of tool calls are enough,
    unless the template counts its turns, which is tested on the last turn.
    """
    prefixes: dict[int, Sequence[int]] = {index: range(index) for index in turns}
    if len(turns) <= _FEW_TURNS:
        return prefixes
    windows, question, answer, start = dict(prefixes), None, 0, 0
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant":
            answer = index
            if question is not None:
                windows[index] = [question, *range(start, index)]
        elif index in whole.marks and message["role"] == "user":
            question, start = index, index + 1
        elif index in whole.marks:
            start = max(start, answer)
    with contextlib.suppress(MoEJaxError):
        if _turn_start(chat, windows[turns[-1]], whole) == _turn_start(chat, prefixes[turns[-1]], whole):
            return windows
    return prefixes


def _render_marked(chat: Chat, indexes: Sequence[int], *, add_generation_prompt: bool) -> _Marked:
    marked = [_with_mark(chat.messages[index], index) for index in indexes]
    parts = _MARK.split(chat.render(marked, add_generation_prompt=add_generation_prompt))
    return _Marked("".join(parts[::2]), dict(zip(map(int, parts[1::2]), _running_lengths(parts[::2]), strict=False)))


def _running_lengths(texts: list[str]) -> list[int]:
    return list(itertools.accumulate(map(len, texts)))


def _with_mark(message: Message, index: int) -> Message:
    """Put a mark before a message's last word, since templates strip spaces and look at how a message ends."""
    content = message.get("content")
    if message["role"] == "assistant" or not content or content.isspace():
        return message
    place = len(content.rstrip()) - len(content.rsplit(maxsplit=1)[-1])
    return message | {"content": f"{content[:place]}{ESCAPE}#{index};{content[place:]}"}


def _turn_start(chat: Chat, before: Sequence[int], whole: _Marked) -> int:
    if not before:  # No template takes an empty conversation.
        alone = chat.render([{"role": "assistant", "content": _ANSWER}], add_generation_prompt=False)
        return _agreement(chat, whole, _Marked(alone.partition(_ANSWER)[0], {}))
    return _agreement(chat, whole, _render_marked(chat, before, add_generation_prompt=True))


def _agreement(chat: Chat, whole: _Marked, part: _Marked) -> int:
    """Return where `whole` stops agreeing with `part`, from their last shared mark. Tags are compared whole."""
    shared = part.marks.keys() & whole.marks.keys()
    last = max(shared, key=part.marks.__getitem__, default=-1)
    place, units = whole.marks.get(last, 0), f"(?s){chat.template.control.pattern.pattern}|<[^<>\\s]*>|."
    for unit in re.compile(units).finditer(part.text, part.marks.get(last, 0)):
        if not whole.text.startswith(unit[0], place):
            break
        place += len(unit[0])
    return place


def _open_turn_end(chat: Chat, window: Sequence[int], whole: _Marked, start: int, limit: int) -> int:
    """Return the end of a turn that no token closes. The turn is the last message of `window`."""
    end = _agreement(chat, whole, _render_marked(chat, window, add_generation_prompt=False))
    content = (chat.messages[window[-1]].get("content") or "").rpartition("</think>")[2].strip()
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
    """Return the token to end a last turn that the template leaves open. In GLM it is the next speaker's token."""
    token = _token_after_answer(chat, "tool" if message.get("tool_calls") else "user")
    return token if token in eos else tokenizer.decode(tokenizer.document_end, skip_special_tokens=False)


def _reasoning(message: Message) -> str:
    inline = (message.get("content") or "").rpartition("</think>")[0].rpartition("<think>")[2]
    given = (message.get(field) for field in REASONING_FIELDS)
    return next((text for text in given if text and isinstance(text, str)), inline).strip()


def _with_reasoning(context: str, answer: str, message: Message) -> str:
    """Put back the reasoning that a template drops even from the last answer, as Kimi's and DeepSeek-R1's do."""
    before, tag, after = answer.partition("</think>")
    if tag:
        return before + _reasoning(message) + tag + after if (context + before).endswith("<think>") else answer
    thought, tag, _ = (message.get("content") or "").rpartition("</think>")
    return answer if context.rstrip().endswith("</think>") else thought + tag + answer


def _check_written(message: Message, index: int, answer: str) -> None:
    """Raise if the template drops an answer or a tool call, which would teach the model to say nothing."""
    for call in message.get("tool_calls", ()):
        if (name := call["function"]["name"]) not in answer and str(call.get("id")) not in answer:
            raise MoEJaxError(f"The chat template leaves message {index}'s call to {name!r} out of its turn.")
    if not answer and message.get("content"):
        raise MoEJaxError(f"The chat template leaves out message {index}, which is an answer.")
