"""The product with one matrix, on every backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels.linear import linear, linears
from moe_jax.quant.packed import FORMATS, Packed, Storage, random_packed
from tests import oracle
from tests.helpers import STORAGES, assert_close, backends_of, kernels, kernels_of

# Mosaic takes none of these sizes, and has its own tests.
every_kernel = pytest.mark.parametrize("kernel", [one for one in kernels_of("linear") if one.id != "mosaic"])
FLOAT32 = jnp.dtype("float32")


def multiply(kernel, dtype, x, weight):
    return kernel.multiply(x, weight, dtype)


def draw(storage, outputs, inputs, block=None):
    if storage in FORMATS:
        weight = random_packed(jax.random.key(0), (outputs, inputs), Storage(storage, block) if block else storage)
        return weight, oracle.unpack(weight)
    weight = np.random.default_rng(0).normal(0, inputs**-0.5, (outputs, inputs)).astype(jnp.dtype(storage))
    return weight, np.float64(weight)


@every_kernel
@pytest.mark.parametrize(
    ("storage", "dtype", "outputs", "inputs"),
    [
        ("float32", "float32", 67, 259),
        ("bfloat16", "float32", 33, 131),
        ("float16", "float32", 5, 77),
        ("bfloat16", "bfloat16", 97, 515),
        ("float16", "float16", 31, 64),
        ("fp8", "float32", 130, 388),
        ("int4", "float32", 35, 288),
        ("mxfp4", "float32", 35, 96),
        ("nvfp4", "float32", 35, 176),
        ("nvfp4", "bfloat16", 67, 304),
        ("fp8", "bfloat16", 259, 256),
        ("int4", "bfloat16", 70, 416),
        ("mxfp4", "bfloat16", 64, 160),
    ],
)
def test_any_size_equals_the_oracle(kernel, storage, dtype, outputs, inputs):
    weight, values = draw(storage, outputs, inputs)
    # The native kernels have code for each count of rows up to a panel's, and split 200 rows in two.
    counts = [*range(1, 14), 200] if kernel.backend == "native" else [1, 13]
    xs = [np.random.default_rng(n).normal(size=(n, inputs)).astype(jnp.dtype(dtype)) for n in counts]
    outs = jax.jit(lambda xs, weight: [multiply(kernel, FLOAT32, x, weight) for x in xs])(xs, weight)
    for x, out in zip(xs, outs, strict=True):
        assert_close(out, np.float64(x) @ values.T, 1e-5 if dtype == "float32" else 1e-2)


@every_kernel
@pytest.mark.parametrize("name", STORAGES)
def test_each_published_storage_equals_the_oracle(kernel, name):
    weight = random_packed(jax.random.key(0), (35, 608), STORAGES[name])
    values, rng = oracle.unpack(weight), np.random.default_rng(0)
    # The native kernels stream a few rows and make panels for more. Their products in bytes have tests of their own.
    xs = [np.float32(rng.normal(0.3, size=(rows, 608))) for rows in ((2, 13) if kernel.backend == "native" else (2,))]
    outs = jax.jit(lambda xs, weight: [multiply(kernel, FLOAT32, x, weight) for x in xs])(xs, weight)
    for x, out in zip(xs, outs, strict=True):
        assert_close(out, np.float64(x) @ values.T)


@every_kernel
@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4", "int8", "iq4"])
def test_every_code_has_its_value(kernel, format):
    codes = np.arange(256, dtype=np.uint8)
    codes[[127, 255]] *= format != "fp8"  # Those two are NaN, and no checkpoint has them.
    inputs, one = 256 * 8 // FORMATS[format].bits, 127 if format == "mxfp4" else 1
    scales = np.full((1, inputs // FORMATS[format].block[1]), one, FORMATS[format].scale_dtype)
    weight = Packed(codes[None].view(np.int32), scales, format, FORMATS[format].block)
    out = jax.jit(multiply, static_argnums=(0, 1))(kernel, FLOAT32, np.eye(inputs, dtype=np.float32), weight)
    np.testing.assert_array_equal(out.T, oracle.unpack(weight))


@every_kernel
def test_every_nvfp4_code_has_its_value_under_every_scale(kernel):
    codes = np.tile(np.arange(16, dtype=np.uint8), (127, 1))
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32)
    weight = Packed(words, np.arange(127, dtype=np.uint8)[:, None], "nvfp4", (1, 16), np.float32([[0.75]]))
    out = jax.jit(multiply, static_argnums=(0, 1))(kernel, FLOAT32, np.eye(16, dtype=np.float32), weight)
    np.testing.assert_array_equal(out.T, oracle.unpack(weight))


@every_kernel
def test_a_row_of_zeros_or_of_nan_affects_no_other(kernel):
    (weight, values), x = draw("int4", 40, 64), np.ones((7, 64), np.float32)
    x[[0, 4]], x[2, 5] = 0, np.nan
    out = np.asarray(multiply(kernel, FLOAT32, jnp.asarray(x), weight))
    assert np.isnan(out[2]).all()
    assert_close(np.delete(out, 2, 0), np.delete(x, 2, 0) @ values.T)


@pytest.mark.parametrize("backend", backends_of("linear"))
@pytest.mark.parametrize("storage", ["float32", "int4"])
def test_it_works_under_grad_jvp_and_vmap(backend, storage):
    (weight, values), rng = draw(storage, 24, 64), np.random.default_rng(1)
    x, pull = rng.normal(size=(2, 5, 64)).astype(np.float32), rng.normal(size=(2, 5, 24)).astype(np.float32)

    def run(x, weight):
        return jax.vmap(lambda rows: linear(rows, weight, kernels(backend)))(x)

    grad_x, grad_weight = jax.jit(jax.grad(lambda *args: (run(*args) * pull).sum(), (0, 1), allow_int=True))(x, weight)
    assert_close(grad_x, pull @ values)
    if storage == "float32":
        assert_close(grad_weight, np.einsum("bto,bti->oi", pull, x))
    for result in jax.jit(lambda x: jax.jvp(lambda x: run(x, weight), (x,), (x,)))(x):
        assert_close(result, x @ values.T)


@pytest.mark.parametrize("backend", backends_of("linear"))
def test_several_matrices_keep_their_order_and_only_fp8_ones_round_the_activations(backend):
    weights, values = zip(draw("fp8", 40, 256), draw("float32", 24, 256), draw("fp8", 130, 256), strict=True)
    x = np.random.default_rng(1).normal(size=(5, 256)).astype(np.float32)

    def run(x):
        return linears(x, weights, kernels(backend), activations="fp8")

    outs, pull_back = jax.vjp(jax.jit(run), x)
    for out, rows, matrix in zip(outs, [oracle.through_fp8(x), x, oracle.through_fp8(x)], values, strict=True):
        assert_close(out, rows @ matrix.T)
    assert_close(pull_back(outs)[0], sum(np.float64(out) @ matrix for out, matrix in zip(outs, values, strict=True)))
