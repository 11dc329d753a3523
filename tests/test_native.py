"""What is particular to the native CPU kernels. The shared kernel tests check their values."""

import dataclasses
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
from moe_jax.kernels.grouped_matmul import Projection
from moe_jax.kernels.grouped_matmul import native as grouped
from moe_jax.kernels.linear.native import Native
from moe_jax.kernels.pairing import plan_tiles
from moe_jax.quant.packed import pack_codes, random_packed
from tests import oracle
from tests.helpers import (
    CHECKPOINTS,
    FIXTURES,
    GRANITE,
    LATER,
    NEWER,
    STORAGES,
    assert_close,
    check_against_transformers,
    expected,
    kernels,
    storage_of,
)

every_path = pytest.mark.parametrize("kernel", Native().variants(), ids=native.paths())
IN_BYTES = [name for name in (*STORAGES, "int4", "mxfp4", "nvfp4") if storage_of(name).format != "fp8"]
FLOAT32 = jnp.dtype("float32")


def whole_bytes(rows, inputs, dtype="bfloat16"):
    """Activations that rounding to bytes does not change: each 32 are integers up to 127, times a power of two."""
    rng = np.random.default_rng(rows)
    x = rng.integers(-90, 128, (rows, inputs))
    x[:, ::32] = -127
    return (x * (2.0 ** rng.integers(-3, 3, x.shape))[:, np.arange(inputs) // 32]).astype(jnp.dtype(dtype))


def on_every_path(xs, weight):
    """For each of `xs`, its product on each vector path."""
    paths = Native().variants()
    return jax.jit(lambda xs, weight: [[path.multiply(x, weight, FLOAT32) for path in paths] for x in xs])(xs, weight)


@pytest.mark.parametrize("name", IN_BYTES)
def test_integer_products_lose_nothing_of_the_weights(name):
    """The rows end inside a vector of cells, and the last block of outputs is short. Up to 16 rows may be streamed."""
    weight = random_packed(jax.random.key(0), (35, 608), storage_of(name))
    xs = [whole_bytes(1, 608), whole_bytes(7, 608, "float16"), whole_bytes(17, 608), whole_bytes(38, 608, "float16")]
    for x, outs in zip(xs, on_every_path(xs, weight), strict=True):
        assert_close(outs, [np.float64(x) @ oracle.unpack(weight).T] * len(outs))


@pytest.mark.parametrize("name", ["Q4_0", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "mxfp4"])
def test_integer_products_of_the_largest_codes_do_not_overflow(name):
    weight = random_packed(jax.random.key(0), (3, 64), storage_of(name))
    every_bit = np.int32([[-1], [0], [0x77777777]])
    weight = weight.changed(lambda words: np.broadcast_to(every_bit, words.shape), lambda scales: scales)
    xs = [np.tile([[127], [-127]], (pairs, 64)).astype(jnp.bfloat16) for pairs in (1, 9)]
    for x, outs in zip(xs, on_every_path(xs, weight), strict=True):
        assert_close(outs, [np.float64(x) @ oracle.unpack(weight).T] * len(outs))


@pytest.mark.parametrize(("name", "inputs"), [("Q4_K", 96), ("Q6_K", 48), ("awq", 384)])
def test_an_output_does_not_see_the_scales_that_follow_its_own(name, inputs):
    weight = random_packed(jax.random.key(0), (40, inputs), storage_of(name))
    poisoned = dataclasses.replace(weight, scales=weight.scales.at[1::2].set(np.nan))
    xs = [whole_bytes(rows, inputs) for rows in (2, 17)]
    for x, outs in zip(xs, on_every_path(xs, poisoned), strict=True):
        assert_close(np.array(outs)[..., ::2], [np.float64(x) @ oracle.unpack(weight)[::2].T] * len(outs))


@every_path
@pytest.mark.parametrize("rows", [6, 20])
def test_activations_in_bytes_keep_their_stated_bound(kernel, rows):
    """Each output is one input, so it shows how that input was rounded."""
    rng, codes = np.random.default_rng(0), 8 + np.eye(288, dtype=np.uint8)
    identity = pack_codes(codes, np.ones((288, 9), np.float16), "int4", (1, 32))
    x = rng.normal(size=(rows, 288)) * 2.0 ** rng.integers(-4, 4, (rows, 288))
    x[2], x[3], x[4, :32], x[0, 7], x[1, 200] = x[2] * 1e-20, x[3] * 1e20, 0, np.nan, np.inf
    x = x.astype(jnp.bfloat16)
    out, finite = np.asarray(kernel.multiply(x, identity, FLOAT32)), np.float64(x[2:])
    largest = np.abs(finite).reshape(rows - 2, -1, 32).max(2).repeat(32, 1)
    assert (np.abs(out[2:] - finite) <= largest / 254 * 1.001).all()
    assert not np.isfinite(out[:2]).any()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["single", "dep2"])
@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name not in LATER + NEWER])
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
def test_the_input_gradient_reads_weights_that_fill_no_whole_panel(dtype):
    rng, ids = np.random.default_rng(0), np.repeat([0, 2, 3], [1, 200, 13])[:, None]
    stack, tiles = jnp.asarray(rng.normal(size=(4, 259, 35)), dtype), plan_tiles(ids, 4, 16)
    grad, rows = jnp.asarray(rng.normal(size=(tiles.total_rows, 259)), dtype), np.asarray(tiles.pairing.row)[:, 0]
    wanted = np.einsum("ro,roi->ri", np.float64(grad)[rows], np.float64(stack)[ids[:, 0]])
    for kernel in grouped.Native().variants():
        found = kernel.input_gradient([grad], [Projection(stack)], tiles)[rows]
        assert_close(found, wanted, 1e-5 if dtype == "float32" else 5e-3)
