"""Fine-tune a model on a file: `python -m moe_jax.finetune --model NAME --data notes.txt --output run`."""

import argparse
import contextlib
import datetime
import math
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import optax
import pydantic
from flax import nnx

from moe_jax import train
from moe_jax.checkpoint import steps
from moe_jax.checkpoint.export import check_exportable
from moe_jax.checkpoint.load import load
from moe_jax.commands import cli, stdout
from moe_jax.commands.chat_flags import add_chat_flags
from moe_jax.commands.finetune_data import DataRecord, read_data, show_data
from moe_jax.commands.launch import add_host_flags, describe_devices, provide_devices
from moe_jax.commands.profiling import add_profile_flag, profiled
from moe_jax.commands.termination import TERMINATED, deferred_sigterm
from moe_jax.engine.setup import Setup, prepare
from moe_jax.errors import MoEJaxError
from moe_jax.files import as_path
from moe_jax.models.lora import TARGETS
from moe_jax.moe.runtime import DTYPES
from moe_jax.options import Count, Natural, Options, Real
from moe_jax.progress import track
from moe_jax.quant.packed import Packed
from moe_jax.sharding import hosts
from moe_jax.sharding.layout import as_option
from moe_jax.train.log import LossLog
from moe_jax.train.packing import Dataset
from moe_jax.train.step import TrainConfig, Weight

_DATA_DIGEST = "the data's digest"


class _Recipe(Options):
    """What decides the losses, and so may not change when a run resumes."""

    steps: Count = pydantic.Field(100, le=10**9, description="updates in all")
    batch_size: Count = pydantic.Field(4, le=2**20, description="rows in each update, over all devices")
    seq_len: Annotated[Count, pydantic.Field(ge=2)] = pydantic.Field(256, description="tokens in a row")
    learning_rate: Annotated[Real, pydantic.Field(gt=0)] | None = pydantic.Field(
        None, description="the peak: 2e-4 for LoRA, else 2e-5"
    )
    weight_decay: Weight = pydantic.Field(0.0, description="AdamW's")
    lora_rank: Natural = pydantic.Field(8, le=2**14, description="0 trains every weight")
    eval_fraction: Annotated[Real, pydantic.Field(ge=0, lt=1)] = pydantic.Field(
        0.1, description="held out, from the file's end"
    )
    seed: Natural = pydantic.Field(0, lt=2**63, description="for the adapters and the order of the rows")

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (2e-4 if self.lora_rank else 2e-5)


class _Last(NamedTuple):
    """The checkpoint that a run goes on from."""

    step: int
    settings: dict[str, Any]
    data: DataRecord


def _parser() -> cli.Parser:
    parser = cli.Parser(
        prog="python -m moe_jax.finetune", description="Fine-tune a model with AdamW, by default with LoRA."
    )
    parser.add_argument(
        "--data",
        type=as_path,
        required=True,
        metavar="FILE",
        help="text, or .jsonl rows of text, messages or token_ids",
    )
    parser.add_argument(
        "--output", type=as_path, required=True, metavar="FOLDER", help="for checkpoints and loss.jsonl"
    )
    parser.add_argument(
        "--resume", action="store_true", help="go on from the last checkpoint in --output, if there is one"
    )
    parser.add_argument(
        "--export", type=as_path, metavar="FOLDER", help="also write the result as Hugging Face safetensors"
    )
    parser.add_argument("--export-dtype", choices=DTYPES, help="of those weights (--dtype); float32 rounds nothing")
    parser.add_argument(
        "--save-every", type=int, default=50, metavar="N", help="steps between evaluating and saving (50)"
    )
    for name, field in _Recipe.model_fields.items():
        default = "" if field.default is None else f" ({field.default})"
        parser.add_argument("--" + name.replace("_", "-"), metavar="N", help=f"{field.description}{default}")
    parser.add_argument("--lora-targets", nargs="+", default=TARGETS, choices=TARGETS, help="(both)")
    for flag, text in {
        "--balance-loss": "the weight of the auxiliary balance loss (0)",
        "--z-loss": "the weight of the router's z-loss (0)",
        "--bias-update-rate": "DeepSeek's step for the selection bias (0)",
        "--clip-norm": "the gradient's greatest norm (1)",
        "--accumulate": "cut each batch into this many parts (1)",
        "--rebalance-every": "steps between moving experts (0, never)",
    }.items():
        parser.add_argument(flag, metavar="N", help=text)
    parser.add_argument(
        "--no-remat", dest="remat", action="store_false", help="keep activations: faster, in more memory"
    )
    parser.set_defaults(clip_norm=1)
    add_chat_flags(parser)
    cli.add_model_flags(parser)
    add_profile_flag(parser)
    add_host_flags(parser)
    return parser


def _given(args: argparse.Namespace, names: Any) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _check_export(args: argparse.Namespace, setup: Setup) -> None:
    check_exportable(setup.source.folder, args.export)
    export, output = (Path(os.path.realpath(path)) for path in (args.export, args.output))
    is_step = export.parent == output and (export.name.isdecimal() or export.name == "loss.jsonl")
    if output.is_relative_to(export) or is_step:
        raise MoEJaxError(f"--export {args.export} is where the run itself is written. Name another folder.")


def _last_checkpoint(args: argparse.Namespace) -> _Last | None:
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
    data = extra.get("data") or {"packing": 1, "date": saved, "digest": settings.get(_DATA_DIGEST)}
    return _Last(step, settings, DataRecord(**data))


def _settings(args: argparse.Namespace, setup: Setup, recipe: _Recipe, config: TrainConfig) -> dict[str, Any]:
    """All that decides the losses, but for the data and for rounding."""
    identity = setup.identity()
    identity["the weights' digest"] = identity.pop("weights' digest")
    targets = {"lora_targets": sorted(set(args.lora_targets)) if recipe.lora_rank else None}
    unused = {"remat", "rebalance_every", "routing_losses_by_part"}
    if not (config.routing_losses_by_part and (config.balance_loss or config.z_loss)):
        unused.add("accumulate")
    return dict(recipe) | targets | config.model_dump(exclude=unused) | identity


def _schedule(args: argparse.Namespace, setup: Setup, config: TrainConfig) -> dict[str, str]:
    """What may change when a run resumes, but decides what its hosts do together."""
    flags = {name: getattr(args, name) for name in ("export", "export_dtype", "save_every", "num_slots", "exchange")}
    flags |= config.model_dump(include={"remat", "rebalance_every", "accumulate"})
    flags["layout"] = as_option(setup.runtime.layout)
    return {name: str(value) for name, value in flags.items()}


def _check_unchanged(stored: dict[str, Any], present: dict[str, Any]) -> None:
    """Only what both have is compared, since an earlier release stored less."""

    def in_effect(settings: dict[str, Any]) -> dict[str, Any]:
        recipe = _Recipe(**{name: value for name, value in settings.items() if name in _Recipe.model_fields})
        changes = {"learning_rate": recipe.peak_rate}
        return {name: value for name, value in (settings | changes).items() if name in stored and name in present}

    if difference := hosts.first_difference(in_effect(stored), in_effect(present)):
        raise MoEJaxError("This run cannot resume that one: {} was {}, and is now {}.".format(*difference))


def _check_folder(
    args: argparse.Namespace, recipe: _Recipe, checkpoints: train.Checkpoints, last: _Last | None
) -> None:
    """Nothing of the user's may be where this run will write."""
    done = last.step if last else 0
    if (checkpoints.latest_step or 0) != done:
        raise MoEJaxError(f"Another run has just written {args.output}.")
    for step in (int(name) for name in os.listdir(args.output) if name.isdecimal()):
        if done < step <= recipe.steps and (step % args.save_every == 0 or step == recipe.steps):
            steps.check_free(args.output, step)
    _loss_log(args).rows_until(done)


def _loss_log(args: argparse.Namespace) -> LossLog:
    return LossLog(stdout.follow(args.output / "loss.jsonl"))


def _trainer(args: argparse.Namespace, setup: Setup, recipe: _Recipe, config: TrainConfig) -> train.Trainer:
    wide = {} if recipe.lora_rank else {"param_dtype": "float32"}  # Small updates would vanish in 16 bits.
    options: dict[str, Any] = {"progress": True, **wide, **setup.load_options}
    model = load(args.model, **options)
    if recipe.lora_rank:
        train.add_lora(model, recipe.lora_rank, targets=args.lora_targets, seed=recipe.seed)
    peak = recipe.peak_rate
    schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, recipe.steps // 10, recipe.steps, peak / 10)
    return train.Trainer(model, optax.adamw(schedule, weight_decay=recipe.weight_decay), **dict(config))


def _show_weights(trainer: train.Trainer) -> None:
    def count(variables: nnx.State) -> int:
        return sum(math.prod(variable.get_value().shape) for _, variable in nnx.to_flat_state(variables))

    trained = count(nnx.state(trainer.model, trainer.optimizer.wrt))
    frozen = count(nnx.state(trainer.model, nnx.Any(nnx.Param, _is_packed))) - trained
    why = ", since packed weights cannot be trained" if frozen and trainer.model.lora is None else ""
    cli.logger.info("%s weights are trained, and %s are frozen%s.", f"{trained:,}", f"{frozen:,}", why)


def _is_packed(path: Any, variable: nnx.Variable) -> bool:
    return isinstance(variable.get_value(), Packed)


def _evaluate(trainer: train.Trainer, held_out: Dataset, size: int, log: LossLog) -> None:
    sums = [trainer.evaluate(**batch._asdict()) for batch in held_out.batches(size)]
    if count := sum(count for _, count in sums):
        log.add(step=trainer.steps, eval_loss=(loss := sum(total for total, _ in sums) / count))
        if jax.process_index() == 0:
            print(f"step {trainer.steps}: held-out loss {loss:.4f}", flush=True)


def _generate_flags(args: argparse.Namespace) -> str:
    words = ["--model", args.model, "--adapter", str(args.output)] + ["--random-weights"] * bool(args.random_weights)
    for name, value in _given(
        args, ("revision", "dtype", "quantize", "num_layers", "chat_template", "chat_template_kwargs")
    ).items():
        words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(words)


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    recipe = _Recipe(**_given(args, _Recipe.model_fields))
    config = TrainConfig(**_given(args, TrainConfig.model_fields))
    if args.save_every < 1 or recipe.batch_size % config.accumulate:
        raise MoEJaxError("--save-every must be at least 1, and --accumulate must divide --batch-size.")

    # Everything is checked before any weights are read.
    setup = prepare(args.model, _given(args, cli.MODEL_FLAGS))
    provide_devices(setup.runtime.layout.num_devices, args)
    with hosts.refusing_together():
        if args.export and jax.process_index() == 0:  # It alone writes the export.
            _check_export(args, setup)
        if (last := _last_checkpoint(args)) and last.data.packing == 1:
            config = config.model_copy(update={"routing_losses_by_part": True})
        settings = _settings(args, setup, recipe, config)
        stored = last.settings if last else {}
        _check_unchanged(stored, settings)
        data = read_data(args, setup.source, recipe.seq_len, recipe.eval_fraction, last and last.data)
        settings[_DATA_DIGEST] = data.record.digest
        _check_unchanged(stored, settings)
    hosts.require_same(_schedule(args, setup, config) | settings)

    with train.Checkpoints(args.output) as checkpoints, contextlib.ExitStack() as stack:
        checkpoints.start_writing()
        hosts.require_same({"the last step": last and last.step})
        hosts.on_first(lambda: _check_folder(args, recipe, checkpoints, last))
        show_data(data)
        trainer = _trainer(args, setup, recipe, config)
        cli.logger.info(describe_devices(setup.runtime))
        _show_weights(trainer)
        position = checkpoints.restore(trainer.model, trainer.optimizer)["position"] if last else 0
        log = _loss_log(args)
        hosts.on_first(lambda: log.rewind(last.step if last else 0))
        if last is None:
            _evaluate(trainer, data.held_out, recipe.batch_size, log)
        stack.enter_context(profiled(args.profile))
        terminated = stack.enter_context(deferred_sigterm())
        for step in track(range(trainer.steps + 1, recipe.steps + 1), "Training", True):
            batch = data.training.shuffled_batch(position, recipe.batch_size, recipe.seed)
            log.add(step=step, **trainer.step(**batch._asdict()))
            position += recipe.batch_size
            if due := (step % args.save_every == 0 or step == recipe.steps):
                _evaluate(trainer, data.held_out, recipe.batch_size, log)
            if (stopping := terminated()) or due:
                extra = {"position": position, "settings": settings, "data": data.record.model_dump(mode="json")}
                checkpoints.save(step, trainer.model, trainer.optimizer, extra)
            if stopping:
                break
        checkpoints.close()  # The last save ends while SIGTERM is still deferred.
        if terminated():
            cli.logger.warning("Stopped by SIGTERM. Step %d is saved, and --resume goes on from it.", trainer.steps)
            sys.exit(TERMINATED)
    if args.export:
        dtype = args.export_dtype or str(trainer.model.runtime.dtype)
        train.export(trainer.model, args.export, dtype=dtype)
        if not recipe.lora_rank and dtype != "float32":
            cli.logger.warning("The export is rounded to %s, which loses small updates. See --export-dtype.", dtype)
    cli.logger.info("Done. Generate with %s", _generate_flags(args))
