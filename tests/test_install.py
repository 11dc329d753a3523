"""The package, built and installed outside the checkout."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import GRANITE, expected, run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
GENERATE = [sys.executable, "-m", "moe_jax.generate", "--model", GRANITE, "--prompt", "Hi", "--max-tokens", "1"]


def shared_wheel():
    """The one that `make check SUITES=install` uses too, since compiling takes a minute."""
    run("make", "build/wheel/built", cwd=ROOT)
    (wheel,) = ROOT.glob("build/wheel/*.whl")
    return wheel


def install(package, folder):
    """Returns the options that make a process use the installed copy."""
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", package)
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder / "site")}}


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.matrix)])
def test_it_has_its_native_kernels_presets_and_recipes(origin, tmp_path):
    outside = install(shared_wheel() if origin == "wheel" else f"git+{ROOT.as_uri()}", tmp_path)
    code = "from moe_jax import catalog as c; print(c.presets()['kimi-k2.5'], c.recipes()['dep8'])"
    assert run(sys.executable, "-c", code, **outside).stdout.count(str(tmp_path / "site/moe_jax/_data")) == 2
    assert "Kernels: native" in run(*GENERATE, "--kernels", "native", **outside).stderr


def test_generate_gives_transformers_tokens_on_the_native_kernels(tmp_path):
    """`make check SUITES=install` runs this with the newest and with the lowest versions."""
    wanted = expected("granite")
    rows = [{"token_ids": ids} for ids in wanted["input_ids"].tolist()] + [{"prompt": "Hello"}]
    (tmp_path / "job.jsonl").write_text("".join(json.dumps(row | {"id": i}) + "\n" for i, row in enumerate(rows)))
    flags = "--dtype float32 --temperature 0 --max-tokens 8 --input job.jsonl --output results.jsonl"
    notes = run(sys.executable, "-m", "moe_jax.generate", "--model", GRANITE, *flags.split(), cwd=tmp_path).stderr
    assert "Kernels: native" in notes
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    *continued, chat = sorted(results, key=lambda row: row["id"])
    assert [row["token_ids"] for row in continued] == wanted["greedy"].tolist()
    assert chat["text"]


def test_with_no_compiler_it_runs_on_xla_and_says_why_once(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    run(*build, cwd=ROOT, env=os.environ | {"CXX": "no-such-compiler"})
    outside = install(*tmp_path.glob("*.whl"), tmp_path)
    notes = run(*GENERATE, **outside).stderr
    assert "Kernels: xla." in notes
    assert notes.count("Install a C++ compiler") == 1
    refusal = run(*GENERATE, "--kernels", "native", status=2, **outside).stderr
    assert refusal.startswith("error: kernels='native' cannot run: they are not built.")
