"""Time one MoE layer: `moe-jax bench --model kimi-k2 --tokens 64 8192 --layout dep8 tep8`."""

import argparse
import itertools
from pathlib import Path

from moe_jax import plots
from moe_jax.bench.measure import SKEWS, Case, CaseResult, label, measure_ceiling, shrink, sweep, write_json, write_plot
from moe_jax.checkpoint.packing import storages_in
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.commands.common import cli
from moe_jax.commands.common.flags import add_profile_flag, profiled, provide_devices
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import as_path, check_writable, is_stream
from moe_jax.kernels.backend import CHOICES, read_choice
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.runtime import ACTIVATIONS, DTYPES, EXCHANGES
from moe_jax.quant.packed import FORMATS
from moe_jax.sharding import Layout
from moe_jax.sharding.layout import MAX_SIMULATED_DEVICES
from moe_jax.sizing.gpus import check_gpu_count

_SIZES = ("hidden_size", "intermediate_size", "num_experts", "top_k")
_NAMED = {
    "exchange": EXCHANGES,
    "kernels": CHOICES,
    "format": (*DTYPES, *FORMATS),
    "activations": ("none", *ACTIVATIONS),
    "mode": ("forward", "gradients"),
}


def _parser() -> cli.Parser:
    parser = cli.Parser(
        prog="moe-jax bench",
        description="Time one MoE layer on synthetic data.",
        epilog=f"The exit status is {cli.NEGATIVE_RESULT} if no case ran.",
    )
    shape = parser.add_argument_group("the layer: a model, all four sizes, or a model with some of them changed")
    shape.add_argument("--model", help="a preset, a folder, a hub id or a config.json")
    for name in _SIZES:
        shape.add_argument("--" + name.replace("_", "-"), type=int, metavar="N")
    axes = parser.add_argument_group("the sweep: each takes several values, and every combination is run")
    axes.add_argument("--tokens", type=int, nargs="+", default=[1, 64, 1024], metavar="N", help="on all ranks together")
    axes.add_argument("--layout", nargs="+", default=["single"], help="such as dep4, tep8 or dtp2ep2")
    for name, choices in _NAMED.items():
        default = None if name == "format" else choices[:1]
        axes.add_argument(f"--{name}", nargs="+", default=default, help=", ".join(choices))
    axes.add_argument("--num-slots", type=int, nargs="+", default=[None], metavar="N", help="planned for the routing")
    axes.add_argument("--routing", nargs="+", default=["router"], help=f"{', '.join(SKEWS)}, or a recorded trace")
    parser.add_argument("--autotune", action="store_true", help="tune each case first")
    parser.add_argument("--repeats", type=int, default=10, metavar="N", help="timed runs; the median counts (10)")
    parser.add_argument("--output", type=as_path, metavar="JSON", help="for the rows, with a PNG plot beside it")
    add_profile_flag(parser)
    return parser


def _layer(args: argparse.Namespace) -> tuple[MoEConfig, str | None]:
    sizes = {name: getattr(args, name) for name in _SIZES}
    if args.model is not None:
        source = open_source(args.model)
        experts = dict(storages_in(source.format, source.config.num_layers - 1)).get("moe.experts.up")
        published = source.format if isinstance(source.format, str) else experts and experts.format
        return shrink(source.config.moe, **sizes), published
    if None in sizes.values():
        raise MoEJaxError("Give --model, or all of --hidden-size, --intermediate-size, --num-experts and --top-k.")
    return MoEConfig(**sizes), None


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
    cli.check_unnamed_picture(picture := output.with_suffix(".png"))
    return picture


def _print_table(rows: list[CaseResult]) -> None:
    ceiling, console = measure_ceiling(), cli.console()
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
    timed = [row for row in rows if row["status"] == "success"]
    for row in sorted(timed, key=lambda row: (row["tokens"], row["latency_ms"])):
        table.add_row(label(row, rows), *(format(row[name], spec) for name, spec in formats.items()))
    console.print(table)
    for row in rows:
        if row["status"] != "success":
            case = f"{label(row, rows)}, {row['tokens']:,} tokens"
            console.print(f"{row['status']}: {case}. {row['reason']}", soft_wrap=True)


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status."""
    args = _parser().parse_args(argv)
    picture = _plot_path(args.output)
    config, published = _layer(args)
    args.format = args.format or [published or "bfloat16"]
    for name, choices in _NAMED.items():
        for value in getattr(args, name):
            read_choice(value) if name == "kernels" else check_choice(name, value, choices)
    layouts = [Layout.parse(name) for name in args.layout]
    check_gpu_count(devices := max(layout.num_devices for layout in layouts))
    cases = _cases(args, layouts)
    results = sweep(config, cases, args.repeats, tune=args.autotune, progress=True)
    provide_devices(min(MAX_SIMULATED_DEVICES, devices))

    rows: list[CaseResult] = []
    with profiled(args.profile):
        for row in results:
            rows.append(row)
            # A file is written after every row, so that an interrupted sweep keeps what it has. A pipe gets one copy.
            if args.output and (picture or len(rows) == len(cases)):
                write_json(args.output, args.model, config, rows)
    _print_table(rows)
    if picture:
        write_plot(picture, args.model, rows)
    return 0 if any(row["status"] == "success" for row in rows) else cli.NEGATIVE_RESULT
