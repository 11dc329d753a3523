"""Inputs and checks that the tests of several backends share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels.flash_attention import flash_attention
from moe_jax.kernels.paged_attention import PagedBatch, Pages, Variant
from tests import oracle
from tests.helpers import assert_close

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


def draw_attention(length, heads, kv_heads, dim, value_dim, sinks, dtype):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, length, heads, dim), "k": (2, length, kv_heads, dim), "v": (2, length, kv_heads, value_dim)}
    shapes |= {"sinks": (heads,)} if sinks else {}
    return {name: rng.normal(size=shape).astype(jnp.dtype(dtype)) for name, shape in shapes.items()}


def check_flash_attention(chosen, length, sizes, *, window=None, sinks=False, contiguous=False, dtype="float32"):
    """The output, the log-sum-exp and every gradient. `sizes` is (heads, kv_heads, dim, value_dim)."""
    segments, real = documents(length, contiguous)
    values = draw_attention(length, *sizes, sinks, dtype)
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


def scatter_into_pages(rng, sequences, page_size):
    """A cache that is NaN wherever nothing was written, and a table of shuffled pages."""
    width = max(-(-len(rows) // page_size) for rows in sequences)
    table = rng.permutation(len(sequences) * width).reshape(-1, width).astype(np.int32)
    cache = np.full((table.size * page_size, *sequences[0].shape[1:]), np.nan, sequences[0].dtype)
    for pages, rows in zip(table, sequences, strict=True):
        for position, row in enumerate(rows):
            cache[pages[position // page_size] * page_size + position % page_size] = row
    return cache, table


def check_the_past(kernel, heads, dim, value_dim, dtype, tolerance):
    """A prompt's second chunk, a new prompt, and a decoding sequence long enough to be split."""
    rng, query_lens, kv_lens = np.random.default_rng(0), [3, 2, 1], [40, 2, 400]
    sequences = [rng.normal(size=(length, 1, dim)).astype(dtype) for length in kv_lens]
    cache, table = scatter_into_pages(rng, sequences, 32)
    q = rng.normal(size=(8, heads, dim)).astype(dtype)
    batch, variant = (
        PagedBatch(table, np.int32(query_lens), np.int32(kv_lens), 32, False),
        Variant(0.05, None, value_dim),
    )
    values, lse = jax.jit(kernel.attend_to_past, static_argnums=3)(q, Pages(cache), batch, variant)
    for own, past in [(slice(0, 3), sequences[0][:37, 0]), (slice(5, 6), sequences[2][:399, 0])]:
        weights = np.exp(np.float64(q[own]) @ np.float64(past).T * 0.05)
        assert_close(values[own], weights / weights.sum(-1, keepdims=True) @ np.float64(past[:, :value_dim]), tolerance)
        assert_close(lse[own], np.log(weights.sum(-1)))


def matmul_reference(values, ids, activation):
    out = np.zeros((*ids.shape, values["w0"].shape[1]))
    for t, j in zip(*np.nonzero(ids >= 0), strict=True):
        first, second = (values[f"w{i}"][ids[t, j]] @ values["x"][t] + values[f"b{i}"][ids[t, j]] for i in (0, 1))
        out[t, j] = oracle.activate(activation, first, second) if activation else first
    return out


def matmul_example(tokens, inputs, outputs, dtype):
    rng = np.random.default_rng(0)
    ids = rng.permuted(np.tile([-1, 0, 2, 3], (tokens, 1)), axis=1)[:, :2].astype(np.int32)  # Expert 1 gets no row.
    values = {"x": rng.normal(size=(tokens, inputs))}
    for i in (0, 1):
        values[f"w{i}"] = rng.normal(0, 4 * inputs**-0.5, (4, outputs, inputs))  # Large enough to be clamped.
        values[f"b{i}"] = rng.normal(size=(4, outputs))
    return {name: value.astype(dtype) for name, value in values.items()}, ids
