"""`Trainer`: a model, its optimiser, and the steps between them."""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from moe_jax import balance
from moe_jax.balance.moving import attach
from moe_jax.balance.statistics import busiest_over_mean
from moe_jax.errors import MoEJaxError, check_choice, uninterrupted
from moe_jax.models.decoder import Model, has_built_in_routers
from moe_jax.moe.checks import as_array, check_flags, check_ids, check_replay, check_shape
from moe_jax.moe.routing import warn_if_it_cannot_learn
from moe_jax.options import Options
from moe_jax.sharding import hosts
from moe_jax.train.objective import CallersLoss, LossFn, Objective, Scores, TrainBatch
from moe_jax.train.scattering import make_optimizer, scatter_weights
from moe_jax.train.step import NEXT_TOKENS, TrainConfig, in_parts, joined, lower_train_step


class BaseTrainer:
    """What every trainer does with a batch: the update, its checks, and rebalancing. A subclass adds `step`."""

    def __init__(
        self, model: Model, tx: optax.GradientTransformation, objective: Objective, config: TrainConfig
    ) -> None:
        self.model, self.config, self._objective = model, config, objective
        self.expert_counts: np.ndarray | None = None
        check_is_model(type(self).__name__, model)
        for name in ("balance_loss", "z_loss", "bias_update_rate", "rebalance_every"):
            if getattr(self.config, name) and not model.moe_layer_ids:
                raise MoEJaxError(f"{name} needs a model with at least one MoE layer. Leave it out.")
        if self.config.bias_update_rate and not model.config.moe.selection_bias:
            raise MoEJaxError("bias_update_rate needs a selection bias, which this model lacks. Use balance_loss.")
        if model.lora is None:
            warn_if_it_cannot_learn(model.config.moe)
        if model.lora is None and (stored := model.runtime.param_dtype).itemsize < 4:
            raise MoEJaxError(
                f'The weights are {stored}, which would round small updates away. Load with param_dtype="float32", '
                "or train an adapter from add_lora."
            )
        if self.config.rebalance_every:
            balance.apply(model, balance.placement_of(model))  # Tables from the start, so that nothing compiles twice.
        if self.config.shard_weights:
            scatter_weights(model)
        self.optimizer = make_optimizer(model, tx)
        attach(self.optimizer, model)
        self._loads: np.ndarray | None = None
        self._programs: dict[Hashable, jax.stages.Compiled] = {}

    @property
    def steps(self) -> int:
        return int(self.optimizer.step[...])

    def _update(self, batch: TrainBatch) -> dict[str, float]:
        batch = self._on_devices(batch)
        if len(batch.input_ids) % self.config.accumulate:
            raise MoEJaxError(f"accumulate = {self.config.accumulate} must divide the batch of {len(batch.input_ids)}.")
        # The structure includes the modules' settings.
        leaves, structure = jax.tree.flatten((self.model, self.optimizer.opt_state, batch, self._objective))
        if (key := (structure, *((leaf.shape, leaf.dtype) for leaf in leaves))) not in self._programs:
            self._programs[key] = lower_train_step(
                self.model, self.optimizer, self.config, batch, self._objective
            ).compile()
        with uninterrupted():  # The step consumes the old arrays.
            state, metrics = self._programs[key](nnx.state((self.model, self.optimizer)), batch, self._objective)
            nnx.update((self.model, self.optimizer), state)
        metrics = jax.device_get(metrics)
        counts, rank_counts = metrics.pop("counts", None), metrics.pop("rank_counts", None)
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            raise MoEJaxError(
                f"Step {self.steps + 1} has loss {metrics['loss']:.4g} and gradient norm {metrics['grad_norm']:.4g}, "
                "so it was not applied. Lower the learning rate, or use a wider dtype."
            )
        self.expert_counts = counts
        self._rebalance(counts)
        imbalance = 1.0 if rank_counts is None else float(busiest_over_mean(rank_counts).mean())
        return {name: float(value) for name, value in metrics.items()} | {"rank_imbalance": imbalance}

    def _scores(self, model: Model, batch: TrainBatch) -> np.ndarray:
        """The objective's scores of a batch, from this trainer's model or another, a micro-batch at a time."""
        parts = math.gcd(self.config.accumulate, len(batch.input_ids))
        batch = hosts.put(batch, model.runtime.partition.sharding())
        return jax.device_get(hosts.start_fetch(_score(self._objective, model, batch, parts, self.config.remat)))

    def _on_devices(self, batch: TrainBatch) -> TrainBatch:
        return hosts.put(jax.device_get(batch), self.model.runtime.partition.sharding())

    def _rebalance(self, counts: np.ndarray) -> None:
        if every := self.config.rebalance_every:
            self._loads = balance.accumulate(self._loads, counts)
            if int(self.optimizer.step[...]) % every == 0:
                old = balance.placement_of(self.model)
                together = self.model.runtime.partition.ranks_per_machine("experts")
                new = balance.plan(self._loads, old.num_slots, old.ep, old, ranks_per_machine=together)
                balance.apply(self.model, new, self.optimizer)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _score(objective: Objective, model: Model, batch: TrainBatch, parts: int, remat: bool) -> Scores:
    def run(objective: Objective, model: Model, batch: TrainBatch) -> Scores:
        if parts == 1:
            return objective.scores(model, batch, remat)[0]
        return joined(lax.map(lambda part: objective.scores(model, part, remat)[0], in_parts(batch, parts)))

    return model.runtime.partition.automatic(run, jax.P())(objective, model, batch)


def check_is_model(taker: str, model: object) -> None:
    if not isinstance(model, Model):
        raise MoEJaxError(f"{taker} takes a model from moe_jax.load, not a {type(model).__name__}.")


def split_options[T: Options](own: type[T], options: Mapping[str, Any]) -> tuple[T, TrainConfig]:
    """An objective's own options, and the step's."""
    for name in options:
        check_choice("option", name, [*own.model_fields, *TrainConfig.model_fields])
    return own.among(options), TrainConfig.among(options)


class Trainer(BaseTrainer):
    """Trains a model in place on next tokens: its LoRA adapters if it has any, or else every `nnx.Param`.

    Without adapters the model needs `param_dtype="float32"`, since 16 bits round small updates away.

    Args:
        tx: Any optax transformation. With replicas, use `clip_norm`: optax's clipping would count every replica.
        loss_fn: In place of the negative log-likelihood. It is called as `loss_fn(log_probs, **extras)`, with each next
            token's log-probability, `[batch, length - 1]`, for the whole batch. It returns a loss for each token,
            or for each row.
        shard_weights: Also split the dense weights over the data-parallel ranks (FSDP). The model then keeps them so.
        **options: `balance_loss`, `z_loss`, `bias_update_rate`, `clip_norm`, `accumulate`, `remat`, `rebalance_every`,
            `seed`.

    Attributes:
        optimizer: An `nnx.Optimizer`. Its state is split over the data-parallel ranks (ZeRO), and moves with experts.
        expert_counts: The tokens that each expert got in the last step, `[moe_layers, experts]`, or None.
    """

    def __init__(
        self,
        model: Model,
        tx: optax.GradientTransformation,
        loss_fn: LossFn | None = None,
        *,
        shard_weights: bool = False,
        **options: Any,
    ) -> None:
        if loss_fn is not None and not callable(loss_fn):
            raise MoEJaxError(f"loss_fn must be a function of the log-probabilities, not {loss_fn!r}.")
        objective = NEXT_TOKENS if loss_fn is None else CallersLoss(loss_fn)
        super().__init__(model, tx, objective, TrainConfig(shard_weights=shard_weights, **options))

    def step(
        self,
        input_ids: ArrayLike,
        *,
        loss_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        token_weights: ArrayLike | None = None,
        routed_experts: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
    ) -> dict[str, float]:
        """One update from `[batch, length]` tokens, the same on every host. If the loss is not finite, it raises and
        changes nothing. Ctrl-C leaves the model and the optimiser at this step or the last.

        Args:
            loss_mask: Zero for tokens that are not to be predicted.
            segment_ids: For packed sequences. -1 marks padding.
            token_weights: `[batch, length]`, of any sign, to multiply each token's loss. 0 leaves a token out.
            routed_experts: Expert ids to replay, `[batch, length, moe_layers, k]`.
            extras: Arrays for `loss_fn`, each with a first axis for the batch.

        Returns:
            `loss`, the mean over the targets or the rows; `balance_loss`, `z_loss`, `grad_norm` and `rank_imbalance`.
        """
        batch = self._batch(input_ids, loss_mask, segment_ids, positions)
        return self._update(self._with_extras(batch, token_weights, routed_experts, extras))

    def evaluate(
        self,
        input_ids: ArrayLike,
        *,
        loss_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> tuple[float, int]:
        """The summed negative log-likelihood of a batch, and how many tokens it is over."""
        batch = self._batch(input_ids, loss_mask, segment_ids, positions)
        return -float(self._scores(self.model, batch).sum(dtype=np.float64)), int(batch.targets[:, 1:].sum())

    def _batch(
        self,
        input_ids: ArrayLike,
        loss_mask: ArrayLike | None,
        segment_ids: ArrayLike | None,
        positions: ArrayLike | None,
    ) -> TrainBatch:
        if (ids := np.asarray(input_ids)).ndim != 2 or ids.shape[1] < 2 or not len(ids):
            raise MoEJaxError(f"input_ids has shape {ids.shape}, but must be [batch, length] with a length above 1.")

        def like_ids(name: str, given: ArrayLike | None, default: ArrayLike) -> Any:
            array: Any = np.broadcast_to(default, ids.shape) if given is None else np.asarray(given)
            check_shape(name, array, ids.shape)
            return array

        mask = like_ids("loss_mask", loss_mask, 1)
        segments = like_ids("segment_ids", segment_ids, 0).astype(np.int32)
        places = like_ids("positions", positions, np.arange(ids.shape[1])).astype(np.int32)
        check_flags("loss_mask", mask)
        check_ids("input_ids", ids * (segments >= 0), 0, self.model.config.vocab_size)
        targets = (mask != 0) & (segments >= 0) & (segments == np.roll(segments, 1, 1))
        return TrainBatch(ids.astype(np.int32), targets, segments, places)

    def _with_extras(
        self, batch: TrainBatch, weights: ArrayLike | None, routed_experts: ArrayLike | None, extras: Mapping | None
    ) -> TrainBatch:
        shape, routes = batch.input_ids.shape, None
        if weights is not None:
            weights = as_array("token_weights", weights).astype(np.float32)
            check_shape("token_weights", weights, shape)
            if not np.isfinite(weights).all():
                raise MoEJaxError("token_weights must be finite numbers.")
            batch = batch._replace(token_weights=weights, targets=batch.targets & (np.asarray(weights) != 0))
        if routed_experts is not None:
            model, routes = self.model, as_array("routed_experts", routed_experts)
            check_replay(
                routes, model.config.moe, (*shape, len(model.moe_layer_ids)), built_in=has_built_in_routers(model)
            )
        if extras is not None and (not isinstance(self._objective, CallersLoss) or not isinstance(extras, Mapping)):
            raise MoEJaxError("extras is a mapping of names to arrays, for a Trainer that has a loss_fn.")
        arrays = {name: as_array(name, value) for name, value in (extras or {}).items()}
        for name, array in arrays.items():
            if array.shape[:1] != shape[:1]:
                raise MoEJaxError(f"{name} has shape {array.shape}, but needs a first axis of {shape[0]}, the batch.")
        return batch._replace(routed_experts=routes, extras=arrays)
