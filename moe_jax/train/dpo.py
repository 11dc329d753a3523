"""`DPO`: direct preference optimisation (Rafailov et al., 2023), with TRL's losses."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import jax
import jax.numpy as jnp
import optax
import pydantic
from flax import struct
from jaxtyping import Array

from moe_jax.corpus.layouts import DataRow
from moe_jax.errors import MoEJaxError, check_count
from moe_jax.models.decoder import Model
from moe_jax.moe.layer import ModelAux
from moe_jax.options import Options, Real
from moe_jax.train.examples import Answered, Encoder, Pair, encode_rows
from moe_jax.train.objective import Metrics, Objective, Scores, TrainBatch
from moe_jax.train.reference import Reference
from moe_jax.train.step import Positive
from moe_jax.train.trainer import BaseTrainer, check_is_model, split_options

Smoothing = Annotated[Real, pydantic.Field(ge=0, lt=0.5)]
_NO_PAIR = Pair(Answered([], []), Answered([], []))


class DPOConfig(Options):
    """The options of DPO's loss. `DPO` describes them."""

    beta: Positive = 0.1
    loss_type: Literal["sigmoid", "sigmoid_norm", "robust", "hinge", "ipo"] = "sigmoid"
    label_smoothing: Smoothing = 0.0

    @pydantic.model_validator(mode="after")
    def _check_smoothing(self) -> Self:
        if self.label_smoothing and self.loss_type != "robust":
            raise MoEJaxError(f"label_smoothing is for the loss_type 'robust', not {self.loss_type!r}.")
        return self


class _Preference(Objective):
    """DPO's loss. A batch has the chosen rows and then the rejected, and so has each of its micro-batches."""

    config: DPOConfig = struct.field(pytree_node=False)

    def scores(self, model: Model, batch: TrainBatch, remat: bool) -> tuple[Scores, ModelAux | None]:
        return super().scores(model, batch._replace(noise_keys=None), remat)  # The reference has no dropout either.

    def loss(self, scores: Scores, part: TrainBatch, whole: TrainBatch) -> tuple[Array, Metrics]:
        beta, kind, flipped = self.config.beta, self.config.loss_type, self.config.label_smoothing
        log_ratios = (scores - part.extras["reference"]).sum(1).reshape(2, -1)
        lengths = part.targets[:, 1:].sum(1).reshape(2, -1)
        chosen, rejected = log_ratios / jnp.maximum(lengths, 1) if kind in ("ipo", "sigmoid_norm") else log_ratios
        margin = beta * (chosen - rejected)
        if kind == "hinge":
            losses = jax.nn.relu(1 - margin)
        elif kind == "ipo":
            losses = (chosen - rejected - 1 / (2 * beta)) ** 2
        else:
            losses = ((1 - flipped) * jax.nn.softplus(-margin) - flipped * jax.nn.softplus(margin)) / (1 - 2 * flipped)

        def share(each: Array) -> Array:
            return each.sum(where=lengths[0] > 0) / (whole.targets.any(1).sum() // 2)

        rewards = beta * log_ratios
        return share(losses), {
            "rewards/chosen": share(rewards[0]),
            "rewards/rejected": share(rewards[1]),
            "rewards/margins": share(rewards[0] - rewards[1]),
            "rewards/accuracies": share(rewards[0] > rewards[1]),
        }


_loss = jax.jit(lambda objective, scores, batch: objective.loss(scores, batch, batch))


class DPO(BaseTrainer):
    """Trains a model in place to prefer each row's `chosen` answer to its `rejected` one, as TRL's `DPOTrainer` does.

    Args:
        tx: Any optax transformation.
        ref_model: The reference, on any layout. By default it is the model without its adapters, which takes no memory.
            A model that has none is copied.
        max_length: Cut or pad every sequence to this length, so that one step is compiled. By default nothing is cut,
            and a batch is padded to a power of two.
        raw: Join a prompt's and an answer's strings as they are, with no chat template.
        **options: `Trainer`'s, and these three.
        beta: How closely the model is held to the reference, by default 0.1.
        loss_type: `sigmoid`, the default; `sigmoid_norm`, `robust`, `hinge` or `ipo`.
        label_smoothing: For `robust`, the share of the pairs that are taken to be the wrong way round.
    """

    def __init__(
        self,
        model: Model,
        tx: optax.GradientTransformation,
        ref_model: Model | None = None,
        *,
        max_length: int | None = None,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        check_is_model("DPO", model)
        own, config = split_options(DPOConfig, options)
        self._encoder = Encoder(model.folder, model.config, max_length, raw, chat_template_kwargs)
        super().__init__(model, tx, _Preference(own), config)
        self._reference = Reference(model, ref_model, config)

    def step(self, rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
        """One update from preference rows in any of TRL's layouts, the same on every host.

        Returns:
            `Trainer.step`'s figures, the number of `tokens`, and the means `rewards/chosen`, `rewards/rejected`,
            `rewards/margins` and `rewards/accuracies`. A reward is `beta` times the log of how much likelier the model
            finds an answer than the reference does.
        """
        pairs = encode_rows(rows, Pair, self._encode)
        if len(pairs) % self.config.accumulate:
            raise MoEJaxError(f"accumulate = {self.config.accumulate} must divide the {len(pairs)} pairs.")
        batch = self._batch(pairs)
        return self._update(batch) | {"tokens": int((batch.segment_ids >= 0).sum())}

    def evaluate(self, rows: Iterable[Mapping[str, Any]], batch_size: int = 4) -> dict[str, float]:
        """The mean `loss` and rewards of these rows, which are scored `batch_size` at a time."""
        check_count("batch_size", batch_size)
        pairs, means = encode_rows(rows, Pair, self._encode), dict[str, float]()
        for some in itertools.batched(pairs, batch_size):
            batch = self._batch([*some, *[_NO_PAIR] * (batch_size - len(some))])
            loss, metrics = _loss(self._objective, self._scores(self.model, batch), batch)
            for name, mean in ({"loss": loss} | metrics).items():
                means[name] = means.get(name, 0.0) + float(mean) * len(some) / len(pairs)
        return means

    def _encode(self, row: DataRow, _: str) -> Pair:
        pair, length = self._encoder.pair(row), self._encoder.max_length
        if length and not pair.starts_within(length):
            raise MoEJaxError(
                f"Its answers start after max_length = {length} tokens. Raise that, or leave the row out."
            )
        return pair

    def _batch(self, pairs: Sequence[Pair]) -> TrainBatch:
        batch = self._encoder.batch([pair.chosen for pair in pairs] + [pair.rejected for pair in pairs])
        return batch._replace(extras={"reference": self._scores(self._reference.model, batch)})
