"""Fine-tune a model: `moe-jax finetune --model NAME --data notes.txt --output run`."""

import argparse
import contextlib
import json
import logging
import shlex
import sys
from collections.abc import Iterator

from moe_jax.checkpoint.load import LoadOptions
from moe_jax.commands.common import cli, flags
from moe_jax.sharding.layout import as_layout
from moe_jax.train import FinetuneConfig, finetune
from moe_jax.train.grpo import GroupOptions
from moe_jax.train.log import LogRow
from moe_jax.train.run import ShouldStop
from moe_jax.train.settings import ObjectiveSettings
from moe_jax.train.trainer import BaseTrainer

_HELD_OUT = {"eval_loss": "loss", "eval_rewards/margins": "margin", "eval_reward": "reward"}


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    config = FinetuneConfig(**flags.given(args, FinetuneConfig.model_fields))

    @contextlib.contextmanager
    def around_steps(trainer: BaseTrainer) -> Iterator[ShouldStop]:
        cli.logger.info(flags.describe_devices(trainer.model.runtime))
        with flags.profiled(args.profile), cli.deferred_sigterm() as terminated:
            yield terminated
            if terminated():
                cli.logger.warning("Stopped by SIGTERM. Step %d is saved, and --resume goes on from it.", trainer.steps)
                sys.exit(cli.TERMINATED)

    flags.provide_devices(as_layout(args.layout).num_devices, args)
    options = flags.given(args, LoadOptions.model_fields.keys() - {"seed"})
    finetune(args.model, config, on_row=_print_held_out, around_steps=around_steps, progress=True, **options)
    cli.logger.info("Done. Generate with %s", _generate_flags(args))


def _parser() -> cli.Parser:
    parser = cli.Parser(
        prog="moe-jax finetune", description="Fine-tune a model on text, preferences, rewards or a teacher."
    )
    flags.add_options(
        parser, "training", FinetuneConfig, without={*ObjectiveSettings.model_fields, *GroupOptions.model_fields}
    )
    flags.add_options(parser, "objectives", ObjectiveSettings)
    flags.add_options(parser, "with --objective grpo", GroupOptions)
    flags.add_model_flags(parser, without=("adapter", "activations", "param_dtype"))
    flags.add_profile_flag(parser)
    flags.add_host_flags(parser)
    return parser


def _print_held_out(row: LogRow) -> None:
    if figures := [f"{name} {row[key]:.4f}" for key, name in _HELD_OUT.items() if key in row]:
        print(f"step {row['step']}: held-out {', '.join(figures)}", flush=True)


def _generate_flags(args: argparse.Namespace) -> str:
    """The flags with which `generate` uses the run's result."""
    words = ["--model", args.model, "--adapter", str(args.output)]
    if args.random_weights:
        words.append("--random-weights")
    shared = ("revision", "dtype", "quantize", "calibration", "num_layers", "chat_template", "chat_template_kwargs")
    for name, value in flags.given(args, shared).items():
        words += [f"--{name.replace('_', '-')}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join(words)


def quiet_failed_saves() -> None:
    """Silence a failed save's noise: orbax logs the error it raises, and pending writes lose their event loop."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    report = sys.unraisablehook
    sys.unraisablehook = lambda fault: None if str(fault.exc_value) == "Event loop is closed" else report(fault)
