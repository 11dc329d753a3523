"""Report on recorded expert statistics, or plan a placement from them: `moe-jax balance report FOLDER`."""

import argparse
from pathlib import Path

from moe_jax import balance, plots
from moe_jax.balance.files import RankLoads, RecordedRun, counts_slots_of, read_layers, read_run
from moe_jax.commands.common import cli
from moe_jax.errors import MoEJaxError, printable
from moe_jax.files import as_path, check_writable

_PICTURE = Path("expert_load.png")


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="moe-jax balance", description="Work with recorded expert statistics.")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser("report", help="print each layer's imbalance, and draw a heat map")
    plan = commands.add_parser("plan", help="write a balancer file")
    for command in (report, plan):
        command.add_argument("folder", type=Path, help="from generate --record-statistics, or from TensorRT-LLM")
        command.add_argument("--recorded-with", metavar="FILE", help="the balancer file that TensorRT-LLM ran with")
        command.add_argument("--ep", type=int, metavar="N", help="expert-parallel ranks (as recorded)")
        command.add_argument("--iter-start", type=int, default=0, metavar="N", help="the first iteration to use")
        command.add_argument("--iter-stop", type=int, metavar="N", help="the first iteration to leave out")
    report.add_argument("--load-balancer", metavar="FILE", help="replay the statistics over this file's placement")
    report.add_argument("--output", type=as_path, metavar="FILE", help=f"a .png, .pdf or .svg ({_PICTURE})")
    plan.add_argument("--num-slots", type=int, metavar="N", help="(one spare slot on each rank)")
    plan.add_argument("--ranks-per-machine", type=int, metavar="N", help="to spread replicas over (as recorded)")
    plan.add_argument("--layer-updates-per-iter", type=int, default=0, metavar="N", help="for online balancing (0)")
    plan.add_argument("--output", type=as_path, required=True, metavar="YAML")
    return parser


def _report(args: argparse.Namespace, recorded: RecordedRun, ep: int) -> None:
    statistics, placement = recorded.statistics, recorded.unbalanced(ep)
    if args.load_balancer:
        placement = read_layers(args.load_balancer, statistics.layer_ids, placement.num_experts, ep)
    recorded.warn_if_estimated(placement)
    tokens, reads = loads = recorded.rank_loads(placement, placement.num_slots)
    title = f"Tokens on each of {ep} ranks, averaged over {len(tokens)} iterations"
    columns = {"mean": (tokens.mean((0, 2)), ".1f"), "std": (tokens.std(2, ddof=min(1, ep - 1)).mean(0), ".1f")}
    if len(reads):
        columns[f"most experts read, in {len(reads)} small"] = reads.mean(0), ".2f"
    columns["busiest / mean"] = loads.imbalance(), ".3f"
    table = cli.table(title, "Layer", *columns)
    for index, layer in enumerate(statistics.layer_ids):
        table.add_row(str(layer), *(format(values[index], style) for values, style in columns.values()))
    table.add_row("average", *(format(values.mean(), style) for values, style in columns.values()))
    cli.console().print(table)
    plots.save(plots.expert_load(statistics.counts.sum(0), statistics.layer_ids), args.output)


def _plan(args: argparse.Namespace, recorded: RecordedRun, ep: int) -> None:
    planned = recorded.planned(ep, args.num_slots, args.ranks_per_machine)
    recorded.warn_if_estimated(planned)
    before, after = (recorded.rank_loads(one, planned.num_slots) for one in (recorded.unbalanced(ep), planned))
    layer_ids = recorded.statistics.layer_ids
    balance.write_placement(args.output, planned, layer_ids, layer_updates_per_iter=args.layer_updates_per_iter)
    print(f"{planned.num_slots} slots on {ep} ranks.", end=" ")
    _compare(before, after)


def _compare(before: RankLoads, after: RankLoads) -> None:
    """Print what a plan changes, and warn where it does not help."""
    advice = "Record more steps, give more --num-slots, or run with no balancer."
    old, new = before.imbalance().mean(), after.imbalance().mean()
    print(f"Busiest rank over mean goes from {old:.3f} to {new:.3f}.")
    if small := len(after.reads):
        old_reads, new_reads = before.reads.mean(), after.reads.mean()
        print(
            f"In {small} small step(s), the most experts that a rank reads go from {old_reads:.2f} to {new_reads:.2f}."
        )
        if new_reads > old_reads:
            cli.logger.warning("The plan makes the busiest rank read more experts in the small steps. %s", advice)
        elif new_reads < old_reads and small == len(after.tokens):
            advice = "It should still help, since the time of such small steps follows the experts that are read."
    if new > 1 and new >= old:
        cli.logger.warning("The plan does not even out the tokens of the recorded steps. %s", advice)


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.output is None:
        args.output = _PICTURE
        cli.check_unnamed_picture(args.output)
    check_writable(args.output)
    if args.command == "report":
        plots.format_of(args.output)
        if args.load_balancer and not args.recorded_with and counts_slots_of(args.folder, args.load_balancer):
            raise MoEJaxError(
                f"{args.folder} counts slots, as TensorRT-LLM does when its balancer is on. Name the file that it ran "
                f"with, as in --recorded-with {args.load_balancer}."
            )
    recorded = read_run(args.folder, args.recorded_with, args.iter_start, args.iter_stop)
    ep = recorded.statistics.num_ranks if args.ep is None else args.ep
    (_report if args.command == "report" else _plan)(args, recorded, ep)
    cli.logger.info("Wrote %s", printable(args.output))
