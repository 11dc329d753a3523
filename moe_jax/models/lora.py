"""Adding LoRA adapters to a model, and marking the modules that are trained in full beside them.

A module keeps its adapters in `lora`. A weight that is trained in full becomes a float32 `nnx.LoRAParam`, and its
module keeps the original in `frozen`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.errors import MoEJaxError, check_choice, check_count, check_positive, uninterrupted
from moe_jax.models.decoder import Model
from moe_jax.models.lora_targets import (
    ALL_LINEAR,
    IN_A_LAYER,
    LINEAR,
    NORMS,
    TABLES,
    Weight,
    named_by,
    shortest_names,
    weights_of,
)
from moe_jax.moe.layer import slots_of
from moe_jax.moe.weights import Adapter, for_each_expert, sharding_metadata
from moe_jax.quant.packed import Matrix, Packed, expand
from moe_jax.sharding import Dims, Partition

DEFAULT_TARGETS = ("attention", "experts")
TARGETS = (*LINEAR, *TABLES, ALL_LINEAR)


def add_lora(
    model: nnx.Module,
    rank: int = 8,
    *,
    alpha: float | None = None,
    targets: Sequence[str] = DEFAULT_TARGETS,
    modules_to_save: Sequence[str] = (),
    ensure_weight_tying: bool = False,
    seed: int = 0,
) -> None:
    """Add float32 `nnx.LoRAParam`s in place, over plain or packed weights. At first they change nothing.

    Args:
        model: One from `load`; or, for `experts`, `shared_experts` and `router`, any module that has `MoE` layers.
        alpha: Each adapter is scaled by `alpha / rank`. By default, twice the rank.
        targets: Any of `attention`, `kv_b_proj`, `mlp`, `experts`, `shared_experts`, `router`, `other` for the
            remaining linear maps, `embedding` and `head`. `all-linear` is all but the last two.
        modules_to_save: What is trained in full, with no adapter: a target's name, `norms`, or a path such as
            `layers.3.mlp`. These weights become float32 `nnx.LoRAParam`s too.
        ensure_weight_tying: An embedding and a head that are tied share one adapter, or are trained as one. By default,
            as in PEFT, changing either unties them.
    """
    check_count("LoRA's rank", rank)
    targets, names = _as_list("targets", targets), _as_list("modules_to_save", modules_to_save)
    for target in targets or [""]:
        check_choice("LoRA target", target, TARGETS)
    alpha = 2 * rank if alpha is None else alpha
    check_positive("LoRA's alpha", alpha)
    check_lora(model, targets, names)
    attach_lora(model, rank, float(alpha), targets, names, ensure_weight_tying, nnx.Rngs(seed))


def _as_list(argument: str, names: Sequence[str] | None) -> list[str]:
    try:
        found = [names] if isinstance(names, str) else list(() if names is None else names)
    except TypeError:
        found = [names]  # type: ignore[list-item]
    if not all(isinstance(name, str) for name in found):
        raise MoEJaxError(f"{argument} must be a list of names, not {names!r}.")
    return found


def check_lora(model: nnx.Module, targets: Sequence[str], names: Sequence[str]) -> None:
    """Refuse targets, or `names` of modules to save, that do not fit a model, whose weights may be shapes."""
    weights = weights_of(model, model.head or model.embedding) if isinstance(model, Model) else weights_of(model)
    if not isinstance(model, Model) and (others := sorted(set(targets) - {*IN_A_LAYER, ALL_LINEAR})):
        raise MoEJaxError(
            f"add_lora finds the {others[0]} only in a model from moe_jax.load. For this {type(model).__name__}, "
            "give targets='experts'."
        )
    if (isinstance(model, Model) and model.lora) or any(weight.adapter for weight in weights):
        raise MoEJaxError("The model already has LoRA adapters. Load it again for new ones.")
    groups = [group for group in (*TARGETS, NORMS) if any(weight.group == group for weight in weights)]
    for name in names:
        if not named_by([name], weights):
            raise MoEJaxError(
                f"modules_to_save has {name!r}, which names no weight that can be trained. This model has "
                f"{', '.join(groups)}, and paths such as {weights[0].path!r}."
            )
    wanted, saved = _expanded(targets, weights), {weight.path for weight in named_by(names, weights)}
    if not any(weight.group in wanted and weight.path not in saved for weight in weights):
        raise MoEJaxError(
            f"The targets {list(targets)} leave nothing to take an adapter{' beside modules_to_save' * bool(names)}. "
            f"This model has {', '.join(group for group in groups if group != NORMS)}."
        )


def _expanded(targets: Sequence[str], weights: Sequence[Weight]) -> set[str]:
    """The targets, with those that the model has in place of `all-linear`."""
    linear = {weight.group for weight in weights if weight.group in LINEAR} if ALL_LINEAR in targets else set()
    return {target for target in (*targets, *linear) if target and target != ALL_LINEAR}


def attach_lora(
    model: nnx.Module,
    rank: int,
    alpha: float,
    targets: Sequence[str],
    modules_to_save: Sequence[str] = (),
    ensure_weight_tying: bool = False,
    rngs: Any = None,
) -> None:
    """`add_lora`, unchecked. With no `rngs` it makes only shapes, and needs no devices."""
    names, head = list(modules_to_save), None
    if isinstance(model, Model) and model.head is None:
        saves_it, adapts_it = any(name.partition(".")[0] in TABLES for name in names), set(targets) & set(TABLES)
        if ensure_weight_tying:
            names, targets = names + ["embedding"] * saves_it, [*targets, *(TABLES if adapts_it else ())]
        elif saves_it or adapts_it:  # A copy, since a training step consumes each of the model's arrays.
            head = jax.tree.map(jnp.copy if rngs else lambda shape: shape, model.embedding)
    weights = weights_of(model, head)
    wanted = _expanded(targets, weights)

    def partition_of(weight: Weight) -> Partition:
        return (weight.layer or model).runtime.partition  # type: ignore[attr-defined]

    saved = {weight.path: _trainable(weight, partition_of(weight), rngs) for weight in named_by(names, weights)}
    adapters = {
        weight.path: _new_adapter(weight, partition_of(weight), rank, alpha, rngs)
        for weight in weights
        if weight.group in wanted and weight.path not in saved
    }
    with uninterrupted():
        for weight in weights:
            if weight.path in saved:
                _keep(weight, "frozen", weight.variable)
                setattr(weight.module, weight.name, saved[weight.path])
            elif weight.path in adapters and weight.name == "weight":
                weight.module.lora = nnx.data(adapters[weight.path])  # type: ignore[attr-defined]
            elif weight.path in adapters:
                _keep(weight, "lora", adapters[weight.path])
        if isinstance(model, Model):
            model.lora = (rank, alpha, tuple(sorted(wanted)))
            if head is not None:
                model.head, model.config = nnx.data(head), dataclasses.replace(model.config, tie_embeddings=False)


def _keep(weight: Weight, attribute: str, value: Adapter | nnx.Variable) -> None:
    """Put a value under the weight's name, in one of its module's dictionaries."""
    if getattr(weight.module, attribute, None) is None:
        setattr(weight.module, attribute, nnx.data(nnx.Dict()))
    getattr(weight.module, attribute)[weight.name] = value


def _new_adapter(weight: Weight, partition: Partition, rank: int, alpha: float, rngs: Any) -> Adapter:
    (*_, outputs, inputs), (*lead, out_dim, in_dim) = weight.variable.get_value().shape, weight.variable.dims
    experts = slots_of(weight.layer) if weight.layer and lead else None

    def factor(shape: tuple[int, int], bound: float, dims: Dims) -> nnx.LoRAParam:
        value: Any = jax.ShapeDtypeStruct(shape if experts is None else (len(experts), *shape), jnp.float32)
        if rngs is not None:
            draw = jax.jit(_uniform, static_argnums=1, out_shardings=partition.sharding(*dims))
            value = partition.typed(draw(rngs.params(), shape, bound, experts), *dims)
        return nnx.LoRAParam(value, **sharding_metadata(partition, dims))

    # The spreads are PEFT's: for an embedding, a variance of 1.
    a = factor((rank, inputs), 3**0.5 if weight.group == "embedding" else inputs**-0.5, (*lead, None, in_dim))
    return Adapter(a, factor((outputs, rank), 0.0, (*lead, out_dim, None)), alpha / rank)


def _uniform(key: jax.Array, shape: tuple[int, int], bound: float, experts: Any) -> jax.Array:
    return for_each_expert(lambda key: jax.random.uniform(key, shape, jnp.float32, -bound, bound), key, experts)


def _trainable(weight: Weight, partition: Partition, rngs: Any) -> nnx.LoRAParam:
    """A float32 copy of a weight."""
    old = weight.variable
    value: Any = jax.ShapeDtypeStruct(old.get_value().shape, jnp.float32)
    if rngs is not None:
        widen = partition.automatic(_in_float32, partition.spec(*old.dims))
        value = jax.jit(widen, out_shardings=partition.sharding(*old.dims))(old.get_value())
    details = {name: old.get_metadata(name, None) for name in ("kind", "exact")}
    return nnx.LoRAParam(value, **details, **sharding_metadata(partition, old.dims))


def _in_float32(value: Matrix) -> jax.Array:
    if not isinstance(value, Packed):
        return jnp.array(value, jnp.float32)
    return jax.vmap(_in_float32)(value) if len(value.shape) == 3 else expand(value, jnp.float32)


def lora_settings(model: Model) -> dict[str, Any] | None:
    """The arguments of `add_lora` that give such adapters as the model's, as JSON data. Unused ones are left out."""
    if model.lora is None:
        return None
    (rank, alpha, targets), weights = model.lora, weights_of(model)
    settings: dict[str, Any] = {"rank": rank, "alpha": alpha, "targets": list(targets)}
    if saved := [weight for weight in weights if weight.is_saved]:
        settings["modules_to_save"] = shortest_names(saved, weights)
    if model.head is None and any(one.group == "embedding" and (one.adapter or one.is_saved) for one in weights):
        settings["ensure_weight_tying"] = True
    return settings


def is_added(path: str) -> bool:
    """Whether the variable at a path is no weight of a checkpoint's, but an adapter's factor or a frozen original."""
    return ".lora." in path or ".frozen." in path


def without_adapters(model: Model) -> Model:
    """The model as it was before `add_lora`, over the same arrays. It may be called under `jit`."""
    base = jax.tree.map(lambda leaf: leaf, model)
    for _, module in list(nnx.iter_modules(base)):
        for name, original in (getattr(module, "frozen", None) or {}).items():
            setattr(module, name, original)
        for attribute in ("lora", "frozen"):
            if getattr(module, attribute, None) is not None:
                setattr(module, attribute, None)
    return base
