"""One training step as a compiled program."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.dense import compiler_options
from moe_jax.models.decoder import Model
from moe_jax.moe import losses
from moe_jax.moe.finding import moe_layers
from moe_jax.options import Count, Natural, Options, Real

Weight = Annotated[Real, pydantic.Field(ge=0)]


class TrainConfig(Options):
    """Attributes:
    balance_loss: The weight of the auxiliary balance loss.
    z_loss: The weight of the router's z-loss.
    bias_update_rate: DeepSeek's step for the selection bias, for models that have one.
    clip_norm: Scale the gradient down to this norm, in which each expert counts once.
    accumulate: Cut each batch into this many parts, which run one after another.
    remat: Keep only each block's input, and compute the rest again in the backward pass.
    rebalance_every: Replan the experts' placement after this many steps. 0 never does.
    """

    balance_loss: Weight = 0.0
    z_loss: Weight = 0.0
    bias_update_rate: Weight = 0.0
    clip_norm: Annotated[Real, pydantic.Field(gt=0)] | None = None
    accumulate: Count = 1
    remat: bool = True
    rebalance_every: Natural = 0


class Batch(NamedTuple):
    """`[batch, length]` each. A segment of -1 is padding, and `targets` marks the tokens that are to be predicted."""

    input_ids: Any
    targets: Any
    segment_ids: Any
    positions: Any


def global_norm(model: nnx.Module, grads: nnx.State) -> Float[Array, ""]:
    """The norm of a module's gradient, with each expert counted once however many replicas it has."""
    tables = {
        (*path, "experts"): layer.slots.get_value() for path, layer in moe_layers(model) if layer.slots is not None
    }
    total = jnp.float32(0)
    for path, variable in nnx.to_flat_state(grads):
        squares = jnp.square(variable[...].astype(jnp.float32))
        if found := next((table for start, table in tables.items() if path[: len(start)] == start), None):
            copies = (found.slot_to_expert[:, None] == found.slot_to_expert).sum(1)
            squares = squares.reshape(len(copies), -1).sum(1) / copies
        total += squares.sum()
    return jnp.sqrt(total)


def summed_loss(model: Model, batch: Batch, *, remat: bool = False) -> tuple[Array, Any]:
    """The negative log-likelihood of the targets, and the model's aux."""
    options = {"segment_ids": batch.segment_ids, "positions": batch.positions, "remat": remat, "return_aux": True}
    log_probs, aux = model.log_probs(batch.input_ids, attention_mask=batch.segment_ids >= 0, **options)
    return -jnp.where(batch.targets[:, 1:], log_probs, 0).sum(), aux


def _step(config: TrainConfig, graph: Any, state: nnx.State, batch: Batch) -> tuple[nnx.State, dict[str, Array]]:
    model, optimizer = nnx.merge(graph, state, copy=True)
    model_graph, params, rest = nnx.split(model, optimizer.wrt, ...)  # type: ignore[misc]
    targets = jnp.maximum(batch.targets[:, 1:].sum(), 1)

    def objective(params: nnx.State, part: Batch) -> tuple[Array, dict[str, Array]]:
        total, aux = summed_loss(nnx.merge(model_graph, params, rest), part, remat=config.remat)
        found = {
            "balance_loss": losses.balance_loss(aux) / config.accumulate,
            "z_loss": losses.z_loss(aux) / config.accumulate,
        }
        value = total / targets + sum(weight * found[name] for name in found if (weight := getattr(config, name)))
        return value, found | {"loss": total / targets, "counts": aux.counts, "rank_counts": aux.rank_counts}

    gradient = functools.partial(jax.grad(objective, has_aux=True), params)
    if config.accumulate == 1:
        grads, metrics = gradient(batch)
    else:
        parts = jax.tree.map(lambda x: x.reshape(-1, config.accumulate, x.shape[1]).swapaxes(0, 1), batch)
        like = jax.eval_shape(gradient, jax.tree.map(lambda x: x[0], parts))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.promote_types(x.dtype, jnp.float32)), like)
        grads, metrics = lax.scan(lambda sums, part: (jax.tree.map(jnp.add, sums, gradient(part)), None), zeros, parts)[
            0
        ]

    metrics["grad_norm"] = norm = global_norm(model, grads)
    shrink = 1 if config.clip_norm is None else config.clip_norm / jnp.maximum(norm, config.clip_norm)
    optimizer.update(model, jax.tree.map(lambda grad, like: (grad * shrink).astype(like.dtype), grads, params))
    for (_, layer), counts in zip(moe_layers(model), metrics["counts"], strict=True) if config.bias_update_rate else ():
        bias: Any = layer.router.selection_bias  # type: ignore[union-attr]
        bias[...] = losses.nudged_bias(bias[...], counts, config.bias_update_rate)
    finite = jnp.isfinite(metrics["loss"] + norm)

    def unless_broken(new: Array, old: Array) -> Array:
        return old if new is old else jnp.where(finite, new, old)

    return jax.tree.map(unless_broken, nnx.state((model, optimizer)), state), metrics


def placed_like(state: nnx.State, place: Any) -> nnx.State:
    """`place(*dims)` for each leaf. A weight's optimiser state is split like it, unless it has another shape."""

    def leaves(_: Any, variable: nnx.Variable) -> nnx.Variable:
        dims = variable.get_metadata().get("dims", ())
        return jax.tree.map(lambda leaf: place(*(dims if leaf.ndim == len(dims) else ())), variable)

    return nnx.map_state(leaves, state)


def lower_train_step(model: Model, optimizer: nnx.Optimizer, config: TrainConfig, batch: Batch) -> jax.stages.Lowered:
    """The program `(state, batch) -> (state, metrics)`, on the state of `(model, optimizer)`, which may be abstract."""
    partition, (graph, state) = model.runtime.partition, nnx.split((model, optimizer))
    step = partition.automatic(
        functools.partial(_step, config, graph), (placed_like(state, partition.spec), partition.spec())
    )
    shardings = partition.layout.mesh and (placed_like(state, partition.sharding), partition.sharding())
    options: dict[str, Any] = {"donate_argnums": 0, "compiler_options": compiler_options(partition.device)}
    return jax.jit(step, in_shardings=shardings, out_shardings=shardings, **options).lower(state, batch)
