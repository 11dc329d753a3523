"""`GRPO`: group relative policy optimisation (Shao et al., 2024), with the variants of DAPO, GSPO and Dr. GRPO."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import optax
import pydantic
from flax import struct
from jax import lax
from jaxtyping import Array

from moe_jax.engine.config import EngineConfig, KVCacheConfig
from moe_jax.engine.frontend.llm import LLM
from moe_jax.engine.frontend.outputs import Completion
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.errors import MoEJaxError, check_count
from moe_jax.models.decoder import Model
from moe_jax.moe.layer import ModelAux
from moe_jax.options import Count, Natural, Options, Real
from moe_jax.train.examples import Answered, Encoder, Question, encode_rows
from moe_jax.train.objective import Metrics, Objective, Scores, TrainBatch, mean_over_targets, target_log_probs
from moe_jax.train.reference import Reference
from moe_jax.train.rewards import Answer, RewardFunc, Rewards, TrainerState
from moe_jax.train.step import NonNegative, Positive
from moe_jax.train.trainer import BaseTrainer, check_is_model, split_options

_LEAST_SPREAD = 1e-4  # Added to the rewards' standard deviation, as in TRL.
_CACHE_SHARE = 0.5  # The most of the free memory that the engine's KV cache takes by default.
_TRAINING, _EVALUATION = range(2)  # Their samples have separate seeds.


class GroupOptions(Options):
    """The options that GRPO has and no other objective does.

    Attributes:
        num_generations: The completions that are sampled for each prompt, as its group.
        num_generations_eval: Those for each held-out prompt. By default, as many.
        max_completion_length: The most tokens in a completion.
        top_p: Sample among the fewest tokens whose probabilities add up to this.
        top_k: Sample among this many of the likeliest tokens. 0 for all.
        num_iterations: The updates that a step makes from its samples. Clipping acts from the second on.
        epsilon: The probability ratio is clipped at 1 - epsilon.
        epsilon_high: And at 1 + epsilon_high. By default, `epsilon`. DAPO has 0.28.
        importance_sampling_level: `token` has a ratio for each token, and `sequence` one for each completion (GSPO).
        scale_rewards: Divide advantages by the rewards' standard deviation in the `group` or the `batch`; or `none`.
        mask_truncated_completions: Leave out of the loss the completions that reached the limit of length (DAPO).
        reward_weights: A weight for each reward function. By default, 1.
        replay_routes: Send each token to the experts that it had when it was sampled.
    """

    num_generations: Annotated[Count, pydantic.Field(ge=2, le=4096)] = 8
    num_generations_eval: Annotated[Count, pydantic.Field(le=4096)] | None = None
    max_completion_length: Count = 256
    top_p: Annotated[Real, pydantic.Field(gt=0, le=1)] = 1.0
    top_k: Natural = 0
    num_iterations: Count = 1
    epsilon: NonNegative = 0.2
    epsilon_high: NonNegative | None = None
    importance_sampling_level: Literal["token", "sequence"] = "token"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_truncated_completions: bool = False
    reward_weights: tuple[Real, ...] = ()
    replay_routes: bool = True


class GRPOConfig(GroupOptions):
    """All the options of GRPO's sampling and loss. `GRPO` describes these three."""

    beta: NonNegative = 0.0
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    temperature: Positive = 1.0


class _ClippedPolicy(Objective):
    """PPO's clipped loss. The extras are `advantages`, and any `old` and `reference` log-probabilities."""

    config: GRPOConfig = struct.field(pytree_node=False)

    def scores(self, model: Model, batch: TrainBatch, remat: bool) -> tuple[Scores, ModelAux | None]:
        as_sampled = batch._replace(noise_keys=None)
        return target_log_probs(model, as_sampled, remat=remat, temperature=self.config.temperature)

    def loss(self, scores: Scores, part: TrainBatch, whole: TrainBatch) -> tuple[Array, Metrics]:
        config, advantages, is_target = self.config, part.extras["advantages"][:, None], part.targets[:, 1:]
        lengths = jnp.maximum(is_target.sum(1, keepdims=True), 1)
        log_ratios = scores - part.extras.get("old", lax.stop_gradient(scores))
        by_token = config.importance_sampling_level == "token"
        ratios = jnp.exp(log_ratios if by_token else log_ratios.sum(1, keepdims=True) / lengths)
        high = config.epsilon if config.epsilon_high is None else config.epsilon_high
        is_clipped = ((ratios < 1 - config.epsilon) & (advantages < 0)) | ((ratios > 1 + high) & (advantages > 0))
        clipped = lax.stop_gradient(ratios.clip(1 - config.epsilon, 1 + high))
        losses = -advantages * jnp.where(is_clipped, clipped, ratios)
        metrics = {"clip_ratio/region_mean": mean_over_targets(is_clipped, part, whole)}
        if config.beta:
            # Schulman's estimate of the KL divergence. The ratio makes its gradient that of the divergence itself.
            gap = part.extras["reference"] - scores
            kl = (jnp.expm1(gap) - gap) * jnp.exp(log_ratios)
            losses, metrics["kl"] = losses + config.beta * kl, mean_over_targets(kl, part, whole)
        if config.loss_type == "dapo":
            return mean_over_targets(losses, part, whole), metrics
        per_token = losses / (lengths if config.loss_type == "grpo" else config.max_completion_length)
        return jnp.where(is_target, per_token, 0).sum() / len(whole.targets), metrics


class _Rollout(NamedTuple):
    """Sampled completions, a prompt's group after another's, and their rewards.

    Attributes:
        rewards: `[functions, completions]`, with NaN where a function gave none.
        logged: The means of what the functions logged.
    """

    prompts: list[list[int]]
    completions: list[Completion]
    rewards: np.ndarray
    logged: dict[str, float]


class GRPO(BaseTrainer):
    """Trains a model in place towards the completions that its reward functions prefer, as TRL's `GRPOTrainer` does.

    It samples with an `LLM` over the model's own weights, whose KV cache is freed before each update. The samples
    depend only on the weights, the prompts, `seed` and the step's number. `close` or `with` ends that engine.

    Args:
        tx: Any optax transformation.
        reward_funcs: A function, a name such as `rewards.py:accuracy`, or a list of those. Each is called with
            `prompts`, `completions`, `completion_ids` and the rows' other columns, as lists with an item for each
            completion. It returns a list of numbers, with None where it does not apply. It may be `async`.
        ref_model: For `beta`, as in `DPO`.
        max_length: The most tokens in a prompt and its completion. Every batch is padded to it, so that one step is
            compiled. By default a batch is padded to a power of two.
        raw: Give a prompt's string to the model as it is, with no chat template.
        engine: `LLM`'s options for the engine, such as `max_batch_size` and `kv_cache`.
        **options: `Trainer`'s; those of `FinetuneConfig` from `num_generations` to `replay_routes`; and these three.
        beta: The weight of the KL divergence from the reference. With the default of 0 there is no reference.
        loss_type: How tokens are averaged. `dapo`, the default, weighs all alike; `grpo` weighs each completion alike;
            and `dr_grpo` divides by `max_completion_length`.
        temperature: For sampling and for the loss, by default 1.

    Attributes:
        max_steps: What reward functions get as `trainer_state.max_steps`. It is None unless you or `finetune` set it.
    """

    def __init__(
        self,
        model: Model,
        tx: optax.GradientTransformation,
        reward_funcs: RewardFunc | str | Sequence[RewardFunc | str],
        *,
        ref_model: Model | None = None,
        max_length: int | None = None,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        engine: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        check_is_model("GRPO", model)
        self._own, config = split_options(GRPOConfig, options)
        if ref_model is not None and not self._own.beta:
            raise MoEJaxError("ref_model is not used with a beta of 0. Give a beta such as 0.04, or leave it out.")
        self._rewards = Rewards(reward_funcs, self._own.reward_weights)
        self._encoder = Encoder(model.folder, model.config, max_length, raw, chat_template_kwargs)
        sampler = engine_options(engine, max_length)
        super().__init__(model, tx, _ClippedPolicy(self._own), config)
        self._reference = Reference(model, ref_model, config) if self._own.beta else None
        self._replays = self._own.replay_routes and bool(model.moe_layer_ids)
        self.max_steps: int | None = None
        self._llm = LLM(model, **sampler)

    @property
    def steps(self) -> int:
        """The calls of `step` so far. Each is `num_iterations` updates."""
        return super().steps // self._own.num_iterations

    def step(self, rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
        """Sample a group for each row's `prompt`, reward it, and update the model. Every host gives the same rows.

        If a reward function raises or gives a number that is not finite, this raises and changes nothing.

        Returns:
            The means of `Trainer.step`'s figures over the updates, with `clip_ratio/region_mean` and any `kl`;
            `evaluate`'s figures for these samples; `frac_reward_zero_std`; and the number of `tokens`.
        """
        own, questions = self._own, self._questions(rows)
        if (count := len(questions) * own.num_generations) % self.config.accumulate:
            raise MoEJaxError(f"accumulate = {self.config.accumulate} must divide the {count} completions.")
        rollout = self._roll_out(questions, own.num_generations, (_TRAINING, self.steps))
        groups = self._total(rollout).reshape(-1, own.num_generations)
        batch = self._batch(rollout)
        extras = {"advantages": _advantages(groups, own.scale_rewards)}
        if own.num_iterations > 1:
            extras["old"] = self._scores(self.model, batch)
        if self._reference:
            extras["reference"] = self._scores(self._reference.model, batch._replace(routed_experts=None))
        updates = [self._update(batch._replace(extras=extras)) for _ in range(own.num_iterations)]
        means = {name: float(np.mean([one[name] for one in updates])) for name in updates[0]}
        counts = {"frac_reward_zero_std": float(_is_flat(groups).mean()), "tokens": int((batch.segment_ids >= 0).sum())}
        return self._summary([rollout]) | means | counts

    def evaluate(self, rows: Iterable[Mapping[str, Any]], batch_size: int = 64) -> dict[str, float]:
        """Sample and reward `batch_size` prompts at a time, with the same seeds at every step.

        Returns:
            The mean `reward` and its `reward_std`, each function's `rewards/NAME/mean`, `completions/mean_length`,
            `completions/clipped_ratio`, and what the functions logged.
        """
        check_count("batch_size", batch_size)
        count = self._own.num_generations_eval or self._own.num_generations
        batches = enumerate(itertools.batched(self._questions(rows), batch_size))
        return self._summary([self._roll_out(some, count, (_EVALUATION, number)) for number, some in batches])

    def close(self) -> None:
        self._llm.close()
        self._rewards.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _questions(self, rows: Iterable[Mapping[str, Any]]) -> list[Question]:
        longest = self._own.max_completion_length
        questions = encode_rows(rows, Question, lambda row, place: self._encoder.question(row, place, longest))
        columns = dict.fromkeys(name for question in questions for name in question.columns)
        self._rewards.check_columns(columns)
        return [question._replace(columns=columns | question.columns) for question in questions]

    def _roll_out(self, questions: Sequence[Question], count: int, stream: tuple[int, int]) -> _Rollout:
        own, seeds = self._own, np.random.SeedSequence([*stream, self.config.seed]).generate_state(len(questions))
        params = SamplingParams(
            n=count,
            max_tokens=own.max_completion_length,
            routed_experts=self._replays and stream[0] == _TRAINING,
            **own.model_dump(include={"temperature", "top_p", "top_k"}),
            min_p=0,  # Whatever the model's generation_config.json suggests.
            repetition_penalty=1,
            presence_penalty=0,
            frequency_penalty=0,
        )
        try:
            outputs = self._llm.generate(
                [question.ids for question in questions], [params.model_copy(update={"seed": seed}) for seed in seeds]
            )
        finally:
            self._llm.release_cache()
        samples = [
            (question, one) for question, output in zip(questions, outputs, strict=True) for one in output.outputs
        ]
        answers = [Answer(question, one.token_ids, one.text) for question, one in samples]
        rewards, logged = self._rewards(answers, TrainerState(self.steps, self.max_steps))
        return _Rollout([question.ids for question, _ in samples], [one for _, one in samples], rewards, logged)

    def _total(self, rollout: _Rollout) -> np.ma.MaskedArray:
        """Each completion's weighted sum of rewards. It is masked if no function gave one."""
        return (np.ma.masked_invalid(rollout.rewards) * self._rewards.weights[:, None]).sum(0)

    def _batch(self, rollout: _Rollout) -> TrainBatch:
        completions = rollout.completions
        batch = self._encoder.batch(list(map(Answered.of, rollout.prompts, (one.token_ids for one in completions))))
        if self._own.mask_truncated_completions:
            batch.targets[[one.finish_reason == "length" for one in completions]] = False
        if not self._replays:
            return batch
        shape = (*batch.input_ids.shape, len(self.model.moe_layer_ids), self.model.config.moe.top_k)
        routes = np.full(shape, -1, np.int32)  # The last token was never run, and predicts nothing.
        for row, completion in zip(routes, completions, strict=True):
            assert completion.routed_experts is not None
            row[: len(completion.routed_experts)] = completion.routed_experts
        return batch._replace(routed_experts=routes)

    def _summary(self, rollouts: Sequence[_Rollout]) -> dict[str, float]:
        completions = [one for rollout in rollouts for one in rollout.completions]
        totals = np.ma.concatenate(list(map(self._total, rollouts)))
        by_function = np.ma.masked_invalid(np.concatenate([rollout.rewards for rollout in rollouts], 1)).mean(1)
        logged = dict.fromkeys(name for rollout in rollouts for name in rollout.logged)
        figures = {name: np.mean([one.logged[name] for one in rollouts if name in one.logged]) for name in logged} | {
            "reward": totals.mean(),
            "reward_std": totals.std(ddof=1) if totals.count() > 1 else np.ma.masked,
            **{f"rewards/{name}/mean": mean for name, mean in zip(self._rewards.names, by_function, strict=True)},
            "completions/mean_length": np.mean([len(one.token_ids) for one in completions]),
            "completions/clipped_ratio": np.mean([one.finish_reason == "length" for one in completions]),
        }
        return {name: float(value) for name, value in figures.items() if value is not np.ma.masked}


def engine_options(given: Mapping[str, Any] | None, max_length: int | None) -> dict[str, Any]:
    """The checked options of the sampler. With a `max_length`, its cache by default holds a batch, if that fits."""
    if not isinstance(given, Mapping | None):
        raise MoEJaxError(f"engine must be a mapping of LLM's options, not {given!r}.")
    config = EngineConfig(**given or {})
    if config.load_balancer or config.disaggregation or config.expert_cache.is_on:
        raise MoEJaxError(
            "GRPO's engine shares the model, so it takes no load_balancer, disaggregation or expert_cache."
        )
    if config.max_seq_len:
        raise MoEJaxError("The engine's max_seq_len follows from --seq-len (max_length). Give that.")
    if max_length:
        tokens = config.slots * (max_length + config.kv_cache.tokens_per_block)
        cache = KVCacheConfig(max_tokens=tokens, free_gpu_memory_fraction=_CACHE_SHARE)
        config = config.over(EngineConfig(max_seq_len=max_length))
        config = config if config.kv_cache.has_size else config.over(EngineConfig(kv_cache=cache))
    return {name: getattr(config, name) for name in config.model_fields_set}


def _is_flat(groups: np.ma.MaskedArray) -> np.ndarray:
    """Whether each group's rewards are all equal, so that it teaches nothing."""
    return np.ma.filled(groups.max(1) == groups.min(1), True)


def _advantages(groups: np.ma.MaskedArray, scale: str) -> np.ndarray:
    """How much better each completion is than its group, or 0 if it has no reward."""
    advantages = groups - groups.mean(1, keepdims=True)
    if scale != "none" and groups.count() > 1:
        spread = groups.std(1, ddof=1, keepdims=True) if scale == "group" else groups.std(ddof=1)
        advantages = advantages / (spread + _LEAST_SPREAD)
    return np.where(_is_flat(groups)[:, None], 0, advantages.filled(0)).astype(np.float32).ravel()
