"""Fine-tune a model: `python -m moe_jax.finetune --model NAME --data notes.txt --output run`."""

import argparse
import contextlib
import inspect
import re
import shlex
import sys
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from moe_jax.commands import cli
from moe_jax.commands.flags import add_host_flags, add_profile_flag, describe_devices, profiled, provide_devices
from moe_jax.commands.process import TERMINATED, deferred_sigterm
from moe_jax.sharding.layout import as_layout
from moe_jax.train import FinetuneConfig, Trainer, finetune
from moe_jax.train.log import LogRow
from moe_jax.train.run import ShouldStop


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    config = FinetuneConfig(**_given(args, FinetuneConfig.model_fields))

    @contextlib.contextmanager
    def around_steps(trainer: Trainer) -> Iterator[ShouldStop]:
        cli.logger.info(describe_devices(trainer.model.runtime))
        with profiled(args.profile), deferred_sigterm() as terminated:
            yield terminated
            if terminated():
                cli.logger.warning("Stopped by SIGTERM. Step %d is saved, and --resume goes on from it.", trainer.steps)
                sys.exit(TERMINATED)

    provide_devices(as_layout(args.layout).num_devices, args)
    options = _given(args, cli.MODEL_FLAGS)
    finetune(args.model, config, on_row=_print_held_out_loss, around_steps=around_steps, progress=True, **options)
    cli.logger.info("Done. Generate with %s", _generate_flags(args))


def _parser() -> cli.Parser:
    parser = cli.Parser(
        prog="python -m moe_jax.finetune", description="Fine-tune a model with AdamW, by default with LoRA."
    )
    add_setting_flags(parser, FinetuneConfig.model_fields)
    cli.add_model_flags(parser)
    add_profile_flag(parser)
    add_host_flags(parser)
    return parser


def add_setting_flags(parser: Any, names: Iterable[str]) -> None:
    """Add a flag for each of these fields of `FinetuneConfig`, with its help from the docstrings."""
    docstrings = "\n".join(inspect.getdoc(model) or "" for model in reversed(FinetuneConfig.__mro__))
    helps = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", docstrings, re.MULTILINE))
    for name in names:
        field, flag, text = FinetuneConfig.model_fields[name], name.replace("_", "-"), helps[name]
        if field.annotation is bool:
            flag, text = (f"no-{flag}", f"Do not: {text}") if field.default else (flag, text)
            parser.add_argument(f"--{flag}", dest=name, action="store_const", const=not field.default, help=text)
        elif typing.get_origin(field.annotation) is tuple:
            parser.add_argument(f"--{flag}", nargs="+", action="extend", required=field.is_required(), help=text)
        else:
            default = f" ({field.default})" if isinstance(field.default, int | float) else ""
            parser.add_argument(f"--{flag}", required=field.is_required(), help=text + default)


def _given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _print_held_out_loss(row: LogRow) -> None:
    if "eval_loss" in row:
        print(f"step {row['step']}: held-out loss {row['eval_loss']:.4f}", flush=True)


def _generate_flags(args: argparse.Namespace) -> str:
    """The flags with which `generate` uses the run's result."""
    words = ["--model", args.model, "--adapter", str(args.output)]
    if args.random_weights:
        words.append("--random-weights")
    shared = ("revision", "dtype", "quantize", "num_layers", "chat_template", "chat_template_kwargs")
    for name, value in _given(args, shared).items():
        words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(words)
