"""Choosing a backend, and the check that a GPU kernel passes on first use."""

import ast
import dataclasses
import logging
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.kernels import grouped_matmul, linear, paged_attention, permute, router, split, table, trust
from tests.helpers import extra, kernels


@pytest.fixture
def pretend_gpu(monkeypatch, tmp_path):
    monkeypatch.setitem(table.BACKENDS, "triton", table.BACKENDS["triton"]._replace(obstacle=lambda device: None))
    monkeypatch.setitem(table.DEFAULT_ON_PLATFORM, "cpu", "triton")
    monkeypatch.setenv("MOE_JAX_CACHE", str(tmp_path))


def fake_trial(kernel, calls=None):
    def run(tried, dtype, device):
        x = jnp.linspace(1, 2, 8, dtype=dtype)
        if tried.backend == "xla":
            return x
        if calls is not None:
            calls.append(dtype.name)
        return kernel(x)

    return trust.Trial("router", "fake", run)


@pytest.mark.parametrize(
    ("trial", "dtype"),
    [
        (router.TRIALS["grouped"], "float32"),
        extra(permute.TRIALS["plain"], "float32"),
        (split.TRIAL, "float32"),
        extra(grouped_matmul.TRIALS["mxfp4"], "bfloat16"),
        extra(grouped_matmul.TRIALS["nvfp4"], "bfloat16"),
        (linear.TRIALS["int4"], "bfloat16"),
        (paged_attention.TRIALS["grouped"], "bfloat16"),
        extra(paged_attention.TRIALS["latent"], "bfloat16"),
    ],
)
@pytest.mark.slow
def test_the_real_kernels_pass_their_trials_when_interpreted(trial, dtype):
    device = jax.devices()[0]
    assert trust.compare(trial, trial.kernel("interpret", device), jnp.dtype(dtype), device) is None


def test_a_cpu_gets_native_or_its_base_and_a_named_gpu_backend_is_an_error():
    assert kernels("auto").pick(paged_attention.TRIALS["grouped"], jnp.float32).backend == "native"
    assert kernels("auto").pick(split.TRIAL, jnp.float32).backend == "xla"
    with pytest.raises(MoEJaxError, match=r"'triton' cannot run: the kernels need an NVIDIA GPU.*'interpret'"):
        kernels("triton")


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (jnp.zeros_like, "error 2"),
        (lambda x: x.at[3].set(jnp.nan), "error nan"),
        (lambda x: x * (1 + 2**-11), "error 0.000977"),  # As tf32 would.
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
    assert not list(tmp_path.rglob("*fake*"))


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
    monkeypatch.setattr(jax, "__version__", "99")
    new_process(jnp.float32)
    assert calls == ["float32", "bfloat16", "float32"]


@pytest.mark.usefixtures("pretend_gpu")
def test_each_setting_that_will_be_used_is_tried_once_with_the_same_blocks(monkeypatch):
    tried = []
    monkeypatch.setattr(trust, "compare", lambda trial, kernel, *_: tried.append((kernel, trial.problem)))
    weight = jax.ShapeDtypeStruct((24, 2880, 7168), jnp.bfloat16)
    problems = [grouped_matmul.problem_of(weight, tokens, 8, 384, jnp.bfloat16) for tokens in (512, 600, 8192, 16_384)]
    used = [grouped_matmul.choose(problem, kernels("auto"), "dep16") for problem in problems]
    assert [kernel for kernel, _ in tried] == [used[0], used[2]] == [used[1], used[3]]
    assert used[0].rows == 32
    for block in (64, 128, 192, 256):
        assert {(small.outputs % block, small.inputs % block) for _, small in tried} == {(2880 % block, 7168 % block)}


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
    rows = [(operation, name) for operation, own in table.OPERATIONS.items() for name in own if name != "triton"]
    assert [table.kernel_class(*row).backend for row in rows] == [name for _, name in rows]
    assert all(table.REFERENCE in own for own in table.OPERATIONS.values())


def test_no_backends_name_is_compared_outside_the_table():
    def names_a_backend(node):
        return any(isinstance(part, ast.Constant) and part.value in table.BACKENDS for part in ast.walk(node))

    found = [
        f"{path}:{node.lineno}"
        for path in Path(moe_jax.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare | ast.MatchValue) and names_a_backend(node)
    ]
    assert not found
