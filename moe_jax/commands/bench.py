"""Time one MoE layer: `moe-jax bench --model kimi-k2 --tokens 64 8192 --layout dep8 tep8`."""

import argparse
import dataclasses
import itertools
import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_jax import plots
from moe_jax.balance.placement import MAX_SLOTS
from moe_jax.bench.measure import SKEWS, Case, measure, measure_ceiling, read_trace, shrink
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.commands import cli, process
from moe_jax.commands.flags import add_profile_flag, profiled, provide_devices
from moe_jax.errors import MoEJaxError, check_at_most, check_choice, printable
from moe_jax.files import as_path, check_writable, is_stream, write_atomically
from moe_jax.kernels.backend import CHOICES, read_choice
from moe_jax.models.config import MAX_POSITIONS, MAX_WIDTH
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.runtime import ACTIVATIONS, DTYPES, EXCHANGES
from moe_jax.progress import track
from moe_jax.quant.packed import FORMATS
from moe_jax.sharding import Layout
from moe_jax.sharding.layout import MAX_SIMULATED_DEVICES
from moe_jax.sizing.gpus import check_gpu_count

FORMAT_VERSION = 1

type Row = dict[str, Any]


def _varied(rows: list[Row]) -> list[str]:
    """List the options that the sweep varies, besides the tokens and the layout."""
    return [name for name in Case._fields[2:] if len({row[name] for row in rows}) > 1]


def _label(row: Row, varied: list[str]) -> str:
    words = {
        "num_slots": f"{row['num_slots'] or 'no spare'} slots",
        "gradients": "gradients" if row["gradients"] else "forward",
        "activations": f"{row['activations'] or 'unrounded'} activations",
    }
    return ", ".join([row["layout"], *(printable(words.get(name, row[name])) for name in varied)])


def print_table(rows: list[Row]) -> None:
    ceiling, console = measure_ceiling(), process.console()
    varied = _varied(rows)
    title = f"Measured ceiling: {ceiling.flops / 1e12:.3g} TFLOP/s, {ceiling.bandwidth / 1e9:,.0f} GB/s"
    table = cli.table(title, "Case, fastest first", "tokens", "ms", "TFLOP/s", "GB/s", "of ceiling", "imbalance")
    formats = {
        "tokens": ",",
        "latency_ms": ".3f",
        "tflops": ".3g",
        "gb_per_second": ",.1f",
        "share_of_ceiling": ".0%",
        "rank_imbalance": ".2f",
    }
    for row in sorted(
        (row for row in rows if row["status"] == "success"), key=lambda row: (row["tokens"], row["latency_ms"])
    ):
        table.add_row(_label(row, varied), *(format(row[name], spec) for name, spec in formats.items()))
    console.print(table)
    for row in rows:
        if row["status"] != "success":
            console.print(
                f"{row['status']}: {_label(row, varied)}, {row['tokens']:,} tokens. {row['reason']}", soft_wrap=True
            )


def write_json(path: Path, model: str | None, config: MoEConfig, rows: list[Row]) -> None:
    ceiling = measure_ceiling()
    content = {
        "format_version": FORMAT_VERSION,
        "model": model,
        "config": dataclasses.asdict(config),
        "environment": {"jax": jax.__version__, "device": jax.devices()[0].device_kind, "devices": jax.device_count()},
        "ceiling": {"tflops": ceiling.flops / 1e12, "gb_per_second": ceiling.bandwidth / 1e9},
        "results": rows,
    }
    write_atomically(path, json.dumps(content, indent=1).encode())


def write_plot(path: Path, model: str | None, rows: list[Row]) -> None:
    figure, axes = plots.canvas(
        8, 4.5, title=f"{model or 'One layer'} on {jax.devices()[0].device_kind}", xlabel="tokens", ylabel="ms"
    )
    lines: dict[str, list[tuple[int, float]]] = {}
    varied = _varied(rows)
    for row in (row for row in rows if row["status"] == "success"):
        lines.setdefault(_label(row, varied), []).append((row["tokens"], row["latency_ms"]))
    drawn = {label: axes.loglog(*zip(*sorted(points), strict=True), marker="o")[0] for label, points in lines.items()}
    if drawn:
        counts = sorted({tokens for points in lines.values() for tokens, _ in points})
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.set_xticks([], minor=True)
        plots.add_legend(figure, drawn, loc="outside right upper", fontsize=8)
    plots.save(figure, path)


_SIZES = ("hidden_size", "intermediate_size", "num_experts", "top_k")
_NAMED = {
    "exchange": EXCHANGES,
    "kernels": CHOICES,
    "format": (*DTYPES, *FORMATS),
    "activations": ("none", *ACTIVATIONS),
    "mode": ("forward", "gradients"),
}
_MAX_REPEATS = 10_000
_MAX_CASES = 10_000


def _parser() -> cli.Parser:
    parser = cli.Parser(
        prog="moe-jax bench",
        description="Time one MoE layer on synthetic data.",
        epilog=f"The exit status is {process.NEGATIVE_RESULT} if no case ran.",
    )
    shape = parser.add_argument_group("the layer: a model, all four sizes, or a model with some of them changed")
    shape.add_argument("--model", help="a preset, a folder, a hub id or a config.json")
    for name in _SIZES:
        shape.add_argument("--" + name.replace("_", "-"), type=int, metavar="N")
    sweep = parser.add_argument_group("the sweep: each takes several values, and every combination is run")
    sweep.add_argument(
        "--tokens", type=int, nargs="+", default=[1, 64, 1024], metavar="N", help="on all ranks together"
    )
    sweep.add_argument("--layout", nargs="+", default=["single"], help="such as dep4, tep8 or dtp2ep2")
    for name, choices in _NAMED.items():
        sweep.add_argument(
            f"--{name}", nargs="+", default=None if name == "format" else choices[:1], help=", ".join(choices)
        )
    sweep.add_argument("--num-slots", type=int, nargs="+", default=[None], metavar="N", help="planned for the routing")
    sweep.add_argument("--routing", nargs="+", default=["router"], help=f"{', '.join(SKEWS)}, or a recorded trace")
    parser.add_argument("--autotune", action="store_true", help="tune each case first")
    parser.add_argument(
        "--repeats", type=int, default=10, metavar="N", help="timed runs, of which the median counts (10)"
    )
    parser.add_argument(
        "--output", type=as_path, metavar="JSON", help="write the rows here, and a plot beside them as PNG"
    )
    add_profile_flag(parser)
    return parser


def _layer(args: argparse.Namespace) -> tuple[MoEConfig, str | None]:
    sizes = {name: getattr(args, name) for name in _SIZES}
    if args.model is not None:
        source = open_source(args.model)
        return shrink(source.config.moe, **sizes), source.format
    if None in sizes.values():
        raise MoEJaxError("Give --model, or all of --hidden-size, --intermediate-size, --num-experts and --top-k.")
    return MoEConfig(**sizes), None


def _run(config: MoEConfig, case: Case, skew: str | np.ndarray, args: argparse.Namespace) -> dict[str, Any]:
    try:
        return {"status": "success", "reason": None} | measure(config, case, skew, args.repeats, tune=args.autotune)
    except MoEJaxError as error:
        return {"status": "skipped", "reason": str(error)}
    except Exception as error:  # One crash must not cost the rest of a long sweep.
        return {"status": "failed", "reason": f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"}


def _check_counts(args: argparse.Namespace) -> None:
    for name in _SIZES:
        if getattr(args, name) is not None:
            check_at_most("--" + name.replace("_", "-"), getattr(args, name), MAX_WIDTH)
    check_at_most("--repeats", args.repeats, _MAX_REPEATS)
    for count in args.tokens:
        check_at_most("--tokens", count, MAX_POSITIONS)
    for count in args.num_slots:
        if count is not None:
            check_at_most("--num-slots", count, MAX_SLOTS)


def _cases(args: argparse.Namespace, layouts: list[Layout]) -> list[Case]:
    axes = (
        args.tokens,
        [str(layout) for layout in layouts],
        args.exchange,
        args.kernels,
        args.format,
        args.num_slots,
        args.routing,
        [mode == "gradients" for mode in args.mode],
        [None if name == "none" else name for name in args.activations],
    )
    check_at_most("The number of cases in the sweep", math.prod(map(len, axes)), _MAX_CASES)
    return [Case._make(values) for values in itertools.product(*axes)]


def _plot_path(output: Path | None) -> Path | None:
    """Check that both outputs are writable, and return the plot's path. None if there is no output, or a pipe."""
    if output is None:
        return None
    if output.suffix[1:].lower() in plots.FORMATS:
        raise MoEJaxError(f"--output names the JSON file, and the plot goes beside it. Use {output.stem}.json.")
    check_writable(output)
    if is_stream(output):
        return None
    process.check_unnamed_picture(picture := output.with_suffix(".png"))
    return picture


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status."""
    args = _parser().parse_args(argv)
    _check_counts(args)
    picture = _plot_path(args.output)
    config, published = _layer(args)
    args.format = args.format or [published or "bfloat16"]
    for name, choices in _NAMED.items():
        for value in getattr(args, name):
            read_choice(value) if name == "kernels" else check_choice(name, value, choices)
    layouts = [Layout.parse(name) for name in args.layout]
    check_gpu_count(devices := max(layout.num_devices for layout in layouts))
    cases = _cases(args, layouts)
    skews = {
        name: name if name in SKEWS else read_trace(name, config.num_experts, config.top_k) for name in args.routing
    }
    provide_devices(min(MAX_SIMULATED_DEVICES, devices))

    rows: list[Row] = []
    with profiled(args.profile):
        for case in track(cases, "Timing", True):
            rows.append(case._asdict() | _run(config, case, skews[case.routing], args))
            # A file is written after every row, so that an interrupted sweep keeps what it has. A pipe gets one copy.
            if args.output and (picture or len(rows) == len(cases)):
                write_json(args.output, args.model, config, rows)
    print_table(rows)
    if picture:
        write_plot(picture, args.model, rows)
    return 0 if any(row["status"] == "success" for row in rows) else process.NEGATIVE_RESULT
