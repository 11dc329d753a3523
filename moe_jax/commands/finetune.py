"""Fine-tune a model on a file: `python -m moe_jax.finetune --model NAME --data notes.txt --output run`."""

import argparse
import contextlib
import json
import os
from pathlib import Path
from typing import Annotated, Any

import jax
import optax
import pydantic

from moe_jax import train
from moe_jax.checkpoint.export import check_vacant
from moe_jax.checkpoint.load import load
from moe_jax.commands import cli
from moe_jax.commands.launch import add_host_flags, describe_devices, provide_devices
from moe_jax.commands.profiling import add_profile_flag, profiled
from moe_jax.engine.setup import Setup, prepare
from moe_jax.engine.tokenizer import Tokenizer
from moe_jax.errors import MoEJaxError
from moe_jax.files import write_atomically
from moe_jax.models.lora import TARGETS
from moe_jax.options import Count, Natural, Options, Real
from moe_jax.progress import track
from moe_jax.sharding import hosts
from moe_jax.train.data import Rows, read_rows
from moe_jax.train.step import TrainConfig, Weight


class _Recipe(Options):
    """What decides the losses, and so may not change when a run resumes."""

    steps: Count = pydantic.Field(100, description="updates in all")
    batch_size: Count = pydantic.Field(4, description="rows in each update, over all devices")
    seq_len: Annotated[Count, pydantic.Field(ge=2)] = pydantic.Field(256, description="tokens in a row")
    learning_rate: Annotated[Real, pydantic.Field(gt=0)] | None = pydantic.Field(
        None, description="the peak: 2e-4 for LoRA, else 2e-5"
    )
    weight_decay: Weight = pydantic.Field(0.0, description="AdamW's")
    lora_rank: Natural = pydantic.Field(8, description="0 trains every weight")
    eval_fraction: Annotated[Real, pydantic.Field(ge=0, lt=1)] = pydantic.Field(
        0.1, description="held out, from the file's end"
    )
    seed: Natural = pydantic.Field(0, description="for the adapters and the order of the rows")


def _parser() -> cli.Parser:
    parser = cli.Parser(
        prog="python -m moe_jax.finetune", description="Fine-tune a model with AdamW, by default with LoRA."
    )
    parser.add_argument(
        "--data", type=Path, required=True, metavar="FILE", help="text, or .jsonl rows of text, messages or token_ids"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="for checkpoints and loss.jsonl")
    parser.add_argument(
        "--resume", action="store_true", help="go on from the last checkpoint in --output, if there is one"
    )
    parser.add_argument(
        "--export", type=Path, metavar="FOLDER", help="also write the result as Hugging Face safetensors"
    )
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
    cli.add_model_flags(parser)
    add_profile_flag(parser)
    add_host_flags(parser)
    return parser


def _given(args: argparse.Namespace, names: Any) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _split(args: argparse.Namespace, setup: Setup, recipe: _Recipe) -> tuple[Rows, Rows]:
    config = setup.source.config
    if recipe.seq_len > config.max_positions:
        raise MoEJaxError(f"--seq-len {recipe.seq_len} is more than the model's context of {config.max_positions}.")
    rows = read_rows(args.data, Tokenizer(setup.source.folder), config.vocab_size, recipe.seq_len)
    kept = rows.size - (max(1, round(rows.size * recipe.eval_fraction)) if recipe.eval_fraction else 0)
    if kept < 1:
        raise MoEJaxError(f"{args.data} fills only {rows.size} row(s). Lower --seq-len, or give --eval-fraction 0.")
    return rows.take(slice(kept)), rows.take(slice(kept, None))


def _trainer(args: argparse.Namespace, setup: Setup, recipe: _Recipe, config: TrainConfig) -> train.Trainer:
    wide = {} if recipe.lora_rank else {"param_dtype": "float32"}  # Small updates would vanish in 16 bits.
    options: dict[str, Any] = {"progress": True, **wide, **setup.load_options}
    model = load(args.model, **options)
    if recipe.lora_rank:
        train.add_lora(model, recipe.lora_rank, targets=args.lora_targets, seed=recipe.seed)
    peak = recipe.learning_rate or (2e-4 if recipe.lora_rank else 2e-5)
    schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, recipe.steps // 10, recipe.steps, peak / 10)
    return train.Trainer(model, optax.adamw(schedule, weight_decay=recipe.weight_decay), **dict(config))


class _Log:
    """`loss.jsonl`. What a killed run wrote after its last checkpoint is dropped, since those steps run again."""

    def __init__(self, path: Path, step: int) -> None:
        self._path = path if jax.process_index() == 0 else Path(os.devnull)
        lines = self._path.read_bytes().split(b"\n")[:-1] if step and self._path.exists() else []
        if jax.process_index() == 0:
            write_atomically(path, b"".join(line + b"\n" for line in lines if json.loads(line)["step"] <= step))

    def add(self, **row: float) -> None:
        with open(self._path, "a") as file:
            file.write(json.dumps(row) + "\n")


def _evaluate(trainer: train.Trainer, held_out: Rows, size: int, log: _Log) -> None:
    sums = [trainer.evaluate(**batch._asdict()) for batch in held_out.batches(size)]
    if count := sum(count for _, count in sums):
        log.add(step=trainer.steps, eval_loss=(loss := sum(total for total, _ in sums) / count))
        if jax.process_index() == 0:
            print(f"step {trainer.steps}: held-out loss {loss:.4f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    recipe = _Recipe(**_given(args, _Recipe.model_fields))
    config = TrainConfig(**_given(args, TrainConfig.model_fields))
    if args.save_every < 1 or recipe.batch_size % config.accumulate:
        raise MoEJaxError("--save-every must be at least 1, and --accumulate must divide --batch-size.")
    setup = prepare(args.model, _given(args, cli.MODEL_FLAGS))
    rows, held_out = _split(args, setup, recipe)
    if args.export:
        check_vacant(args.export)
    provide_devices(setup.runtime.layout.num_devices, args)
    settings = (
        dict(recipe) | config.model_dump(exclude={"remat", "rebalance_every"}) | {"the data's digest": rows.digest()}
    )
    settings |= {"the weights' digest": setup.description()["weights' digest"]}
    hosts.require_same(settings | {"layout": str(setup.runtime.layout)})

    with train.Checkpoints(args.output) as checkpoints, contextlib.ExitStack() as stack:
        if (last := checkpoints.latest_step) is not None:
            if not args.resume:
                raise MoEJaxError(
                    f"{args.output} already has step {last}. Add --resume to go on, or name a new folder."
                )
            if difference := hosts.first_difference(checkpoints.extra().get("settings", {}), settings):
                raise MoEJaxError("This run cannot resume that one: {} was {}, and is now {}.".format(*difference))
        trainer = _trainer(args, setup, recipe, config)
        cli.logger.info(
            "%s Training on %d rows, with %d held out.",
            describe_devices(setup.runtime),
            rows.size,
            held_out.size,
        )
        position = 0 if last is None else checkpoints.restore(trainer.model, trainer.optimizer)["position"]
        log = _Log(args.output / "loss.jsonl", trainer.steps)
        if last is None:
            _evaluate(trainer, held_out, recipe.batch_size, log)
        stack.enter_context(profiled(args.profile))
        for step in track(range(trainer.steps + 1, recipe.steps + 1), "Training", True):
            log.add(
                step=step, **trainer.step(**rows.shuffled_batch(position, recipe.batch_size, recipe.seed)._asdict())
            )
            position += recipe.batch_size
            if step % args.save_every == 0 or step == recipe.steps:
                _evaluate(trainer, held_out, recipe.batch_size, log)
                checkpoints.save(step, trainer.model, trainer.optimizer, {"position": position, "settings": settings})
    if args.export:
        train.export(trainer.model, args.export, dtype=trainer.model.runtime.dtype)
    cli.logger.info("Done. Generate with --model %s --adapter %s", args.model, args.output)
