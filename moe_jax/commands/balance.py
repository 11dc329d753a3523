"""Report on recorded expert statistics, or plan a placement from them: `moe-jax balance report FOLDER`."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_jax import balance, plots
from moe_jax.balance.files import RunInfo, Statistics, counts_slots_of, read_layers, read_run_info
from moe_jax.balance.placement import MAX_RANKS
from moe_jax.balance.statistics import replay
from moe_jax.commands import cli, process
from moe_jax.errors import MoEJaxError, check_at_most, check_count, printable
from moe_jax.files import as_path, check_writable
from moe_jax.moe.replicas import first_placement, is_small_step, rule_for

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


def _window(args: argparse.Namespace) -> tuple[Statistics, RunInfo]:
    if (
        (replayed := getattr(args, "load_balancer", None))
        and not args.recorded_with
        and counts_slots_of(args.folder, replayed)
    ):
        raise MoEJaxError(
            f"{args.folder} counts slots, as TensorRT-LLM does when its balancer is on. Name the file that it ran "
            f"with, as in --recorded-with {replayed}."
        )
    found = balance.read_statistics(args.folder, args.recorded_with)
    if (run := read_run_info(args.folder, len(found.iterations))) is None and not args.recorded_with:
        cli.logger.warning(
            "These statistics are taken to be of %d experts. If TensorRT-LLM's balancer was on, they count its slots: "
            "name its file with --recorded-with.",
            found.counts.shape[2],
        )
    run = run or RunInfo(
        # With no record of the padding, a step is as large as its counts.
        padded_pairs=found.counts.sum(2).max(1).clip(1).tolist(),
        replica_split="auto",
        ranks_per_machine=found.num_ranks,
        data_parallel=1,
    )
    stop = found.iterations[-1] + 1 if args.iter_stop is None else args.iter_stop
    if not (kept := [i for i in found.iterations if args.iter_start <= i < stop]):
        raise MoEJaxError(f"No iteration is left. {args.folder} has {found.iterations[0]} to {found.iterations[-1]}.")
    rows = slice(kept[0] - found.iterations[0], kept[-1] + 1 - found.iterations[0])
    run = run.model_copy(update={"padded_pairs": run.padded_pairs[rows]})
    return found._replace(counts=found.counts[rows], iterations=kept), run


class _Replayed(NamedTuple):
    """The load that recorded steps would put on each EP rank under some placement.

    Attributes:
        tokens: `[iterations, layers, ranks]`.
        reads: `[small iterations, layers]`: the most experts whose weights any rank reads.
    """

    tokens: np.ndarray
    reads: np.ndarray

    def imbalance(self) -> np.ndarray:
        """Return each layer's busiest rank's load over the mean. Steps are weighted by tokens, as in `Stats`."""
        busiest, mean = self.tokens.max(2).sum(0), self.tokens.mean(2).sum(0)
        return np.divide(busiest, mean, out=np.ones(len(mean)), where=mean > 0)


def _replay(statistics: Statistics, run: RunInfo, placement: balance.Placement, num_slots: int) -> _Replayed:
    """Split each recorded step over the placement's ranks, as an engine with `num_slots` would."""
    slots = replay(statistics.counts, placement, [rule_for(run.replica_split, n, num_slots) for n in run.padded_pairs])
    small = [is_small_step(pairs, num_slots) for pairs in run.padded_pairs]
    return _Replayed(slots.sum(3), (slots[small] > 0).sum(3).max(2))


def _warn_if_estimated(run: RunInfo, placement: balance.Placement) -> None:
    if run.data_parallel > 1:
        reason = f"the statistics sum {run.data_parallel} data-parallel copies, which split their steps apart"
    elif run.replica_split == "even" and placement.num_slots > placement.num_experts:
        reason = "under replica_split='even' each rank deals its own tokens, and the statistics are summed over ranks"
    else:
        return
    cli.logger.warning("These figures are estimates: %s.", reason)


def _report(args: argparse.Namespace, statistics: Statistics, run: RunInfo, placement: balance.Placement) -> None:
    if args.load_balancer:
        placement = read_layers(args.load_balancer, statistics.layer_ids, placement.num_experts, placement.ep)
    _warn_if_estimated(run, placement)
    replayed = _replay(statistics, run, placement, placement.num_slots)
    tokens, reads = replayed
    title = f"Tokens on each of {placement.ep} ranks, averaged over {len(tokens)} iterations"
    columns = {
        "mean": (tokens.mean((0, 2)), ".1f"),
        "std": (tokens.std(2, ddof=min(1, placement.ep - 1)).mean(0), ".1f"),
    }
    if len(reads):
        columns[f"most experts read, in {len(reads)} small"] = reads.mean(0), ".2f"
    columns["busiest / mean"] = replayed.imbalance(), ".3f"
    table = cli.table(title, "Layer", *columns)
    for index, layer in enumerate(statistics.layer_ids):
        table.add_row(str(layer), *(format(values[index], style) for values, style in columns.values()))
    table.add_row("average", *(format(values.mean(), style) for values, style in columns.values()))
    process.console().print(table)
    plots.save(plots.expert_load(statistics.counts.sum(0), statistics.layer_ids), args.output)


def _plan(args: argparse.Namespace, statistics: Statistics, run: RunInfo, unbalanced: balance.Placement) -> None:
    ep = unbalanced.ep
    slots = min(unbalanced.num_slots + ep, unbalanced.num_experts * ep) if args.num_slots is None else args.num_slots
    together = args.ranks_per_machine
    if together is None and run.ranks_per_machine < statistics.num_ranks and ep % run.ranks_per_machine == 0:
        together = run.ranks_per_machine
    planned = balance.plan(statistics.counts.sum(0), slots, ep, ranks_per_machine=together)
    _warn_if_estimated(run, planned)
    before, after = (_replay(statistics, run, placement, slots) for placement in (unbalanced, planned))
    balance.write_placement(
        args.output, planned, statistics.layer_ids, layer_updates_per_iter=args.layer_updates_per_iter
    )
    print(f"{slots} slots on {ep} ranks.", end=" ")
    _compare(before, after)


def _compare(before: _Replayed, after: _Replayed) -> None:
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


def _check_output(args: argparse.Namespace) -> None:
    if args.output is None:
        args.output = _PICTURE
        process.check_unnamed_picture(args.output)
    check_writable(args.output)
    if args.command == "report":
        plots.format_of(args.output)


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    _check_output(args)
    if args.command == "plan":
        check_count("--layer-updates-per-iter", args.layer_updates_per_iter, minimum=0)
    statistics, run = _window(args)
    check_at_most("--ep", ep := statistics.num_ranks if args.ep is None else args.ep, MAX_RANKS)
    _, layers, experts = statistics.counts.shape
    row = first_placement(experts, ep, None)
    unbalanced = balance.Placement([np.arange(experts) if row is None else row] * layers, ep)
    (_report if args.command == "report" else _plan)(args, statistics, run, unbalanced)
    cli.logger.info("Wrote %s", printable(args.output))
