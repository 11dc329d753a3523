"""The rows that release 0.1.0 made of a file. Only a run that it started reads them, to resume with the same losses."""

import datetime
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from moe_jax.text.chat import Template
from moe_jax.text.conversation import read_messages
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.train.data import read_documents
from moe_jax.train.packing import Dataset, Documents


def open_tokenizer(folder: Path | None) -> Tokenizer:
    """That release hid `config.json` from transformers."""
    from transformers import PreTrainedConfig

    return Tokenizer(folder, config=PreTrainedConfig())


def read_dataset(path: Path, tokenizer: Tokenizer, vocab_size: int, length: int, date: datetime.date) -> Dataset:
    """Documents end to end, cut wherever a row ends. The count `dated` says whether the date went into any."""

    @functools.cache
    def template() -> Template:
        return Template(tokenizer, tokenizer.require("Chat").renderer.get_chat_template(), date)

    def add_chat(documents: Documents, row: dict[str, Any]) -> None:
        documents.counts["dated"] += template().is_dated
        read_messages("'messages'", messages := row["messages"])

        def encoded(count: int, prompt: bool) -> list[int]:
            text = template().render(messages[:count], {"add_generation_prompt": prompt})
            return tokenizer.encode(text, add_special_tokens=False)

        ids = encoded(len(messages), False)
        targets = np.zeros(len(ids), bool)
        for index, message in enumerate(messages):
            if index and message.get("role") == "assistant":
                parts = encoded(index, True), encoded(index + 1, False)
                start, end = (len(os.path.commonprefix([ids, part])) for part in parts)  # noqa: RUF071
                targets[start:end] = True
        documents.add([ids], targets.tolist())

    documents = read_documents(path, tokenizer, vocab_size, add_chat)
    starts = np.arange(0, len(documents.ids), length)
    return Dataset(documents, np.stack([starts, np.minimum(starts + length, len(documents.ids))], 1), length)
