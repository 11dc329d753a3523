"""The settings of a fine-tuning run, what its checkpoints record of them, and whether a run may go on from one."""

import datetime
import logging
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic

from moe_jax.checkpoint.writing.training import Checkpoints
from moe_jax.engine.setup import Setup
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import as_path
from moe_jax.models.lora import DEFAULT_TARGETS, TARGETS
from moe_jax.moe.runtime import DTYPES
from moe_jax.options import Count, Natural, Options, Real
from moe_jax.sharding import hosts
from moe_jax.sharding.layout import as_option
from moe_jax.train.distillation import DistillationConfig
from moe_jax.train.dpo import DPOConfig, Smoothing
from moe_jax.train.grpo import GroupOptions, GRPOConfig
from moe_jax.train.step import NonNegative, Positive, TrainConfig

logger = logging.getLogger(__name__)

PACKING = 3  # The version of the way in which data becomes rows. It changes whenever the same files give other rows.
DATA_DIGEST, EVAL_DIGEST, WEIGHTS_DIGEST = "the data's digest", "the digest of --eval-data", "the weights' digest"

LocalPath = Annotated[Path, pydantic.BeforeValidator(as_path)]
MAX_STEPS = 10**9

# For each objective, the options of its loss, and the other settings that only it takes.
_OBJECTIVES: dict[str, tuple[type[Options], tuple[str, ...]]] = {
    "sft": (Options, ()),
    "dpo": (DPOConfig, ()),
    "grpo": (GRPOConfig, ("reward_funcs", "engine")),
    "distill": (DistillationConfig, ("teacher", "teacher_options")),
}


class Recipe(TrainConfig):
    """How to train, apart from the files: the size of a step, the optimiser and the adapters.

    Attributes:
        steps: Steps in all.
        epochs: In place of `steps`: passes over the data, such as 3 or 0.5, rounded up to a whole step.
        batch_size: Rows in each step, over all devices. For DPO they are pairs, and for GRPO prompts.
        seq_len: Tokens in a row. By default what holds the longest conversation, and for packed rows at least 256.
        optimizer: `adamw`, or `muon` for the hidden layers' matrices with AdamW for the rest.
        learning_rate: The peak. By default 2e-4 for LoRA, or else 2e-5; for DPO and GRPO, a twentieth of that.
        weight_decay: For all weights but norms and biases.
        lora_rank: The adapters' rank. 0 trains every weight.
        lora_alpha: Each adapter is scaled by this over the rank. By default, twice the rank.
        lora_targets: What gets adapters: `attention`, `experts`, `all-linear`, or any other of `add_lora`'s targets.
        modules_to_save: What is trained in full beside them: a target's name, `norms`, or a path such as layers.3.mlp.
        ensure_weight_tying: An embedding and a head that are tied share one adapter, or are trained as one.
        seed: For the adapters, the order of the rows, GRPO's samples and any dropout.
    """

    steps: Annotated[Count, pydantic.Field(le=MAX_STEPS)] = 100
    epochs: Annotated[Positive, pydantic.Field(le=MAX_STEPS)] | None = None
    batch_size: Annotated[Count, pydantic.Field(le=2**20)] = 4
    seq_len: Annotated[Count, pydantic.Field(ge=2)] | None = None
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: Positive | None = None
    weight_decay: NonNegative = 0.0
    lora_rank: Annotated[Natural, pydantic.Field(le=2**14)] = 8
    lora_alpha: Positive | None = None
    lora_targets: Annotated[tuple[str, ...], pydantic.Field(min_length=1)] = DEFAULT_TARGETS
    modules_to_save: tuple[str, ...] = ()
    ensure_weight_tying: bool = False
    clip_norm: Positive | None = 1.0

    @pydantic.model_validator(mode="after")
    def _check_recipe(self) -> Self:
        for target in self.lora_targets:
            check_choice("LoRA target", target, TARGETS)
        if self.epochs and "steps" in self.model_fields_set:
            raise MoEJaxError("--epochs takes the place of --steps. Give only one of them.")
        for name in ("lora_alpha", "modules_to_save", "ensure_weight_tying"):
            if getattr(self, name) and not self.lora_rank:
                raise MoEJaxError(f"--{name.replace('_', '-')} is for adapters, and --lora-rank 0 has none.")
        self._check_accumulate()
        return self

    def _check_accumulate(self) -> None:
        if self.batch_size % self.accumulate:
            raise MoEJaxError(f"--accumulate {self.accumulate} must divide --batch-size {self.batch_size}.")


class ObjectiveSettings(Options):
    """What a run minimises. An option that is left out has the default of the objective's class.

    Attributes:
        objective: `sft` predicts the data's tokens, `dpo` learns from preference pairs, `grpo` from reward functions,
            and `distill` from a teacher.
        beta: For DPO, how closely the model is held to its start (0.1). For GRPO, the weight of the KL divergence from
            its start (0). For distillation, 0 is the forward KL divergence (the default), and 1 the reverse.
        loss_type: For DPO, `sigmoid` (the default), `sigmoid_norm`, `robust`, `hinge` or `ipo`. For GRPO, `dapo` (the
            default), `grpo` or `dr_grpo`.
        label_smoothing: For DPO's `robust` loss, the share of the pairs that are taken to be the wrong way round.
        temperature: Divides the logits in GRPO's sampling and loss, or both models' in distillation (1).
        teacher: For distillation, the model to imitate, named as the model is.
        teacher_options: `load`'s options for it, such as {"quantize": "int8"}. It has the model's layout and kernels.
        reward_funcs: For GRPO, functions as TRL takes them. Name each as FILE.py:NAME or package.module:NAME.
        engine: For GRPO, options of the `LLM` that samples, such as {"max_batch_size": 256}.
    """

    objective: Literal["sft", "dpo", "grpo", "distill"] = "sft"
    beta: NonNegative | None = None
    loss_type: str | None = None
    label_smoothing: Smoothing | None = None
    temperature: Positive | None = None
    teacher: Annotated[str | None, pydantic.BeforeValidator(lambda x: str(x) if isinstance(x, Path) else x)] = None
    teacher_options: dict[str, Any] | None = None
    reward_funcs: tuple[str | Callable, ...] = ()
    engine: dict[str, Any] | None = None


class FinetuneConfig(GroupOptions, ObjectiveSettings, Recipe):
    """The settings of `finetune`. Each is also a flag of the command, by which error messages name it.

    Attributes:
        data: Files of text, or of rows in .jsonl, .json, .csv or .parquet: text, messages, token_ids, prompt and
            completion, Alpaca or ShareGPT; preference pairs for DPO; prompts for GRPO. All but Parquet may be .gz.
        output: The run's folder, for its checkpoints and loss.jsonl.
        resume: Go on from the last checkpoint in the run's folder, if there is one.
        eval_fraction: The share of the rows that is held out, from all over the data.
        eval_data: Files to evaluate on, in place of held-out rows.
        raw: Join prompts and completions with no chat template.
        chat_template: A file with a Jinja template, in place of the model's.
        chat_template_kwargs: The template's arguments, such as {"enable_thinking": false}.
        save_every: Steps between evaluating and saving.
        keep_checkpoints: How many of the last saved steps are kept.
        unroll: Compile every block, with no loop over like blocks. It takes longer to compile, and saves copying their
            weights. By default only a CPU does so.
        tensorboard: A folder in which to write the log for TensorBoard too.
        export: A folder in which to write the result as Hugging Face safetensors too.
        export_dtype: The type of the exported weights. By default, one that keeps what was learnt.
        export_adapter: A folder in which to write the adapters in PEFT's format too.
    """

    data: Annotated[tuple[LocalPath, ...], pydantic.Field(min_length=1)]
    output: LocalPath
    resume: bool = False
    eval_fraction: Annotated[Real, pydantic.Field(ge=0, lt=1)] = 0.1
    eval_data: tuple[LocalPath, ...] = ()
    raw: bool = False
    chat_template: LocalPath | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    save_every: Count = 50
    keep_checkpoints: Count = 2
    unroll: bool | None = None
    tensorboard: LocalPath | None = None
    export: LocalPath | None = None
    export_dtype: str | None = None
    export_adapter: LocalPath | None = None

    @pydantic.field_validator("data", "eval_data", "lora_targets", "modules_to_save", "reward_funcs", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return [value] if isinstance(value, str | os.PathLike) or callable(value) else value

    @pydantic.model_validator(mode="after")
    def _check_run(self) -> Self:
        if self.eval_data and self.eval_fraction and "eval_fraction" in self.model_fields_set:
            raise MoEJaxError("--eval-data takes the place of --eval-fraction. Give only one of them.")
        if self.export_dtype is not None:
            check_choice("export_dtype", self.export_dtype, DTYPES)
        if self.export_adapter and not self.lora_rank:
            raise MoEJaxError("--export-adapter writes adapters, and --lora-rank 0 has none. Give --export.")
        self._check_objective()
        return self

    def _check_objective(self) -> None:
        for name in sorted(self.model_fields_set):
            takers = [key for key, (loss, own) in _OBJECTIVES.items() if name in (*loss.model_fields, *own)]
            if takers and self.objective not in takers and getattr(self, name) != type(self).model_fields[name].default:
                raise MoEJaxError(
                    f"{name} is for --objective {' or '.join(takers)}, and this run's is {self.objective}."
                )
        if self.objective == "distill" and not self.teacher:
            raise MoEJaxError("--objective distill needs a --teacher.")
        has_reference = self.objective == "dpo" or (self.objective == "grpo" and self.beta)
        if has_reference and self.lora_rank and self.bias_update_rate:
            raise MoEJaxError("--bias-update-rate would change the reference, which shares the routers. Leave it out.")
        objective_options(self)

    def _check_accumulate(self) -> None:
        if self.objective != "grpo":
            super()._check_accumulate()
        elif (count := self.batch_size * self.num_generations) % self.accumulate:
            raise MoEJaxError(f"--accumulate {self.accumulate} must divide a step's {count} completions.")


def objective_options(config: FinetuneConfig) -> dict[str, Any]:
    """The checked options of the objective's loss, with its defaults, as JSON data."""
    loss, _ = _OBJECTIVES[config.objective]
    return loss.among({name: value for name, value in config if value is not None}).model_dump(mode="json")


def peak_rate(learning_rate: float | None, lora_rank: int, objective: str) -> float:
    rates = (1e-5, 1e-6) if objective in ("dpo", "grpo") else (2e-4, 2e-5)
    return learning_rate or rates[not lora_rank]


def steps_of(config: FinetuneConfig, rows: int) -> int:
    """The length of a run that has so many rows to train on."""
    if config.epochs is None:
        return config.steps
    steps = max(1, math.ceil(round(config.epochs * rows / config.batch_size, 6)))
    if steps > MAX_STEPS:
        raise MoEJaxError(f"--epochs {config.epochs:g} is {steps:,} steps, and the limit is {MAX_STEPS:,}.")
    return steps


def free_settings(config: FinetuneConfig, setup: Setup) -> dict[str, str]:
    """The settings that all hosts must share, but that may change when a run resumes."""
    names = {"export", "export_dtype", "save_every", "shard_weights", "remat", "rebalance_every", "accumulate"}
    names |= {"export_adapter", "engine", "unroll"}
    values = config.model_dump(include=names) | {"layout": as_option(setup.runtime.layout)}
    values |= {name: getattr(setup.loading, name) for name in ("num_slots", "exchange", "moe_max_num_tokens")}
    return {name: str(value) for name, value in values.items()}


class RunRecord(NamedTuple):
    """What a checkpoint stores beside its arrays, so that a resumed run takes the same batches.

    Attributes:
        position: How many rows the run has taken from its endless stream of shuffled epochs.
        settings: Those that decide the losses, and so may not change on resuming, and the data's digests.
        date: The day that the chat template takes for today.
        packing: The `PACKING` of the rows that the run took.
        holds_out_the_end: The run began with packing 1 or 2, which held out the last rows. They must stay untrained.
    """

    position: int
    settings: dict[str, Any]
    date: datetime.date
    packing: int = PACKING
    holds_out_the_end: bool = False

    def as_extra(self) -> dict[str, Any]:
        data = {"packing": self.packing, "date": self.date.isoformat(), "holds_out_the_end": self.holds_out_the_end}
        return {"position": self.position, "settings": self.settings, "data": data}


def record_of(config: FinetuneConfig, setup: Setup, last: RunRecord | None) -> RunRecord:
    """The record of this run as it starts or resumes, without the settings that depend on the data."""
    free = {"accumulate", "remat", "rebalance_every", "shard_weights", "steps", "epochs"}
    settings = {"objective": config.objective} | objective_options(config)
    settings |= config.model_dump(include=Recipe.model_fields.keys() - free) | setup.identity()
    settings["learning_rate"] = peak_rate(config.learning_rate, config.lora_rank, config.objective)
    settings["lora_alpha"] = config.lora_alpha or 2.0 * config.lora_rank
    settings["lora_targets"] = sorted(set(config.lora_targets)) if config.lora_rank else None
    settings["modules_to_save"] = sorted(set(config.modules_to_save))
    settings["eval_fraction"] = 0.0 if config.eval_data else config.eval_fraction
    settings[WEIGHTS_DIGEST] = settings.pop("weights' digest")
    if last is None:
        return RunRecord(0, settings, datetime.date.today())
    settings["seq_len"] = config.seq_len or last.settings["seq_len"]
    return last._replace(settings=settings, packing=PACKING)


def last_checkpoint(config: FinetuneConfig, setup: Setup) -> tuple[int, RunRecord | None]:
    """The step that a run goes on from, and its record with the settings that this run must match. Or 0 and None."""
    output = config.output
    if not output.is_dir() or (step := (checkpoints := Checkpoints(output, read_only=True)).latest_step) is None:
        return 0, None
    if not config.resume:
        raise MoEJaxError(f"{output} already has step {step}. Add --resume to go on, or name a new folder.")
    if not (extra := checkpoints.extra(step)).keys() >= {"settings", "position"}:
        raise MoEJaxError(f"{output} was not written by finetune, so it cannot resume. Name a new folder.")
    settings, data = extra["settings"], extra.get("data") or {"packing": 1, "date": datetime.date.today().isoformat()}
    if data["packing"] > PACKING:
        raise MoEJaxError(f"{output} has packing {data['packing']}, and this release reads up to {PACKING}. Upgrade.")
    if data["packing"] == 1:  # It let a conversation go on over several rows, so its rows may now be too short.
        settings["seq_len"] = config.seq_len or settings["seq_len"]
    # A record of release 0.2.0 or earlier has none of these.
    settings = {"objective": "sft", "optimizer": "adamw", "modules_to_save": []} | settings
    settings.setdefault("lora_alpha", 2.0 * settings["lora_rank"])
    settings.setdefault("ensure_weight_tying", False)
    settings["learning_rate"] = peak_rate(settings["learning_rate"], settings["lora_rank"], settings["objective"])
    if config.epochs is None:  # Otherwise the data decides the number.
        settle_steps(config, config.steps, step, settings)
    setup.renew_digests([settings], WEIGHTS_DIGEST)
    date, at_the_end = datetime.date.fromisoformat(data["date"]), data.get("holds_out_the_end", data["packing"] < 3)
    return step, RunRecord(extra["position"], settings, date, data["packing"], at_the_end)


def settle_steps(config: FinetuneConfig, steps: int, done: int, stored: dict[str, Any]) -> None:
    """Raise unless a resumed run has its stored length, or has finished and is asked for more, which is then stored."""
    planned = stored["steps"]
    if done == planned < steps and (config.epochs or "steps" in config.model_fields_set):
        logger.info("The run goes on from step %d, at the learning rates of a run of %d.", done, steps)
        stored["steps"] = steps
    elif planned != steps:
        raise MoEJaxError(
            f"This run cannot resume that one: steps was {planned}, and is now {steps}. Give --steps {planned}, "
            "or more once it has taken those."
        )


def check_unchanged(last: RunRecord | None, settings: Mapping[str, Any]) -> None:
    """Raise if a setting has changed. Only names in both are compared, since a checkpoint may store fewer."""
    if last is None:
        return
    stored = {name: value for name, value in last.settings.items() if name in settings}
    if last.packing < PACKING:  # The same files may give other rows now, so other digests prove nothing.
        changed = [name for name in (DATA_DIGEST, EVAL_DIGEST) if name in stored and stored.pop(name) != settings[name]]
        if changed:
            logger.warning(
                "This run was stored with packing %d, and its rows are now others: either the data has changed, or "
                "packing %d reads it differently. It goes on with them, keeping its weights and its optimiser's state.",
                *(last.packing, PACKING),
            )
    if difference := hosts.first_difference(stored, {name: settings[name] for name in stored}):
        raise MoEJaxError("This run cannot resume that one: {} was {}, and is now {}.".format(*difference))
