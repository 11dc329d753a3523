"""`python -m moe_jax.check_gpu`, on a CPU."""

import itertools
import json
import logging
import math
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from moe_jax import MoEJaxError
from moe_jax.commands.check_gpu import main
from moe_jax.gpu_check import pieces
from moe_jax.gpu_check.processes import MY_TURN, Piece, PieceRunner
from moe_jax.kernels.router.triton import Triton
from tests.helpers import run


def with_a_router_that(fails, choice, name):
    Triton.route = lambda *_: os.abort() if fails == "aborts" else time.sleep(3600)
    yield from pieces.try_kernel(choice, name)


def be_busy(seconds, in_turn):
    yield from [MY_TURN] * in_turn
    yield {"from": time.time()}
    time.sleep(seconds)
    yield {"to": time.time()}


def run_past_a_faulty_kernel():
    logging.getLogger("moe_jax.kernels.backend").warning(
        "A mosaic kernel is left out: it failed its check against xla."
    )
    yield {"microseconds": 3}


def fail_after_a_result():
    yield {"microseconds": 3}
    raise ZeroDivisionError("planted")


@pytest.mark.slow
def test_an_abort_and_a_hang_each_cost_their_own_piece(monkeypatch, tmp_path, capsys):
    def checks(choice, trials):
        first, second, *_ = (name for name in trials if name.startswith("router"))
        return [
            Piece("planted/abort", with_a_router_that, ("aborts", choice, first)),
            Piece("planted/hang", with_a_router_that, ("hangs", choice, second)),
            Piece("planted/error", fail_after_a_result),
            Piece("planted/nothing", pieces.try_kernel, (choice, "split-plain/triton")),
        ]

    monkeypatch.setattr(pieces, "checks", checks)
    assert main(["--only", "planted", "--piece-seconds", "45", "--output", str(tmp_path / "report.json")]) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["kernels"], report["versions"]["jax"]) == ("triton (interpreted)", jax.__version__)
    assert [(one["status"], one["fault"] and one["fault"].partition("\n")[0]) for one in report["pieces"]] == [
        ("failed", "Its process ended with SIGABRT."),
        ("failed", "It did not end within 45 seconds."),
        ("failed", "ZeroDivisionError: planted"),
        ("passed", None),
    ]
    assert report["pieces"][2]["results"][0] == {"microseconds": 3}
    assert "1 passed, 3 failed, 0 skipped" in capsys.readouterr().out


@pytest.mark.slow
def test_a_turn_overlaps_no_other_work_and_nothing_starts_after_the_deadline():
    planned = [Piece("timed", be_busy, (1, True))] * 2 + [Piece("untimed", be_busy, (3, False))]
    with ThreadPoolExecutor(3) as pool:
        spans = sorted(
            (start["from"], end["to"]) for *_, (start, end) in pool.map(PieceRunner(120, math.inf).run, planned)
        )
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
    assert PieceRunner(120, time.monotonic() - 1).run(planned[0]).status == "skipped"


@pytest.mark.slow
def test_a_piece_whose_kernel_was_replaced_fails():
    outcome = PieceRunner(120, math.inf).run(Piece("replaced", run_past_a_faulty_kernel))
    assert (outcome.status, outcome.fault[:27]) == ("failed", "A mosaic kernel is left out")


@pytest.mark.parametrize(
    "only",
    [pytest.param(["experts/", "linear/toy"], marks=pytest.mark.slow), pytest.param([""], marks=pytest.mark.matrix)],
)
def test_the_command_times_kernels_beside_the_reference(only, tmp_path):
    run(sys.executable, "-m", "moe_jax.check_gpu", "--only", *only, cwd=tmp_path)
    (report,) = (json.loads(path.read_text()) for path in tmp_path.glob("gpu-report-*.json"))
    assert [piece["status"] for piece in report["pieces"]] == ["passed"] * report["planned"]
    (result,) = next(piece["results"] for piece in report["pieces"] if piece["name"] == "experts/toy/fp8/4")
    assert min(result["microseconds"], result["xla_microseconds"]) > 0


@pytest.mark.matrix
def test_the_full_size_operations_compile_before_they_ask_for_the_gpu():
    planned = [*itertools.chain(*pieces.at_full_size("xla", []))]
    assert len({piece.name for piece in planned}) == len(planned)
    for piece in planned:
        if re.search(r"^attention|^linear.*/1$|^experts/(kimi-k2.5|gpt|deepseek).*/64", piece.name):
            assert next(piece.work(*piece.args)) == MY_TURN


@pytest.mark.parametrize(("script", "fault"), [("exit 0", None), ("echo Invalid read; exit 1", "Invalid read\n")])
def test_the_sanitizers_verdict_is_its_pieces(script, fault, tmp_path, monkeypatch):
    (tool := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    planned = itertools.chain(*pieces.at_full_size("xla", ["paged_attention-latent-64/mosaic", "router/triton"]))
    memory, races = (piece for piece in planned if "check/" in piece.name)
    assert (memory.name[:8], races.name) == ("memcheck", "racecheck/paged_attention-latent-64/mosaic")
    assert list(races.work(*races.args)) == [MY_TURN, {"fault": fault}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--jobs", "0"], "--jobs"),
        (["--minutes", "nan"], "--minutes must be"),
        (["--kernels", "pallas"], "Use 'triton'"),
        (["--output", "/"], "/"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, message):
    with pytest.raises(MoEJaxError, match=message):
        main(flags)
