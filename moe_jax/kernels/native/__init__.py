"""The compiled CPU kernels: loading their library, and calling them through XLA's foreign function interface."""

import ctypes
import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.kernels.activation import Activation, activation_named
from moe_jax.kernels.devices import Target
from moe_jax.quant.packed import FORMATS, Matrix, Packed, Storage

LIBRARY = Path(__file__).with_name("libkernels.so")


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(LIBRARY)
    library.moe_jax_path_name.restype = ctypes.c_char_p
    return library


def obstacle(target: Target) -> str | None:
    if not target.is_cpu:
        return f"they run on CPUs, and the device is {target.device.device_kind}"
    return _missing()


@functools.cache
def _missing() -> str | None:
    cost = "Without them a model runs 1.3 to 3 times slower, and many times slower with packed weights"
    if not LIBRARY.exists():
        return f"they are not built. Install a C++ compiler (GCC 11 or Clang 17), then this package again. {cost}"
    try:
        _library()
    except OSError as error:
        return f"their library does not load ({error}). Install this package again, from source. {cost}"
    return None


@functools.cache
def paths() -> tuple[str, ...]:
    """The instruction sets that the library has code for and this CPU can run, the fastest first."""
    names = itertools.takewhile(bool, map(_library().moe_jax_path_name, itertools.count()))
    return tuple(name.decode() for name in names)


@functools.cache
def _target(handler: str) -> str:
    name = f"moe_jax_{handler}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(_library(), name)), platform="cpu")
    return name


def call(handler: str, results: Any, *arrays: Any, aliases: Any = None, **attributes: Any) -> Any:
    """Run a handler. None among the arrays is passed as an empty one. `aliases` maps arrays to results in place."""
    # An empty NumPy array would become an input of the enclosing `shard_map`, which crashes JAX 0.11.2's compiler.
    given = (jnp.zeros(0, jnp.float32) if array is None else array for array in arrays)
    run = jax.ffi.ffi_call(_target(handler), results, vmap_method="sequential", input_output_aliases=aliases)
    return run(*given, **attributes)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """On a CPU `lax.empty` writes zeros, and so takes all its memory at once."""
    return call("allocate", jax.ShapeDtypeStruct(shape, dtype))


def result(shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """The kernels write bfloat16 or float32, so a caller that wants float16 converts it."""
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16 if jnp.dtype(dtype) == jnp.bfloat16 else jnp.float32)


@dataclasses.dataclass(frozen=True)
class VectorPath:
    """The tuning record of every native kernel.

    Attributes:
        path: An index into `paths()`. So 0 is the fastest on whichever machine runs the program.
    """

    backend = "native"
    path: int = 0

    def variants(self) -> list[Self]:
        return [dataclasses.replace(self, path=index) for index in range(len(paths()))]


def matmul_obstacle(storage: Storage) -> str | None:
    if storage.block is None:
        return None
    if storage.offsets and storage.block[0] > 1:
        return f"an offset must belong to one output, and here it covers {storage.block[0]}"
    if storage.block[1] % FORMATS[storage.format].per_word:
        return f"a scale must cover whole words of {storage.format} weights, and here it covers {storage.block[1]}"
    return None


def matmul_operands(weight: Matrix, bias: jax.Array | None = None) -> list[jax.Array | None]:
    if not isinstance(weight, Packed):
        return [weight, None, None, None, None, bias]
    overall_scale = None if weight.overall_scale is None else weight.overall_scale[..., :1, :1]
    return [weight.words, weight.high_words, weight.scales, weight.offsets, overall_scale, bias]


def matmul_attributes(weight: Matrix, activation: str | None = None) -> dict[str, Any]:
    format, block = (weight.format, weight.block) if isinstance(weight, Packed) else ("", (1, 1))
    blocks = {"block_outputs": block[0], "block_inputs": block[1]}
    return {"format": format, **blocks, **activation_attributes(activation)}


def activation_attributes(activation: str | None) -> dict[str, Any]:
    kind, *limits = activation_named(activation) if activation else Activation("")
    return {"activation": kind, "limits": np.array(limits, np.float32)}
