"""A text or JSON Lines file as packed rows of tokens."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_jax.engine.prompts import check_conversation
from moe_jax.engine.tokenizer import Tokenizer
from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json_lines, read_text

MAX_BYTES = 2**30  # The whole file is tokenised in memory.

type Document = tuple[list[int], list[bool]]  # Tokens, and which of them are to be predicted.


class Rows(NamedTuple):
    """`[rows, length]` each, named as `Trainer.step` takes them."""

    input_ids: np.ndarray
    loss_mask: np.ndarray
    segment_ids: np.ndarray
    positions: np.ndarray

    @property
    def size(self) -> int:
        return len(self.input_ids)

    def take(self, index: Any) -> "Rows":
        return Rows._make(field[index] for field in self)

    def digest(self) -> str:
        return hashlib.sha256(b"".join(field.tobytes() for field in self)).hexdigest()[:12]

    def shuffled_batch(self, position: int, size: int, seed: int) -> "Rows":
        """Rows from `position` on, in an endless stream of shuffled epochs. It keeps no state, so a run can resume."""
        epochs = range(position // self.size, (position + size - 1) // self.size + 1)
        order = np.concatenate([np.random.default_rng([seed, epoch]).permutation(self.size) for epoch in epochs])
        return self.take(order[position % self.size :][:size])

    def batches(self, size: int) -> list["Rows"]:
        """In order. The last is filled up with padding."""
        padded = Rows._make(
            np.pad(field, [(0, -self.size % size), (0, 0)], constant_values=-(field is self.segment_ids))
            for field in self
        )
        return [padded.take(slice(start, start + size)) for start in range(0, self.size, size)]


def read_rows(path: Path, tokenizer: Tokenizer, vocab_size: int, length: int) -> Rows:
    """A file that is not JSON Lines is one document, less its blank lines. Documents are packed end to end."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise MoEJaxError(
            f"{path} is above the limit of {MAX_BYTES:,} bytes. Use moe_jax.train.Trainer with your own loader."
        )
    documents = []
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        for line, row in read_json_lines(path):
            try:
                documents.append(_document(row, tokenizer, vocab_size))
            except MoEJaxError as error:
                raise MoEJaxError(f"{path}, line {line}: {error}") from None
    elif text := "\n".join(line for line in read_text(path).split("\n") if line.strip()):
        documents.append(_document({"text": text}, tokenizer, vocab_size))
    else:
        raise MoEJaxError(f"{path} has no text.")
    columns = [
        np.concatenate([ids for ids, _ in documents]),
        np.concatenate([mask for _, mask in documents]),
        np.repeat(np.arange(len(documents)), [len(ids) for ids, _ in documents]),
    ]
    ids, mask, segments = (
        np.pad(column.astype(np.int32), (0, -len(column) % length), constant_values=fill).reshape(-1, length)
        for column, fill in zip(columns, (0, 0, -1), strict=True)
    )
    starts = np.where(np.diff(segments, prepend=-2) != 0, np.arange(length), 0)
    return Rows(ids, mask, segments, (np.arange(length) - np.maximum.accumulate(starts, 1)).astype(np.int32))


def _document(row: dict[str, Any], tokenizer: Tokenizer, vocab_size: int) -> Document:
    if len(kinds := [kind for kind in ("text", "messages", "token_ids") if row.get(kind) is not None]) != 1:
        raise MoEJaxError("A row needs exactly one of 'text', 'messages' and 'token_ids'.")
    if (value := row[kind := kinds[0]]) and kind == "messages":
        return _chat(value, tokenizer)
    if kind == "text" and isinstance(value, str) and value.strip():
        value = [*tokenizer.encode(value), *tokenizer.document_end]
    elif not (
        kind == "token_ids"
        and value
        and isinstance(value, list)
        and all(type(i) is int and 0 <= i < vocab_size for i in value)
    ):
        wanted = {"text": "text", "messages": "messages", "token_ids": f"ids from 0 to {vocab_size - 1}"}[kind]
        raise MoEJaxError(f"{kind!r} must hold some {wanted}.")
    return value, [True] * len(value)


def _chat(messages: Any, tokenizer: Tokenizer) -> Document:
    """Only the assistant's turns are predicted. Each is found by rendering the conversation up to it and through it."""
    check_conversation("'messages'", messages)

    def encoded(count: int, prompt: bool) -> list[int]:
        return tokenizer.encode(
            tokenizer.render_chat(messages[:count], {"add_generation_prompt": prompt}), add_special_tokens=False
        )

    ids = encoded(len(messages), False)
    mask = np.zeros(len(ids), bool)
    for i, message in enumerate(messages):
        if message["role"] == "assistant" and i:
            start, end = (len(os.path.commonprefix([ids, part])) for part in (encoded(i, True), encoded(i + 1, False)))  # noqa: RUF071
            mask[start:end] = True
    if not mask.any():
        raise MoEJaxError("'messages' has no assistant's answer to learn from.")
    return ids, mask.tolist()
