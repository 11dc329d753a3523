"""Adding LoRA adapters to a model's attention and experts."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.errors import MoEJaxError, check_choice, check_count, check_positive, uninterrupted
from moe_jax.models.block import block_in, projections_of
from moe_jax.models.decoder import Model
from moe_jax.models.layers import Linear
from moe_jax.moe.layer import MoE, moe_layers, slots_of
from moe_jax.moe.weights import Adapter, for_each_expert, sharding_metadata
from moe_jax.sharding import Dims, Partition

DEFAULT_TARGETS = ("attention", "experts")
TARGETS = DEFAULT_TARGETS


def add_lora(
    model: nnx.Module, rank: int = 8, *, alpha: float | None = None, targets: Sequence[str] = TARGETS, seed: int = 0
) -> None:
    """Add float32 `nnx.LoRAParam`s in place, over plain or packed weights. At first they change nothing.

    Args:
        model: One from `load`; or, with `targets="experts"`, any module that has `MoE` layers.
        alpha: Each adapter is scaled by `alpha / rank`. By default, twice the rank.
        targets: `attention` is the attention's projections, but for an indexer's, a compressor's, and those that
            have a matrix for each head or group.
            `experts` is the routed experts.
    """
    check_count("LoRA's rank", rank)
    targets = [targets] if isinstance(targets, str) else list(targets)
    for target in targets or [""]:
        check_choice("LoRA target", target, TARGETS)
    alpha = 2 * rank if alpha is None else alpha
    check_positive("LoRA's alpha", alpha)
    attach_lora(model, rank, float(alpha), targets, nnx.Rngs(seed))


def attach_lora(model: nnx.Module, rank: int, alpha: float, targets: Sequence[str], rngs: Any = None) -> None:
    """`add_lora`, unchecked. With no `rngs` it makes only shapes, and needs no devices."""

    def factor(partition: Partition, shape: tuple[int, int], bound: float, dims: Dims, experts: Any) -> nnx.LoRAParam:
        value: Any = jax.ShapeDtypeStruct(shape if experts is None else (len(experts), *shape), jnp.float32)
        if rngs is not None:
            draw = jax.jit(_uniform, static_argnums=1, out_shardings=partition.sharding(*dims))
            value = partition.typed(draw(rngs.params(), shape, bound, experts), *dims)
        return nnx.LoRAParam(value, **sharding_metadata(partition, dims))

    def adapter(partition: Partition, weight: nnx.Variable, experts: np.ndarray | None = None) -> Adapter:
        (*_, outputs, inputs), (*lead, out_dim, in_dim) = weight.get_value().shape, weight.dims
        a = factor(partition, (rank, inputs), inputs**-0.5, (*lead, None, in_dim), experts)
        b = factor(partition, (outputs, rank), 0.0, (*lead, out_dim, None), experts)
        return Adapter(a, b, alpha / rank)

    made: list[tuple[Any, nnx.Module]] = []
    for module in _modules_to_adapt(model, targets):
        partition = module.runtime.partition
        if isinstance(module, MoE):
            names, slots = module.config.projections, slots_of(module)
            each = {name: adapter(partition, getattr(module.experts, name), slots) for name in names}
            made.append((module.experts, nnx.Dict(each)))
        else:
            made.append((module, adapter(partition, module.weight)))
    with uninterrupted():
        for owner, lora in made:
            owner.lora = nnx.data(lora)
        if isinstance(model, Model):
            model.lora = (rank, alpha, tuple(sorted(set(targets))))


def without_adapters(model: Model) -> Model:
    """The model as it was before `add_lora`, over the same arrays. It may be called under `jit`."""
    base = jax.tree.map(lambda leaf: leaf, model)
    for _, module in list(nnx.iter_modules(base)):
        if getattr(module, "lora", None) is not None:
            module.lora = None  # type: ignore[attr-defined]
    return base


def _modules_to_adapt(model: nnx.Module, targets: Sequence[str]) -> list[Linear | MoE]:
    modules: list[Linear | MoE] = []
    if isinstance(model, Model):
        adapted = model.lora is not None
        for block in filter(None, map(block_in, model.layers)):
            if "attention" in targets:
                modules += projections_of(block).values()
            if "experts" in targets and block.moe is not None:
                modules.append(block.moe)
    else:
        layers = [layer for _, layer in moe_layers(model)]
        if "attention" in targets:
            raise MoEJaxError(
                f"add_lora finds the attention only in a model from moe_jax.load. For this {type(model).__name__}, "
                "give targets='experts'."
            )
        adapted = any(layer.experts.lora is not None for layer in layers)
        modules += layers
    if adapted:
        raise MoEJaxError("The model already has LoRA adapters. Load it again for new ones.")
    return modules


def _uniform(key: jax.Array, shape: tuple[int, int], bound: float, experts: Any) -> jax.Array:
    return for_each_expert(lambda key: jax.random.uniform(key, shape, jnp.float32, -bound, bound), key, experts)
