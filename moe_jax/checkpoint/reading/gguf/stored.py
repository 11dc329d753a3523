"""A GGUF's tensors as they are stored, each as the matrices that it holds."""

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from moe_jax.checkpoint.reading.gguf import blocks
from moe_jax.checkpoint.reading.gguf.header import Entry
from moe_jax.checkpoint.reading.gguf.matrices import FLOAT32
from moe_jax.checkpoint.reading.gguf.paths import NGRAM_TABLE, path_of
from moe_jax.checkpoint.reading.views import Converted
from moe_jax.errors import MoEJaxError
from moe_jax.files import blaming
from moe_jax.quant.packed import Packed, Storage

_STACKS = ("moe.experts.", "attention.k_up", "attention.v_up")
_ONE_ROW = ("moe.shared_gate", "_connection.query")
_VECTORS = ("attention.log_rate", "attention.skip", "attention.norm.weight")
# RoPE's factors went into the config. The draft layer's tables are copies, activations are not quantised, and the last
# is a router's bias for images.
_UNREAD = re.compile(
    r"rope_freqs\.weight|.*\.(nextn\.(embed_tokens|shared_head_head)\.weight|(input|k|v)_scale|exp_probs_b_vl\.bias)"
)
_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,4})\.weight")  # As in Mixtral's first files.


class Weight(NamedTuple):
    """One of the model's weights.

    Attributes:
        name: The tensor that it comes from.
        part: The number of the file that holds it.
        matrices: One matrix or vector, or one for each expert or head.
        data: For each of those, stored bytes that stand for it in a digest.
        kind: If the weight is of whole numbers, their type as safetensors spells it. `data` is then just those.
    """

    name: str
    part: int
    matrices: list[Converted]
    data: list[np.ndarray]
    kind: str = "GGUF"

    def holding(self, values: np.ndarray) -> "Weight":
        """A weight that goes with this one, and that the file has no tensor for."""
        matrix = Converted(values.shape, Storage(values.dtype.name), values.__getitem__)
        kind = "I64" if values.dtype == np.int64 else "GGUF"
        return self._replace(matrices=[matrix], data=[values.view(np.uint8)], kind=kind)

    def changed(self, change: Callable[[Converted], Converted]) -> "Weight":
        return self._replace(matrices=[change(matrix) for matrix in self.matrices])

    def take(self, rows: slice | np.ndarray) -> "Weight":
        return self.changed(lambda matrix: matrix.take(rows))

    def check(self, *shape: int, count: int = 1) -> "Weight":
        """Itself, if it has `count` matrices whose shapes start so."""
        own = self.matrices[0].shape
        if own[: len(shape)] != shape or len(self.matrices) != count:
            stored, wanted = ((len(self.matrices), *own), (count, *shape)) if count > 1 else (own, shape)
            raise MoEJaxError(
                f"Tensor {self.name} has shape {stored}, but the metadata calls for it to start {wanted}."
            )
        return self


type Weights = dict[str, Weight]  # By path in the model, or in a block.


def stored_tensors(architecture: str, entries: Mapping[str, Entry], parts: list[np.ndarray]) -> Weights:
    """The tensors as they are stored, by their own names. NVFP4's overall scales have joined their matrices."""
    data = {name: parts[entry.part][entry.start :][: entry.size] for name, entry in entries.items()}
    scale_names = {name: name.removesuffix("weight") + "scale" for name in entries if entries[name].type == "NVFP4"}
    found, apart = dict[str, Weight](), dict[str, dict[int, Weight]]()
    for name in sorted(entries.keys() - scale_names.values()):
        if _UNREAD.fullmatch(name):
            continue
        kind, path = entries[name].type, path_of(architecture, name) or ""
        count, shape = _as_held(name, path, entries[name])
        scale = scale_names.get(name, "")
        if scale in entries and (entries[scale].type, entries[scale].size) != ("F32", 4 * count):
            raise MoEJaxError(f"Tensor {scale} must be {count} float32 scales, so the file is damaged.")
        each, scales = list(data[name].reshape(count, -1)), data.get(scale, np.ones(count, np.float32).view(np.uint8))
        view = _decoded if name == NGRAM_TABLE else _matrix
        matrices = [view(name, kind, shape, *own) for own in zip(each, scales.reshape(count, 4), strict=True)]
        weight = Weight(name, entries[name].part, matrices, each, "I32" if kind == "I32" else "GGUF")
        if expert := _ONE_EXPERT.fullmatch(name):
            apart.setdefault(f"{expert[1]}_exps.weight", {})[int(expert[2])] = weight
        else:
            found[name] = weight
    for name, experts in apart.items():
        ordered = [experts[number] for number in range(len(experts)) if number in experts]
        found[name] = Weight(
            name,
            min(one.part for one in experts.values()),
            [one.matrices[0] for one in ordered],
            [one.data[0] for one in ordered],
        )
        if len(ordered) != len(experts):
            raise MoEJaxError(f"The tensors of the experts in {name} are not numbered from 0 without a gap.")
    return found


def _as_held(name: str, path: str, entry: Entry) -> tuple[int, tuple[int, ...]]:
    """How many matrices a tensor has, and their shape. The converter and the quantiser add and drop axes of 1."""
    count, shape, size = 1, entry.shape, math.prod(entry.shape)
    if path.startswith(_STACKS) and len(shape) > 1:
        count, shape = shape[0], shape[1:]
    elif path.endswith(_ONE_ROW):
        shape = (1, size)
    elif path in _VECTORS:
        shape = (size,)
    elif path.endswith("conv"):
        shape = (size // shape[-1], 1, shape[-1])
    is_misshapen = len(shape) > 2 + path.endswith("conv") or (len(shape) != 2 and blocks.TYPES[entry.type].unpack)
    if is_misshapen or count > 2**14 or (entry.type == "I32") != (path == "token_routes"):
        raise MoEJaxError(f"Tensor {name} has shape {entry.shape} in {entry.type}, which no such weight has.")
    return count, shape


def _decoded(name: str, kind: str, shape: tuple[int, ...], data: np.ndarray, overall_scale: np.ndarray) -> Converted:
    """A matrix whose rows are read as float32 with no call to JAX, so that a running step can ask for them."""

    def read(rows: np.ndarray) -> np.ndarray:
        values = blocks.decode(kind, data.reshape(shape[0], -1)[rows]).reshape(len(rows), *shape[1:])
        return values * overall_scale.view(np.float32)

    return Converted(shape, FLOAT32, read)


def _matrix(name: str, kind: str, shape: tuple[int, ...], data: np.ndarray, overall_scale: np.ndarray) -> Converted:
    def read(rows: np.ndarray) -> np.ndarray | Packed:
        with blaming(f"Tensor {name}"):
            converted = blocks.convert(kind, data.reshape(shape[0], -1)[rows], overall_scale.view(np.float32).item())
        return converted.reshape(len(rows), *shape[1:]) if isinstance(converted, np.ndarray) else converted

    return Converted(shape, blocks.TYPES[kind].storage, read)
