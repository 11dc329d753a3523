"""A training step's batch, and the `Objective` that makes a loss of it: by default, predicting each next token."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.moe.layer import ModelAux


class TrainBatch(NamedTuple):
    """The arrays of one training step. The first five are `[batch, length]`, and a segment of -1 is padding.

    `targets` marks the tokens to predict. `extras` (for the objective) and `noise_keys` have an entry for each row.
    """

    input_ids: Any  # These four are NumPy's arrays at first, and only shapes where a step is sized.
    targets: Any
    segment_ids: Any
    positions: Any
    token_weights: Array | None = None
    routed_experts: Any = None
    extras: Any = None
    noise_keys: Array | None = None


type Scores = Float[Array, "batch length-1"]
type Metrics = dict[str, Array]
# From each next token's log-probability, `[batch, length - 1]`, and the `extras` as keywords, to a loss for each
# token, or for each row.
type LossFn = Callable[..., Array]


class Objective(struct.PyTreeNode):
    """What a step minimises. This base is the targets' mean negative log-likelihood.

    It is an argument of the step, so a subclass may hold arrays, such as a teacher's. The step does not consume them.

    Attributes:
        compares_rows: The micro-batches' losses would not add up to the batch's, so `loss` must be given all the rows.
    """

    compares_rows: ClassVar[bool] = False

    def scores(self, model: Model, batch: TrainBatch, remat: bool) -> tuple[Scores, ModelAux | None]:
        """A number for each target, which the loss is made from, and 0 elsewhere. Also the aux, or None if dense."""
        return target_log_probs(model, batch, remat=remat)

    def loss(self, scores: Scores, part: TrainBatch, whole: TrainBatch) -> tuple[Array, Metrics]:
        """The share that the micro-batch `part` has in the loss of the `whole` batch, and in any other metrics."""
        return mean_over_targets(-scores, part, whole), {}


class CallersLoss(Objective):
    """A user's `loss_fn`, averaged over the targets, or over the rows with a target if it gives a loss for each row."""

    compares_rows: ClassVar[bool] = True
    loss_fn: LossFn = struct.field(pytree_node=False)

    def loss(self, scores: Scores, part: TrainBatch, whole: TrainBatch) -> tuple[Array, Metrics]:
        is_target = part.targets[:, 1:]
        # The `where` keeps what `loss_fn` makes of the other tokens, such as NaN, out of the gradient.
        each = self.loss_fn(jnp.where(is_target, scores, 0), **part.extras or {})
        if (shape := jnp.shape(each)) == scores.shape:
            return mean_over_targets(each, part, whole), {}
        if shape != scores.shape[:1]:
            raise MoEJaxError(
                f"loss_fn must return a loss for each token, of shape {scores.shape}, or for each row, of shape "
                f"{scores.shape[:1]}, not {shape}."
            )
        if part.token_weights is not None:
            raise MoEJaxError(
                "token_weights needs a loss for each token. Give this loss_fn its weights among the extras."
            )
        has_target = is_target.any(1)
        return jnp.where(has_target, each, 0).sum() / jnp.maximum(has_target.sum(), 1), {}


def target_log_probs(
    model: Model, batch: TrainBatch, *, remat: bool = False, temperature: float = 1.0
) -> tuple[Scores, ModelAux | None]:
    """The log-probabilities, with 0 for non-targets, and the model's aux or None if dense."""
    options = {"segment_ids": batch.segment_ids, "positions": batch.positions, "noise_key": batch.noise_keys}
    options |= {"remat": remat, "temperature": temperature}
    if model.moe_layer_ids:
        options |= {"routed_experts": batch.routed_experts, "return_aux": True}
        log_probs, aux = model.log_probs(batch.input_ids, **options)
    else:
        log_probs, aux = model.log_probs(batch.input_ids, **options), None
    return jnp.where(batch.targets[:, 1:], log_probs, 0), aux


def count_targets(batch: TrainBatch) -> Array:
    """The batch's targets, or 1 if it has none, to divide by."""
    return jnp.maximum(batch.targets[:, 1:].sum(), 1)


def mean_over_targets(each: Scores, part: TrainBatch, whole: TrainBatch) -> Array:
    """A micro-batch's share in the mean of `each` over the whole batch's targets, with any `token_weights`."""
    each = each if part.token_weights is None else each * part.token_weights[:, 1:]
    return jnp.where(part.targets[:, 1:], each, 0).sum() / count_targets(whole)
