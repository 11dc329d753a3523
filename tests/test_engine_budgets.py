"""What an engine's programs may cost, compiled for H100s: waits of the host within a step, and compilations."""

import collections
import re

import jax
import pytest
from jax import lax
from ruamel.yaml import YAML

from benchmarks.start_up import KIMIS_RECIPE, servers_programs
from moe_jax.engine.runner.graphs import step_options
from tests.absent_gpu import control_outside_graphs, on_h100s
from tests.helpers import extra

pytestmark = [pytest.mark.h100, pytest.mark.usefixtures("unpoisoned")]

SPARE_SLOTS = {"layout": "dep8", "num_slots": 40}


@pytest.mark.parametrize(
    ("model", "options", "kinds"),
    [
        ("qwen3-30b-a3b", {"layout": "single"}, ["step", "sampler"]),  # One sampler serves every kind of request.
        ("kimi-k2.5", {"layout": "dep16"}, ["step", "sampler"]),
        extra("kimi-k2.5", {"layout": "dep16", "num_slots": 416}, ["step"]),
        ("granite-1b", SPARE_SLOTS, ["step"]),
        ("granite-1b", SPARE_SLOTS | {"kernels": "auto,split=xla"}, ["step"]),
        extra("granite-1b", SPARE_SLOTS | {"kernels": "auto,split=xla", "replica_split": "level"}, ["step"]),
        extra("granite-1b", {"layout": "single", "kernels": "xla"}, ["step"]),
    ],
)
def test_a_decode_step_has_no_conditional_or_loop_outside_a_graph(model, options, kinds, tmp_path):
    with servers_programs(model, options, num_layers=1, dense_layers=()) as (programs, keys):
        for kind in kinds:
            key = next(key for key in keys if key.kind == kind and (kind == "sampler" or key.bucket.decode_only))
            programs.lower(key).compile(compiler_options={"xla_dump_to": str(tmp_path / kind)})
            assert control_outside_graphs(tmp_path / kind) == [], kind


def compile_a_loop(folder, with_our_options):
    mesh = on_h100s("single").mesh

    def run(x):
        for _ in range(3):  # XLA makes no graph of fewer than five launches.
            x = lax.while_loop(lambda x: x.sum() < 5, lambda x: x * 2, x - x.max())
        return x

    options = {"xla_dump_to": str(folder), "xla_dump_full_hlo_config": True}
    program = jax.jit(run, compiler_options=step_options(mesh.devices.flat[0]) if with_our_options else None)
    program.lower(jax.ShapeDtypeStruct((64,), "float32", sharding=jax.NamedSharding(mesh, jax.P()))).compile(options)
    (config,) = folder.glob("*.config.pbtxt")
    return set(re.findall(r"xla_gpu_enable_command_buffer: (\w+)", config.read_text())), control_outside_graphs(folder)


def test_graphs_take_loops_and_all_that_they_take_by_default_unless_the_user_says_otherwise(tmp_path, monkeypatch):
    by_default, outside = compile_a_loop(tmp_path / "default", with_our_options=False)
    assert outside == ["kWhile"] * 3
    assert compile_a_loop(tmp_path / "ours", with_our_options=True) == (by_default | {"WHILE"}, [])
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    assert "xla_gpu_enable_command_buffer" not in step_options(on_h100s("single").mesh.devices.flat[0])


def test_kimis_recipe_needs_few_programs():
    """The weights are each kind's relative time in benchmarks/start_up.py. A bucket for each power of two took 250."""
    with servers_programs("kimi-k2.5", YAML(typ="safe").load(KIMIS_RECIPE), num_layers=1) as (_, keys):
        counts = collections.Counter(key.bucket.name.split("_")[0] if key.kind == "step" else key.kind for key in keys)
    assert counts.total() <= 14
    assert 20 * counts["prefill"] + 12 * counts["decode"] + 9 * counts["sampler"] + 2 * counts["scorer"] <= 250 / 2
