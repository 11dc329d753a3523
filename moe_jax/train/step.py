"""One training step as a compiled program."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, PyTree

from moe_jax.kernels.dense import compiler_options
from moe_jax.models.decoder import Model
from moe_jax.moe import losses
from moe_jax.moe.layer import ModelAux, MoE, moe_layers
from moe_jax.moe.weights import is_callers
from moe_jax.options import Count, Natural, Options, Real
from moe_jax.train.objective import Objective, TrainBatch, count_targets
from moe_jax.train.scattering import placed_like

NonNegative = Annotated[Real, pydantic.Field(ge=0)]
Positive = Annotated[Real, pydantic.Field(gt=0)]


class TrainConfig(Options):
    """The options of a training step.

    Attributes:
        balance_loss: The weight of the auxiliary balance loss.
        z_loss: The weight of the router's z-loss.
        bias_update_rate: DeepSeek's step for the selection bias, for models that have one.
        clip_norm: Scale the gradient down to this norm, in which each expert counts once.
        accumulate: Gradient accumulation: cut each batch into this many micro-batches, for the same gradient.
        remat: Keep only each block's input, and compute the rest again in the backward pass.
        rebalance_every: Replan the experts' placement after this many steps. 0 never does.
        shard_weights: Split the dense weights over the data-parallel ranks too (FSDP).
        seed: For the config's `router_jitter_noise` and `attention_dropout`.
    """

    balance_loss: NonNegative = 0.0
    z_loss: NonNegative = 0.0
    bias_update_rate: NonNegative = 0.0
    clip_norm: Positive | None = None
    accumulate: Count = 1
    remat: bool = True
    rebalance_every: Natural = 0
    shard_weights: bool = False
    seed: Annotated[Natural, pydantic.Field(lt=2**63)] = 0


NEXT_TOKENS = Objective()
type _Carry = tuple[nnx.State, PyTree]  # The state of a caller's own modules, and results.


def global_norm(model: nnx.Module, grads: nnx.State) -> Float[Array, ""]:
    """The norm of a module's gradient, with each expert counted once however many replicas it has."""
    slots = {
        (*path, "experts"): layer.slots["slot_to_expert"][...]
        for path, layer in nnx.iter_modules(model)
        if isinstance(layer, MoE) and layer.slots is not None
    }
    total = jnp.float32(0)
    for path, variable in nnx.to_flat_state(grads):
        squares = jnp.square(variable[...].astype(jnp.float32))
        experts = next((experts for start, experts in slots.items() if path[: len(start)] == start), None)
        if experts is not None:
            copies = (experts[..., :, None] == experts[..., None, :]).sum(-1)
            squares = squares.sum(tuple(range(copies.ndim, squares.ndim))) / copies
        total += squares.sum()
    return jnp.sqrt(total)


def in_parts(batch: TrainBatch, count: int) -> TrainBatch:
    """`count` micro-batches along a new first axis. Each takes every `count`th row, so that no row changes its rank."""
    return jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)


def joined(parts: Array) -> Array:
    """The results of `in_parts`' micro-batches, in the order of the batch's rows."""
    return parts.swapaxes(0, 1).reshape(-1, *parts.shape[2:])


def _gradient(
    config: TrainConfig, objective: Objective, model: Model, wrt: nnx.filterlib.Filter, batch: TrainBatch
) -> tuple[nnx.State, dict[str, Array]]:
    """The whole batch's gradient and metrics. Each micro-batch (part) is weighted by its tokens, without padding.

    The state of a caller's own modules, such as their random numbers, goes from part to part, and then to `model`.
    """
    graph, params, state, rest = nnx.split(model, wrt, lambda _, x: is_callers(x), ...)  # type: ignore[misc]
    tokens = jnp.maximum((batch.segment_ids >= 0).sum(), 1)

    def forward(
        params: nnx.State, state: nnx.State, part: TrainBatch
    ) -> tuple[nnx.State, tuple[Array, ModelAux | None]]:
        own = nnx.merge(graph, params, state, rest, copy=True)
        results = objective.scores(own, part, config.remat)
        return nnx.state(own, nnx.All(nnx.Not(wrt), lambda _, x: is_callers(x))), results

    def total_loss(
        params: nnx.State, state: nnx.State, part: TrainBatch, objective: Objective, batch_counts: Array | None
    ) -> tuple[Array, tuple[nnx.State, dict[str, Array]]]:
        state, (scores, aux) = forward(params, state, part)
        loss, own = objective.loss(scores, part, batch)
        if aux is None:
            return loss, (state, own | {"loss": loss, "balance_loss": jnp.zeros(()), "z_loss": jnp.zeros(())})
        share = (part.segment_ids >= 0).sum() / tokens
        probs = share * losses.mean_probs(aux)
        found = {
            "balance_loss": losses.balance_of(probs, aux.counts if batch_counts is None else batch_counts),
            "z_loss": share * losses.z_loss(aux),
        }
        value = loss + sum(weight * found[name] for name in found if (weight := getattr(config, name)))
        sums = {"loss": loss, "probs": probs, "counts": aux.counts, "rank_counts": aux.rank_counts}
        return value, (state, own | found | sums)

    def gradient(state: nnx.State, part: TrainBatch, objective: Objective, counts: Array | None) -> _Carry:
        grads, (state, metrics) = jax.grad(total_loss, has_aux=True)(params, state, part, objective, counts)
        return state, (grads, metrics)

    if config.accumulate == 1:
        state, (grads, metrics) = gradient(state, batch, objective, None)
    else:
        # The balance loss needs the whole batch's counts, and a caller's loss may compare any rows. So a first pass
        # takes the whole batch forward. The slopes of that loss there become the tokens' weights.
        counts, whole = None, {}
        if config.balance_loss or objective.compares_rows:
            _, results = lax.scan(functools.partial(forward, params), state, in_parts(batch, config.accumulate))
            scores, aux = results
            counts = aux.counts.sum(0) if aux is not None and config.balance_loss else None
        if objective.compares_rows:
            (loss, own), slopes = jax.value_and_grad(objective.loss, has_aux=True)(joined(scores), batch, batch)
            whole = own | {"loss": loss}
            batch = batch._replace(token_weights=jnp.pad(-slopes * count_targets(batch), [(0, 0), (1, 0)]))
        of_part = functools.partial(
            gradient, objective=NEXT_TOKENS if objective.compares_rows else objective, counts=counts
        )
        state, (grads, metrics) = _sum_over(in_parts(batch, config.accumulate), of_part, state)
        metrics |= whole
    nnx.update(model, state)
    if (probs := metrics.pop("probs", None)) is not None:
        metrics["balance_loss"] = losses.balance_of(probs, metrics["counts"])
    return grads, metrics


def _sum_over(parts: TrainBatch, fn: Callable[[nnx.State, TrainBatch], _Carry], state: nnx.State) -> _Carry:
    """Scan `fn(state, part) -> (state, results)` over the parts. Returns the last state, and the sums in float32."""
    _, like = jax.eval_shape(fn, state, jax.tree.map(lambda x: x[0], parts))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.promote_types(x.dtype, jnp.float32)), like)

    def add(carried: _Carry, part: TrainBatch) -> tuple[_Carry, None]:
        state, results = fn(carried[0], part)
        return (state, jax.tree.map(jnp.add, carried[1], results)), None

    return lax.scan(add, (state, zeros), parts)[0]


def _step(
    config: TrainConfig, graph: nnx.GraphDef, state: nnx.State, batch: TrainBatch, objective: Objective
) -> tuple[nnx.State, dict[str, Array]]:
    model, optimizer = nnx.merge(graph, state, copy=True)
    if model.config.has_noise:
        key = jax.random.fold_in(jax.random.key(config.seed), optimizer.step[...])
        batch = batch._replace(noise_keys=jax.random.split(key, len(batch.input_ids)))
    grads, metrics = _gradient(config, objective, model, optimizer.wrt, batch)
    params = nnx.state(model, optimizer.wrt)
    metrics["grad_norm"] = norm = global_norm(model, grads)
    shrink = 1 if config.clip_norm is None else config.clip_norm / jnp.maximum(norm, config.clip_norm)
    optimizer.update(model, jax.tree.map(lambda grad, like: (grad * shrink).astype(like.dtype), grads, params))
    for (_, layer), counts in zip(moe_layers(model), metrics["counts"], strict=True) if config.bias_update_rate else ():
        if (bias := getattr(layer.router, "selection_bias", None)) is not None:  # A caller's router may have none.
            bias[...] = losses.nudged_bias(bias[...], counts, config.bias_update_rate)
    finite = jnp.isfinite(metrics["loss"] + norm)

    def unless_broken(new: Array, old: Array) -> Array:
        return old if new is old else jnp.where(finite, new, old)

    return jax.tree.map(unless_broken, nnx.state((model, optimizer)), state), metrics


def lower_train_step(
    model: Model, optimizer: nnx.Optimizer, config: TrainConfig, batch: TrainBatch, objective: Objective = NEXT_TOKENS
) -> jax.stages.Lowered:
    """The program `(state, batch, objective) -> (state, metrics)`. The model and the optimiser may be abstract."""
    partition, (graph, state) = model.runtime.partition, nnx.split((model, optimizer))
    step = partition.automatic(
        functools.partial(_step, config, graph), (placed_like(state, partition.spec), partition.spec())
    )
    shardings = partition.layout.mesh and (placed_like(state, partition.sharding), partition.sharding())
    options: dict[str, Any] = {"donate_argnums": 0, "compiler_options": compiler_options(partition.device)}
    program = jax.jit(step, in_shardings=shardings and (*shardings, None), out_shardings=shardings, **options)
    return program.lower(state, batch, objective)
