"""`Distillation`: training a model to give a teacher's whole distribution of each next token."""

import functools
import math
from typing import Annotated, Any

import jax.numpy as jnp
import optax
import pydantic
from flax import struct
from jaxtyping import Array

from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model, deferred_logits
from moe_jax.models.scoring import sum_over_vocabulary
from moe_jax.moe.layer import ModelAux
from moe_jax.options import Options, Real
from moe_jax.train.objective import Objective, Scores, TrainBatch
from moe_jax.train.reference import check_frozen
from moe_jax.train.step import Positive
from moe_jax.train.trainer import BaseTrainer, Trainer, check_is_model, split_options


class DistillationConfig(Options):
    """The options of distillation's loss. `Distillation` describes them."""

    beta: Annotated[Real, pydantic.Field(ge=0, le=1)] = 0.0
    temperature: Positive = 1.0


def _divergence_terms(beta: float, _: Array, student: Array, teacher: Array) -> Array:
    """Each vocabulary entry's term in the generalised Jensen-Shannon divergence (Agarwal et al., 2024)."""

    def kl(first: Array, second: Array) -> Array:
        return jnp.exp(first) * (first - second)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = jnp.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


class _Imitation(Objective):
    """A target's score is minus the divergence between the two models' distributions for it."""

    teacher: Model
    config: DistillationConfig = struct.field(pytree_node=False)

    def scores(self, model: Model, batch: TrainBatch, remat: bool) -> tuple[Scores, ModelAux | None]:
        run = functools.partial(
            deferred_logits,
            input_ids=batch.input_ids,
            remat=remat,
            segment_ids=batch.segment_ids,
            positions=batch.positions,
        )
        teacher, _ = run(self.teacher)
        student, aux = run(model, routed_experts=batch.routed_experts, noise_key=batch.noise_keys)
        terms = functools.partial(_divergence_terms, self.config.beta)
        divergence = sum_over_vocabulary(terms, [student, teacher], temperature=self.config.temperature)
        return jnp.where(batch.targets[:, 1:], -divergence[:, :-1], 0), aux


class Distillation(Trainer):
    """A `Trainer` whose loss at each target is the divergence of the model's distribution from a teacher's.

    The logits are computed a few tokens at a time. `evaluate` sums the divergence in place of the log-likelihood.

    Args:
        teacher: A model with the same tokenizer and layout, such as the one that this was pruned or quantised from.
        **options: `Trainer`'s, and these two.
        beta: 0, the default, is the forward KL divergence, KL(teacher || model), and 1 is the reverse. Between them is
            the generalised Jensen-Shannon divergence.
        temperature: Both models' logits are divided by this, by default 1.
    """

    def __init__(self, model: Model, tx: optax.GradientTransformation, teacher: Model, **options: Any) -> None:
        check_is_model("Distillation", model)
        check_frozen("teacher", teacher, model)
        if teacher.layout != model.layout:
            raise MoEJaxError(
                f"The teacher has layout {teacher.layout} and the model {model.layout}. They run in one program, so "
                "load both with one layout."
            )
        own, config = split_options(DistillationConfig, options)
        BaseTrainer.__init__(self, model, tx, _Imitation(teacher, own), config)
