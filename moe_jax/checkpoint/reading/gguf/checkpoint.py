"""A GGUF as a checkpoint of its family: the format of each weight, and the tensors under the family's names."""

import collections
import logging
import math
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moe_jax.checkpoint.packing import FormatMap
from moe_jax.checkpoint.reading import hub
from moe_jax.checkpoint.reading.gguf import blocks
from moe_jax.checkpoint.reading.gguf.header import Entry
from moe_jax.checkpoint.reading.gguf.matrices import Fused
from moe_jax.checkpoint.reading.gguf.names import TENSOR_INDEX
from moe_jax.checkpoint.reading.gguf.parts import Part
from moe_jax.checkpoint.reading.gguf.paths import NGRAM_TABLE
from moe_jax.checkpoint.reading.gguf.stored import Weight, Weights
from moe_jax.checkpoint.reading.gguf.weights import read_weights
from moe_jax.checkpoint.reading.views import Converted
from moe_jax.errors import MoEJaxError
from moe_jax.files import Stamp, blaming, read_json
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import Family, Stored

logger = logging.getLogger(__name__)


class Gguf:
    """The GGUF that a folder stands for, with its weights for so many `layers`. Only `open` touches its files."""

    def __init__(self, folder: Path, family: Family, config: ModelConfig, layers: int) -> None:
        self._index = read_json(folder / TENSOR_INDEX)
        self._family, self._config, self._layers = family, config, layers
        self._entries = {name: Entry._make([*own[:-1], tuple(own[-1])]) for name, own in self._index["tensors"].items()}
        self.path = Path(self._index["parts"][0][0])

    def open(self) -> tuple[list[mmap.mmap], list[Stamp]]:
        """Map each part into memory, and stamp it. Those that are still on the hub are downloaded."""
        if hub_id := self._index.get("hub_id"):
            hub.fetch(hub_id, Path(self._index["snapshot"]), self._index["names"])
        parts = [Part(Path(name)) for name, *_ in self._index["parts"]]
        stamps = [Stamp.of(part.path) for part in parts]
        for part, (_, *stamp) in zip(parts, self._index["parts"], strict=True):
            if part.stamp[: len(stamp)] != stamp:  # Of a hub's file, only the size is kept.
                raise MoEJaxError(f"{part.name} has changed since its header was read. Load it again.")
        return [part.file for part in parts], stamps

    def _weights(self, parts: list[np.ndarray]) -> Weights:
        architecture, hashes = self._index["architecture"], self._index.get("hashes", {})
        with blaming(self.path):
            return read_weights(architecture, self._entries, hashes, parts, self._config, self._layers)

    def format(self, num_layers: int, draft_layer: int) -> FormatMap | None:
        """How each weight is packed, or None if none is. `draft_layer` is the file's number for its MTP layer."""
        blanks = [np.broadcast_to(np.uint8(0), size) for _, size, *_ in self._index["parts"]]  # No value is read.
        by_layer = collections.defaultdict(set)
        for path, weight in self._weights(blanks).items():
            if (storage := weight.matrices[0].storage).block:
                _, layer, inside = path.split(".", 2) if path.startswith("layers.") else ("", "", path)
                by_layer[layer].add((inside, storage))
        if not by_layer:
            return None
        sizes = collections.Counter[str]()
        for entry in self._entries.values():
            sizes[entry.type] += entry.size if blocks.TYPES[entry.type].unpack else 0
        name = f"GGUF {'+'.join(kind for kind, size in sizes.most_common() if size)}"
        layers = tuple(frozenset(by_layer[str(layer)]) for layer in (*range(num_layers), draft_layer))
        return FormatMap(name, layers, frozenset(by_layer[""]))

    def report_widening(self) -> None:
        """Log the memory that is taken by the types that have no storage of their own size."""
        loaded = (entry for name, entry in self._entries.items() if name != NGRAM_TABLE)
        if narrow := [entry for entry in loaded if entry.type in blocks.WIDENED]:
            held = sum(math.prod(entry.shape) * blocks.TYPES[entry.type].storage.bits / 8 for entry in narrow)
            logger.warning(
                "%s: the tensors in %s are widened without loss, and take %s MB of memory for their %s MB in the file.",
                self.path.name,
                ", ".join(sorted({entry.type for entry in narrow})),
                f"{held / 1e6:,.1f}",
                f"{sum(entry.size for entry in narrow) / 1e6:,.1f}",
            )

    def _place(self, path: str) -> Stored:
        """Where the publisher keeps a weight. An export has these names, so transformers must know them."""
        return self._family.new_place(path, self._config)

    def tensors(self, files: list[mmap.mmap]) -> Iterator[tuple[str, tuple[int, ...], Weight]]:
        """The tensors that the family's checkpoints have, each with its name and shape. `files` are `open`'s."""
        halves = collections.defaultdict[str, dict[str, Weight]](dict)
        for path, weight in self._weights([np.frombuffer(file, np.uint8) for file in files]).items():
            with blaming(f"{self.path}: Tensor {weight.name} is no part of this model"):
                place = self._place(path)
            matrices = weight.matrices
            if place.part:
                halves[place.name][place.part] = weight
            elif path.endswith(".table.rows"):  # A family names the module, since the table may be in shards.
                yield f"{place.name}.weight", matrices[0].shape, weight
            elif "{expert}" in place.name:
                for expert, (matrix, data) in enumerate(zip(matrices, weight.data, strict=True)):
                    own = weight._replace(matrices=[matrix], data=[data])
                    yield place.name.replace("{expert}", str(expert)), matrix.shape, own
            else:
                yield place.name, (len(matrices),) * (".moe.experts." in path) + matrices[0].shape, weight
        for name, both in halves.items():
            first, *others = both.values()
            if len(others) != 1 or first.matrices[0].shape != others[0].matrices[0].shape:
                raise MoEJaxError(
                    f"{self.path}: Tensor {first.name} needs its other half, gate or up, of the same shape."
                )
            pairs = zip(first.matrices, others[0].matrices, strict=True)
            fused: list[Converted] = [Fused.of(dict(zip(both, pair, strict=True))) for pair in pairs]
            yield name, (len(fused), *fused[0].shape), first._replace(matrices=fused)
