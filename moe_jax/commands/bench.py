"""Time one MoE layer: `python -m moe_jax.bench --model kimi-k2 --tokens 64 8192 --layout dep8 tep8`."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from moe_jax.bench.measure import Case, measure, shrink
from moe_jax.bench.skew import SKEWS, read_trace
from moe_jax.checkpoint.source import open_source
from moe_jax.commands import bench_report as report
from moe_jax.commands import cli
from moe_jax.commands.launch import provide_devices
from moe_jax.commands.profiling import add_profile_flag, profiled
from moe_jax.errors import MoEJaxError, check_choice, check_count
from moe_jax.kernels.table import CHOICES
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.runtime import DTYPES, EXCHANGES
from moe_jax.progress import track
from moe_jax.quant.packed import FORMATS
from moe_jax.sharding import Layout
from moe_jax.sharding.devices import MAX_SIMULATED_DEVICES

_SIZES = ("hidden_size", "intermediate_size", "num_experts", "top_k")
_NAMED = {"exchange": EXCHANGES, "kernels": CHOICES, "format": (*DTYPES, *FORMATS), "mode": ("forward", "gradients")}


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="python -m moe_jax.bench", description="Time one MoE layer on synthetic data.")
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
        "--output", type=Path, metavar="JSON", help="write the rows here, and a plot beside them as PNG"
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


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    config, published = _layer(args)
    args.format = args.format or [published or "bfloat16"]
    for name, choices in _NAMED.items():
        for value in getattr(args, name):
            check_choice(name, value, choices)
    for flag, count in [("--repeats", args.repeats), *(("--tokens", count) for count in args.tokens)]:
        check_count(flag, count)
    if args.output and args.output.suffix == ".png":
        raise MoEJaxError(f"--output names the JSON file, and the plot goes beside it. Use {args.output.stem}.json.")
    skews = {
        name: name if name in SKEWS else read_trace(name, config.num_experts, config.top_k) for name in args.routing
    }
    layouts = [Layout.parse(name) for name in args.layout]
    provide_devices(min(MAX_SIMULATED_DEVICES, max(layout.num_devices for layout in layouts)))

    axes = (
        args.exchange,
        args.kernels,
        args.format,
        args.num_slots,
        args.routing,
        [mode == "gradients" for mode in args.mode],
    )
    cases = [Case._make(values) for values in itertools.product(args.tokens, map(str, layouts), *axes)]
    rows: list[report.Row] = []
    with profiled(args.profile):
        for case in track(cases, "Timing", True):
            rows.append(case._asdict() | _run(config, case, skews[case.routing], args))
            if args.output:  # After every row, so that an interrupted sweep keeps what it has.
                report.write_json(args.output, args.model, config, rows)
    report.print_table(rows)
    if args.output:
        report.write_plot(args.output.with_suffix(".png"), args.model, rows)
