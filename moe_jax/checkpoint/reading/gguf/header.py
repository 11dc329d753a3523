"""A GGUF's metadata and its table of tensors, checked against the files that hold them.

The `gguf` package's reader believes every count and length, so `check_header` walks the header first.
"""

import itertools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from moe_jax.checkpoint.reading.gguf.blocks import TYPES
from moe_jax.checkpoint.reading.gguf.names import MAGIC
from moe_jax.checkpoint.reading.gguf.parts import Part
from moe_jax.errors import MoEJaxError
from moe_jax.files import blaming, reading
from moe_jax.models.families.family import Fields

# Each is several times what any published model has. Values are those of all the metadata's lists together.
_MOST_KEYS, _MOST_TENSORS, _MOST_VALUES, _MOST_BYTES = 2**12, 2**16, 2**22, 2**28
_NEWER_TYPES = {42: "Q2_0", 43: "F8_E4M3"}  # llama.cpp has these, and the gguf package does not.
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    """Where a tensor is. `type` is ggml's name for it, and the last axis of `shape` is the one that is contiguous."""

    part: int
    start: int
    size: int
    type: str
    shape: tuple[int, ...]


class Header(NamedTuple):
    metadata: Fields
    tensors: dict[str, Entry]


def check_header(part: Part) -> int:
    """Refuse a header whose counts, lengths or tensors go beyond the file. Returns its length in bytes."""
    walk = _Walk(part)
    if walk.text(len(MAGIC)) != MAGIC:
        raise MoEJaxError("This is not a GGUF file: it does not start with 'GGUF'. Download it again.")
    version, tensors, keys = walk.numbers("IQQ")
    if version not in gguf.READER_SUPPORTED_VERSIONS:
        kind = f"version {version}" if version & 0xFFFF else "big-endian"
        raise MoEJaxError(f"This GGUF is {kind}, and only little-endian versions 2 and 3 are read.")
    _check_limit(keys, _MOST_KEYS, "metadata keys")
    _check_limit(tensors, _MOST_TENSORS, "tensors")
    for _ in range(keys):
        walk.skip_value(walk.name())
    extents = sorted(walk.tensor() for _ in range(tensors))
    for (_, end, name), (start, _, other) in itertools.pairwise(extents):
        if end > start:
            raise MoEJaxError(f"Tensors {name} and {other} overlap, so the file is damaged. Download it again.")
    if extents and (missing := walk.position + extents[-1][1] - len(part.file)) > 0:
        raise MoEJaxError(
            f"The file is cut off {missing:,} bytes before tensor {extents[-1][2]} ends. Download it again."
        )
    return walk.position


def _check_limit(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise MoEJaxError(f"The header claims {count:,} {things}, and the limit is {limit:,}. The file is damaged.")


class _Walk:
    """A position in a header, which never passes the end of the file."""

    def __init__(self, part: Part) -> None:
        self._part, self._file = part, part.file
        self.position = self._valid = self._values = 0

    def _advance(self, size: int) -> int:
        start, self.position = self.position, self.position + size
        if self.position > self._valid:
            if self.position > len(self._file):
                raise MoEJaxError(
                    "The header passes the end of the file, which is cut off or damaged. Download it again."
                )
            _check_limit(self.position, _MOST_BYTES, "bytes of metadata")
            self._valid = min(self._part.reach(self.position), _MOST_BYTES)
        return start

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack_from(f"<{layout}", self._file, self._advance(struct.calcsize(f"<{layout}")))

    def text(self, size: int) -> bytes:
        """The start of the next `size` bytes."""
        start = self._advance(size)
        return self._file[start : start + min(size, 200)]

    def name(self) -> str:
        return self.text(*self.numbers("Q")).decode(errors="replace")

    def skip_value(self, key: str) -> None:
        (kind,), count = self.numbers("I"), 1
        if kind == gguf.GGUFValueType.ARRAY:
            kind, count = self.numbers("IQ")
            self._values += count
            _check_limit(self._values, _MOST_VALUES, f"values up to {key}")
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                self._advance(*_LENGTH.unpack_from(self._file, self._advance(_LENGTH.size)))
        elif scalar := gguf.GGUFReader.gguf_scalar_to_np.get(kind):  # type: ignore[call-overload]
            self._advance(count * np.dtype(scalar).itemsize)
        else:
            raise MoEJaxError(f"The metadata {key} has the unknown type {kind}, so the file is damaged.")

    def tensor(self) -> tuple[int, int, str]:
        """The next tensor's start and end among the data, and its name."""
        name, (rank,) = self.name(), self.numbers("I")
        _check_limit(rank, 4, f"dimensions for tensor {name}")
        sides, (number, start) = self.numbers(f"{rank}Q"), self.numbers("IQ")
        other = _NEWER_TYPES.get(number, f"number {number}")
        kind = gguf.GGMLQuantizationType(number).name if number in gguf.GGMLQuantizationType else other
        if kind not in TYPES:
            raise MoEJaxError(f"Tensor {name} has type {kind}, which is not read. Use one of {', '.join(TYPES)}.")
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(number)]
        if not sides or not all(sides) or sides[0] % weights:
            raise MoEJaxError(f"Tensor {name} has shape {sides[::-1]}, which does not fill whole blocks of {kind}.")
        return start, start + math.prod(sides) // weights * size, name


class _Reader(gguf.GGUFReader):
    """The package's reader over a plain array. It takes two slices for each token, and a memmap's are far slower."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, np.asarray(value) if isinstance(value, np.memmap) else value)


def read_header(parts: Sequence[Part]) -> Header:
    """The metadata of the first part, and the tensors of all. Each has been through `check_header`."""
    metadata, tensors = Fields(), dict[str, Entry]()
    for index, part in enumerate(parts):
        with reading(part.name), blaming(part.name):
            own, entries = _read_part(part.path, index)
            number, count = (own.count(f"split.{key}", default=0, minimum=0) for key in ("no", "count"))
            if (number, count or 1) != (index, len(parts)):
                ending = f"-{number + 1:05}-of-{count or 1:05}.gguf"
                raise MoEJaxError(f"This is part {number + 1} of {count or 1}, so its name must end in {ending}.")
            if repeated := sorted(entries.keys() & tensors.keys()):
                raise MoEJaxError(f"Tensor {repeated[0]} is in an earlier part too. Use the parts of one model.")
        metadata, tensors = metadata or own, tensors | entries
    if (stated := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise MoEJaxError(f"{parts[0].name} calls for {stated} tensors, and its parts hold {len(tensors)}.")
    return Header(metadata, tensors)


def _read_part(path: Path, part: int) -> Header:
    try:
        reader = _Reader(path)
        metadata = Fields({key: _value(field) for key, field in reader.fields.items()})
    except (ValueError, KeyError) as error:
        raise MoEJaxError(f"The file is cut off or damaged ({error}). Download it again.") from None
    tensors = {
        one.name: Entry(part, one.data_offset, one.n_bytes, one.tensor_type.name, tuple(one.shape.tolist()[::-1]))
        for one in reader.tensors
    }
    return Header(metadata, tensors)


def _value(field: gguf.ReaderField) -> Any:
    """A value of the metadata. A float32 becomes the shortest decimal that rounds to it, as a config would have it."""
    return float(str(np.float32(field.contents()))) if field.types == [gguf.GGUFValueType.FLOAT32] else field.contents()
