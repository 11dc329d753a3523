"""TRL's rows for learning from preferences and rewards: a chosen and a rejected answer, or a prompt alone."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

from moe_jax.corpus.layouts import DataRow, RowConversation, conversation_of, is_messages
from moe_jax.errors import MoEJaxError
from moe_jax.text.conversation import Message, plain_role

ANSWERS = ("chosen", "rejected")


class PlainPair(NamedTuple):
    """A prompt and two answers that are joined with no chat template. All three are strings, or all token ids."""

    prompt: Any
    chosen: Any
    rejected: Any


def read_pair(row: DataRow, *, raw: bool = False) -> PlainPair | list[RowConversation]:
    """A preference row. As conversations, it is the prompt with the chosen answer, and the prompt with the rejected.

    With no `prompt`, the start that the two answers share is the prompt.
    """
    _require(row, ANSWERS, "A preference pair needs 'chosen' and 'rejected', and may have a 'prompt'.")
    prompt = None if row.get("prompt") is None else _value(row, "prompt")
    chosen, rejected = (_value(row, key) for key in ANSWERS)
    kinds = {_kind(value) for value in (prompt, chosen, rejected) if value is not None}
    if _kind(chosen) != _kind(rejected) or ("token ids" in kinds and len(kinds) > 1):
        given = ", ".join(f"{key!r} is {_kind(_value(row, key))}" for key in ("prompt", *ANSWERS) if row.get(key))
        raise MoEJaxError(f"The row mixes its forms: {given}. Write them all in one.")
    if "messages" in kinds and raw:
        raise MoEJaxError("A row of messages needs the chat template. Leave out --raw.")
    if "messages" in kinds or (kinds == {"text"} and prompt is not None and not raw):
        return _conversations(row, prompt, _as_messages(chosen, "assistant"), _as_messages(rejected, "assistant"))
    if prompt is not None:
        return PlainPair(prompt, chosen, rejected)
    if not (start := _shared_start(chosen, rejected)):
        raise _no_prompt(row)
    start -= chosen[:start][-1:] == " "  # A space is a part of the next word's token.
    return PlainPair(chosen[:start], chosen[start:], rejected[start:])


def read_prompt(row: DataRow, *, raw: bool = False) -> tuple[Any, RowConversation | None]:
    """A row's `prompt`, and its conversation if it goes through the chat template."""
    _require(row, ["prompt"], "It needs a 'prompt'.")
    kind = _kind(prompt := _value(row, "prompt"))
    if kind == "messages" and raw:
        raise MoEJaxError("A row of messages needs the chat template. Leave out --raw.")
    if kind == "token ids" or raw:
        return prompt, None
    messages = _as_messages(prompt, "user")
    if _role(messages[-1]) == "assistant":
        raise MoEJaxError("'prompt' ends with an answer. Move that to a column of its own, for the reward functions.")
    return prompt, conversation_of("'prompt'", messages, row)


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest start that two sequences share."""
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _shared_start(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """The length of an implicit prompt, which leaves something of each answer."""
    return shared_length(chosen[:-1], rejected[:-1])


def _conversations(row: DataRow, prompt: Any, chosen: list[Message], rejected: list[Message]) -> list[RowConversation]:
    asked = [] if prompt is None else _as_messages(prompt, "user")
    # Data sets such as UltraFeedback have a prompt, and repeat it at the start of each answer.
    is_repeated = _role(chosen[0]) in ("system", "user") if isinstance(prompt, str) else chosen[: len(asked)] == asked
    if is_repeated:
        start = _shared_start(chosen, rejected)
        asked, chosen, rejected = chosen[:start], chosen[start:], rejected[start:]
        if not asked or "user" in (_role(chosen[0]), _role(rejected[0])):
            raise _no_prompt(row)
    conversations = []
    for key, answer in zip(ANSWERS, (chosen, rejected), strict=True):
        if "assistant" not in map(_role, answer):
            raise MoEJaxError(f"{key!r} has no assistant's answer to learn from.")
        conversations.append(conversation_of(repr(key), asked + answer, row, len(asked)))
    return conversations


def _no_prompt(row: DataRow) -> MoEJaxError:
    return MoEJaxError(
        "'chosen' and 'rejected' must start with the same prompt, or the row needs a 'prompt'. Its keys are: "
        f"{_keys(row)}."
    )


def _require(row: DataRow, keys: Sequence[str], advice: str) -> None:
    if missing := [key for key in keys if row.get(key) is None]:
        raise MoEJaxError(f"The row has no {missing[0]!r}. Its keys are: {_keys(row)}. {advice}")


def _keys(row: DataRow) -> str:
    return ", ".join(repr(key) for key, value in row.items() if value is not None) or "none"


def _value(row: DataRow, key: str) -> Any:
    """A string, a list of token ids, or a list of messages, which a table may hold as a string of JSON."""
    value = row[key]
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            if value.lstrip().startswith("[") and (parsed := json.loads(value)) and is_messages(parsed):
                return parsed
        if key == "prompt" and not value.strip():
            raise MoEJaxError("'prompt' is empty.")
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and value:
        if is_messages(value):
            return value
        if all(isinstance(id, Integral) and not isinstance(id, bool) for id in value):
            return list(map(int, value))
    raise MoEJaxError(f"{key!r} must be a string, messages with 'role' and 'content', or token ids, not {value!r}.")


def _kind(value: Any) -> str:
    return "text" if isinstance(value, str) else "messages" if is_messages(value) else "token ids"


def _as_messages(value: Any, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _role(message: Message) -> str:
    return plain_role(message["role"])
