"""A run's preference pairs or prompts, kept in a temporary file, so that memory grows little with the data."""

import array
import dataclasses
import hashlib
import json
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_jax.corpus.layouts import DataRow, is_weightless
from moe_jax.errors import MoEJaxError
from moe_jax.files import blaming, datasets
from moe_jax.train.packing import ScratchFile, shuffled_row
from moe_jax.train.settings import DATA_DIGEST, EVAL_DIGEST, FinetuneConfig

logger = logging.getLogger(__name__)

# From a row and its place to its example and to the JSON data that identifies it, or to None to leave it out.
type Encode[T] = Callable[[DataRow, str], tuple[T, Any] | None]


@dataclasses.dataclass(frozen=True)
class Examples[T]:
    """Examples that are read on use. `spans` has the start and the end of each in the file."""

    file: ScratchFile
    spans: np.ndarray

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> T:
        start, end = self.spans[index].tolist()
        return pickle.loads(self.file.read(start, end - start))  # Only this process can reach the file.

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))


class ExampleData[T](NamedTuple):
    """A run's examples, and the digests of all of them, held out or not."""

    training: Examples[T]
    held_out: Examples[T]
    digests: dict[str, str | None]

    def batch(self, position: int, size: int, seed: int) -> list[T]:
        """Return `size` examples from `position` on, in an endless stream of shuffled epochs."""
        places = range(position, position + size)
        return [self.training[shuffled_row(place, len(self.training), seed)] for place in places]


def read_examples[T](config: FinetuneConfig, encode: Encode[T]) -> ExampleData[T]:
    """Encode every row now, so that a bad one is found before the weights are loaded."""
    for path in (*config.eval_data, *config.data):
        datasets.check_file(path)
    given, eval_digest = _read("--eval-data", config.eval_data, encode) if config.eval_data else (None, None)
    whole, digest = _read("--data", config.data, encode)
    digests = {DATA_DIGEST: digest, EVAL_DIGEST: eval_digest}
    if given is not None:
        return ExampleData(whole, given, digests)
    count = max(1, round(len(whole) * config.eval_fraction)) if config.eval_fraction else 0
    if count >= len(whole):
        raise MoEJaxError(
            f"--data has only {len(whole)} row(s), which leaves none to hold out. Give --eval-fraction 0."
        )
    held = (2 * np.arange(count) + 1) * len(whole) // max(2 * count, 1)
    parts = np.delete(whole.spans, held, 0), whole.spans[held]
    return ExampleData(Examples(whole.file, parts[0]), Examples(whole.file, parts[1]), digests)


def _read[T](flag: str, paths: Sequence[Path], encode: Encode[T]) -> tuple[Examples[T], str]:
    logger.info("Tokenising %s.", flag)
    file, edges, digest, marked = ScratchFile(), array.array("q", [0]), hashlib.sha256(), 0
    for path in paths:
        if (rows := datasets.read(path).rows) is None:
            raise MoEJaxError(f"{path} is plain text, and this objective needs rows: JSON Lines, CSV or Parquet.")
        for place, row in rows:
            marked += (is_marked := is_weightless(row))
            with blaming(place):
                found = None if is_marked else encode(row, place)
            if found is not None:
                file.append(data := pickle.dumps(found[0]))
                edges.append(edges[-1] + len(data))
                digest.update(json.dumps(found[1], sort_keys=True, default=str).encode())
    if marked:
        logger.info("%s: %d row(s) are marked as not to be trained, and are left out.", flag, marked)
    if len(edges) == 1:
        raise MoEJaxError(
            f"Every row of {flag} is left out: it has a weight of 0, or no answer that starts within --seq-len."
        )
    return Examples(file, np.column_stack([edges[:-1], edges[1:]])), digest.hexdigest()[:12]
