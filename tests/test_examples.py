"""The notebooks and the manual's examples, with tiny models for the published ones."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax.commands.common import cli
from moe_jax.models import families
from tests.helpers import FIXTURES, GRANITE, assert_close, copy_checkpoint, expected, run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LONGEST = ("objectives",)  # Pages whose examples compile for minutes.
# A page's shell code only lists our commands, a line for each. Other programs do nothing.
LISTING = """
moe-jax() { printf '%s\\t' "$@"; echo; }
srun() { "$@"; }
for name in make source pip curl guidellm lm_eval hf openssl claude; do eval "$name() { :; }"; done
"""
# These need other hosts, a terminal, a GPU's compiler or its memory, or never end. Only their flags are checked.
CANNOT_RUN = r"^(chat|check-gpu|serve|tune)\b|--slurm|--coordinator|--compile|kimi_k2"


def pages_with(language):
    pages = (page for page in PAGES if f"```{language}\n" in page.read_text())
    return [pytest.param(page, id=page.stem, marks=[pytest.mark.matrix] * (page.stem in LONGEST)) for page in pages]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shrunk(code, folder):
    code = code.replace('"moonshotai/Kimi-K2.5", layout="dep16"', f"'{FIXTURES}/kimi_k25_vision', max_num_tokens=32")
    if (dense := "HuggingFaceTB/SmolLM2-135M-Instruct") in code:
        fields = json.loads((FIXTURES / "llama/config.json").read_text())
        vocabulary = json.loads((GRANITE / "config.json").read_text())["vocab_size"]
        moe_jax.train.export(moe_jax.create(fields | {"vocab_size": vocabulary}), folder / "dense")
        for path in GRANITE.glob("tokenizer*"):
            shutil.copy(path, folder / "dense")
        code = code.replace(dense, str(folder / "dense"))
    return code.replace("ibm-granite/granite-3.1-1b-a400m-instruct", str(GRANITE))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, 4)
    assert draws(notebook), "A notebook is committed with its outputs."
    for cell in notebook.cells:
        cell.source = shrunk(cell.source, tmp_path)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    nbformat.write(notebook, tmp_path / path.name)
    assert draws(notebook)


def draws(notebook):
    return any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("page", pages_with("python"))
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("moe_jax.models.families._FAMILIES", dict(families._FAMILIES))
    Path("in.jsonl").write_text("".join(examples(ROOT / "docs/generating.md", "json")))
    names = {}
    exec(shrunk("\n".join(examples(page, "python")), tmp_path), names)
    # No array that an example made may hold NaN, with which the tests fill every buffer that nothing has written.
    arrays = [leaf for name in names for leaf in jax.tree.leaves(names[name]) if isinstance(leaf, jax.Array)]
    assert not any(jnp.isnan(x).any() for x in arrays if not x.is_deleted() and jnp.issubdtype(x.dtype, jnp.floating))
    if page.stem == "adding-a-family":
        model = moe_jax.load(copy_checkpoint(FIXTURES / "olmoe", tmp_path, model_type="my_olmoe"), dtype="float32")
        assert_close(model(expected("olmoe")["input_ids"]), expected("olmoe")["logits"], 1e-4)


class ParsedError(Exception):
    """Stops a command once it has accepted its flags."""


@pytest.mark.parametrize("page", pages_with("sh"))
def test_a_pages_commands_run_in_order(page, tmp_path, monkeypatch):
    def only_parse(parser, argv):
        parse(parser, argv)
        raise ParsedError

    monkeypatch.chdir(tmp_path)
    for name in ("prompts", "sample", "unseen"):
        Path(f"{name}.txt").write_text("The sea is\nA river\n")
    Path("person.json").write_text('{"type": "object", "properties": {"name": {"type": "string"}}}')
    Path("in.jsonl").write_text("".join(examples(ROOT / "docs/generating.md", "json")))
    script = shrunk("\n".join(examples(page, "sh")), tmp_path).replace("--model MODEL", f"--model {GRANITE}")
    script = script.replace("ctx2_gen1_dep4", "ctx2_gen1_dep4 --num-slots 12")  # The tiny model has 8 experts.
    lines, parse = run("bash", "-ec", LISTING + script).stdout.splitlines(), cli.Parser.parse_args
    assert lines
    for line in lines:
        command, *flags = line.rstrip("\t").split("\t")
        if command == "generate":
            flags.append("--max-tokens=16")  # Random weights may never end a reply.
        main = importlib.import_module(f"moe_jax.commands.{command.replace('-', '_')}").main
        if re.search(CANNOT_RUN, line):
            with mock.patch.object(cli.Parser, "parse_args", only_parse), pytest.raises(ParsedError):
                main(flags)
        else:
            assert not main(flags), line


def test_the_manuals_bounds_are_the_scripts():
    table = run(sys.executable, ROOT / "benchmarks/expert_bounds.py").stdout
    assert table in (ROOT / "docs/performance.md").read_text()
    assert f"| 1 | {8 * 2 * 2048 * 768 * 2 / 1e6:.0f}, " in table.splitlines()[2]  # Qwen3 reads 8 experts for a token.


def test_the_reference_is_that_of_the_docstrings(tmp_path):
    run(sys.executable, ROOT / "scripts/reference.py", tmp_path / "reference.md")
    assert (tmp_path / "reference.md").read_text() == (ROOT / "docs/reference.md").read_text()
