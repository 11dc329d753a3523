"""Norms of heads, RoPE and the cache write, and latent attention's two projections, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels.cache_write import Heads, Norm, Rotation
from moe_jax.kernels.latent_projection import Blend
from moe_jax.kernels.paged_attention.batch import FP8
from tests.helpers import assert_close, kernel_of, kernels_of


def turned(x, start, frequencies, positions, interleaved):
    """Pairs as complex numbers."""
    stop = start + 2 * len(frequencies)
    part = x[..., start:stop]
    real, imaginary = (part[..., ::2], part[..., 1::2]) if interleaved else np.split(part, 2, -1)
    pairs = (real + 1j * imaginary) * np.exp(1j * positions[:, None, None] * np.array(frequencies))
    return np.concatenate([x[..., :start], pairs.real, pairs.imag, x[..., stop:]], -1)


@pytest.mark.parametrize("kernel", kernels_of("cache_write"))
def test_heads_are_normed_then_rotated_then_cached(kernel):
    rng, frequencies = np.random.default_rng(0), (1.0, 0.5, 0.125)
    positions, rows = np.int32([4, 0, 9]), np.int32([2, -1, 0])
    q, latent, index = (np.float32(rng.normal(1, size=(3, *shape))) for shape in [(5, 1030), (1, 26), (2, 10)])
    weight, bias = np.float32(rng.normal(size=(2, 20)))
    blank = [np.full((4, *x.shape[1:]), np.nan, np.float32) for x in (latent, index)]
    projections = [
        Heads(q, rotation=Rotation(frequencies, start=1024)),
        Heads(latent, Norm(20, 0.1), weight, None, Rotation(frequencies, interleaved=True, start=20), blank[0]),
        Heads(index, Norm(10, 0.1, centred=True), weight[:10], bias[:10], Rotation(frequencies), blank[1]),
    ]
    new_q, *caches = jax.jit(kernel.write)(projections, positions, rows)

    assert_close(new_q, turned(q, 1024, frequencies, positions, False))
    latent[..., :20] *= weight / np.sqrt((latent[..., :20] ** 2).mean(-1, keepdims=True) + 0.1)
    index = (index - index.mean(-1, keepdims=True)) / np.sqrt(index.var(-1, keepdims=True) + 0.1)
    index = index * weight[:10] + bias[:10]
    wanted = turned(latent, 20, frequencies, positions, True), turned(index, 0, frequencies, positions, False)
    for cache, entries in zip(map(np.asarray, caches), wanted, strict=True):
        assert_close(cache[[2, 0]], entries[[0, 2]])
        assert np.isnan(cache[[1, 3]]).all()


@pytest.mark.parametrize("kernel", kernels_of("cache_write"))
def test_writing_to_fp8_pages_clips_and_rounds_to_nearest(kernel):
    new = jnp.array([[[1000.0, -1000.0, 1.06, 1.07, 17.0, 19.0]], [[1.0] * 6]])
    (cache,) = jax.jit(kernel.write)([Heads(new, cache=jnp.zeros((2, 1, 6), FP8))], np.int32([0, 0]), np.int32([0, -1]))
    assert np.float32(cache[:, 0]).tolist() == [[448, -448, 1, 1.125, 16, 20], [0] * 6]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_tritons_integer_rounding_to_fp8_equals_numpy_for_every_value(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    every = np.where(np.isnan(np.float32(every)), every[0], every).reshape(1, 512, 128)
    write, zero = jax.jit(kernel_of("cache_write", "triton").write), np.int32([0])
    (cache,) = write([Heads(every, cache=jnp.zeros(every.shape, FP8))], zero, zero)
    wanted = np.float32(every).clip(-448, 448).astype(FP8)
    np.testing.assert_array_equal(np.asarray(cache).view(np.uint8), wanted.view(np.uint8))


@pytest.mark.parametrize("kernel", kernels_of("latent_projection"))
def test_absorbing_and_emitting_use_each_heads_own_matrices(kernel):
    rng, needed = np.random.default_rng(0), np.arange(40) >= 35
    shapes = [(40, 2, 70 + 6), (40, 2, 80), (2, 70 + 66, 80), (40, 2, 66)]
    q, mixed, kv_up, others = (np.float32(rng.normal(size=shape)) for shape in shapes)
    absorbed = jax.jit(kernel.absorb, static_argnums=2)(q, kv_up, 70, needed)
    wanted = np.concatenate([np.einsum("thn,hnr->thr", q[..., :70], kv_up[:, :70]), q[..., 70:]], -1)
    assert_close(absorbed[35:], wanted[35:])

    share = np.float32(rng.random((40, 2, 1)) * needed[:, None, None])
    wanted = share * np.einsum("thr,hvr->thv", mixed, kv_up[:, 70:]) + (1 - share) * others
    mixed[:35] = np.nan
    assert_close(jax.jit(kernel.emit, static_argnums=2)(mixed, kv_up, 70, Blend(others, share[..., 0])), wanted)
