"""The package, built and installed outside the checkout."""

import os
import sys
from pathlib import Path

import pytest

from tests.helpers import GRANITE, run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
GENERATE = [sys.executable, "-m", "moe_jax.generate", "--model", GRANITE, "--prompt", "Hi", "--max-tokens", "1"]


def build_wheel(folder, **environment):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT, env=os.environ | environment)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(package, folder):
    """Returns the options that make a process use the installed copy."""
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", package)
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder / "site")}}


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.matrix)])
def test_it_has_its_native_kernels_presets_and_recipes(origin, tmp_path):
    outside = install(build_wheel(tmp_path) if origin == "wheel" else f"git+{ROOT.as_uri()}", tmp_path)
    code = "from moe_jax import catalog as c; print(c.presets()['kimi-k2.5'], c.recipes()['dep8'])"
    assert run(sys.executable, "-c", code, **outside).stdout.count(str(tmp_path / "site/moe_jax/_data")) == 2
    assert "Kernels: native" in run(*GENERATE, "--kernels", "native", **outside).stderr


def test_with_no_compiler_it_runs_on_xla_and_says_why_once(tmp_path):
    outside = install(build_wheel(tmp_path, CXX="no-such-compiler"), tmp_path)
    notes = run(*GENERATE, **outside).stderr
    assert "Kernels: xla." in notes
    assert notes.count("Install a C++ compiler") == 1
    refusal = run(*GENERATE, "--kernels", "native", status=2, **outside).stderr
    assert refusal.startswith("error: kernels='native' cannot run: they are not built.")
