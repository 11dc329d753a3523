"""The Mosaic attention kernel in its interpreter, which also looks for races, on caches that hold NaN."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels.paged_attention import PagedBatch, Pages, Queries, Variant, attend_with
from moe_jax.kernels.paged_attention.launches import MERGED_AT_ONCE
from tests import oracle
from tests.helpers import assert_close, extra, kernel_of
from tests.kernel_checks import check_the_past, scatter_into_pages

pytestmark = pytest.mark.slow
KERNEL = kernel_of("paged_attention", "mosaic", least_share=64).with_few_programs()
LATENT, FP8 = Variant(0.04, value_dim=512), "float8_e4m3fn"


@pytest.mark.parametrize(
    ("variant", "query_lens", "kv_lens", "tokens", "heads", "kv_heads", "dim", "page_size", "stored"),
    [
        # The first program takes three segments, of one, one and two steps.
        (LATENT, [1, 1, 1, 0], [9, 64, 390, 0], 4, 64, 1, 576, 32, "bfloat16"),
        (Variant(0.1, window=200), [1, 2, 1], [30, 5, 300], 5, 8, 1, 64, 32, "bfloat16"),
        (Variant(0.1, window=70), [9, 1], [150, 3], 12, 16, 2, 64, 32, FP8),
        extra(LATENT, [5, 1], [135, 400], 8, 16, 1, 576, 16, FP8),
        extra(LATENT, [1, 1, 0], [64, 1, 0], 3, 128, 1, 576, 128, "bfloat16"),
        extra(Variant(0.1), [1, 1, 0], [400, 20, 0], 3, 16, 2, 128, 24, "bfloat16"),
        extra(Variant(0.1, window=400), [1, 3], [500, 3], 5, 24, 1, 64, 64, "float16"),
    ],
)
def test_it_equals_dense_attention(variant, query_lens, kv_lens, tokens, heads, kv_heads, dim, page_size, stored):
    check(KERNEL, variant, query_lens, kv_lens, tokens, heads, kv_heads, dim, page_size, stored)


def test_more_segments_than_are_merged_at_once():
    kernel = dataclasses.replace(KERNEL, least_share=1, pieces=12)
    check(kernel, Variant(0.1), [1], [64 * MERGED_AT_ONCE + 70], 1, 8, 1, 64, 64, "bfloat16")


def check(kernel, variant, query_lens, kv_lens, tokens, heads, kv_heads, dim, page_size, stored):
    rng, dtype = np.random.default_rng(0), jnp.dtype("bfloat16" if stored == FP8 else stored)
    sequences = [rng.normal(size=(max(length, 1), 2, kv_heads, dim)).astype(jnp.dtype(stored)) for length in kv_lens]
    cache, table = scatter_into_pages(rng, sequences, page_size)
    q = rng.normal(size=(tokens, heads, dim)).astype(dtype)
    q[sum(query_lens) :] = np.nan
    sinks = None if variant.value_dim else rng.normal(3, size=heads).astype(dtype)
    pages = Pages(cache[:, 0], None if variant.value_dim else cache[:, 1])
    batch = PagedBatch(table, np.int32(query_lens), np.int32(kv_lens), page_size, tokens == len(query_lens))
    out = jax.jit(functools.partial(attend_with, kernel, variant))(Queries(q), pages, batch, sinks)

    wanted, start = np.zeros(out.shape), 0
    sinks = None if sinks is None else np.float64(sinks)
    for length, rows in zip(query_lens, map(np.float64, sequences), strict=True):
        own, values = slice(start, start := start + length), rows[:, 0, :, :512] if variant.value_dim else rows[:, 1]
        if length:
            wanted[own] = oracle.attention(np.float64(q[own]), rows[:, 0], values, variant.scale, variant.window, sinks)
    for token in range(tokens):
        assert_close(out[token], wanted[token], 1.5e-2)


@pytest.mark.matrix
def test_it_attends_to_the_past_alone():
    check_the_past(KERNEL, heads=32, dim=576, value_dim=512, dtype=jnp.bfloat16, tolerance=1e-2)
