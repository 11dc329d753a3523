"""See whether a model fits, with no GPU and no weights: `python -m moe_jax.fit --model kimi-k2.5 --layout dep16`."""

import argparse
import json
from typing import Any

from rich.console import Console

from moe_jax.commands import cli, process
from moe_jax.commands.config_file import config_options, with_flags
from moe_jax.commands.finetune import add_setting_flags
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.step import Bucket
from moe_jax.engine.setup import prefill_options
from moe_jax.errors import MoEJaxError, check_count, printable
from moe_jax.models.lora import TARGETS
from moe_jax.sizing.compiled import compile_step, largest_steps
from moe_jax.sizing.estimate import Deployment, Estimate, plan_deployment
from moe_jax.sizing.gpus import GPUS, MAX_GPUS, MEMORY_FRACTION, Gpu, check_gpu_count, find_gpu, on_machines
from moe_jax.sizing.search import estimate_whole, rank_layouts, step_traffic
from moe_jax.sizing.serving import as_served
from moe_jax.sizing.training import Training, compile_training, estimate_training
from moe_jax.train.data import SHORTEST_ROW
from moe_jax.train.settings import Recipe

_BOUND = "The upper bound counts memory reads and weight matmuls only, with the cache full. It is not a measurement."
_REQUEST_TOKENS = 8192

type Report = dict[str, Any]


def _parser() -> cli.Parser:
    parser = cli.Parser(
        prog="python -m moe_jax.fit",
        description="Work out each GPU's memory and traffic. With no layout, rank the layouts that fit.",
        epilog=f"The exit status is {process.NEGATIVE_RESULT} if the model does not fit.",
    )
    parser.add_argument("--gpu", default="h100", help=f"{', '.join(GPUS)} (h100)")
    parser.add_argument("--gpu-memory", type=float, metavar="GB", help="each card's, if it is not that GPU's usual")
    parser.add_argument("--ranks-per-machine", type=int, metavar="N", help="in one NVLink domain (8; 72 for gb200)")
    parser.add_argument("--num-gpus", type=int, metavar="N", help="rank layouts on this many (the fewest that fit)")
    parser.add_argument(
        "--request-tokens", type=int, metavar="N", help=f"a request's length ({_REQUEST_TOKENS}, or --max-seq-len)"
    )
    parser.add_argument("--compile", action="store_true", help="also compile the steps; needs JAX's CUDA plugin")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    cli.add_engine_flags(parser, EngineConfig(), grows_on_gpu=True)
    add_training_flags(parser)
    return parser


def _report(found: Estimate, gpu: Gpu, length: int) -> Report:
    deployment = found.deployment
    return {
        "layout": str(deployment.runtime.layout),
        "num_gpus": deployment.runtime.layout.num_devices,
        "gpu": gpu.name,
        "ranks_per_machine": deployment.runtime.layout.ranks_per_machine,
        "num_slots": deployment.slots_per_rank * deployment.runtime.layout.ep,
        "format": deployment.format or deployment.runtime.param_dtype.name,
        "parameters": sum(found.parameters.values()),
        "active_parameters": found.active_parameters,
        "weight_bytes_per_device": sum(found.weight_bytes.values()),
        "cache_bytes_per_device": found.cache_bytes + found.slot_bytes,
        "temporary_bytes_per_device": found.temporary_bytes,
        "total_bytes_per_device": found.total_bytes,
        "budget_bytes_per_device": gpu.budget,
        "fits": found.fits(gpu, length),
        "cache_tokens": deployment.engine.kv_cache.max_tokens,
        "max_cache_tokens": found.max_cache_tokens(gpu),
        "request_tokens": length,
        "longest_request": found.longest_request,
        "concurrent_requests": found.concurrent_requests(gpu, length),
        "tokens_per_second_upper_bound": round(found.decode_bound(gpu, length)),
        "steps": {name: _step_report(found, bucket) for name, bucket in largest_steps(deployment).items()},
    }


def _step_report(found: Estimate, bucket: Bucket) -> Report:
    traffic = step_traffic(found, bucket.tokens, bucket.sequences)
    return {
        "tokens": bucket.tokens,
        "exchange": traffic.exchange,
        "bytes_sent": {name: round(sent.network + sent.nvlink) for name, sent in traffic.collectives.items()},
        "network_bytes": round(traffic.total.network),
        "nvlink_bytes": round(traffic.total.nvlink),
    }


def _add_compiled(report: Report, deployment: Deployment, gpu: Gpu) -> None:
    for name, bucket in largest_steps(deployment).items():
        cli.logger.info("Compiling the %s step of %s, which can take minutes", name, report["layout"])
        report["steps"][name]["compiled"] = compile_step(deployment, gpu, bucket)._asdict()
    steps_fit = all(step["compiled"]["total_bytes"] <= gpu.budget for step in report["steps"].values())
    if deployment.engine.uses_draft_layer:  # Only the estimate counts the draft layer's weights.
        steps_fit = steps_fit and report["fits"]
    report["fits"] = steps_fit and report["request_tokens"] <= report["longest_request"]


def _print_layout(console: Console, report: Report) -> None:
    memory = cli.table(f"Layout {report['layout']} on {report['num_gpus']} x {report['gpu']}", "Each GPU", "GB")
    slots = f", {report['num_slots']} expert slots in all" if report["num_slots"] > 1 else ""
    for name, label in {
        "weight": f"weights ({report['format']}{slots})",
        "cache": f"cache of {report['cache_tokens']:,} tokens",
        "temporary": f"temporaries for {report['steps']['prefill']['tokens']:,} tokens",
        "total": "total",
        "budget": f"available ({MEMORY_FRACTION:.0%} of the card)",
    }.items():
        memory.add_row(label, f"{report[f'{name}_bytes_per_device'] / 1e9:.2f}")
    console.print(memory)

    steps = report["steps"]
    headings = [f"{name}, {step['tokens']:,} tokens" for name, step in steps.items()]
    if collectives := {name: None for step in steps.values() for name in step["bytes_sent"]}:
        traffic = cli.table("MB that each GPU sends in a step", "Collective", *headings)
        for name in collectives:
            traffic.add_row(name, *(f"{step['bytes_sent'].get(name, 0) / 1e6:,.1f}" for step in steps.values()))
        traffic.add_section()
        for name, label in (("network", "over the network"), ("nvlink", "over NVLink")):
            traffic.add_row(label, *(f"{step[f'{name}_bytes'] / 1e6:,.1f}" for step in steps.values()))
        console.print(traffic)
    if "compiled" in steps["decode"]:
        compiled = cli.table("The compiler's figures", "Each GPU", *headings)
        for name in ("argument", "temporary", "total"):
            compiled.add_row(f"{name} GB", *(f"{s['compiled'][f'{name}_bytes'] / 1e9:.2f}" for s in steps.values()))
        for name in ("launches", "collectives"):
            compiled.add_row(name, *(f"{s['compiled'][name]:,}" for s in steps.values()))
        for name, label in (("network", "network MB"), ("nvlink", "NVLink MB, at most")):
            compiled.add_row(label, *(f"{s['compiled'][f'{name}_bytes'] / 1e6:,.1f}" for s in steps.values()))
        compiled.add_row("seconds to compile", *(f"{s['compiled']['compile_seconds']:.0f}" for s in steps.values()))
        console.print(compiled)
    console.print(f"\n{_verdict(report)}")


def _verdict(report: Report) -> str:
    room = f"There is room for {report['max_cache_tokens']:,} cached tokens on each rank"
    if report["fits"]:
        return (
            f"It fits. {room}: {report['concurrent_requests']:,} requests of {report['request_tokens']:,} tokens in "
            f"all, decoding at most {report['tokens_per_second_upper_bound']:,} tokens/s.\n{_BOUND}"
        )
    if not report["concurrent_requests"]:
        return f"It does not fit. {room}, and a request has {report['request_tokens']:,}."
    if report["longest_request"] < report["request_tokens"]:
        cause = f"these sizes allow a request of only {report['longest_request']:,} tokens"
    else:
        cause = f"a cache of {report['cache_tokens']:,} tokens leaves too little for the steps"
    return f"It does not fit: {cause}. {room}. See --kv-cache-tokens and --max-seq-len."


def _print_ranking(console: Console, reports: list[Report]) -> None:
    title = f"Layouts that fit on {reports[0]['num_gpus']} x {reports[0]['gpu']}"
    table = cli.table(
        title, "Layout", "weights, GB", f"requests of {reports[0]['request_tokens']:,}", "tokens/s, upper bound"
    )
    for report in reports:
        counts = (f"{report[name]:,}" for name in ("concurrent_requests", "tokens_per_second_upper_bound"))
        table.add_row(report["layout"], f"{report['weight_bytes_per_device'] / 1e9:.1f}", *counts)
    console.print(table)


def _request_tokens(given: int | None, deployment: Deployment) -> int:
    context = deployment.config.max_positions
    if given is None:
        return min(_REQUEST_TOKENS, deployment.engine.max_seq_len or context, context)
    check_count("--request-tokens", given)
    if given > context:
        raise MoEJaxError(f"--request-tokens {given} is more than the model's context of {context}.")
    return given


def _show_instances(instances: dict[str, Deployment], gpu: Gpu, length: int, args: argparse.Namespace) -> bool:
    """Print a report for each instance of a disaggregated deployment. Returns whether they all fit."""
    gpus = sum(one.runtime.layout.num_devices for one in instances.values())
    if args.num_gpus not in (None, gpus):
        raise MoEJaxError(f"The {len(instances)} instances have {gpus} GPUs in all, not --num-gpus {args.num_gpus}.")
    estimates = {name: as_served(one, gpu) for name, one in instances.items()}
    reports: list[Report] = [{"instance": name} | _report(found, gpu, length) for name, found in estimates.items()]
    if args.compile:
        for report, found in zip(reports, estimates.values(), strict=True):
            _add_compiled(report, found.deployment, gpu)
    fits = all(one["fits"] for one in reports)
    if args.json:
        print(json.dumps(reports[0] | {"fits": fits, "instances": reports}, indent=1))
        return fits
    console = process.console()
    console.print(f"{printable(args.model)}: {len(reports)} instances on {gpus} GPUs")
    for report in reports:
        console.rule(report["instance"], align="left")
        _print_layout(console, report)
    return fits


def _show_layouts(deployment: Deployment, gpu: Gpu, length: int, args: argparse.Namespace, *, searching: bool) -> bool:
    """Print the given layout's report, or with `searching` the ranking. Returns whether a layout fits."""
    layout = deployment.runtime.layout
    check_count("--num-gpus", count := layout.num_devices if args.num_gpus is None else args.num_gpus)
    check_gpu_count(count)
    if not searching and count != layout.num_devices:
        raise MoEJaxError(f"Layout {layout} has {layout.num_devices} GPUs, not --num-gpus {count}. Give only one.")

    ranked = rank_layouts(deployment, gpu, length, args.num_gpus) if searching else [as_served(deployment, gpu)]
    if not ranked:
        where = f"{count} x {gpu.name}" if args.num_gpus else f"up to {MAX_GPUS // 4} x {gpu.name}"
        whole = _report(estimate_whole(deployment, gpu), gpu, length)
        weights = f"The weights take {whole['weight_bytes_per_device'] / 1e9:,.0f} GB in all."
        none: Report = {
            "parameters": whole["parameters"],
            "weight_bytes_per_device": None,
            "fits": False,
            "layouts": [],
        }
        print(
            json.dumps(none)
            if args.json
            else f"No layout fits on {where}, with a request of {length:,} tokens. {weights}"
        )
        return False
    best, *others = (_report(found, gpu, length) for found in ranked)
    if args.compile:
        _add_compiled(best, ranked[0].deployment, gpu)
    if args.json:
        print(json.dumps(best | ({"layouts": [best, *others]} if searching else {}), indent=1))
        return best["fits"]
    console, total, active = process.console(), best["parameters"] / 1e9, best["active_parameters"] / 1e9
    console.print(f"{printable(args.model)}: {total:,.1f}B parameters, {active:,.1f}B active")
    if searching:
        _print_ranking(console, [best, *others])
    _print_layout(console, best)
    return best["fits"]


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status."""
    args = _parser().parse_args(argv)
    gpu, options = find_gpu(args.gpu, args.gpu_memory, args.ranks_per_machine), with_flags(config_options(args), args)
    if args.train:
        return 0 if show_training(args, options, gpu) else process.NEGATIVE_RESULT
    refuse_training_flags(args)
    deployment = plan_deployment(args.model, options, EngineConfig())
    length = _request_tokens(args.request_tokens, deployment)
    if deployment.engine.disaggregation:
        prefill = (
            plan_deployment(args.model, own, EngineConfig()) for own in prefill_options(options, deployment.engine)
        )
        instances = {"decode": deployment} | {f"prefill {i}": one for i, one in enumerate(prefill)}
        fits = _show_instances(instances, gpu, length, args)
    else:
        fits = _show_layouts(deployment, gpu, length, args, searching="layout" not in options)
    return 0 if fits else process.NEGATIVE_RESULT


_RECIPE_FLAGS = ("seq_len", "batch_size", "lora_rank")
_FLAGS = (*_RECIPE_FLAGS, "lora_targets", "accumulate", "shard_weights")


def add_training_flags(parser: cli.Parser) -> None:
    group = parser.add_argument_group("training (the flags of python -m moe_jax.finetune)")
    group.add_argument("--train", action="store_true", help="size a training step with AdamW, not the engine")
    add_setting_flags(group, _RECIPE_FLAGS)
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
    if (seq_len := recipe.seq_len or SHORTEST_ROW) > (context := deployment.config.max_positions):
        raise MoEJaxError(f"--seq-len {seq_len} is more than the model's context of {context}.")
    lora = {"rank": recipe.lora_rank, "alpha": 2.0 * recipe.lora_rank, "targets": args.lora_targets or TARGETS}
    deployment = deployment._replace(lora=lora if recipe.lora_rank else None)
    deployment = deployment.with_layout(on_machines(deployment.runtime.layout, gpu))
    return Training(deployment, seq_len, recipe.batch_size, accumulate, bool(args.shard_weights))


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
    console = process.console()
    console.print(f"{printable(args.model)}: training {trained}", table)
    advice = "Try more GPUs, --shard-weights, --accumulate or a smaller --moe-max-num-tokens."
    console.print("\nIt fits." if report["fits"] else f"\nIt does not fit. {advice}")
    return report["fits"]
