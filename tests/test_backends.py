"""Choosing a backend, and the check that a GPU kernel passes on first use."""

import ast
import dataclasses
import functools
import logging
import os
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.kernels import (
    add_norm,
    backend,
    flash_attention,
    grouped_matmul,
    paged_attention,
    router,
    split,
    table,
    triton_calls,
    trust,
)
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.split.triton import moe_split
from moe_jax.quant.packed import Storage
from tests import faults
from tests.helpers import kernels, run

SMALL_EXPERTS = grouped_matmul.GroupedProblem(1, 1, 1, 1, 128, 64, "bfloat16", Storage("bfloat16"))
ONE_HEAD = flash_attention.FlashProblem(1, 1, 64, 64, jnp.dtype("bfloat16"))


@pytest.fixture
def pretend_gpu(monkeypatch, tmp_path):
    monkeypatch.setitem(table.BACKENDS, "triton", table.BACKENDS["triton"]._replace(obstacle=lambda target: None))
    monkeypatch.setitem(table.DEFAULT_ON_PLATFORM, "cpu", "triton")
    monkeypatch.setenv("MOE_JAX_CACHE", str(tmp_path))


def fake_trial(kernel, calls=None):
    def run(tried, dtype):
        x = jnp.linspace(1, 2, 8, dtype=dtype)
        if tried.backend == "xla":
            return x
        if calls is not None:
            calls.append(dtype.name)
        return kernel(x)

    return trust.Trial("router", "fake", run)


def interpreted_trials():
    """CI takes one of each operation, and `make check SUITES=matrix` all. Tests of its own have Mosaic's in CI."""
    routine = "router-120-6-sigmoid", "permute-", "split-", "linear-int4", "cache_write-64", "gated_delta-", "latent_"
    routine += "grouped_matmul-bfloat16-", "paged_attention-grouped-16x2x64", "flash_attention-8x64", "low_rank-rank8"
    return [
        pytest.param(
            trial,
            kernel,
            id=f"{trial.name}-{kernel.backend}",
            marks=pytest.mark.slow if choice == "interpret" and trial.name.startswith(routine) else pytest.mark.matrix,
        )
        for choice, name in (("interpret", "triton"), ("mosaic,interpret", "mosaic"))
        for trial, kernel in kernels(choice).on_trial()
        if kernel.backend == name
    ]


@pytest.mark.parametrize(("trial", "kernel"), interpreted_trials())
def test_the_real_kernels_pass_their_trials_when_interpreted(trial, kernel):
    assert trust.compare(trial, kernel) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "trial", "choice", "found"),
    [
        (faults.shrink_one_sequence, paged_attention.TRIALS["grouped"], "interpret", r"off by 0\.0[3-9]"),
        (faults.spoil_the_second_turn, grouped_matmul.trial_for(SMALL_EXPERTS), "mosaic,interpret", "off by"),
        (faults.shift_the_lse, flash_attention.trial_for(ONE_HEAD), "interpret", r"result 1 is off by 0\.15"),
    ],
)
def test_the_check_catches_a_planted_fault(plant, trial, choice, found, monkeypatch):
    plant(monkeypatch)
    assert re.search(found, trust.compare(trial, kernels(choice).pick(trial, trial.dtype, trial.problem)))


def test_a_triton_kernel_whose_result_precedes_another_array_is_refused():
    """A GPU would give it the wrong buffers, and the interpreter, which goes by name, the right ones."""
    array, target = jnp.zeros(1), kernels("interpret").target
    with pytest.raises(AssertionError, match="moe_split"):
        triton_calls.launch(moe_split, (1,), target, array, array, triton_calls.like(array), array, None)


def picked(choice, trial):
    return kernels(choice).pick(trial, trial.dtype, trial.problem).backend


def test_a_cpu_gets_native_or_its_base_and_a_named_gpu_backend_is_an_error():
    assert (picked("auto", paged_attention.TRIALS["grouped"]), picked("auto", split.TRIALS["plain"])) == (
        "native",
        "xla",
    )
    with pytest.raises(MoEJaxError, match=r"'triton' cannot run: the kernels need an NVIDIA GPU.*'interpret'"):
        kernels("triton")


@pytest.mark.parametrize(
    ("choice", "backends"),
    [
        ("interpret", ["triton", "triton", "xla"]),
        ("mosaic,interpret", ["triton", "mosaic", "mosaic"]),
        ("interpret, router = xla, mosaic", ["xla", "mosaic", "mosaic"]),
        ("xla,interpret,add_norm=mosaic", ["xla", "xla", "mosaic"]),
        ("grouped_matmul=xla", ["native", "xla", "native"]),
    ],
)
def test_one_operation_can_have_a_backend_of_its_own(choice, backends):
    trials = router.TRIALS["softmax"], grouped_matmul.TRIALS["plain"], add_norm.TRIALS["2880"]
    assert [picked(choice, trial) for trial in trials] == backends


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("pallas", "'pallas' kernels are gone.*Use 'triton'"),
        ("auto,router=pallas", "Use 'triton'"),
        ("auto,ruoter=xla", "Did you mean 'router'"),
        ("router=mosaic", "Unknown kernels for router"),
        ("router=xla,router=triton", "two backends"),
        ("xla,native", "two backends"),
        ("router=triton", "need an NVIDIA GPU"),
        ("tokamax,interpret", "no interpreter"),
        ("", "Unknown kernels"),
        (None, "must be a string"),
    ],
)
def test_a_bad_choice_is_refused_with_its_cause(choice, message):
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.MoE(moe_jax.MoEConfig(8, 8, 2, 1), kernels=choice, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("broken", "backends"), [("triton", ["xla", "mosaic", "xla"]), ("tokamax", ["triton", "mosaic", "triton"])]
)
def test_a_package_that_does_not_import_costs_one_warning_and_no_other_backend(
    broken, backends, monkeypatch, caplog, tmp_path
):
    (tmp_path / f"unfit_{broken}.py").write_text("raise AttributeError('no such API')")
    monkeypatch.syspath_prepend(tmp_path)
    backend._warn_once.cache_clear()
    backend._import_fault.cache_clear()
    for name in ("triton", "tokamax"):
        imports = (f"unfit_{name}",) if name in (broken, "tokamax") else ()
        monkeypatch.setitem(table.BACKENDS, name, table.BACKENDS[name]._replace(imports=imports))
    hopper = Kernels("auto", mock.Mock(platform="gpu", compute_capability="9.0"))
    trials = router.TRIALS["softmax"], grouped_matmul.TRIALS["plain"], flash_attention.TRIALS["grouped"]
    for _ in range(2):
        assert [hopper.pick(trial, trial.dtype, trial.problem).backend for trial in trials] == backends
    (warning,) = [message for message in caplog.messages if f"The {broken} kernels" in message]
    assert "AttributeError: no such API" in warning
    assert "\n" not in warning


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (jnp.zeros_like, "off by 0.909"),
        (lambda x: x.at[3].set(jnp.nan), "off by nan"),
        (lambda x: x * (1 + 2**-11), "off by 0.000444"),  # As tf32 would.
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_is_never_used(kernel, reason, caplog, tmp_path):
    trial = fake_trial(kernel)
    with caplog.at_level(logging.WARNING):
        assert kernels("auto").pick(trial, jnp.float32).backend == "xla"
    assert reason in caplog.text
    with pytest.raises(MoEJaxError, match=f"float32 router-fake kernel failed its check.*{reason}"):
        kernels("triton").pick(trial, jnp.float32)
    assert not [path for path in tmp_path.rglob("*fake*") if path.suffix != ".lock"]


@pytest.mark.usefixtures("pretend_gpu")
def test_the_check_runs_inside_the_callers_trace_and_mesh():
    trial, chosen = fake_trial(lambda x: x), []
    mesh = jax.make_mesh((2,), ("x",))

    @jax.shard_map(in_specs=jax.P(), out_specs=jax.P())
    def body(x):
        chosen.append(kernels("auto").pick(trial, x.dtype).backend)
        return x

    with jax.set_mesh(mesh):
        jax.jit(jax.grad(body))(1.0)
    assert chosen == ["triton"]


@pytest.mark.usefixtures("pretend_gpu")
def test_a_pass_is_remembered_by_format_and_version(monkeypatch):
    calls = []

    def new_process(dtype):
        assert kernels("auto").pick(fake_trial(lambda x: x, calls), dtype).backend == "triton"

    for dtype in (jnp.float32, jnp.float32, jnp.bfloat16):
        new_process(dtype)
    monkeypatch.setattr(trust, "versions", lambda: {"jax": "99"})
    new_process(jnp.float32)
    assert calls == ["float32", "bfloat16", "float32"]


@pytest.mark.usefixtures("pretend_gpu")
def test_each_setting_that_will_be_used_is_tried_once_with_the_same_blocks(monkeypatch):
    tried = []
    monkeypatch.setattr(trust, "_on_this_host", lambda trial, kernel, *_: tried.append((kernel, trial.problem)))
    weight = jax.ShapeDtypeStruct((24, 2880, 7168), jnp.bfloat16)
    problems = [grouped_matmul.problem_of(weight, tokens, 8, 384, jnp.bfloat16) for tokens in (512, 600, 8192, 16_384)]
    used = [grouped_matmul.choose(problem, kernels("auto"), "dep16").forward for problem in problems]
    assert [kernel for kernel, _ in tried] == [used[0], used[2]] == [used[1], used[3]]
    assert used[0].rows == 32
    for block in (64, 128, 192, 256):
        assert {(small.outputs % block, small.inputs % block) for _, small in tried} == {(2880 % block, 7168 % block)}


@pytest.mark.usefixtures("pretend_gpu")
def test_gradients_are_tried_only_when_one_is_taken(monkeypatch):
    tried = []
    monkeypatch.setattr(backend, "find_fault", lambda trial, *_: tried.append(trial.name))
    layer, x = moe_jax.MoE(moe_jax.MoEConfig(64, 64, 4, 2), rngs=nnx.Rngs(0)), jnp.zeros((40, 64))
    jax.eval_shape(layer, x)
    assert {name.partition("-")[0] for name in tried} == {"router", "permute", "grouped_matmul"}
    assert not [name for name in tried if "backward" in name or "training" in name]
    jax.eval_shape(jax.grad(lambda x: layer(x).sum()), x)
    assert {"permute-training", "grouped_matmul-float32-64x64-backward32"} <= set(tried)


KILLED_IN_A_TRIAL = """
import os, sys, jax, jax.numpy as jnp
from moe_jax.kernels import table, trust
from moe_jax.kernels.devices import Target
def run(kernel, dtype):
    if kernel.backend != "xla":
        os.kill(os.getpid(), 9)
    return jnp.ones(2)
kernel = table.kernel_class("add_norm", "mosaic")(target=Target.of(jax.devices()[0]))
print(trust.find_fault(trust.Trial("add_norm", "fatal", run), kernel, "float32", False))
"""


@pytest.mark.slow
def test_a_kernel_that_killed_the_last_process_is_not_tried_again(tmp_path):
    command, environment = (sys.executable, "-c", KILLED_IN_A_TRIAL), os.environ | {"MOE_JAX_CACHE": str(tmp_path)}
    run(*command, env=environment, status=-signal.SIGKILL)
    (started,) = tmp_path.rglob("*.started")
    assert f"an earlier process died or hung in it; delete {started}" in run(*command, env=environment).stdout


@pytest.mark.usefixtures("pretend_gpu")
def test_a_cache_that_cannot_be_written_does_no_harm(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOE_JAX_CACHE", str(tmp_path / "file"))
    assert kernels("auto").pick(fake_trial(lambda x: x), jnp.float32).backend == "triton"


@pytest.mark.usefixtures("pretend_gpu")
def test_a_failure_on_another_host_counts_only_if_the_mesh_spans_it(monkeypatch):
    monkeypatch.setattr(trust.hosts, "gather", lambda mine: [mine, "error 1"])
    trial = fake_trial(lambda x: x)
    assert kernels("triton").pick(trial, jnp.float32).backend == "triton"
    with pytest.raises(MoEJaxError, match="on process 1"):
        dataclasses.replace(kernels("triton"), spans_hosts=True).pick(trial, jnp.float32)


def test_every_row_of_the_table_is_its_backends_kernel():
    rows = [(operation, name) for operation in table.OPERATIONS for name in table.backends_of(operation)]
    rows.remove(("flash_attention", "tokamax"))  # It imports its package.
    assert [table.kernel_class(*row).backend for row in rows] == [name for _, name in rows]


PACKAGE = Path(moe_jax.__file__).parent


@functools.cache
def sources():
    """The nodes of each file of the package, by its path there."""
    return {path.relative_to(PACKAGE): list(ast.walk(ast.parse(path.read_text()))) for path in PACKAGE.rglob("*.py")}


def importers_of(pattern):
    """The files that import a full name in which the pattern is found."""
    return {
        path
        for path, nodes in sources().items()
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        and any(re.search(pattern, f"{getattr(node, 'module', '')}.{alias.name}") for alias in node.names)
    }


@pytest.mark.parametrize("name", ["native", "triton", "tokamax", "mosaic"])
def test_only_a_backends_own_files_import_it(name):
    own = (name, "hopper") if name == "mosaic" else name
    importers = importers_of(rf"kernels\.(\w+\.)?{name}") - {Path("kernels/table.py")}
    assert not [path for path in importers if path.parts[0] != "kernels" or not path.stem.startswith(own)]


def test_each_librarys_private_names_are_imported_in_one_file():
    assert importers_of(r"tokamax\._src") == {Path("kernels/tokamax_internals.py")}
    assert importers_of(r"jaxlib\.mlir|jax\.experimental\.mosaic") == {Path("kernels/hopper/unpacking.py")}
    assert not importers_of(r"pallas\.triton")  # JAX 0.12 has no compiler for it.


def test_no_backends_name_is_spelled_outside_the_kernels_or_compared_inside():
    def names_a_backend(node):
        return isinstance(node, ast.Constant) and node.value in table.BACKENDS

    for path, nodes in sources().items():
        comparisons = (node for node in nodes if isinstance(node, ast.Compare | ast.MatchValue))
        suspects = [part for node in comparisons for part in ast.walk(node)] if path.parts[0] == "kernels" else nodes
        assert not [node.lineno for node in suspects if names_a_backend(node)], path
