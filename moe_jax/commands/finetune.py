"""Fine-tune a model: `moe-jax finetune --model NAME --data notes.txt --output run`."""

import argparse
import contextlib
import math
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

from moe_jax import train
from moe_jax.checkpoint.load import load
from moe_jax.checkpoint.writing import steps
from moe_jax.checkpoint.writing.export import check_exportable
from moe_jax.commands import cli, process
from moe_jax.commands.finetune_data import Data, add_data_flags, read_data, show_data
from moe_jax.commands.finetune_settings import (
    DATA_DIGEST,
    EVAL_DIGEST,
    WEIGHTS_DIGEST,
    Last,
    Recipe,
    check_unchanged,
    last_checkpoint,
    settings_of,
    settings_to_keep,
    without_outdated_digests,
)
from moe_jax.commands.flags import (
    add_chat_flags,
    add_host_flags,
    add_profile_flag,
    describe_devices,
    profiled,
    provide_devices,
)
from moe_jax.commands.process import TERMINATED, deferred_sigterm
from moe_jax.engine.setup import Setup, prepare
from moe_jax.errors import MoEJaxError, check_count, printable
from moe_jax.files import as_path, check_creatable
from moe_jax.models.lora import TARGETS
from moe_jax.moe.runtime import DTYPES
from moe_jax.progress import track
from moe_jax.quant.packed import Packed
from moe_jax.sharding import hosts
from moe_jax.sharding.layout import as_option
from moe_jax.train.log import LossLog, expert_load
from moe_jax.train.packing import Dataset
from moe_jax.train.step import TrainConfig


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="moe-jax finetune", description="Fine-tune a model with AdamW, by default with LoRA.")
    add_data_flags(parser)
    parser.add_argument(
        "--output", type=as_path, required=True, metavar="FOLDER", help="for checkpoints and loss.jsonl"
    )
    parser.add_argument(
        "--resume", action="store_true", help="go on from the last checkpoint in --output, if there is one"
    )
    parser.add_argument(
        "--export", type=as_path, metavar="FOLDER", help="also write the result as Hugging Face safetensors"
    )
    parser.add_argument("--export-dtype", choices=DTYPES, help="of those weights (one that keeps what was learnt)")
    parser.add_argument(
        "--save-every", type=int, default=50, metavar="N", help="steps between evaluating and saving (50)"
    )
    parser.add_argument("--keep-checkpoints", type=int, default=2, metavar="N", help="the last N steps saved (2)")
    parser.add_argument("--tensorboard", type=as_path, metavar="FOLDER", help="also write the log for TensorBoard")
    for name, field in Recipe.model_fields.items():
        default = "" if field.default is None else f" ({field.default})"
        default = f" ({field.default}, or what holds the longest conversation)" if name == "seq_len" else default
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
    parser.add_argument("--shard-weights", action="store_true", help="split the dense weights over the ranks too")
    parser.set_defaults(clip_norm=1)
    add_chat_flags(parser)
    cli.add_model_flags(parser)
    add_profile_flag(parser)
    add_host_flags(parser)
    return parser


def _given(args: argparse.Namespace, names: Any) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _recipe(args: argparse.Namespace) -> Recipe:
    given = _given(args, Recipe.model_fields)
    recipe = Recipe(**({"eval_fraction": 0} if args.eval_data else {}) | given)
    if args.eval_data and recipe.eval_fraction:
        raise MoEJaxError("--eval-data takes the place of --eval-fraction. Give only one of them.")
    return recipe


def _check_export(args: argparse.Namespace, setup: Setup) -> None:
    check_exportable(setup.source.folder, args.export)
    export, output = (Path(os.path.realpath(path)) for path in (args.export, args.output))
    is_step = export.parent == output and (export.name.isdecimal() or export.name == "loss.jsonl")
    if output.is_relative_to(export) or is_step:
        raise MoEJaxError(f"--export {args.export} is where the run itself is written. Name another folder.")


def _check_tensorboard(args: argparse.Namespace) -> None:
    check_creatable(args.tensorboard / "events")
    board, output = (Path(os.path.realpath(path)) for path in (args.tensorboard, args.output))
    inside = os.path.relpath(board, output).partition(os.sep)[0]
    if inside.isdecimal() or inside == "loss.jsonl":
        raise MoEJaxError(f"--tensorboard {args.tensorboard} is where the run itself is written. Name another folder.")
    if args.export and board.is_relative_to(os.path.realpath(args.export)):
        raise MoEJaxError(f"--tensorboard {args.tensorboard} is inside --export. Name another folder.")


def _schedule(args: argparse.Namespace, setup: Setup, config: TrainConfig) -> dict[str, str]:
    """Return the flags that all hosts must share, but that may change when a run resumes."""
    names = ("export", "export_dtype", "save_every", "num_slots", "exchange", "moe_max_num_tokens", "shard_weights")
    flags = {name: getattr(args, name) for name in names}
    flags |= config.model_dump(include={"remat", "rebalance_every", "accumulate"})
    flags["layout"] = as_option(setup.runtime.layout)
    return {name: str(value) for name, value in flags.items()}


def _check_folder(args: argparse.Namespace, recipe: Recipe, checkpoints: train.Checkpoints, last: Last | None) -> None:
    """Raise if the output folder holds something that this run would overwrite."""
    done = last.step if last else 0
    if (checkpoints.latest_step or 0) != done:
        raise MoEJaxError(f"Another run has just written {args.output}.")
    for step in (int(name) for name in os.listdir(args.output) if name.isdecimal()):
        if done < step <= recipe.steps and (step % args.save_every == 0 or step == recipe.steps):
            steps.check_free(args.output, step)
    _loss_log(args).rows_until(done)


def _loss_log(args: argparse.Namespace) -> LossLog:
    return LossLog(process.follow(args.output / "loss.jsonl"))


def _matrices(weights: Any) -> Any:
    """Return the weight decay mask: all weights but norms and biases. Expert biases are 2-D, so go by name too."""
    return jax.tree.map_with_path(lambda path, x: x.ndim > 1 and "bias" not in jax.tree_util.keystr(path), weights)


def _trainer(args: argparse.Namespace, setup: Setup, recipe: Recipe, config: TrainConfig, data: Data) -> train.Trainer:
    wide = {} if recipe.lora_rank else {"param_dtype": "float32"}  # Small updates would vanish in 16 bits.
    options: dict[str, Any] = {"progress": True, **wide, **setup.load_options}
    model = load(args.model, **options)
    if recipe.lora_rank:
        train.add_lora(model, recipe.lora_rank, targets=args.lora_targets, seed=recipe.seed)
    peak = recipe.peak_rate
    schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, recipe.steps // 10, recipe.steps, peak / 10)
    decayed = _matrices if data.record.packing >= 3 else None  # Data records 1 and 2 decay all weights.
    adamw = optax.adamw(schedule, weight_decay=recipe.weight_decay, mask=decayed)
    return train.Trainer(model, adamw, shard_weights=args.shard_weights, **dict(config))


def _show_weights(trainer: train.Trainer) -> None:
    def count(variables: nnx.State) -> int:
        return sum(math.prod(variable.get_value().shape) for _, variable in nnx.to_flat_state(variables))

    trained = count(nnx.state(trainer.model, trainer.optimizer.wrt))
    frozen = count(nnx.state(trainer.model, nnx.Any(nnx.Param, _is_packed))) - trained
    why = ", since packed weights cannot be trained" if frozen and trainer.model.lora is None else ""
    cli.logger.info("%s weights are trained, and %s are frozen%s.", f"{trained:,}", f"{frozen:,}", why)


def _is_packed(path: Any, variable: nnx.Variable) -> bool:
    return isinstance(variable.get_value(), Packed)


def _step(trainer: train.Trainer, data: Data, position: int, recipe: Recipe) -> dict[str, Any]:
    """Take a step, and return its row of the log."""
    start = time.perf_counter()
    batch = data.batch(position, recipe.batch_size, recipe.seed)
    metrics = trainer.step(**batch._asdict())
    tokens = int((batch.segment_ids >= 0).sum())
    speed = {"tokens": tokens, "tokens_per_second": tokens / (time.perf_counter() - start)}
    return metrics | speed | expert_load(trainer.expert_counts, trainer.model.moe_layer_ids)


def _evaluate(trainer: train.Trainer, held_out: Dataset, size: int, log: LossLog) -> None:
    total, count = 0.0, 0
    for batch in held_out.batches(size):
        batch_total, batch_count = trainer.evaluate(**batch._asdict())
        total, count = total + batch_total, count + batch_count
    if count:
        log.add(trainer.steps, {"eval_loss": (loss := total / count)})
        if jax.process_index() == 0:
            print(f"step {trainer.steps}: held-out loss {loss:.4f}", flush=True)


def _generate_flags(args: argparse.Namespace) -> str:
    words = ["--model", args.model, "--adapter", str(args.output)]
    if args.random_weights:
        words.append("--random-weights")
    shared = ("revision", "dtype", "quantize", "num_layers", "chat_template", "chat_template_kwargs")
    for name, value in _given(args, shared).items():
        words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(words)


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    recipe = _recipe(args)
    check_count("--keep-checkpoints", args.keep_checkpoints)
    config = TrainConfig(**_given(args, TrainConfig.model_fields))
    if args.save_every < 1 or recipe.batch_size % config.accumulate:
        raise MoEJaxError("--save-every must be at least 1, and --accumulate must divide --batch-size.")

    # Everything is checked before any weights are read.
    setup = prepare(args.model, _given(args, cli.MODEL_FLAGS))
    provide_devices(setup.runtime.layout.num_devices, args)
    with hosts.refusing_together():
        if args.export and jax.process_index() == 0:  # Only the first host writes the export.
            _check_export(args, setup)
        if args.tensorboard and jax.process_index() == 0:
            _check_tensorboard(args)
        if (last := last_checkpoint(args)) and last.data.packing == 1:
            config = config.model_copy(update={"routing_losses_by_part": True})
        length = recipe.seq_len if args.seq_len is not None else last and last.settings["seq_len"]
        settings = settings_of(args, setup, recipe, config) | {"seq_len": length}
        stored = settings_to_keep(args, recipe, last)
        setup.renew_digests([stored], WEIGHTS_DIGEST)
        check_unchanged(stored, settings)
        data = read_data(args, setup.source, length, recipe.eval_fraction, last and last.data)
        settings |= {"seq_len": data.training.length, DATA_DIGEST: data.record.digest}
        settings[EVAL_DIGEST] = data.held_out.digest() if args.eval_data else None
        check_unchanged(without_outdated_digests(args, last, stored, settings), settings)
    hosts.require_same(_schedule(args, setup, config) | settings)

    with train.Checkpoints(args.output, keep=args.keep_checkpoints) as checkpoints, contextlib.ExitStack() as stack:
        checkpoints.start_writing()
        hosts.require_same({"the last step": last and last.step})
        hosts.on_first(lambda: _check_folder(args, recipe, checkpoints, last))
        show_data(data)
        trainer = _trainer(args, setup, recipe, config, data)
        cli.logger.info(describe_devices(setup.runtime))
        _show_weights(trainer)
        position = checkpoints.restore(trainer.model, trainer.optimizer)["position"] if last else 0
        log = _loss_log(args)
        hosts.on_first(lambda: log.rewind(last.step if last else 0))
        stack.enter_context(log.showing_in(args.tensorboard, last.step + 1 if last else 0))
        if last is None:
            _evaluate(trainer, data.held_out, recipe.batch_size, log)
        stack.enter_context(profiled(args.profile))
        terminated = stack.enter_context(deferred_sigterm())
        for step in track(range(trainer.steps + 1, recipe.steps + 1), "Training", True):
            log.add(step, _step(trainer, data, position, recipe))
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
        cli.logger.info("Exporting to %s.", printable(args.export))
        train.export(trainer.model, args.export, dtype=args.export_dtype)
        if not recipe.lora_rank and args.export_dtype not in (None, "float32"):
            cli.logger.warning("The export is rounded to %s, which loses small updates.", args.export_dtype)
    cli.logger.info("Done. Generate with %s", _generate_flags(args))
