"""A model whose weights are only shapes, to be measured, compiled for, or filled in."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.models.config import ModelConfig, check_layout
from moe_jax.models.decoder import Model
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.slots import SlotTables
from moe_jax.moe.weights import ShapesOnly, for_each_expert, packed_shapes
from moe_jax.quant.packed import Packed, random_packed


class Site(NamedTuple):
    """The attribute of a module that holds one weight."""

    path: str
    module: nnx.Module
    name: str

    @property
    def variable(self) -> nnx.Variable:
        return getattr(self.module, self.name)

    def pack(self, runtime: Runtime, format: str, *details: Any) -> None:
        setattr(self.module, self.name, packed_shapes(self.path, self.variable, runtime.partition, format, *details))


def sites(model: Model) -> Iterator[Site]:
    for path, module in nnx.iter_modules(model):
        for name, value in list(vars(module).items()):
            if isinstance(value, nnx.Variable) and not isinstance(value, SlotTables):
                yield Site(".".join(map(str, (*path, name))), module, name)


def skeleton(config: ModelConfig, runtime: Runtime, format: str | None = None, num_slots: int | None = None) -> Model:
    """It needs no devices. As in the published checkpoints, FP8 packs dense layers too, and 4 bits only the experts."""
    check_layout(config, runtime.layout)
    model = Model(config, runtime, ShapesOnly(), num_slots)
    if format:
        for site in sites(model):
            if site.variable.get_metadata().get("kind") in (("experts", "dense") if format == "fp8" else ("experts",)):
                site.pack(runtime, format)
    return model


def place(model: Model) -> Model:
    """Give a skeleton's shapes their shardings. Its slot tables go to the devices, unless those are absent."""
    for site in sites(model):
        sharding = model.runtime.partition.sharding(*site.variable.dims)
        site.variable.set_value(jax.tree.map(lambda x, s=sharding: x.update(sharding=s), site.variable.get_value()))
    partition = model.runtime.partition
    for tables in (block.moe.slots for block in model.layers if block.moe and block.moe.slots is not None):
        if partition.device in jax.local_devices():
            tables.set_value(jax.device_put(tables.get_value(), partition.sharding()))
        else:
            shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=partition.sharding()), tables.get_value()
            )
            tables.set_value(shapes)
    return model


def random_weight(variable: nnx.Variable, seed: int, slot_to_expert: np.ndarray) -> Any:
    """Made where it will live, and already packed if it is to be."""
    like = variable.get_value()
    packing = (like.format, like.block) if isinstance(like, Packed) else None
    leaf = jax.tree.leaves(like)[0]
    make = jax.jit(_random, static_argnums=(1, 2, 3, 4), out_shardings=leaf.sharding)
    fill, experts = variable.get_metadata().get("fill"), slot_to_expert if variable.dims[0] == "experts" else None
    return jax.block_until_ready(make(seed, like.shape, leaf.dtype, packing, fill, experts))


def _random(
    seed: int, shape: tuple[int, ...], dtype: jnp.dtype, packing: tuple | None, fill: float | None, experts: Any
) -> Any:
    def matrix(key: jax.Array) -> Any:
        if packing:
            return random_packed(key, shape[-2:], *packing)
        bound = (3 / shape[-1]) ** 0.5
        return jax.random.uniform(key, shape[-2:], jnp.float32, -bound, bound).astype(dtype)

    return for_each_expert(matrix, jax.random.key(seed), experts) if fill is None else jnp.full(shape, fill, dtype)
