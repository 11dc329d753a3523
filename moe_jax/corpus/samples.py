"""Sample text as rows of tokens, for calibration and for perplexity."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from moe_jax.corpus.layouts import TEXT, RowConversation, RowTokens, layout_of
from moe_jax.errors import MoEJaxError
from moe_jax.files import PathName, as_path, blaming, datasets
from moe_jax.text.chat import ChatReader
from moe_jax.text.tokenizer import Tokenizer

# A data file, or a list of documents. Each is a text, or a list of token ids.
type Documents = PathName | Sequence[str | Sequence[int]]


class Samples(NamedTuple):
    """Rows of equal length, as a model's call takes them. A row has one or more windows, and then padding."""

    input_ids: Int[np.ndarray, "rows length"]
    positions: Int[np.ndarray, "rows length"]  # In the token's window.
    segment_ids: Int[np.ndarray, "rows length"]  # The window's number in its row, or -1 for padding.

    def batches(self, size: int) -> list["Samples"]:
        """So many rows at a time. The last batch is filled up with padding."""
        missing = [(0, -len(self.input_ids) % size), (0, 0)]
        padded = (np.pad(array, missing, constant_values=fill) for array, fill in zip(self, (0, 0, -1), strict=True))
        return list(map(Samples, *(array.reshape(-1, size, array.shape[1]) for array in padded)))


def read_samples(
    name: str, documents: Documents, folder: Path | None, vocab_size: int, length: int, most_tokens: int
) -> tuple[Samples, bool]:
    """The documents' first tokens, in windows of up to `length`, and whether any were left unread.

    Args:
        name: The option that gave the documents, for errors.
        folder: The model's, with its tokenizer.
    """
    tokenizer, windows, room = Tokenizer(folder), list[list[int]](), most_tokens
    start = _start_of_a_text(tokenizer)
    each = (window for pieces in _tokenised(name, documents, tokenizer) for window in _cut(pieces, length, start))
    is_cut = False
    for window in each:
        if min(window) < 0 or max(window) >= vocab_size:
            raise MoEJaxError(f"{name} has a token id that is not from 0 to {vocab_size - 1}.")
        if room:
            windows.append(window[:room])
        if is_cut := len(window) > room:
            break
        room -= len(window)
    if not any(len(window) > 1 for window in windows):
        raise MoEJaxError(f"{name} has no document of two tokens or more.")
    return _in_rows(windows, length), is_cut


def _start_of_a_text(tokenizer: Tokenizer) -> list[int]:
    """The BOS token, if the tokenizer adds one."""
    return next(tokenizer.encode_pieces([])) if tokenizer.exists else []


def _tokenised(name: str, documents: Documents, tokenizer: Tokenizer) -> Iterator[Iterable[list[int]]]:
    """Each document's tokens, some at a time."""
    if isinstance(documents, str | os.PathLike):
        yield from _of_a_file(name, documents, tokenizer)
        return
    if not isinstance(documents, list | tuple):
        raise MoEJaxError(f"{name} must be a file's name or a list of texts, not a {type(documents).__name__}.")
    for index, document in enumerate(documents):
        if isinstance(document, str):
            yield tokenizer.encode_lazily(document)
        elif isinstance(document, list | tuple | np.ndarray) and all(map(_is_id, document)):
            yield [[int(id) for id in document]]
        else:
            raise MoEJaxError(f"{name}[{index}] must be a text or a list of token ids, not {document!r:.60}.")


def _is_id(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _of_a_file(name: str, file: PathName, tokenizer: Tokenizer) -> Iterator[Iterable[list[int]]]:
    if not os.path.exists(os.path.expanduser(file)):
        raise MoEJaxError(f"{name} names the file {os.fspath(file)!r:.200}, which is not there. Texts go in a list.")
    datasets.check_file(path := as_path(file))
    (rows, text), chats = datasets.read(path), ChatReader(tokenizer)
    if text is not None:
        yield tokenizer.encode_pieces(text)
    for place, row in rows or ():
        with blaming(place):
            if (layout := layout_of(row)) is TEXT and not str(row["text"]).strip():
                continue  # WikiText, the usual text for this, has a row for each blank line.
            match layout.read(row):
                case RowConversation(keys, messages, tools, arguments, _):
                    chat = chats.read(keys, messages, tools, arguments)
                    if chat.images:
                        raise MoEJaxError(f"{keys} has an image, and {name} may hold only text.")
                    pieces: Iterable[list[int]] = chat.encode(chat.render(chat.messages, add_generation_prompt=False))
                case RowTokens(ids, _):
                    pieces = [ids]
                case str(own_text):
                    pieces = tokenizer.encode_lazily(own_text)
        yield pieces


def _cut(pieces: Iterable[list[int]], length: int, start: list[int]) -> Iterator[list[int]]:
    """A document's windows. A model that was trained with a BOS token needs one in each, as llama.cpp gives it."""
    for index, window in enumerate(itertools.batched(itertools.chain.from_iterable(pieces), length)):
        yield [*start, *window[len(start) :]] if index else list(window)


def _in_rows(windows: list[list[int]], length: int) -> Samples:
    rows, room = list[list[list[int]]](), 0
    for window in windows:
        if len(window) > room:
            rows.append([])
            room = length
        rows[-1].append(window)
        room -= len(window)
    shape = len(rows), max(sum(map(len, row)) for row in rows)
    samples = Samples(np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.full(shape, -1, np.int32))
    for number, row in enumerate(rows):
        own = [(id, position, segment) for segment, window in enumerate(row) for position, id in enumerate(window)]
        for array, values in zip(samples, zip(*own, strict=True), strict=True):
            array[number, : len(own)] = values
    return samples


def check_same_tokenizer(first: Path | None, second: Path | None, samples: Samples) -> None:
    """Raise if the samples' ids stand for other text in the second model than in the first."""
    tokenizers = Tokenizer(first), Tokenizer(second)
    if all(tokenizer.exists for tokenizer in tokenizers):
        ids = np.unique(samples.input_ids[samples.segment_ids >= 0]).tolist()
        if len({tokenizer.decode(ids) for tokenizer in tokenizers}) > 1:
            raise MoEJaxError("The two models have different tokenizers, so their predictions cannot be compared.")
