"""What decides a `finetune` run's losses, and whether a command may go on from the last checkpoint."""

import argparse
import datetime
from typing import Annotated, Any, NamedTuple

import pydantic

from moe_jax import train
from moe_jax.commands import cli
from moe_jax.commands.finetune_data import SHORTEST_ROW, DataRecord
from moe_jax.engine.setup import Setup
from moe_jax.errors import MoEJaxError
from moe_jax.options import Count, Natural, Options, Real
from moe_jax.sharding import hosts
from moe_jax.train.first_release import may_be_read_otherwise
from moe_jax.train.step import TrainConfig, Weight

DATA_DIGEST, EVAL_DIGEST, WEIGHTS_DIGEST = "the data's digest", "the digest of --eval-data", "the weights' digest"


class Recipe(Options):
    """The training options that decide the losses, and so may not change when a run resumes."""

    steps: Count = pydantic.Field(100, le=10**9, description="updates in all")
    batch_size: Count = pydantic.Field(4, le=2**20, description="rows in each update, over all devices")
    seq_len: Annotated[Count, pydantic.Field(ge=2)] = pydantic.Field(SHORTEST_ROW, description="tokens in a row")
    learning_rate: Annotated[Real, pydantic.Field(gt=0)] | None = pydantic.Field(
        None, description="the peak: 2e-4 for LoRA, else 2e-5"
    )
    weight_decay: Weight = pydantic.Field(0.0, description="AdamW's, for all but norms and biases")
    lora_rank: Natural = pydantic.Field(8, le=2**14, description="0 trains every weight")
    eval_fraction: Annotated[Real, pydantic.Field(ge=0, lt=1)] = pydantic.Field(
        0.1, description="of the rows, held out from all over the data"
    )
    seed: Natural = pydantic.Field(0, lt=2**63, description="for the adapters, the order of the rows and any dropout")

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (2e-4 if self.lora_rank else 2e-5)


class Last(NamedTuple):
    """The checkpoint that a run goes on from."""

    step: int
    settings: dict[str, Any]
    data: DataRecord


def last_checkpoint(args: argparse.Namespace) -> Last | None:
    if (
        not args.output.is_dir()
        or (step := (run := train.Checkpoints(args.output, read_only=True)).latest_step) is None
    ):
        return None
    if not args.resume:
        raise MoEJaxError(f"{args.output} already has step {step}. Add --resume to go on, or name a new folder.")
    if not (extra := run.extra(step)).keys() >= {"settings", "position"}:
        raise MoEJaxError(f"{args.output} was not written by this command, so it cannot resume. Name a new folder.")
    settings, saved = extra["settings"], datetime.date.fromtimestamp(run.saved_at(step))
    data = extra.get("data") or {"packing": 1, "date": saved, "digest": settings.get(DATA_DIGEST)}
    return Last(step, settings, DataRecord(**data))


def settings_of(args: argparse.Namespace, setup: Setup, recipe: Recipe, config: TrainConfig) -> dict[str, Any]:
    """Return every setting that decides the losses, apart from the data and rounding."""
    identity = setup.identity()
    identity[WEIGHTS_DIGEST] = identity.pop("weights' digest")
    targets = {"lora_targets": sorted(set(args.lora_targets)) if recipe.lora_rank else None}
    unused = {"remat", "rebalance_every", "routing_losses_by_part"}
    if not (config.routing_losses_by_part and (config.balance_loss or config.z_loss)):
        unused.add("accumulate")
    return dict(recipe) | targets | config.model_dump(exclude=unused) | identity


def settings_to_keep(args: argparse.Namespace, recipe: Recipe, last: Last | None) -> dict[str, Any]:
    """Return the last checkpoint's settings, which this run must match. A finished run may be given more steps."""
    if last is None:
        return {}
    planned = last.settings.get("steps")
    if args.steps is not None and last.step == planned and recipe.steps > last.step:
        cli.logger.info("The run goes on from step %d, at the learning rates of a run of %d.", last.step, recipe.steps)
        return last.settings | {"steps": recipe.steps}
    if planned not in (None, recipe.steps):
        raise MoEJaxError(
            f"This run cannot resume that one: steps was {planned}, and is now {recipe.steps}. Give --steps {planned}, "
            "or more once it has taken those."
        )
    return last.settings


def without_outdated_digests(
    args: argparse.Namespace, last: Last | None, stored: dict[str, Any], present: dict[str, Any]
) -> dict[str, Any]:
    """Return the stored settings, less the digests of files that `reader` version 1 may have read differently."""
    if last is None or last.data.reader > 1:
        return stored
    outdated = [
        name
        for name, paths in ((DATA_DIGEST, args.data), (EVAL_DIGEST, args.eval_data or []))
        if stored.get(name) not in (None, present[name]) and any(map(may_be_read_otherwise, paths))
    ]
    if outdated:
        cli.logger.warning(
            "This run's rows have changed: the release that started it read such data in another way. It goes on with "
            "its weights and its optimiser's state, on the rows as they are read now."
        )
    return {name: value for name, value in stored.items() if name not in outdated}


def check_unchanged(stored: dict[str, Any], present: dict[str, Any]) -> None:
    """Raise if a setting has changed. Only names in both are compared, since a checkpoint may store fewer."""

    def in_effect(settings: dict[str, Any]) -> dict[str, Any]:
        recipe = Recipe(**{name: settings[name] for name in ("learning_rate", "lora_rank") if name in settings})
        changes = {"learning_rate": recipe.peak_rate}
        return {name: value for name, value in (settings | changes).items() if name in stored and name in present}

    if difference := hosts.first_difference(in_effect(stored), in_effect(present)):
        raise MoEJaxError("This run cannot resume that one: {} was {}, and is now {}.".format(*difference))
