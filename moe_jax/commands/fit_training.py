"""`fit --train`: whether a step of `finetune` fits."""

import argparse
import json
from typing import Any

from moe_jax.commands import cli, reporting
from moe_jax.commands.finetune_settings import Recipe
from moe_jax.errors import MoEJaxError, check_count, printable
from moe_jax.models.lora import TARGETS
from moe_jax.sizing.deployment import plan_deployment
from moe_jax.sizing.gpus import MEMORY_FRACTION, Gpu, on_machines
from moe_jax.sizing.training import Training, compile_training, estimate_training

_RECIPE_FLAGS = ("seq_len", "batch_size", "lora_rank")
_FLAGS = (*_RECIPE_FLAGS, "lora_targets", "accumulate", "shard_weights")


def add_training_flags(parser: cli.Parser) -> None:
    group = parser.add_argument_group("training (the flags of python -m moe_jax.finetune)")
    group.add_argument("--train", action="store_true", help="size a training step with AdamW, not the engine")
    for name in _RECIPE_FLAGS:
        field = Recipe.model_fields[name]
        group.add_argument("--" + name.replace("_", "-"), metavar="N", help=f"{field.description} ({field.default})")
    group.add_argument("--lora-targets", nargs="+", choices=TARGETS, help="(both)")
    group.add_argument("--accumulate", type=int, metavar="N", help="cut each batch into this many parts (1)")
    group.add_argument(
        "--shard-weights", action="store_true", default=None, help="split the dense weights over the ranks too"
    )


def refuse_training_flags(args: argparse.Namespace) -> None:
    if given := [name for name in _FLAGS if getattr(args, name) is not None]:
        raise MoEJaxError(f"--{given[0].replace('_', '-')} is for a training step. Add --train.")


def _training(args: argparse.Namespace, options: dict[str, Any], gpu: Gpu) -> Training:
    recipe = Recipe(**{name: value for name in _RECIPE_FLAGS if (value := getattr(args, name)) is not None})
    check_count("--accumulate", accumulate := 1 if args.accumulate is None else args.accumulate)
    if recipe.batch_size % accumulate:
        raise MoEJaxError(f"--accumulate {accumulate} must divide --batch-size {recipe.batch_size}.")
    if args.adapter or args.request_tokens is not None:
        raise MoEJaxError(
            "--adapter and --request-tokens are for the engine. With --train, give --lora-rank and --seq-len."
        )
    deployment = plan_deployment(args.model, options if recipe.lora_rank else {"param_dtype": "float32"} | options)
    if args.num_gpus not in (None, count := deployment.runtime.layout.num_devices):
        raise MoEJaxError(f"--train does not search for a layout, and this one has {count} GPUs. Give --layout alone.")
    if recipe.seq_len > (context := deployment.config.max_positions):
        raise MoEJaxError(f"--seq-len {recipe.seq_len} is more than the model's context of {context}.")
    lora = {"rank": recipe.lora_rank, "alpha": 2.0 * recipe.lora_rank, "targets": args.lora_targets or TARGETS}
    deployment = deployment._replace(lora=lora if recipe.lora_rank else None)
    deployment = deployment.with_layout(on_machines(deployment.runtime.layout, gpu))
    return Training(deployment, recipe.seq_len, recipe.batch_size, accumulate, bool(args.shard_weights))


def show_training(args: argparse.Namespace, options: dict[str, Any], gpu: Gpu) -> bool:
    """Print the memory that a training step needs. Returns whether it fits."""
    training = _training(args, options, gpu)
    found, layout, lora = estimate_training(training), training.deployment.runtime.layout, training.deployment.lora
    rows = {
        "weight": ("weights", found.weights),
        "optimizer": ("AdamW's state", found.optimizer),
        "gradient": ("gradients", found.gradients),
        "activation": (f"activations for {training.tokens_per_rank:,} tokens", found.activations),
        "total": ("total", sum(found)),
        "budget": (f"available ({MEMORY_FRACTION:.0%} of the card)", gpu.budget),
    }
    report: dict[str, Any] = {"layout": str(layout), "num_gpus": layout.num_devices, "gpu": gpu.name}
    report |= {"lora_rank": lora["rank"] if lora else 0, "tokens_per_rank": training.tokens_per_rank}
    report |= {f"{name}_bytes_per_device": size for name, (_, size) in rows.items()}
    report["fits"] = sum(found) <= gpu.budget
    if args.compile:
        cli.logger.info("Compiling the training step, which can take half an hour for a large model")
        compiled = compile_training(training, gpu)
        report |= {"compiled": compiled._asdict(), "fits": compiled.total_bytes <= gpu.budget}
        rows["compiled"] = "the compiler's total", compiled.total_bytes
    if args.json:
        print(json.dumps(report, indent=1))
        return report["fits"]
    trained = f"LoRA of rank {lora['rank']}" if lora else "every weight that is not packed"
    table = cli.table(f"Layout {layout} on {layout.num_devices} x {gpu.name}", "Each GPU", "GB")
    for label, size in rows.values():
        table.add_row(label, f"{size / 1e9:.2f}")
    console = reporting.console()
    console.print(f"{printable(args.model)}: training {trained}", table)
    advice = "Try more GPUs, --shard-weights, --accumulate or a smaller --moe-max-num-tokens."
    console.print("\nIt fits." if report["fits"] else f"\nIt does not fit. {advice}")
    return report["fits"]
