"""The notebooks, the docs' examples, the GPU script's dry run and the wheel, with a tiny model for Granite."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import GRANITE

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def shrunk(code):
    return code.replace("ibm-granite/granite-3.1-1b-a400m-instruct", str(GRANITE))


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        cell.source = shrunk(cell.source)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    nbformat.write(notebook, tmp_path / path.name)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("moe_jax.models.families._FAMILIES", dict(sys.modules["moe_jax.models.families"]._FAMILIES))
    names = {}
    exec(shrunk("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))), names)
    assert "moe_jax" in names


def test_the_gpu_script_has_a_dry_run():
    output = run(sys.executable, ROOT / "benchmarks/gpu.py", "--dry-run")
    assert "router, interpret, float32: ok" in output
    assert re.search(r"lax.ragged_dot .* error \de-0[23]", output)
    assert "decode, batch 1" in output


def test_the_wheel_generates_and_finds_its_presets_and_recipes_outside_the_checkout(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        tmp_path / "site",
        *tmp_path.glob("*.whl"),
    )
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    code = "from moe_jax import catalog as c; print(c.presets()['kimi-k2.5'], c.recipes()['dep8'])"
    assert run(sys.executable, "-c", code, **outside).count(str(tmp_path / "site/moe_jax/_data")) == 2
    flags = ["--model", GRANITE, "--prompt", "Hi", "--max-tokens", "1", "--json"]
    assert '"finish_reason"' in run(sys.executable, "-m", "moe_jax.generate", *flags, **outside)
