"""A model whose weights are only shapes, to be measured, compiled for, or filled in."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.models.config import ModelConfig, check_layout
from moe_jax.models.decoder import Model
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import ShapesOnly, packed_shapes
from moe_jax.quant.packed import Packed, random_packed


class Slot(NamedTuple):
    """The attribute of a module that holds one weight."""

    path: str
    module: nnx.Module
    name: str

    @property
    def variable(self) -> nnx.Variable:
        return getattr(self.module, self.name)

    def pack(self, runtime: Runtime, format: str, *details: Any) -> None:
        setattr(self.module, self.name, packed_shapes(self.path, self.variable, runtime.partition, format, *details))


def slots(model: Model) -> Iterator[Slot]:
    for path, module in nnx.iter_modules(model):
        for name, value in list(vars(module).items()):
            if isinstance(value, nnx.Variable):
                yield Slot(".".join(map(str, (*path, name))), module, name)


def skeleton(config: ModelConfig, runtime: Runtime, format: str | None = None) -> Model:
    """It needs no devices. As in the published checkpoints, FP8 packs dense layers too, and 4 bits only the experts."""
    check_layout(config, runtime.layout)
    model = Model(config, runtime, ShapesOnly())
    if format:
        for slot in slots(model):
            if slot.variable.get_metadata().get("kind") in (("experts", "dense") if format == "fp8" else ("experts",)):
                slot.pack(runtime, format)
    return model


def place(model: Model) -> Model:
    """Give a skeleton's shapes their shardings."""
    for slot in slots(model):
        sharding = model.runtime.partition.sharding(*slot.variable.dims)
        slot.variable.set_value(jax.tree.map(lambda x, s=sharding: x.update(sharding=s), slot.variable.get_value()))
    return model


def random_weight(variable: nnx.Variable, seed: int) -> Any:
    """Made where it will live, and already packed if it is to be."""
    like = variable.get_value()
    packing = (like.format, like.block) if isinstance(like, Packed) else None
    leaf = jax.tree.leaves(like)[0]
    make = jax.jit(_random, static_argnums=(1, 2, 3, 4), out_shardings=leaf.sharding)
    return jax.block_until_ready(make(seed, like.shape, leaf.dtype, packing, variable.get_metadata().get("fill")))


def _random(seed: int, shape: tuple[int, ...], dtype: jnp.dtype, packing: tuple | None, fill: float | None) -> Any:
    def matrix(key: jax.Array) -> Any:
        if packing:
            return random_packed(key, shape, *packing)
        bound = (3 / shape[-1]) ** 0.5
        return jax.random.uniform(key, shape, jnp.float32, -bound, bound).astype(dtype)

    return matrix(jax.random.key(seed)) if fill is None else jnp.full(shape, fill, dtype)
