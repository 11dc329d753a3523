"""`python -m moe_jax.bench`. Nothing here asserts a speed."""

import json

import numpy as np
import pytest

from moe_jax import MoEJaxError
from moe_jax.bench.measure import read_trace, skewed_ids
from moe_jax.commands import bench

TINY = ["--hidden-size", "32", "--intermediate-size", "32", "--repeats", "1"]


@pytest.fixture
def sweep(tmp_path):
    def sweep(flags):
        bench.main([*TINY, "--output", str(tmp_path / "rows.json"), *flags.split()])
        assert (tmp_path / "rows.png").read_bytes().startswith(b"\x89PNG")
        return json.loads((tmp_path / "rows.json").read_text())

    return sweep


@pytest.mark.slow
def test_what_cannot_run_is_skipped_with_the_layers_own_reason(sweep, capsys):
    report = sweep("--model kimi_k2 --tokens 8 --layout dep4 tep4 --exchange all_to_all --kernels auto triton")
    assert (report["config"]["num_experts"], report["config"]["scoring"]) == (384, "sigmoid")
    assert [row["status"] for row in report["results"]] == ["success", "skipped", "skipped", "skipped"]
    row = report["results"][0]
    assert row["format"] == "fp8"
    assert row["tflops"] * row["latency_ms"] * 1e9 == pytest.approx(2 * 8 * 32 * (3 * 9 * 32 + 384))
    assert "nothing to send under layout tep4" in report["results"][2]["reason"]
    assert "skipped: tep4, auto" in capsys.readouterr().out


@pytest.mark.matrix
def test_lending_levels_a_hot_rank_that_the_other_exchanges_wait_for(sweep):
    report = sweep(
        "--num-experts 8 --top-k 2 --tokens 256 --layout dep4 --routing hot_rank --exchange allgather balanced"
    )
    gathering, lending = (row["rank_imbalance"] for row in report["results"])
    assert (gathering, lending) == (np.bincount(skewed_ids("hot_rank", 256, 8, 2, 4).ravel() // 2).max() / 128, 1)
    assert gathering > 1.5


@pytest.mark.slow
def test_spare_slots_level_a_hot_rank_with_gradients(sweep):
    rows = sweep(
        "--num-experts 8 --top-k 2 --tokens 256 999999999 "
        "--layout dep4 --routing hot_rank --num-slots 12 --mode gradients"
    )
    assert rows["results"][0]["rank_imbalance"] < 1.1
    assert "GB are free" in rows["results"][1]["reason"]


def test_a_crash_is_a_failed_row_and_the_sweep_goes_on(sweep, monkeypatch):
    monkeypatch.setattr("moe_jax.bench.measure.measure", lambda *args, **options: 1 / 0)
    rows = sweep("--model glm_5 --tokens 1 2")["results"]
    assert [(row["status"], row["reason"]) for row in rows] == [("failed", "ZeroDivisionError: division by zero")] * 2


def test_skews_have_their_shapes(tmp_path):
    def rank_shares(skew):
        ids = skewed_ids(skew, 4000, 64, 2, 4)
        assert (ids[:, 0] != ids[:, 1]).all()
        return np.bincount(ids.ravel() // 16, minlength=4) / ids.size

    assert rank_shares("balanced").tolist() == [0.25] * 4
    assert rank_shares("hot_rank")[0] == pytest.approx(0.5, abs=0.03)
    assert np.bincount(skewed_ids("power_law", 4000, 64, 2, 4).ravel()).max() > 6 * 125
    np.savez(path := tmp_path / "trace.npz", text=np.full((5, 3, 2), [20, 63], np.uint8))
    assert rank_shares(read_trace(str(path), 64, 2)).tolist() == [0, 0.5, 0, 0.5]
    with pytest.raises(MoEJaxError, match="integers below 32"):
        read_trace(str(path), 32, 2)
