"""Report on recorded expert statistics, or plan a placement from them: `python -m moe_jax.balance report FOLDER`."""

import argparse
from pathlib import Path

import numpy as np

from moe_jax import balance, plots
from moe_jax.balance.files import Statistics, read_layers
from moe_jax.balance.limits import MAX_RANKS
from moe_jax.balance.statistics import busiest_over_mean
from moe_jax.commands import cli, reporting
from moe_jax.errors import MoEJaxError, check_at_most, check_count, printable
from moe_jax.files import as_path, check_writable
from moe_jax.moe.slots import first_placement

_PICTURE = Path("expert_load.png")


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="python -m moe_jax.balance", description="Work with recorded expert statistics.")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser("report", help="print each layer's imbalance, and draw a heat map")
    plan = commands.add_parser("plan", help="write a balancer file")
    for command in (report, plan):
        command.add_argument("folder", type=Path, help="from generate --record-statistics, or from TensorRT-LLM")
        command.add_argument("--ep", type=int, metavar="N", help="expert-parallel ranks (as recorded)")
        command.add_argument("--iter-start", type=int, default=0, metavar="N", help="the first iteration to use")
        command.add_argument("--iter-stop", type=int, metavar="N", help="the first iteration to leave out")
    report.add_argument("--load-balancer", metavar="FILE", help="replay the statistics over this file's placement")
    report.add_argument("--output", type=as_path, metavar="FILE", help=f"a .png, .pdf or .svg ({_PICTURE})")
    plan.add_argument("--num-slots", type=int, metavar="N", help="(one spare slot on each rank)")
    plan.add_argument("--layer-updates-per-iter", type=int, default=0, metavar="N", help="for online balancing (0)")
    plan.add_argument("--output", type=as_path, required=True, metavar="YAML")
    return parser


def _window(args: argparse.Namespace) -> Statistics:
    found = balance.read_statistics(args.folder)
    stop = found.iterations[-1] + 1 if args.iter_stop is None else args.iter_stop
    if not (kept := [i for i in found.iterations if args.iter_start <= i < stop]):
        raise MoEJaxError(f"No iteration is left. {args.folder} has {found.iterations[0]} to {found.iterations[-1]}.")
    return found._replace(counts=found.counts[np.array(kept) - found.iterations[0]], iterations=kept)


def _rank_loads(statistics: Statistics, placement: balance.Placement) -> np.ndarray:
    """`[iterations, layers, ranks]`."""
    slots = np.array([balance.split(counts, placement) for counts in statistics.counts])
    return slots.reshape(*slots.shape[:2], placement.ep, -1).sum(3)


def _report(args: argparse.Namespace, statistics: Statistics, placement: balance.Placement) -> None:
    if args.load_balancer:
        placement = read_layers(args.load_balancer, statistics.layer_ids, placement.num_experts, placement.ep)
    loads = _rank_loads(statistics, placement)
    spread = loads.std(2, ddof=min(1, placement.ep - 1))
    rows = np.stack([loads.mean(2), spread, busiest_over_mean(loads)], -1).mean(0)
    title = f"Tokens on each of {placement.ep} ranks, averaged over {len(loads)} iterations"
    table = cli.table(title, "Layer", "mean", "std", "busiest / mean")
    for name, (mean, std, ratio) in [*zip(statistics.layer_ids, rows, strict=True), ("average", rows.mean(0))]:
        table.add_row(str(name), f"{mean:.1f}", f"{std:.1f}", f"{ratio:.3f}")
    reporting.console().print(table)
    plots.save(plots.expert_load(statistics.counts.sum(0), statistics.layer_ids), args.output)


def _plan(args: argparse.Namespace, statistics: Statistics, unbalanced: balance.Placement) -> None:
    ep = unbalanced.ep
    slots = min(unbalanced.num_slots + ep, unbalanced.num_experts * ep) if args.num_slots is None else args.num_slots
    planned = balance.plan(statistics.counts.sum(0), slots, ep)
    before, after = (busiest_over_mean(_rank_loads(statistics, one)).mean() for one in (unbalanced, planned))
    balance.write_placement(
        args.output, planned, statistics.layer_ids, layer_updates_per_iter=args.layer_updates_per_iter
    )
    print(f"{slots} slots on {ep} ranks. Busiest rank over mean goes from {before:.3f} to {after:.3f}.")


def _check_output(args: argparse.Namespace) -> None:
    if args.output is None:
        args.output = _PICTURE
        reporting.check_unnamed_picture(args.output)
    check_writable(args.output)
    if args.command == "report":
        plots.format_of(args.output)


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    _check_output(args)
    if args.command == "plan":
        check_count("--layer-updates-per-iter", args.layer_updates_per_iter, minimum=0)
    statistics = _window(args)
    check_at_most("--ep", ep := statistics.num_ranks if args.ep is None else args.ep, MAX_RANKS)
    _, layers, experts = statistics.counts.shape
    row = first_placement(experts, ep, None)
    unbalanced = balance.Placement([np.arange(experts) if row is None else row] * layers, ep)
    (_report if args.command == "report" else _plan)(args, statistics, unbalanced)
    cli.logger.info("Wrote %s", printable(args.output))
