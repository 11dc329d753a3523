"""Check every kernel and some whole models on this machine's first GPU, time them, and write one report.

It needs no network and no weights. Each piece has a process and a time limit of its own, so a crash or a hang costs
that piece alone. With no GPU, the kernels run in their interpreters at toy sizes, and the times mean nothing.
"""

import json
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from unittest import mock

from moe_jax.commands.common import cli
from moe_jax.errors import MoEJaxError, check_count
from moe_jax.files import check_writable, write_atomically
from moe_jax.gpu_check import pieces
from moe_jax.gpu_check.processes import Outcome, Piece, PieceRunner
from moe_jax.kernels.backend import read_choice
from moe_jax.kernels.ranking import LIMIT_VARIABLE

_MOST_JOBS = 12  # Each process holds a CUDA context, and its own arrays.


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="moe-jax check-gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, help="the report, in JSON; by default gpu-report-DATE-TIME.json")
    add("--kernels", default="auto", help="as for generate; with no GPU, mosaic,interpret checks Hopper's kernels")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="run the pieces that have any of these in their names")
    add("--minutes", type=float, help="start no piece after this; by default 10, and no end in an interpreter")
    add("--piece-seconds", type=float, help="each piece's limit; by default 180, and 900 in an interpreter")
    add("--jobs", type=int, help=f"pieces at once; by default one for each core, up to {_MOST_JOBS}")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a piece failed."""
    args = _parser().parse_args(argv)
    jobs = min(_MOST_JOBS, len(os.sched_getaffinity(0))) if args.jobs is None else args.jobs
    check_count("--jobs", jobs)
    read_choice(args.kernels)
    for flag, value in (("--minutes", args.minutes), ("--piece-seconds", args.piece_seconds)):
        if value is not None and not 0 < value <= 10**5:
            raise MoEJaxError(f"{flag} must be over 0 and at most 100,000, not {value:g}.")
    check_writable(output := args.output or Path(time.strftime("gpu-report-%Y%m%d-%H%M%S.json")))

    start, outcomes = time.monotonic(), list[Outcome]()
    # Use a fresh cache folder: it has no stored kernel checks or tuning, but warns later pieces of kernels that
    # crashed. Pieces share the GPU, so rules choose their kernels, and no timing does.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, MOE_JAX_CACHE=cache, XLA_PYTHON_CLIENT_PREALLOCATE="false"),
        mock.patch.dict(os.environ, {LIMIT_VARIABLE: "0"}),
    ):
        first = PieceRunner(180, math.inf).run(Piece("device", pieces.describe, (args.kernels,)))
        if first.fault:
            raise MoEJaxError(f"The device cannot be used. {first.fault}")
        device = first.results[-1]
        choice, trials, interpreted = device.pop("choice"), device.pop("trials"), device["interpreted"]
        timed = [pieces.at_toy_size(choice)] if interpreted else pieces.at_full_size(choice, trials)
        stages = [
            [p for p in stage if any(text in p.name for text in args.only)]
            for stage in (pieces.checks(choice, trials), *timed)
        ]
        if not any(stages):
            raise MoEJaxError(f"No piece has {' or '.join(map(repr, args.only))} in its name. Try --only trial/router.")
        print(_line(first), flush=True)

        minutes = args.minutes or (math.inf if interpreted else 10)
        runner = PieceRunner(args.piece_seconds or (900 if interpreted else 180), start + 60 * minutes)
        order = [piece.name for stage in stages for piece in stage]
        for outcome in _run_all(runner, stages, jobs):
            outcomes = sorted([*outcomes, outcome], key=lambda one: order.index(one.name))
            report = device | {"planned": len(order), "pieces": [one._asdict() for one in outcomes]}
            write_atomically(output, json.dumps(report, indent=1).encode())
            print(_line(outcome), flush=True)
    counts = {status: sum(one.status == status for one in outcomes) for status in ("passed", "failed", "skipped")}
    print(f"{', '.join(f'{count} {status}' for status, count in counts.items())}. The report is {output}.")
    return int(counts["failed"] > 0)


def _run_all(runner: PieceRunner, stages: list[list[Piece]], jobs: int) -> Iterator[Outcome]:
    with ThreadPoolExecutor(jobs) as pool:
        try:
            for stage in stages:
                yield from (done.result() for done in as_completed([pool.submit(runner.run, one) for one in stage]))
        finally:
            runner.stop()


def _line(outcome: Outcome) -> str:
    shown = [
        f"{name} {value}" for result in outcome.results for name, value in result.items() if name != "fault" and value
    ]
    return f"{outcome.status:8}{outcome.name} ({outcome.seconds:.0f} s) {outcome.fault or ', '.join(shown)}".rstrip()
