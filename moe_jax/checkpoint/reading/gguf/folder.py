"""The folder that stands for a GGUF: its config, its tokenizer and an index of its tensors, in the package's cache.

The rest of the library then treats it as any checkpoint's folder, and a header is parsed only once. The folder's name
is a digest of all that went into it, so it is never changed, and a file that is replaced gets another.
"""

import atexit
import collections
import contextlib
import functools
import hashlib
import json
import logging
import math
import mmap
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moe_jax.checkpoint.packing import FormatMap
from moe_jax.checkpoint.reading.gguf import blocks
from moe_jax.checkpoint.reading.gguf.config import architecture_of, config_of
from moe_jax.checkpoint.reading.gguf.header import Entry, check_header, map_file, read_header
from moe_jax.checkpoint.reading.gguf.matrices import Fused
from moe_jax.checkpoint.reading.gguf.names import TENSOR_INDEX, parts_of
from moe_jax.checkpoint.reading.gguf.vocabulary import tokenizer_files
from moe_jax.checkpoint.reading.gguf.weights import Weight, Weights, read_weights
from moe_jax.checkpoint.reading.views import Converted
from moe_jax.errors import MoEJaxError
from moe_jax.files import blaming, cache_folder, read_json, writing
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import Family

logger = logging.getLogger(__name__)


def folder_for(path: Path) -> Path:
    """The folder that stands for this GGUF, or for the one that it is a part of."""
    paths = [Path(name) for name in parts_of(str(path.absolute()))]
    if os.path.exists(path) and (missing := [part for part in paths if not os.path.exists(part)]):
        raise MoEJaxError(f"{missing[0]} is missing. All {len(paths)} parts of a split GGUF must be in one folder.")
    digest, files, stamps = hashlib.sha256(_own_code()), [], []
    for part in paths:
        file, status = map_file(part)
        with blaming(part):
            digest.update(file[: check_header(file)])
        files.append(file)
        stamps.append([str(part), status.st_size, status.st_mtime_ns])
    digest.update(json.dumps(stamps).encode())
    name = digest.hexdigest()[:32]
    if _is_whole(folder := cache_folder() / "gguf" / name):
        return folder
    texts = _describe(paths, files, stamps)
    try:
        return _publish(folder, texts)
    except OSError:  # The cache is read-only or full.
        with writing(tempfile.gettempdir()):
            return _publish(_temporary_cache() / name, texts)


def _own_code() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


@functools.cache
def _temporary_cache() -> Path:
    folder = tempfile.mkdtemp(prefix="moe_jax-gguf-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _describe(paths: list[Path], files: list[mmap.mmap], stamps: list[list[object]]) -> dict[str, str]:
    """The text of each of the folder's files."""
    header, factors = read_header(paths), None
    with blaming(paths[0]):
        index = {"architecture": architecture_of(header), "parts": stamps, "tensors": header.tensors}
        if entry := header.tensors.get("rope_freqs.weight"):
            if entry.type != "F32" or entry.size > 2**16:
                raise MoEJaxError("Tensor rope_freqs.weight must be a short vector of float32, so the file is damaged.")
            factors = np.frombuffer(files[entry.part][entry.start : entry.start + entry.size], np.float32)
        config = config_of(header, factors)
        texts, special_ids = tokenizer_files(header.metadata, config["vocab_size"])
    texts["config.json"] = json.dumps(config | special_ids, indent=1)
    sizes = {name: len(text.encode()) for name, text in texts.items()}
    return texts | {TENSOR_INDEX: json.dumps(index | {"files": sizes})}


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(MoEJaxError, OSError):
        return all(
            (folder / name).stat().st_size == size for name, size in read_json(folder / TENSOR_INDEX)["files"].items()
        )
    return False


def _publish(folder: Path, texts: dict[str, str]) -> Path:
    """Write the files, each whole or not at all, and the index last. Other processes may be writing the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{uuid.uuid4().hex}"
    try:
        for name, text in texts.items():
            draft.write_bytes(text.encode())
            draft.replace(folder / name)
    finally:
        draft.unlink(missing_ok=True)
    return folder


class Gguf:
    """The GGUF that a folder stands for, mapped into memory, with its weights for so many `layers`."""

    def __init__(self, folder: Path, family: Family, config: ModelConfig, layers: int) -> None:
        index = read_json(folder / TENSOR_INDEX)
        self._family, self._config, self.files = family, config, list[mmap.mmap]()
        for name, *stamp in index["parts"]:
            file, status = map_file(Path(name))
            if [status.st_size, status.st_mtime_ns] != stamp:
                raise MoEJaxError(f"{name} has changed since it was opened. Load it again.")
            self.files.append(file)
        self.path = Path(index["parts"][0][0])
        self._entries = {name: Entry._make([*own[:-1], tuple(own[-1])]) for name, own in index["tensors"].items()}
        parts = [np.frombuffer(file, np.uint8) for file in self.files]
        with blaming(self.path):
            self._weights: Weights = read_weights(index["architecture"], self._entries, parts, config, layers)

    def format(self, num_layers: int, draft_layer: int) -> FormatMap | None:
        """How each weight is packed, or None if none is. `draft_layer` is the file's number for its MTP layer."""
        by_layer = collections.defaultdict(set)
        for path, weight in self._weights.items():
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
        if narrow := [entry for entry in self._entries.values() if entry.type in blocks.WIDENED]:
            held = sum(math.prod(entry.shape) * blocks.TYPES[entry.type].storage.bits / 8 for entry in narrow)
            logger.warning(
                "%s: the tensors in %s are widened without loss, and take %s MB of memory for their %s MB in the file.",
                self.path.name,
                ", ".join(sorted({entry.type for entry in narrow})),
                f"{held / 1e6:,.1f}",
                f"{sum(entry.size for entry in narrow) / 1e6:,.1f}",
            )

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...], Weight]]:
        """The tensors that the family's checkpoints have, each with its name and shape."""
        halves = collections.defaultdict[str, dict[str, Weight]](dict)
        for path, weight in self._weights.items():
            with blaming(f"{self.path}: Tensor {weight.name} is no part of this model"):
                place = self._family.places(path, self._config)[0]
            matrices = weight.matrices
            if place.part:
                halves[place.name][place.part] = weight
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
