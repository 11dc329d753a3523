"""Paged attention, on every backend."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels.cache_write import Heads
from moe_jax.kernels.paged_attention import (
    PagedBatch,
    Pages,
    Queries,
    Variant,
    Xla,
    attend_with,
    locate_tokens,
    triton,
)
from tests import oracle
from tests.helpers import assert_close, extra, kernel_of, kernels_of
from tests.kernel_checks import check_the_past, scatter_into_pages

every_kernel = pytest.mark.parametrize("kernel", kernels_of("paged_attention", least_share=64))
TRITON = kernel_of("paged_attention", "triton", least_share=64)  # So that short sequences are split too.


@every_kernel
@pytest.mark.parametrize(
    ("query_lens", "kv_lens", "tokens", "heads", "kv_heads", "dim", "page_size", "dtype"),
    [
        ([1], [5], 1, 2, 2, 8, 4, "float32"),
        ([1, 1, 1, 0], [1, 140, 33, 0], 4, 6, 2, 24, 32, "float32"),
        ([1, 1], [70, 129], 2, 40, 1, 16, 16, "float32"),
        ([1, 1, 0], [200, 64, 0], 3, 16, 2, 64, 16, "bfloat16"),
        ([5], [5], 8, 2, 1, 8, 4, "float32"),
        ([1, 70, 1, 19, 0], [37, 70, 1, 150, 0], 96, 6, 2, 24, 7, "float32"),
        ([65, 63], [200, 63], 128, 8, 2, 64, 32, "bfloat16"),
        ([3, 1], [131, 2], 4, 3, 3, 35, 5, "float16"),
        ([0, 0], [0, 0], 8, 2, 1, 8, 4, "float32"),
    ],
)
def test_it_equals_dense_attention(kernel, query_lens, kv_lens, tokens, heads, kv_heads, dim, page_size, dtype):
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    sequences = [rng.normal(size=(max(length, 1), 2, kv_heads, dim)).astype(dtype) for length in kv_lens]
    cache, table = scatter_into_pages(rng, sequences, page_size)
    q = rng.normal(size=(tokens, heads, dim)).astype(dtype)
    q[sum(query_lens) :] = np.nan
    batch = PagedBatch(table, np.int32(query_lens), np.int32(kv_lens), page_size, tokens == len(query_lens))
    attend = functools.partial(attend_with, kernel, Variant(0.3))
    out = jax.jit(attend)(Queries(q), Pages(cache[:, 0], cache[:, 1]), batch)

    wanted, start = np.zeros(q.shape), 0
    for length, rows in zip(query_lens, map(np.float64, sequences), strict=True):
        own = slice(start, start := start + length)
        wanted[own] = oracle.attention(np.float64(q[own]), rows[:, 0], rows[:, 1], 0.3)
    assert_close(out, wanted, 1e-5 if dtype == np.float32 else 1e-2)


@every_kernel
@pytest.mark.parametrize("query_lens", [[1, 1], [3, 37]])
@pytest.mark.parametrize("variant", [Variant(0.3, window=20), Variant(0.3, value_dim=16), Variant(0.3, None, 16, 24)])
def test_windows_sinks_latents_and_chosen_keys_equal_dense_attention(kernel, query_lens, variant):
    rng, tokens = np.random.default_rng(0), sum(query_lens)
    sequences = [rng.normal(size=(length, 3, 1, 24)).astype(np.float32) for length in (9, 150)]
    cache, table = scatter_into_pages(rng, sequences, 8)
    q, index_q, index_weights, sinks = (
        rng.normal(size=shape).astype(np.float32) for shape in [(tokens, 4, 24), (tokens, 16, 24), (tokens, 16), 4]
    )
    pages = Pages(cache[:, 0], None if variant.value_dim else cache[:, 1], cache[:, 2])
    batch = PagedBatch(table, np.int32(query_lens), np.int32([9, 150]), 8, tokens == 2)
    attend = functools.partial(attend_with, kernel, variant)
    out = jax.jit(attend)(Queries(q, index_q, index_weights), pages, batch, sinks)
    for own, rows in zip(np.split(np.arange(tokens), query_lens[:1]), sequences, strict=True):
        worth = np.einsum("qhk,qh->qk", np.maximum(index_q[own] @ rows[:, 2, 0].T, 0), index_weights[own])
        values = rows[:, 0, :, :16] if variant.value_dim else rows[:, 1]
        wanted = oracle.attention(q[own], rows[:, 0], values, 0.3, variant.window, sinks, worth, variant.top_k)
        assert_close(out[own], wanted)


@pytest.mark.parametrize(
    ("pieces", "variant", "query_lens"),
    [
        (2, Variant(0.3, window=150), [1, 1, 1, 1, 0]),
        (2, Variant(0.3, None, 16, 140), [1, 1, 1, 1, 0]),
        (2, Variant(0.3, value_dim=16), [1, 5, 1, 1, 0]),
        (16, Variant(0.3), [1, 1, 1, 1, 0]),
    ],
)
def test_a_program_takes_several_segments_and_a_sequence_several_programs(pieces, variant, query_lens):
    """With 16 pieces, the long sequence has more segments than are merged at once."""
    rng, kv_lens, tokens = np.random.default_rng(0), [3, 40, 700, 17, 0], sum(query_lens) + 1
    sequences = [rng.normal(size=(max(length, 1), 3, 1, 24)).astype(np.float32) for length in kv_lens]
    cache, table = scatter_into_pages(rng, sequences, 8)
    q, weights, sinks = (np.float32(rng.normal(size=shape)) for shape in [(tokens, 4, 24), (tokens, 4), 4])
    pages = Pages(cache[:, 0], None if variant.value_dim else cache[:, 1], cache[:, 2])
    batch = PagedBatch(table, np.int32(query_lens), np.int32(kv_lens), 8, tokens == 5)
    attend = functools.partial(attend_with, dataclasses.replace(TRITON, pieces=pieces), variant)
    out = jax.jit(attend)(Queries(q, q, weights), pages, batch, sinks)
    assert not out[-1].any()
    for own, rows in zip(np.split(np.arange(tokens - 1), np.cumsum(query_lens[:3])), sequences, strict=False):
        worth = np.einsum("qhk,qh->qk", np.maximum(q[own] @ rows[:, 2, 0].T, 0), weights[own])
        values = rows[:, 0, :, :16] if variant.value_dim else rows[:, 1]
        wanted = oracle.attention(q[own], rows[:, 0], values, 0.3, variant.window, sinks, worth, variant.top_k)
        assert_close(out[own], wanted)


@every_kernel
@pytest.mark.parametrize("new", [1, 3, 10])
def test_a_window_of_four_holds_the_query_and_three_before_it(kernel, new):
    values = jnp.arange(12.0)[:, None, None]
    batch = PagedBatch(jnp.array([[0, 1, 2]]), jnp.array([new]), jnp.array([10]), 4, new == 1)
    queries, pages = Queries(jnp.zeros((new, 1, 1))), Pages(values, values)
    assert attend_with(kernel, Variant(1.0, 4), queries, pages, batch)[-1, 0, 0] == 7.5


@every_kernel
def test_fp8_pages_are_read_as_the_values_that_they_hold(kernel):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(40, 2, 1, 32)).astype(jnp.float8_e4m3fn)
    cache, table = scatter_into_pages(rng, [rows], 16)
    q = rng.normal(size=(3, 2, 32)).astype(np.float32)
    batch = PagedBatch(table, np.int32([3]), np.int32([40]), 16, False)
    out = jax.jit(functools.partial(attend_with, kernel, Variant(0.3)))(
        Queries(q), Pages(cache[:, 0], cache[:, 1]), batch
    )
    assert_close(out, oracle.attention(np.float64(q), np.float64(rows[:, 0]), np.float64(rows[:, 1]), 0.3))


@pytest.mark.parametrize("kernel", [Xla(), dataclasses.replace(TRITON, keys_first=True), extra(TRITON)])
def test_attending_to_the_past_leaves_out_this_steps_tokens(kernel):
    check_the_past(kernel, heads=3, dim=24, value_dim=16, dtype=np.float32, tolerance=1e-5)


@pytest.mark.parametrize(
    ("kernel", "query_lens", "at_once", "stored"),
    [
        (TRITON, [1, 1, 1, 0], 4, "float8_e4m3fn"),
        (TRITON, [6, 3, 1, 0], 7, "float32"),
        extra(TRITON, [1, 1, 1, 0], 2, "float32"),
        extra(Xla(), [6, 3, 1, 0], 12, "float8_e4m3fn"),
    ],
)
def test_the_indexer_takes_the_best_keys_and_of_equal_ones_the_earliest(
    monkeypatch, kernel, query_lens, at_once, stored
):
    """Small integers give exact scores of either sign, and many ties. The last query has only zeros."""
    rng, kv_lens, top_k = np.random.default_rng(0), [23, 2100, 90, 0], 20
    tokens = 4 if max(query_lens) == 1 else 12
    sequences = [rng.integers(-1, 2, (max(length, 1), 1, 8)).astype(jnp.dtype(stored)) for length in kv_lens]
    cache, table = scatter_into_pages(rng, sequences, 16)
    q, weights = np.float32(rng.integers(-1, 2, (tokens, 3, 8))), np.float32(rng.integers(-2, 3, (tokens, 3)))
    q[sum(query_lens) - 1], weights[0] = 0, -1
    batch = PagedBatch(table, np.int32(query_lens), np.int32(kv_lens), 16, tokens == 4)
    monkeypatch.setattr(triton, "SCORES_AT_ONCE", batch.max_length * at_once)
    chosen = jax.jit(lambda *args: kernel.choose_keys(*args, top_k))(Queries(q, q, weights), cache, batch)

    places = [
        (rows, len(rows) - back) for rows, n in zip(sequences, query_lens, strict=True) for back in range(n, 0, -1)
    ]
    for token, (rows, position) in enumerate(places):
        worth = weights[token] @ np.maximum(q[token] @ np.float32(rows[: position + 1, 0]).T, 0)
        wanted = np.argsort(-worth, kind="stable")[:top_k].tolist()
        assert sorted(chosen[token, : len(wanted)].tolist()) == sorted(wanted)
        assert chosen[token, len(wanted) :].tolist() == [-1] * (top_k - len(wanted))


@pytest.mark.matrix
def test_a_cache_of_over_2_to_the_31_values_is_written_and_read_at_its_end():
    pages = 2**31 // (32 * 576) + 2
    batch = PagedBatch(jnp.array([[pages - 1]]), jnp.array([1]), jnp.array([1]), 32, True)
    latent, write = np.float32(np.arange(576) % 7)[None, None], kernel_of("cache_write", "triton").write

    @jax.jit
    def run(latent):
        blank = jnp.zeros((pages * 32, 1, 576), jnp.float8_e4m3fn)
        (cache,) = write([Heads(latent, cache=blank)], *locate_tokens(batch, 1))
        return attend_with(TRITON, Variant(1.0, value_dim=512), Queries(latent), Pages(cache), batch), cache[-32]

    for found in run(latent):
        np.testing.assert_array_equal(np.float32(found).ravel()[:512], latent[0, 0, :512])


def test_tokens_are_located_in_their_own_pages():
    batch = PagedBatch(jnp.array([[5, 2], [7, 0], [0, 0]]), jnp.array([3, 1, 0]), jnp.array([6, 1, 0]), 4, False)
    positions, rows = locate_tokens(batch, 6)
    assert positions.tolist() == [3, 4, 5, 0, 0, 0]
    assert rows.tolist() == [23, 8, 9, 28, -1, -1]


@every_kernel
def test_no_length_by_length_matrix_is_made(kernel):
    length = 8192
    rows, ints = jax.ShapeDtypeStruct((length, 1, 16), jnp.float32), np.zeros(1, np.int32)
    batch = PagedBatch(np.zeros((1, length // 32), np.int32), ints, ints, 32, False)
    attend = jax.jit(functools.partial(attend_with, kernel, Variant(1.0)))
    program = attend.lower(Queries(rows), Pages(rows, rows), batch).compile()
    assert program.memory_analysis().temp_size_in_bytes < length**2 / 8
