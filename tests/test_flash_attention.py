"""Attention within packed documents, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels.flash_attention import flash_attention
from tests import oracle
from tests.helpers import MOSAIC, assert_close, backends_of, extra, kernels

SCALE = 0.3


def document_attention(q, k, v, segments, real, scale, window, sinks=None):
    """The oracle: each token's output and log-sum-exp, in float64."""
    out, lse = np.zeros((*q.shape[:3], v.shape[3])), np.zeros(q.shape[:3])
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    for row, token in np.ndindex(segments.shape):
        earlier = np.arange(max(0, token + 1 - window) if window else 0, token + 1)
        same = real[row, earlier] & (segments[row, earlier] == segments[row, token])
        seen = earlier[same] if real[row, token] else [token]
        weights = np.exp((k[row, seen] * q[row, token]).sum(-1) * scale)
        total = weights.sum(0) + (0 if sinks is None else np.exp(sinks))
        out[row, token], lse[row, token] = ((weights / total)[..., None] * v[row, seen]).sum(0), np.log(total)
    return out, lse


def documents(length, contiguous):
    """Two rows of segments, and which tokens are real. Unless contiguous, documents resume and have holes."""
    segments = np.stack([np.full(length, 7), np.searchsorted([5, length // 2, length // 2 + 1], np.arange(length))])
    real = np.ones((2, length), bool)
    real[0, :3] = real[1, -4:] = False
    if not contiguous:
        segments[1] = np.array([2, 0, 1, 2])[segments[1]]
        segments[0, length // 3 :: 5] = 4
        real[0, 9:12] = real[1, 7] = False
    return segments.astype(np.int32), real


def draw(length, heads, kv_heads, dim, value_dim, sinks, dtype):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, length, heads, dim), "k": (2, length, kv_heads, dim), "v": (2, length, kv_heads, value_dim)}
    shapes |= {"sinks": (heads,)} if sinks else {}
    return {name: rng.normal(size=shape).astype(jnp.dtype(dtype)) for name, shape in shapes.items()}


def check(chosen, length, sizes, *, window=None, sinks=False, contiguous=False, dtype="float32"):
    """The output, the log-sum-exp and every gradient. `sizes` is (heads, kv_heads, dim, value_dim)."""
    segments, real = documents(length, contiguous)
    values = draw(length, *sizes, sinks, dtype)
    grad_out = np.random.default_rng(1).normal(size=(2, length, sizes[0], sizes[3])).astype(jnp.dtype(dtype))
    grad_out[~real] = 0
    options = {"segments": segments, "real": real, "scale": SCALE, "window": window}
    attend = functools.partial(flash_attention, **options, kernels=chosen, contiguous=contiguous)

    @jax.jit
    def run(values):
        out, backward = jax.vjp(lambda values: attend(**values), values)
        return out, attend(**values, return_lse=True)[1], backward(grad_out)[0]

    out, lse, gradients = run(values)
    exact = {name: np.float64(x) for name, x in values.items()}
    wanted_out, wanted_lse = document_attention(**exact, **options)
    tolerance = 2e-5 if dtype == "float32" else 2e-2
    assert out.dtype == dtype
    assert np.isfinite(np.float32(out)).all()
    assert_close(np.asarray(out)[real], wanted_out[real], tolerance)
    assert_close(np.asarray(lse)[real], wanted_lse[real], 2e-5)

    def loss(values):
        return (document_attention(**values, **options)[0] * np.float64(grad_out)).sum()

    oracle.check_gradients(loss, exact, gradients, 2 * tolerance)


@pytest.mark.parametrize("backend", backends_of("flash_attention"))
@pytest.mark.parametrize(
    ("length", "sizes", "options"),
    [
        (150, (4, 2, 24, 16), {"window": 37, "sinks": True}),
        extra(150, (4, 2, 24, 16), {}),
        extra(300, (6, 2, 64, 64), {"contiguous": True, "dtype": "bfloat16"}),
        extra(256, (2, 1, 16, 16), {"contiguous": True, "window": 70, "sinks": True}),
        extra(140, (2, 2, 192, 128), {"dtype": "bfloat16", "sinks": True}),
        extra(20, (2, 2, 256, 256), {"window": 2}),
        extra(20, (2, 1, 576, 512), {"window": 20}),
    ],
)
def test_it_matches_numpy(backend, length, sizes, options):
    check(kernels(backend), length, sizes, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "sizes", "options"),
    [
        (100, (2, 1, 64, 64), {"sinks": True}),
        extra(250, (4, 2, 128, 128), {"window": 70}),
        extra(128, (1, 1, 192, 128), {"contiguous": True}),
    ],
)
def test_the_mosaic_gradients_are_right_and_have_no_race(length, sizes, options):
    check(kernels(MOSAIC), length, sizes, dtype="bfloat16", **options)
