"""A checkpoint's safetensors files, as memory-mapped arrays: reading a slice reads only that slice."""

import hashlib
import json
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from moe_jax.checkpoint.source import Source
from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json

_SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = ["BF16", "F16", "F32", "F64"]
_DTYPES: dict[str, Any] = {
    **dict(zip(FLOATS, (jnp.bfloat16, np.float16, np.float32, np.float64), strict=True)),
    **{"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu, "U8": np.uint8, "I32": np.int32, "I64": np.int64},
}


class Tensor(NamedTuple):
    name: str
    kind: str  # The type, as safetensors spells it.
    shape: tuple[int, ...]
    data: np.ndarray  # Bytes.
    file: mmap.mmap

    def array(self) -> np.ndarray:
        return self.data.view(_DTYPES[self.kind]).reshape(self.shape)


def open_tensors(source: Source) -> dict[str, Tensor]:
    if source.folder is None:
        published = f", or name the published model, {source.hub_id}" if source.hub_id else ""
        raise MoEJaxError(
            f"A preset or a lone config has no weights. Pass random_weights=True (--random-weights){published}."
        )
    names = _file_names(source.folder)
    source.fetch(names)
    if names == [_SINGLE] and not (source.folder / _SINGLE).exists():
        raise MoEJaxError(
            f"{source.folder} has neither {_SINGLE} nor {INDEX}. Pickle files (.bin, .pt) are never read, because "
            "they can run code: convert them to safetensors."
        )
    tensors: dict[str, Tensor] = {}
    for name in names:
        for tensor in _read_file(source.folder / name):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise MoEJaxError(f"Tensor {tensor.name} is in two files of {source.folder}; the second is {name}.")
    return tensors


def _file_names(folder: Path) -> list[str]:
    if (folder / _SINGLE).exists() or not (folder / INDEX).exists():
        return [_SINGLE]
    index = read_json(folder / INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise MoEJaxError(f"{folder / INDEX} must have a 'weight_map' from tensor names to file names.")
    for name in index.values():
        # Judged by name, since the hub's cache is made of links that lead out of the folder.
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise MoEJaxError(f"{folder / INDEX} points outside its folder, at {name!r}.")
    return sorted({Path(name).as_posix() for name in index.values()})


def _read_file(path: Path) -> list[Tensor]:
    try:
        # `safe_open` checks the header against the file's length.
        with safetensors.safe_open(path, framework="numpy"), open(path, "rb") as opened:
            file = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        raise MoEJaxError(f"{path} is missing, though {INDEX} lists it.") from None
    except (safetensors.SafetensorError, OSError) as error:
        raise MoEJaxError(f"{path} is cut off or is not a safetensors file ({error}). Download it again.") from None
    # The library's own reader copies whole slices, and has no NumPy type for 8-bit floats.
    data = np.frombuffer(file, np.uint8)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    return [
        Tensor(name, entry["dtype"], tuple(entry["shape"]), data[start:][slice(*entry["data_offsets"])], file)
        for name, entry in json.loads(data[8:start].tobytes()).items()
        if name != "__metadata__"
    ]


def fingerprint(source: Source) -> str:
    """Tells checkpoints apart by a little of up to 256 of their tensors, however they are cut into files."""
    tensors, digest = open_tensors(source), hashlib.sha256()
    for name in sorted(tensors)[:: -(-len(tensors) // 256) or 1]:
        digest.update(name.encode() + tensors[name].data[:256].tobytes())
    return digest.hexdigest()[:12]
