"""Resuming runs from their stored data records: the rows and order of `packing` 1, and the digests of `reader` 1."""

import datetime
import functools
import hashlib
import os
from pathlib import Path

import numpy as np

from moe_jax.files import datasets
from moe_jax.text.chat import ChatReader, Template
from moe_jax.text.conversation import read_messages
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.train.data import DataReader
from moe_jax.train.layouts import Conversation, Row, Tokens, is_marked_bad, layout_of
from moe_jax.train.packing import Dataset, Packer, Rows


def open_tokenizer(folder: Path | None) -> Tokenizer:
    """The tokenizer that `packing` 1 assumes: transformers chooses it without seeing `config.json`."""
    from transformers import PreTrainedConfig

    return Tokenizer(folder, config=PreTrainedConfig())


class Reader(DataReader):
    """The reader for `packing` 1: documents end to end. `counts["dated"]` says whether any includes the date."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, length: int, date: datetime.date) -> None:
        super().__init__(ChatReader(tokenizer, date=date), vocab_size, Packer(length, cut_anywhere=True))

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, self.tokenizer.require("Chat").renderer.get_chat_template(), self.chat.date)

    def add_conversation(self, given: Conversation) -> None:
        self.counts["dated"] += self._template.is_dated
        read_messages(given.name, messages := given.messages)

        def encoded(count: int, prompt: bool) -> list[int]:
            text = self._template.render(messages[:count], {"add_generation_prompt": prompt})
            return self.tokenizer.encode(text, add_special_tokens=False)

        ids = encoded(len(messages), False)
        targets = np.zeros(len(ids), bool)
        for index, message in enumerate(messages):
            if index and message.get("role") == "assistant" and index not in given.untrained:
                parts = encoded(index, True), encoded(index + 1, False)
                start, end = (len(os.path.commonprefix([ids, part])) for part in parts)  # noqa: RUF071
                targets[start:end] = True
        self.packer.add([ids], targets.tolist())


def digest(training: Dataset) -> str:
    digest = hashlib.sha256()
    for field in Rows._fields:
        for rows in training.numbered_through():
            digest.update(getattr(rows, field).tobytes())
    return digest.hexdigest()[:12]


def shuffled_row(place: int, size: int, seed: int) -> int:
    epoch, row = divmod(place, size)
    return int(_order(seed, epoch, size)[row])


@functools.lru_cache(1)
def _order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def may_be_read_otherwise(path: Path) -> bool:
    """Whether this file's rows in a data record with `reader` 1 may differ from those that `DataReader` makes."""
    if not path.is_file():  # A pipe cannot be read again.
        return True
    (rows, text), suffix = datasets.read(path), datasets.suffix_of(path)
    if rows is None:
        return any(piece.count("\n") > 1 for piece in text or ())
    if suffix not in datasets.JSON_SUFFIXES and (suffix != datasets.PARQUET or datasets.has_json_type(path)):
        return True
    return not all(_is_plain(row) for _, row in rows)


def _is_plain(row: Row) -> bool:
    if is_marked_bad(row, layout := layout_of(row)):
        return False
    found = layout.read(row)
    if not isinstance(found, Conversation):
        return not isinstance(found, Tokens) or found.targets is None
    if row.get("text") is not None or found.tools or found.template_arguments:
        return False
    # A template may have dropped a system message, one that is out of turn, or the text before `</think>`.
    return all(
        message.keys() == {"role", "content"}
        and message["role"] == ("user", "assistant")[index % 2]
        and isinstance(message["content"], str)
        and "</think>" not in message["content"]
        for index, message in enumerate(found.messages)
    )
