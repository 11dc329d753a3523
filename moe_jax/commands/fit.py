"""See whether a model fits, with no GPU and no weights: `moe-jax fit --model kimi-k2.5 --layout dep16`."""

import argparse
import json
from typing import Any

from rich.console import Console
from rich.table import Table

from moe_jax.commands.common import cli
from moe_jax.commands.common.config_file import add_engine_flags, engine_options
from moe_jax.commands.common.flags import add_options, given
from moe_jax.engine.config import EngineConfig
from moe_jax.errors import MoEJaxError, printable
from moe_jax.sizing.gpus import GPUS, MEMORY_FRACTION, Gpu, find_gpu
from moe_jax.sizing.report import MOST_GPUS_TRIED, REQUEST_TOKENS, Report, plan_deployment, report_serving
from moe_jax.sizing.training import Training, report_training
from moe_jax.train.data import SHORTEST_ROW
from moe_jax.train.settings import Recipe

_BOUND = "The upper bound counts memory reads and weight matmuls only, with the cache full. It is not a measurement."
_AVAILABLE = f"available ({MEMORY_FRACTION:.0%} of the card)"
_TRAINING_FLAGS = ("seq_len", "batch_size", "lora_rank", "lora_targets", "accumulate", "shard_weights")


def _parser() -> cli.Parser:
    parser = cli.Parser(
        prog="moe-jax fit",
        description="Work out each GPU's memory and traffic. With no layout, rank the layouts that fit.",
        epilog=f"The exit status is {cli.NEGATIVE_RESULT} if the model does not fit.",
    )
    parser.add_argument("--gpu", help=f"{', '.join(GPUS)} (h100)")
    parser.add_argument("--gpu-memory", type=float, metavar="GB", help="each card's, for one that is not listed")
    parser.add_argument("--ranks-per-machine", type=int, metavar="N", help="in one NVLink domain (8; 72 for gb200)")
    parser.add_argument("--num-gpus", type=int, metavar="N", help="rank layouts on this many (the fewest that fit)")
    parser.add_argument(
        "--request-tokens", type=int, metavar="N", help=f"a request's length ({REQUEST_TOKENS}, or --max-seq-len)"
    )
    parser.add_argument("--compile", action="store_true", help="also compile the steps; needs JAX's CUDA plugin")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_flags(parser)
    parser.add_argument("--train", action="store_true", help="size a training step with AdamW, not the engine")
    add_options(parser, "with --train", Recipe, without=Recipe.model_fields.keys() - set(_TRAINING_FLAGS))
    return parser


def _memory_table(report: Report, labels: dict[str, str]) -> Table:
    """A row for each of the report's figures that `labels` names, and then their total and the GPU's budget."""
    table = cli.table(f"Layout {report['layout']} on {report['num_gpus']} x {report['gpu']}", "Each GPU", "GB")
    for name, label in (labels | {"total": "total", "budget": _AVAILABLE}).items():
        table.add_row(label, f"{report[f'{name}_bytes_per_device'] / 1e9:.2f}")
    return table


def _print_layout(console: Console, report: Report) -> None:
    slots = f", {report['num_slots']} expert slots in all" if report["num_slots"] > 1 else ""
    slots = ", with an expert cache" if _is_offloaded(report) else slots
    labels = {
        "weight": f"weights ({report['format']}{slots})",
        "cache": f"cache of {report['cache_tokens']:,} tokens",
        "temporary": f"temporaries for {report['steps']['prefill']['tokens']:,} tokens",
    }
    console.print(_memory_table(report, labels))

    steps = report["steps"]
    headings = [f"{name}, {step['tokens']:,} tokens" for name, step in steps.items()]
    if collectives := {name: None for step in steps.values() for name in step["bytes_sent"]}:
        traffic = cli.table("MB that each GPU sends in a step", "Collective", *headings)
        for name in collectives:
            traffic.add_row(name, *(f"{step['bytes_sent'].get(name, 0) / 1e6:,.1f}" for step in steps.values()))
        traffic.add_section()
        for name, label in (("network", "over the network"), ("nvlink", f"over {report['link']}")):
            traffic.add_row(label, *(f"{step[f'{name}_bytes'] / 1e6:,.1f}" for step in steps.values()))
        console.print(traffic)
    if "compiled" in steps["decode"]:
        compiled = cli.table("The compiler's figures", "Each GPU", *headings)
        for name in ("argument", "temporary", "total"):
            compiled.add_row(f"{name} GB", *(f"{s['compiled'][f'{name}_bytes'] / 1e9:.2f}" for s in steps.values()))
        for name in ("launches", "collectives"):
            compiled.add_row(name, *(f"{s['compiled'][name]:,}" for s in steps.values()))
        for name, label in (("network", "network MB"), ("nvlink", f"MB over {report['link']}, at most")):
            compiled.add_row(label, *(f"{s['compiled'][f'{name}_bytes'] / 1e6:,.1f}" for s in steps.values()))
        compiled.add_row("seconds to compile", *(f"{s['compiled']['compile_seconds']:.0f}" for s in steps.values()))
        console.print(compiled)
    console.print(f"\n{_verdict(report)}")
    _print_expert_cache(console, report)


def _is_offloaded(report: Report) -> bool:
    return bool(report["expert_cache"] and report["expert_cache"]["counted"])


def _print_expert_cache(console: Console, report: Report) -> None:
    if not (cache := report["expert_cache"]):
        return
    text = (
        f"An expert cache of {cache['bytes_per_device'] / 1e9:,.1f} GB on each GPU holds "
        f"{cache['share_of_experts']:.0%} of the experts. All {cache['offloaded_bytes'] / 1e9:,.1f} GB of them lie in "
        f"the host's memory or on disk, and a token reads up to {cache['most_bytes_read_per_token'] / 1e9:,.2f} GB "
        "from there, which sets the speed."
    )
    console.print(text if cache["counted"] else f"It runs all the same. {text} Add --expert-cache for that plan.")


def _verdict(report: Report) -> str:
    room = f"There is room for {report['max_cache_tokens']:,} cached tokens on each rank"
    if report["fits"]:
        requests = f"{report['concurrent_requests']:,} requests of {report['request_tokens']:,} tokens in all"
        if _is_offloaded(report):
            return f"It fits. {room}: {requests}."
        if (bound := report["tokens_per_second_upper_bound"]) is None:
            return f"It fits. {room}: {requests}. This card's speed is not known."
        return f"It fits. {room}: {requests}, decoding at most {bound:,} tokens/s.\n{_BOUND}"
    if not report["concurrent_requests"]:
        return f"It does not fit. {room}, and a request has {report['request_tokens']:,}."
    if report["longest_request"] < report["request_tokens"]:
        cause = f"these sizes allow a request of only {report['longest_request']:,} tokens"
    else:
        cause = f"a cache of {report['cache_tokens']:,} tokens leaves too little for the steps"
    return f"It does not fit: {cause}. {room}. See --kv-cache-tokens and --max-seq-len."


def _print_ranking(console: Console, reports: list[Report]) -> None:
    title = f"Layouts that fit on {reports[0]['num_gpus']} x {reports[0]['gpu']}"
    requests = f"requests of {reports[0]['request_tokens']:,}"
    table = cli.table(title, "Layout", "weights, GB", requests, "tokens/s, upper bound")
    for report in reports:
        bound = report["tokens_per_second_upper_bound"]
        counts = f"{report['concurrent_requests']:,}", "not known" if bound is None else f"{bound:,}"
        table.add_row(report["layout"], f"{report['weight_bytes_per_device'] / 1e9:.1f}", *counts)
    console.print(table)


def _print_serving(console: Console, report: Report, args: argparse.Namespace, gpu: Gpu) -> None:
    if instances := report.get("instances"):
        gpus = sum(one["num_gpus"] for one in instances)
        console.print(f"{printable(args.model)}: {len(instances)} instances on {gpus} GPUs")
        for one in instances:
            console.rule(one["instance"], align="left")
            _print_layout(console, one)
    elif "layout" in report:
        total, active = report["parameters"] / 1e9, report["active_parameters"] / 1e9
        console.print(f"{printable(args.model)}: {total:,.1f}B parameters, {active:,.1f}B active")
        if "layouts" in report:
            _print_ranking(console, report["layouts"])
        _print_layout(console, report)
    else:
        print(
            f"No layout fits on {args.num_gpus or f'up to {MOST_GPUS_TRIED}'} x {gpu.name}, with a request of "
            f"{report['request_tokens']:,} tokens. The weights take {report['weight_bytes'] / 1e9:,.0f} GB in all."
        )
        _print_expert_cache(console, report)


def _print_training(console: Console, report: Report, args: argparse.Namespace) -> None:
    labels = {
        "weight": "weights",
        "optimizer": "AdamW's state",
        "gradient": "gradients",
        "activation": f"activations for {report['tokens_per_rank']:,} tokens",
    }
    table = _memory_table(report, labels)
    if "compiled" in report:
        table.add_row("the compiler's total", f"{report['compiled']['total_bytes'] / 1e9:.2f}")
    trained = f"LoRA of rank {report['lora_rank']}" if report["lora_rank"] else "every weight that is not packed"
    console.print(f"{printable(args.model)}: training {trained}", table)
    advice = "Try more GPUs, --shard-weights, --accumulate or a smaller --moe-max-num-tokens."
    console.print("\nIt fits." if report["fits"] else f"\nIt does not fit. {advice}")


def _training(args: argparse.Namespace, options: dict[str, Any]) -> Training:
    recipe = Recipe(**given(args, _TRAINING_FLAGS))
    if EngineConfig.among(options).expert_cache.is_on:
        raise MoEJaxError("An expert cache is for the engine. Training needs all the experts in memory.")
    if args.adapter or args.request_tokens is not None:
        raise MoEJaxError(
            "--adapter and --request-tokens are for the engine. With --train, give --lora-rank and --seq-len."
        )
    deployment = plan_deployment(args.model, options if recipe.lora_rank else {"param_dtype": "float32"} | options)
    if args.num_gpus not in (None, count := deployment.runtime.layout.num_devices):
        raise MoEJaxError(f"--train does not search for a layout, and this one has {count} GPUs. Give --layout alone.")
    lora = {"rank": recipe.lora_rank, "alpha": 2.0 * recipe.lora_rank, "targets": recipe.lora_targets}
    deployment = deployment._replace(lora=lora if recipe.lora_rank else None)
    seq_len = recipe.seq_len or SHORTEST_ROW
    return Training(deployment, seq_len, recipe.batch_size, recipe.accumulate, recipe.shard_weights)


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status."""
    args = _parser().parse_args(argv)
    gpu, options = find_gpu(args.gpu, args.gpu_memory, args.ranks_per_machine), engine_options(args)
    if args.train:
        report = report_training(_training(args, options), gpu, compile=args.compile)
    elif for_training := list(given(args, _TRAINING_FLAGS)):
        raise MoEJaxError(f"--{for_training[0].replace('_', '-')} is for a training step. Add --train.")
    else:
        report = report_serving(args.model, options, gpu, args.request_tokens, args.num_gpus, compile=args.compile)
    if args.json:
        print(json.dumps(report, indent=1))
    elif args.train:
        _print_training(cli.console(), report, args)
    else:
        _print_serving(cli.console(), report, args, gpu)
    return 0 if report["fits"] else cli.NEGATIVE_RESULT
