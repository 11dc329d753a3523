"""What is particular to the native CPU kernels. The shared kernel tests check their values."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.kernels import backend, native
from moe_jax.kernels.linear.native import Native
from moe_jax.quant.packed import random_packed
from tests import oracle
from tests.helpers import (
    CHECKPOINTS,
    FIXTURES,
    GRANITE,
    LATER,
    assert_close,
    check_against_transformers,
    expected,
    kernels,
)


@pytest.mark.parametrize("kernel", Native().variants(), ids=native.paths())
@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_fixed_point_activations_keep_their_stated_bound(kernel, format):
    rng, weight = np.random.default_rng(0), random_packed(jax.random.key(0), (40, 288), format)
    x = rng.normal(size=(6, 288)) * 2.0 ** rng.integers(-12, 12, (6, 288)) * [[1e-20], [1], [1e20], [1], [1], [1]]
    x[3, :8], x[4, 7], x[5, 200] = -255, np.nan, np.inf  # The first is the largest that an exponent allows.
    x = x.astype(jnp.bfloat16)
    out, values = np.asarray(kernel.multiply(x, weight, jnp.dtype("float32"))), oracle.unpack(weight)
    finite = np.float64(x[:4])
    each = np.abs(finite).reshape(4, -1, 8).max(2).repeat(8, 1) * 2.0**-15
    assert (np.abs(out[:4] - finite @ values.T) <= each @ np.abs(values).T).all()
    assert not np.isfinite(out[4:]).any()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["single", "dep2"])
@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name not in LATER])
def test_every_checkpoint_matches_transformers(name, layout):
    check_against_transformers(moe_jax.load(FIXTURES / name, layout=layout, dtype="float32", kernels="native"), name)


PRINT_A_DIGEST = """
import hashlib, os, jax, numpy as np, moe_jax
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.linear import linear
from moe_jax.kernels.grouped_matmul import Projection, choose, expert_mlp, problem_of
from moe_jax.quant.packed import random_packed

rng, digest = np.random.default_rng(0), hashlib.sha256()
shape = (4, 512, 512)
for weight in (rng.normal(size=shape).astype("bfloat16"), random_packed(jax.random.key(0), shape, "int4")):
    for rows in (3, 300):
        x, ids = rng.normal(size=(rows, 512)).astype("bfloat16"), rng.random((rows, 4)).argsort()[:, :2].astype("int32")
        experts = [Projection(weight, None)] * 3
        digest.update(np.asarray(linear(x, weight[0], Kernels("native", jax.devices()[0]))))
        chosen = choose(problem_of(experts[0].weight, *ids.shape, 4, x.dtype), Kernels("native", jax.devices()[0]), "")
        digest.update(np.float32(expert_mlp(chosen, x, ids, np.float32(ids), experts)))
print(digest.hexdigest())
"""


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_thread_count():
    def digest(threads):
        environment = os.environ | {"PJRT_NPROC": str(threads)}  # The size of XLA's pool.
        return subprocess.check_output([sys.executable, "-c", PRINT_A_DIGEST], env=environment)

    assert digest(1) == digest(7)


def test_without_the_library_auto_says_so_once_and_native_is_an_error(monkeypatch, tmp_path, caplog, request):
    monkeypatch.setattr(native, "LIBRARY", tmp_path / "absent.so")
    for clear in (native._missing.cache_clear, backend._warn_once.cache_clear, jax.clear_caches):
        clear()
        request.addfinalizer(clear)
    wanted = expected("granite")
    with caplog.at_level(logging.WARNING):
        assert_close(moe_jax.load(GRANITE, dtype="float32")(wanted["input_ids"]), wanted["logits"], 1e-4)
    assert len(caplog.messages) == 1
    assert "Install a C++ compiler" in caplog.text
    assert str(kernels("auto")) == "xla"
    with pytest.raises(MoEJaxError, match="kernels='native' cannot run: they are not built"):
        moe_jax.load(GRANITE, kernels="native")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_an_empty_array_takes_no_memory_until_it_is_written():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident()
    array = jax.block_until_ready(native.empty((2**28,), jnp.float32))
    assert resident() - before < array.nbytes / 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_native_transposes_matrices_that_are_no_whole_number_of_its_bands(dtype):
    stack = jnp.asarray(np.random.default_rng(0).normal(size=(5, 130, 259)), dtype)
    np.testing.assert_array_equal(native.transposed(stack, stack), np.asarray(stack).swapaxes(1, 2))
