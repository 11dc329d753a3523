"""A checkpoint's tensors, as memory-mapped arrays: reading a slice reads only that slice."""

import functools
import hashlib
import json
import mmap
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from moe_jax.checkpoint.reading import hub
from moe_jax.checkpoint.reading.source import Source
from moe_jax.checkpoint.reading.views import View
from moe_jax.errors import MoEJaxError
from moe_jax.files import Stamp

if TYPE_CHECKING:
    from moe_jax.checkpoint.reading.gguf.checkpoint import Gguf

FLOATS = ["BF16", "F16", "F32", "F64"]
_DTYPES: dict[str, Any] = {
    **dict(zip(FLOATS, (jnp.bfloat16, np.float16, np.float32, np.float64), strict=True)),
    **{"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu, "U8": np.uint8},
    **{"I8": np.int8, "I32": np.int32, "I64": np.int64},
}
_DIGESTED_BYTES, _DIGESTED_PIECE, _DIGESTED_EXPERT_TENSORS = 2**25, 2**12, 2048


class Tensor(NamedTuple):
    """One memory-mapped tensor of a checkpoint.

    Attributes:
        views: If `data` is not simply an array of this kind and shape: gives the view of each matrix or vector of a
            stack of experts, or else a list of the one view.
        stamp: That of its file, from before the file was mapped.
    """

    name: str
    kind: str  # The type, as safetensors spells it.
    shape: tuple[int, ...]
    data: np.ndarray  # Bytes.
    file: mmap.mmap
    views: Callable[[], list[View]] | None = None
    stamp: Stamp | None = None

    def array(self) -> np.ndarray:
        return self.data.view(_DTYPES[self.kind]).reshape(self.shape)


def open_tensors(source: Source) -> dict[str, Tensor]:
    """The checkpoint's tensors by name. For a model cut short, shards of only later layers are not even fetched."""
    unread = _left_unread(source)
    return _open_files(source, lambda name: not name.startswith(unread))


def _left_unread(source: Source) -> tuple[str, ...]:
    """The name prefixes of the tensors that a model cut short does not need. Empty for a whole model."""
    return () if source.config.num_layers == source.stored_layers else source.unread_prefixes()


def _open_files(source: Source, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """All the tensors of the files that hold a wanted one."""
    folder = source.weights_folder()
    if gguf := source.gguf():
        return _tensors_in(gguf)
    names = hub.weight_files(folder, is_wanted)
    if source.hub_id:
        hub.fetch(source.hub_id, folder, names)
    if names == [hub.SINGLE] and not (folder / hub.SINGLE).exists():
        raise MoEJaxError(
            f"{folder} has neither {hub.SINGLE} nor {hub.INDEX}. Pickle files (.bin, .pt) are never read, because "
            "they can run code: convert them to safetensors."
        )
    tensors: dict[str, Tensor] = {}
    for name in names:
        for tensor in read_file(folder / name):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise MoEJaxError(f"Tensor {tensor.name} is in two files of {folder}; the second is {name}.")
    return tensors


def _tensors_in(gguf: "Gguf") -> dict[str, Tensor]:
    """A GGUF's tensors, under the names and in the shapes of its family's checkpoints."""
    (files, stamps), tensors = gguf.open(), {}
    for name, shape, weight in gguf.tensors(files):
        views: Callable[[], list[View]] = functools.partial(list, weight.matrices)
        tensors[name] = Tensor(name, weight.kind, shape, weight.data[0], files[weight.part], views, stamps[weight.part])
    return tensors


def read_file(path: Path) -> list[Tensor]:
    if not os.path.exists(path):
        raise MoEJaxError(f"{path} is missing, though {hub.INDEX} lists it.")
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise MoEJaxError(f"{path} must be a safetensors file, not a folder or a pipe.")
    stamp = Stamp.of(path)
    try:
        # `safe_open` checks the header against the file's length.
        with safetensors.safe_open(path, framework="numpy"), open(path, "rb") as opened:
            file = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        # The library's own reader copies whole slices, and has no NumPy type for 8-bit floats.
        data = np.frombuffer(file, np.uint8)
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        header = json.loads(data[8:start].tobytes())
        body = data[start:]
        return [
            Tensor(name, entry["dtype"], tuple(entry["shape"]), body[slice(*entry["data_offsets"])], file, stamp=stamp)
            for name, entry in header.items()
            if name != "__metadata__"
        ]
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, RecursionError) as error:
        raise MoEJaxError(f"{path} is cut off or is not a safetensors file ({error}). Download it again.") from None


def stored_dtype(source: Source) -> str | None:
    """The type of a folder's first float tensor. A hub model's is not known, since its weights may never be fetched."""
    if source.folder is None or source.commit:
        return None
    first = source.folder / hub.weight_files(source.folder)[0]
    names = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
    tensors = sorted(read_file(first), key=lambda tensor: tensor.name) if os.path.exists(first) else []
    return next((names[tensor.kind] for tensor in tensors if tensor.kind in names), None)


def fingerprint(source: Source) -> str:
    """The digest of the tensors that the model needs, however they are cut into files. No other shard is fetched."""
    unread = _left_unread(source)
    return digest_of({name: tensor for name, tensor in open_tensors(source).items() if not name.startswith(unread)})


def digest_of(tensors: dict[str, Tensor]) -> str:
    """A hash of the tensors' names, sizes and evenly spaced pieces. Of thousands of experts' tensors, it takes some."""
    of_experts = sorted(
        (name for name in tensors if ".experts." in name), key=lambda name: (zlib.crc32(name.encode()), name)
    )
    names = sorted(tensors.keys() - set(of_experts[_DIGESTED_EXPERT_TENSORS:]))
    digest, pieces = hashlib.sha256(), max(2, _DIGESTED_BYTES // _DIGESTED_PIECE // max(1, len(names)))
    for name in names:
        data = tensors[name].data
        digest.update(f"{name} {len(data)}".encode())
        count, last = min(pieces, -(-len(data) // _DIGESTED_PIECE)), max(0, len(data) - _DIGESTED_PIECE)
        for start in (last * index // max(1, count - 1) for index in range(count)):
            digest.update(data[start : start + _DIGESTED_PIECE].data)
    return digest.hexdigest()[:16]


def is_sampled(digest: object) -> bool:
    """Whether a stored digest is one that `sampled_digest_of` gave, which is shorter than `digest_of`'s."""
    return isinstance(digest, str) and len(digest) == 12


def sampled_fingerprint(source: Source) -> str:
    """`sampled_digest_of` all the checkpoint's tensors. It fetches every shard."""
    return sampled_digest_of(_open_files(source, lambda name: True))


def sampled_digest_of(tensors: dict[str, Tensor]) -> str:
    """The digest stored as `base` in a training checkpoint: of the first 256 bytes of up to 256 tensors."""
    digest = hashlib.sha256()
    for name in sorted(tensors)[:: -(-len(tensors) // 256) or 1]:
        digest.update(name.encode() + tensors[name].data[:256].tobytes())
    return digest.hexdigest()[:12]


def tensors_under(source: Source, prefixes: tuple[str, ...]) -> dict[str, Tensor]:
    """The tensors whose names have one of these prefixes, such as a vision tower's. No other shards are fetched."""
    tensors = _open_files(source, lambda name: name.startswith(prefixes))
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}
