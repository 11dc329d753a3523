"""Tests run on 64 simulated CPU devices, or with `--gpu` on the machine's GPUs. Fresh buffers are full of NaN."""

import contextlib
import gc
import os
import resource
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.lax.parallel import ragged_all_to_all_p
from jax.interpreters import mlir
from jax.lax import empty

import moe_jax
from moe_jax.kernels import native
from moe_jax.kernels.table import BACKENDS
from moe_jax.moe import exchange_choice
from moe_jax.moe.exchange import Peers


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on this machine's GPUs, and not on simulated devices")
    parser.addoption("--native-library", type=Path, help="test this build of the native kernels")


def pytest_configure(config):
    gc.set_threshold(50_000, 20, 100)  # Tracing makes many objects, and by default a tenth of its time goes on them.
    jax.config.update("jax_enable_compilation_cache", False)  # Thousands of tiny programs would be written to disk.
    if config.option.native_library:
        native.LIBRARY = config.option.native_library.absolute()
        native.paths()  # It fails if the library does not load.
    if config.option.gpu:
        use_gpus()
        return
    if not config.option.markexpr.startswith(("h100", "hub")):  # Tiny programs take far longer to optimise than to run.
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
        jax.config.update("jax_traceback_in_locations_limit", 0)
    moe_jax.simulate_devices(64)


def use_gpus():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share each GPU.
    os.environ["MOE_JAX_TUNE_SECONDS"] = "0"  # Or a test of a kernel might get another.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
    if jax.default_backend() != "gpu":
        pytest.exit("These tests need an NVIDIA GPU, and JAX finds none.", returncode=1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test for more GPUs than the machine has is skipped."""
    try:
        return (yield)
    except moe_jax.MoEJaxError as error:
        if item.config.option.gpu and "devices, but JAX has" in str(error):
            pytest.skip(str(error).partition(". ")[0])
        raise


def poisoned(shape, dtype):
    return jnp.full(shape, -1 if jnp.issubdtype(dtype, jnp.integer) else jnp.nan, dtype)


@pytest.fixture(scope="session", autouse=True)
def hostile_memory(request, tmp_path_factory):
    """A CPU hands out zeros where a GPU hands out garbage, which would hide reads of rows that nobody wrote."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lax, "empty", poisoned)
        patch.setitem(BACKENDS, "native", BACKENDS["native"]._replace(empty=None))
        # On GPUs the workers share one cache, so that each kernel has its first-use trial once.
        cache = tmp_path_factory.getbasetemp().parent if request.config.option.gpu else tmp_path_factory.mktemp("cache")
        patch.setenv("MOE_JAX_CACHE", os.fspath(cache))
        yield


@pytest.fixture
def unpoisoned(monkeypatch):
    """For counting a program's bytes, to which filling buffers with NaN would add."""
    monkeypatch.setattr(lax, "empty", empty)


@pytest.fixture(scope="module", autouse=True)
def release_programs():
    """Thousands of compiled programs would use up the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture
def as_on_gpus(monkeypatch):
    """The ragged all-to-all, by its documented meaning. Earlier traces would hold the padded one."""
    monkeypatch.setattr(exchange_choice, "Peers", lambda axes, size, ragged, kernel: Peers(axes, size, True, kernel))
    monkeypatch.setattr(exchange_choice, "_checked", {})
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def full_disk():
    """`with full_disk(size):` no file can grow beyond that."""

    @contextlib.contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


def ragged_all_to_all_on_cpu(operand, output, starts, sizes, targets, received, *, axis_name, axis_index_groups):
    """The documented meaning of the collective, from all-gathers. Runs that disagree, overlap or overflow give NaN."""
    groups = np.array(axis_index_groups or [range(lax.axis_size(axis_name))])
    place_in_group = jnp.asarray(np.argsort(groups.ravel()) % groups.shape[1])
    me, row = place_in_group[lax.axis_index(axis_name)], jnp.arange(len(output))
    operands, starts, sizes, targets = lax.all_gather(
        (operand, starts, sizes, targets), axis_name, axis_index_groups=axis_index_groups
    )
    starts, sizes, targets = (x.reshape(len(operands), len(operands), -1)[:, me] for x in (starts, sizes, targets))
    offset = row[:, None] - targets.ravel()
    inside = (offset >= 0) & (offset < sizes.ravel())
    run = inside.argmax(1)
    sent = operands.at[run // sizes.shape[1], starts.ravel()[run] + row - targets.ravel()[run]].get(mode="clip")
    output = jnp.where(inside.any(1).reshape(-1, *[1] * (output.ndim - 1)), sent, output)
    fits = (starts >= 0) & (starts + sizes <= len(operand)) & (targets >= 0) & (targets + sizes <= len(output))
    is_valid = (received == sizes.ravel()).all() & fits.all() & (inside.sum(1) <= 1).all()
    return jnp.where(is_valid, output, poisoned(output.shape, output.dtype))


mlir.register_lowering(
    ragged_all_to_all_p, mlir.lower_fun(ragged_all_to_all_on_cpu, multiple_results=False), platform="cpu"
)
