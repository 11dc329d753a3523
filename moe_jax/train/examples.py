"""Preference pairs and prompts as tokens, and as a step's batch. They are not packed: each sequence has its own row."""

import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from moe_jax.corpus.layouts import DataRow, RowConversation
from moe_jax.corpus.preferences import ANSWERS, PlainPair, read_pair, read_prompt, shared_length
from moe_jax.errors import MoEJaxError, check_at_most
from moe_jax.files import blaming
from moe_jax.models.config import ModelConfig
from moe_jax.text.chat import Chat, ChatReader
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.train.objective import TrainBatch
from moe_jax.train.turns import MAX_CHARACTERS, encode_turns

_LEAST_LENGTH = 32


class Answered(NamedTuple):
    """A prompt's tokens and then an answer's, and for each token whether it is a target."""

    ids: list[int]
    targets: list[bool]

    @classmethod
    def of(cls, prompt: list[int], answer: list[int]) -> Self:
        return cls(prompt + answer, [False] * len(prompt) + [True] * len(answer))


class Pair(NamedTuple):
    """A prompt with its chosen answer, and with its rejected one."""

    chosen: Answered
    rejected: Answered

    @property
    def length(self) -> int:
        return max(len(one.ids) for one in self)

    def starts_within(self, length: int) -> bool:
        """Whether both answers have a target among the first `length` tokens."""
        return all(any(one.targets[1:length]) for one in self)


class Question(NamedTuple):
    """A prompt to sample answers to.

    Attributes:
        prompt: As the row has it.
        columns: The row's other keys, for the reward functions.
        place: Where the row is, for error messages.
    """

    ids: list[int]
    prompt: Any
    columns: DataRow
    place: str


class Encoder:
    """Checks and tokenises rows for one model.

    Args:
        max_length: The length of a batch's rows. With None, a batch has the least power of two that holds it.
        raw: Join strings as they are, with no chat template.
    """

    def __init__(
        self,
        folder: Path | None,
        model: ModelConfig,
        max_length: int | None,
        raw: bool,
        template_arguments: Mapping[str, Any] | None,
        date: datetime.date | None = None,
    ) -> None:
        if max_length is not None:
            check_at_most("max_length", max_length, model.max_positions, minimum=2)
        if not isinstance(template_arguments, Mapping | None):
            raise MoEJaxError(f"chat_template_kwargs must be a mapping of names to values, not {template_arguments!r}.")
        self.tokenizer, self.max_length = Tokenizer(folder), max_length
        self._chat, self._model, self._raw = ChatReader(self.tokenizer, template_arguments, date), model, raw

    def pair(self, row: DataRow) -> Pair:
        found = read_pair(row, raw=self._raw)
        pair = self._plain_pair(found) if isinstance(found, PlainPair) else Pair(*map(self._answered, found))
        for key, one in zip(ANSWERS, pair, strict=True):
            if not any(one.targets[1:]):
                raise MoEJaxError(f"{key!r} has no token to predict.")
            self._check_ids(one.ids)
        if self.max_length is None and pair.length > (context := self._model.max_positions):
            raise MoEJaxError(
                f"It has {pair.length:,} tokens, and the model's context is {context:,}. Shorten it, or give --seq-len "
                "(max_length) to train only its start."
            )
        return pair

    def question(self, row: DataRow, place: str, max_completion_length: int) -> Question:
        prompt, conversation = read_prompt(row, raw=self._raw)
        if conversation is not None:
            chat = self._read(conversation, untrained=None)
            ids = [id for piece in chat.encode(_within_limit(chat.prompt())) for id in piece]
        elif isinstance(prompt, str):
            ids, start = self.tokenizer.encode(_within_limit(prompt)), self.tokenizer.encode("")
            if ids[: 2 * len(start)] == 2 * start:  # A prompt that is already formatted has its own start token.
                ids = ids[len(start) :]
        else:
            ids = prompt
        self._check_ids(ids)
        if len(ids) + max_completion_length > (limit := self.max_length or self._model.max_positions):
            name = "--seq-len (max_length)" if self.max_length else "the model's context"
            raise MoEJaxError(
                f"Its prompt has {len(ids):,} tokens, and with a max_completion_length of {max_completion_length:,} "
                f"that is more than {name}, which is {limit:,}. Shorten one of the two."
            )
        return Question(ids, prompt, {key: value for key, value in row.items() if key != "prompt"}, place)

    def batch(self, sequences: Sequence[Answered]) -> TrainBatch:
        """A row for each sequence, cut or padded at its end. A sequence of no tokens gives a row of padding."""
        longest = max(_LEAST_LENGTH, *(len(one.ids) for one in sequences))
        length = self.max_length or min(1 << (longest - 1).bit_length(), self._model.max_positions)
        ids, targets = np.zeros((len(sequences), length), np.int32), np.zeros((len(sequences), length), bool)
        segments = np.full(ids.shape, -1, np.int32)
        for row, one in enumerate(sequences):
            end = min(len(one.ids), length)
            ids[row, :end], targets[row, :end], segments[row, :end] = one.ids[:end], one.targets[:end], 0
        return TrainBatch(ids, targets, segments, np.tile(np.arange(length, dtype=np.int32), (len(ids), 1)))

    def _read(self, given: RowConversation, untrained: frozenset[int] | None) -> Chat:
        chat = self._chat.read(given.name, given.messages, given.tools, given.template_arguments, untrained=untrained)
        if chat.images:
            raise MoEJaxError(f"{given.name} has an image, and training data may hold only text.")
        return chat

    def _answered(self, given: RowConversation) -> Answered:
        turns = encode_turns(self._read(given, given.untrained), self.tokenizer, given.untrained)
        if turns.without_reasoning:
            raise MoEJaxError(
                f"The chat template leaves out the reasoning in {given.name}, so it would not be compared. Remove it, "
                "write it in the answer's content, or give a --chat-template that writes it."
            )
        return Answered(turns.ids, turns.targets)

    def _plain_pair(self, given: PlainPair) -> Pair:
        """Each text is tokenised whole, and ended. A token that spans the join in either is an answer's in both."""
        prompt, *answers = given
        if not isinstance(prompt, str):
            return Pair(*(Answered.of(prompt, answer) for answer in answers))
        end, asked = self.tokenizer.document_end, self.tokenizer.encode(_within_limit(prompt))
        wholes = [self.tokenizer.encode(_within_limit(prompt + answer)) for answer in answers]
        start = min(shared_length(asked, ids) for ids in wholes)
        return Pair(
            *(Answered.of(ids[:start], ids[start:] + ([] if ids[start:][-1:] == end else end)) for ids in wholes)
        )

    def _check_ids(self, ids: list[int]) -> None:
        size = self._model.vocab_size
        if (wrong := next((id for id in ids if not 0 <= id < size), None)) is not None:
            raise MoEJaxError(f"It has token {wrong}, but the model's token ids are from 0 to {size - 1}.")


def _within_limit(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise MoEJaxError(f"Its text is above the limit of {MAX_CHARACTERS:,} characters.")
    return text


def encode_rows[T](rows: Iterable[Any], kind: type[T], encode: Callable[[DataRow, str], T]) -> list[T]:
    """A caller's rows, each as `encode(row, place)` gives it. A run's rows, which are of that `kind` already, stay."""
    if isinstance(rows, Mapping | str) or not isinstance(rows, Iterable):
        raise MoEJaxError(f"rows must be a list with a mapping for each row, not a {type(rows).__name__}.")
    encoded: list[Any] = []
    for index, row in enumerate(rows):
        with blaming(place := f"Row {index}"):
            if not isinstance(row, Mapping | kind):
                raise MoEJaxError(f"It must be a mapping, not a {type(row).__name__}.")
            encoded.append(encode(dict(row), place) if isinstance(row, Mapping) else row)
    if not encoded:
        raise MoEJaxError("rows is empty. Give at least one.")
    return encoded
