"""An n-gram table that is read from a checkpoint's mapped files, a few rows at a time, and written to an export."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from moe_jax.checkpoint.reading.tensors import FLOATS, Tensor, digest_of
from moe_jax.checkpoint.reading.views import Converted
from moe_jax.checkpoint.reading.weights import StoredWeights
from moe_jax.errors import MoEJaxError
from moe_jax.files import Stamp
from moe_jax.models.config import NgramConfig
from moe_jax.models.ngrams import NgramTable

_FILE_BYTES = 2**30  # An export starts another file after about this much of the table.


def table_paths(layer: int) -> list[str]:
    """The paths under which a family names the parts of a layer's table."""
    return [f"layers.{layer}.ngrams.table.{part}" for part in ("rows", "multipliers", "sizes", "offsets")]


def _shard(module: str, number: int) -> str:
    return f"{module}.shard_{number}.weight"


def has_rows(tensors: Mapping[str, Tensor], module: str) -> bool:
    """Whether there is a table of this name, in shards or whole."""
    return _shard(module, 0) in tensors or f"{module}.weight" in tensors


@dataclasses.dataclass(frozen=True)
class _MappedRows:
    """The table's shards, whose rows start at `starts`. In FP8, one `scale` is for all of them.

    A GGUF's table is one shard that is `Converted` to float32.
    """

    shards: Sequence[np.ndarray | Converted]
    starts: np.ndarray
    scale: float
    stamps: frozenset[Stamp]

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        self._check()  # Reading past the end of a file that was cut short would kill the process.
        rows = np.empty((len(numbers), self.shards[0].shape[1]), np.float32)
        owners = np.digitize(numbers, self.starts) - 1
        for owner in np.unique(owners):
            own = owners == owner
            shard, wanted = self.shards[owner], numbers[own] - self.starts[owner]
            rows[own] = np.asarray(shard.read(wanted)) if isinstance(shard, Converted) else shard[wanted]
        self._check()
        return rows * np.float32(self.scale)

    def _check(self) -> None:
        if changed := next((stamp.path for stamp in self.stamps if stamp.is_overwritten()), None):
            raise MoEJaxError(f"{changed} has changed, and the model reads its n-gram table from there. Load it again.")


def open_table(
    stored: StoredWeights, tensors: Mapping[str, Tensor], config: NgramConfig, vocab_size: int, names: Sequence[str]
) -> NgramTable:
    """`names` are those for `table_paths`. The hashes are the checkpoint's own, whatever seed its config has."""
    (module, *of_hashes), (total, width) = names, config.shape
    multipliers = stored.ids(of_hashes[0], (config.longest,), 2**63 // vocab_size + 1)
    sizes, offsets = (stored.ids(name, (config.num_hashes,), total + 1) for name in of_hashes[1:])
    if sizes.min() < 1 or (offsets + sizes).max() > total:
        raise MoEJaxError(f"The tensors {of_hashes[1]} and {of_hashes[2]} do not fit a table of {total} rows.")

    numbered = itertools.takewhile(tensors.__contains__, (_shard(module, i) for i in itertools.count()))
    own = list(numbered) or [f"{module}.weight"]
    lengths = [(*tensors[name].shape, 0)[0] if name in tensors else total for name in own]
    if sum(lengths) != total:
        raise MoEJaxError(f"The tensors of {module} have {sum(lengths)} rows, but config.json calls for {total}.")
    shards = [_open_shard(stored, tensors, name, (rows, width)) for name, rows in zip(own, lengths, strict=True)]
    scale = 1.0
    if any(tensors[name].kind == "F8_E4M3" for name in own):
        own.append(f"{module}.weight_scale")
        scale = float(stored.array(own[-1], (1,), FLOATS)[0])
    stamps = frozenset(filter(None, (tensors[name].stamp for name in own)))
    rows = _MappedRows(shards, np.cumsum(lengths) - lengths, scale, stamps)
    digest = digest_of({str(number): tensors[name] for number, name in enumerate(own)})
    return NgramTable(multipliers.astype(np.int64), sizes.astype(np.int64), offsets.astype(np.int64), rows, digest)


def _open_shard(
    stored: StoredWeights, tensors: Mapping[str, Tensor], name: str, shape: tuple[int, int]
) -> np.ndarray | Converted:
    if name in tensors and tensors[name].views and isinstance(view := stored.view(name, shape), Converted):
        return view
    return stored.array(name, shape, [*FLOATS, "F8_E4M3"])


def files_of(
    table: NgramTable, config: NgramConfig, names: Sequence[str], dtype: np.dtype
) -> Iterator[dict[str, np.ndarray]]:
    """The table's tensors, a file's worth at a time, so that it is never all in memory."""
    (module, *of_hashes), total = names, config.shape[0]
    tensors = dict(zip(of_hashes, (table.multipliers, table.sizes, table.offsets), strict=True))
    size = -(-total // config.shards)
    for number in range(config.shards):
        rows = np.arange(min(total, number * size), min(total, (number + 1) * size))
        tensors[_shard(module, number)] = table.read(rows).astype(dtype)
        if sum(tensor.nbytes for tensor in tensors.values()) >= _FILE_BYTES:
            yield tensors
            tensors = {}
    yield tensors
