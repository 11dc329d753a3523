"""One training step as a compiled program."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, PyTree

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.dense import compiler_options
from moe_jax.models.decoder import Model
from moe_jax.moe import losses
from moe_jax.moe.layer import ModelAux, MoE, moe_layers
from moe_jax.moe.weights import is_callers
from moe_jax.options import Count, Natural, Options, Real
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


class TrainBatch(NamedTuple):
    """The arrays of one training step. The first five are `[batch, length]`, and a segment of -1 is padding.

    `targets` marks the tokens to predict. `extras` (for a `loss_fn`) and `noise_keys` have an entry for each row.
    """

    input_ids: Any  # These four are NumPy's arrays at first, and only shapes where a step is sized.
    targets: Any
    segment_ids: Any
    positions: Any
    token_weights: Array | None = None
    routed_experts: Array | None = None
    extras: dict[str, Array] | None = None
    noise_keys: Array | None = None


# From each next token's log-probability, `[batch, length - 1]`, and the `extras` as keywords, to a loss for each
# token, or for each row.
type LossFn = Callable[..., Array]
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


def target_log_probs(model: Model, batch: TrainBatch, *, remat: bool = False) -> tuple[Array, ModelAux | None]:
    """The log-probabilities, `[batch, length - 1]` with 0 for non-targets, and the model's aux or None if dense."""
    options = {"segment_ids": batch.segment_ids, "positions": batch.positions, "noise_key": batch.noise_keys}
    if model.moe_layer_ids:
        options |= {"routed_experts": batch.routed_experts, "return_aux": True}
        log_probs, aux = model.log_probs(batch.input_ids, remat=remat, **options)
    else:
        log_probs, aux = model.log_probs(batch.input_ids, remat=remat, **options), None
    return jnp.where(batch.targets[:, 1:], log_probs, 0), aux


def _mean_loss(log_probs: Array, batch: TrainBatch, loss_fn: LossFn | None, num_targets: Array) -> Array:
    """The mean loss over `num_targets` tokens, or over the rows with a target if `loss_fn` gives one for each row."""
    is_target = batch.targets[:, 1:]
    # The `where` keeps what `loss_fn` makes of the other tokens, such as NaN, out of the gradient.
    each = -log_probs if loss_fn is None else loss_fn(jnp.where(is_target, log_probs, 0), **batch.extras or {})
    if (shape := jnp.shape(each)) == log_probs.shape:
        each = each if batch.token_weights is None else each * batch.token_weights[:, 1:]
        return jnp.where(is_target, each, 0).sum() / num_targets
    if shape != log_probs.shape[:1]:
        raise MoEJaxError(
            f"loss_fn must return a loss for each token, of shape {log_probs.shape}, or for each row, of shape "
            f"{log_probs.shape[:1]}, not {shape}."
        )
    if batch.token_weights is not None:
        raise MoEJaxError("token_weights needs a loss for each token. Give this loss_fn its weights among the extras.")
    has_target = is_target.any(1)
    return jnp.where(has_target, each, 0).sum() / jnp.maximum(has_target.sum(), 1)


def _gradient(
    config: TrainConfig, loss_fn: LossFn | None, model: Model, wrt: nnx.filterlib.Filter, batch: TrainBatch
) -> tuple[nnx.State, dict[str, Array]]:
    """The whole batch's gradient and metrics. Each micro-batch (part) is weighted by its tokens, without padding.

    The state of a caller's own modules, such as their random numbers, goes from part to part, and then to `model`.
    """
    graph, params, state, rest = nnx.split(model, wrt, lambda _, x: is_callers(x), ...)  # type: ignore[misc]
    targets, tokens = jnp.maximum(batch.targets[:, 1:].sum(), 1), jnp.maximum((batch.segment_ids >= 0).sum(), 1)

    def forward(
        params: nnx.State, state: nnx.State, part: TrainBatch
    ) -> tuple[nnx.State, tuple[Array, ModelAux | None]]:
        own = nnx.merge(graph, params, state, rest, copy=True)
        results = target_log_probs(own, part, remat=config.remat)
        return nnx.state(own, nnx.All(nnx.Not(wrt), lambda _, x: is_callers(x))), results

    def objective(
        params: nnx.State, state: nnx.State, part: TrainBatch, loss_fn: LossFn | None, batch_counts: Array | None
    ) -> tuple[Array, tuple[nnx.State, dict[str, Array]]]:
        state, (log_probs, aux) = forward(params, state, part)
        loss = _mean_loss(log_probs, part, loss_fn, targets)
        if aux is None:
            return loss, (state, {"loss": loss, "balance_loss": jnp.zeros(()), "z_loss": jnp.zeros(())})
        share = (part.segment_ids >= 0).sum() / tokens
        probs = share * losses.mean_probs(aux)
        found = {
            "balance_loss": losses.balance_of(probs, aux.counts if batch_counts is None else batch_counts),
            "z_loss": share * losses.z_loss(aux),
        }
        value = loss + sum(weight * found[name] for name in found if (weight := getattr(config, name)))
        sums = {"loss": loss, "probs": probs, "counts": aux.counts, "rank_counts": aux.rank_counts}
        return value, (state, found | sums)

    def gradient(state: nnx.State, part: TrainBatch, loss_fn: LossFn | None, counts: Array | None) -> _Carry:
        grads, (state, metrics) = jax.grad(objective, has_aux=True)(params, state, part, loss_fn, counts)
        return state, (grads, metrics)

    def in_parts(batch: TrainBatch) -> TrainBatch:
        return jax.tree.map(lambda x: x.reshape(-1, config.accumulate, *x.shape[1:]).swapaxes(0, 1), batch)

    if config.accumulate == 1:
        state, (grads, metrics) = gradient(state, batch, loss_fn, None)
    else:
        # The balance loss needs the whole batch's counts, and a `loss_fn` may compare any rows, as DPO's does. So a
        # first pass takes the whole batch forward. The slopes of `loss_fn` there become the tokens' weights.
        counts, whole = None, {}
        if config.balance_loss or loss_fn is not None:
            _, results = lax.scan(functools.partial(forward, params), state, in_parts(batch))
            log_probs, aux = results
            counts = aux.counts.sum(0) if aux is not None and config.balance_loss else None
        if loss_fn is not None:
            log_probs = log_probs.swapaxes(0, 1).reshape(len(batch.input_ids), -1)
            whole["loss"], slopes = jax.value_and_grad(_mean_loss)(log_probs, batch, loss_fn, targets)
            batch = batch._replace(token_weights=jnp.pad(-slopes * targets, [(0, 0), (1, 0)]))
        of_part = functools.partial(gradient, loss_fn=None, counts=counts)
        state, (grads, metrics) = _sum_over(in_parts(batch), of_part, state)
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
    config: TrainConfig, loss_fn: LossFn | None, graph: nnx.GraphDef, state: nnx.State, batch: TrainBatch
) -> tuple[nnx.State, dict[str, Array]]:
    model, optimizer = nnx.merge(graph, state, copy=True)
    if model.config.has_noise:
        key = jax.random.fold_in(jax.random.key(config.seed), optimizer.step[...])
        batch = batch._replace(noise_keys=jax.random.split(key, len(batch.input_ids)))
    grads, metrics = _gradient(config, loss_fn, model, optimizer.wrt, batch)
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
    model: Model, optimizer: nnx.Optimizer, config: TrainConfig, batch: TrainBatch, loss_fn: LossFn | None = None
) -> jax.stages.Lowered:
    """The program `(state, batch) -> (state, metrics)`, on the state of `(model, optimizer)`, which may be abstract."""
    partition, (graph, state) = model.runtime.partition, nnx.split((model, optimizer))
    step = partition.automatic(
        functools.partial(_step, config, loss_fn, graph), (placed_like(state, partition.spec), partition.spec())
    )
    shardings = partition.layout.mesh and (placed_like(state, partition.sharding), partition.sharding())
    options: dict[str, Any] = {"donate_argnums": 0, "compiler_options": compiler_options(partition.device)}
    return jax.jit(step, in_shardings=shardings, out_shardings=shardings, **options).lower(state, batch)
