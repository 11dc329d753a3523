"""Causal attention of a packed batch over cached pages, for decode and for prefill, in memory linear in length."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.paged_attention.batch import FP8, PagedBatch, Pages, Queries, Variant, index_scores, locate_tokens
from moe_jax.kernels.paged_attention.interface import IndexerSizes, PagedAttention, PagedProblem, Xla
from moe_jax.kernels.timing import MOST_TIMED_HEADS, Workload, normal, size_class, small_numbers
from moe_jax.kernels.trust import Logarithm, Trial

__all__ = ["PagedBatch", "Pages", "Queries", "Variant", "Xla", "index_scores", "locate_tokens"]


def paged_attention(
    queries: Queries,
    pages: Pages,
    batch: PagedBatch,
    sinks: Float[Array, " heads"] | None = None,
    *,
    variant: Variant,
    kernels: Kernels,
) -> Float[Array, "tokens heads value_dim"]:
    """Attend to each sequence's pages, which already hold its new tokens. Padding tokens get zeros.

    A head's sink joins its softmax as one more score, with no value.
    """
    kernel = choose(queries, pages, batch, variant, sinks, kernels)
    return attend_with(kernel, variant, queries, pages, batch, sinks)


def choose_keys(
    queries: Queries, pages: Pages, batch: PagedBatch, *, variant: Variant, kernels: Kernels
) -> Int[Array, "tokens top_k"]:
    """The indexer's half of `paged_attention`, whose result can then be given to it in `queries`."""
    kernel = choose(queries, pages, batch, variant, None, kernels)
    return _chosen_by(kernel, variant, queries, pages, batch)


def score_blocks(
    q: Float[Array, "tokens heads dim"], index_keys: Array, batch: PagedBatch, block: int, kernels: Kernels
) -> Float[Array, "tokens heads blocks"]:
    """See `PagedAttention.score_blocks`."""
    variant = Variant(1.0, value_dim=q.shape[2], block=block)
    kernel = choose(Queries(q, q), Pages(index_keys, None, index_keys), batch, variant, None, kernels)
    return kernel.score_blocks(q, index_keys, batch, block)


def attend_with_lse(
    queries: Queries, pages: Pages, batch: PagedBatch, *, variant: Variant, kernels: Kernels
) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "tokens heads"]]:
    """See `PagedAttention.attend_with_lse`."""
    kernel = choose(queries, pages, batch, variant, None, kernels, lse=True)
    return kernel.attend_with_lse(queries.heads, pages, batch, variant, queries.chosen)


def choose(
    queries: Queries,
    pages: Pages,
    batch: PagedBatch,
    variant: Variant,
    sinks: Array | None,
    kernels: Kernels,
    *,
    lse: bool = False,
) -> PagedAttention:
    problem = PagedProblem.of(queries, pages, batch, variant, sinks)._replace(lse=lse)
    workload = workload_for(problem, variant, len(queries.heads), batch.decode_only)
    return kernels.pick(trial_for(problem), problem.dtype, problem, workload)


def attend_with(
    kernel: PagedAttention,
    variant: Variant,
    queries: Queries,
    pages: Pages,
    batch: PagedBatch,
    sinks: Array | None = None,
) -> Array:
    chosen = queries.chosen
    if chosen is None and variant.selects(batch.max_length):
        chosen = _chosen_by(kernel, variant, queries, pages, batch)
    return kernel.attend(queries.heads, pages, batch, variant, sinks, chosen)


def _chosen_by(kernel: PagedAttention, variant: Variant, queries: Queries, pages: Pages, batch: PagedBatch) -> Array:
    assert pages.index_keys is not None
    assert variant.top_k is not None
    assert variant.window is None
    return kernel.choose_keys(queries, pages.index_keys, batch, variant.top_k, variant.pool)


_MOST_TIMED_SEQUENCES, _TIMED_CONTEXT = 64, 2048


def workload_for(problem: PagedProblem, variant: Variant, tokens: int, decode_only: bool) -> Workload:
    """Decoding sequences of unequal lengths, or a chunk of one prompt that comes after others."""
    timed, size, dtype, indexer = size_class(tokens), problem.page_size, problem.dtype, problem.indexer
    variant = variant._replace(top_k=indexer and variant.top_k)
    context = 2 * variant.pool * (variant.top_k or 0) or _TIMED_CONTEXT
    if decode_only:
        kv_lens = np.linspace(1, 2 * context, min(timed, _MOST_TIMED_SEQUENCES), dtype=np.int32)
        query_lens = np.ones_like(kv_lens)
    else:
        query_lens = np.array([min(timed, MOST_TIMED_HEADS // problem.heads)], np.int32)
        kv_lens = query_lens + context
    counts, tokens = -(-kv_lens // size), int(query_lens.sum())

    def cache(seed: Array) -> Pages:
        rows = int(counts.sum()) * size
        keys, values = normal(seed, dtype, 2, rows, problem.kv_heads, problem.dim).astype(problem.stored)
        index = indexer and small_numbers(seed, indexer.stored, rows, 1, indexer.dim)
        return Pages(keys, None if problem.value_dim else values, index)

    def inputs(seed: Array) -> tuple[Queries, PagedBatch, Array | None]:
        queries = Queries(normal(seed, dtype, tokens, problem.heads, problem.dim))
        if indexer:  # Its scores are exact in any order of summing.
            index = small_numbers(seed, dtype, tokens, indexer.heads, indexer.dim)
            queries = Queries(queries.heads, index, index[..., 0].astype(jnp.float32))
        table = jnp.minimum(jnp.arange(counts.max()), counts[:, None] - 1) + (counts.cumsum() - counts)[:, None]
        batch = PagedBatch(table, jnp.asarray(query_lens), jnp.asarray(kv_lens), size, decode_only)
        return queries, batch, normal(seed, dtype, problem.heads) if problem.sinks else None

    def run(kernel: PagedAttention, pages: Pages, inputs: tuple[Queries, PagedBatch, Array | None]) -> Array:
        queries, batch, sinks = inputs
        if variant.block:
            return _seen_blocks(kernel, queries, pages, batch, variant.block)
        if variant.pool > 1:
            return jnp.sort(_chosen_by(kernel, variant, queries, pages, batch))
        return attend_with(kernel, variant, queries, pages, batch, sinks)

    case = trial_for(problem).case + "".join(f"-sees{most}" for most in (variant.window, variant.top_k) if most)
    case += "-decode" if decode_only else "-mixed"
    return Workload("paged_attention", case, timed, dtype, problem, run, inputs, cache)


def _seen_blocks(kernel: PagedAttention, queries: Queries, pages: Pages, batch: PagedBatch, block: int) -> Array:
    """The scores of the blocks that real tokens see, with zeros for the others."""
    assert queries.index_heads is not None
    assert pages.index_keys is not None
    scores = kernel.score_blocks(queries.index_heads, pages.index_keys, batch, block)
    positions, rows = locate_tokens(batch, len(scores))
    last = jnp.where(rows >= 0, positions // block, -1)
    return jnp.where(jnp.arange(scores.shape[2]) <= last[:, None, None], scores, 0)


# The trial's sequences.
_KV_LENS: Any = np.array([150, 19, 2600, 0], np.int32)  # The third has more segments than are merged at once.
_DECODE, _MIXED = np.array([[1, 1, 1, 0], [11, 19, 1, 0]], np.int32)
_MIXED_TOKENS = 40
_WINDOW, _WIDE_WINDOW, _TOP_K = 100, 600, 520  # Only the keys of the last two are enough to be split.


@functools.cache
def trial_for(problem: PagedProblem) -> Trial:
    """A trial with the problem's own heads, widths, page size and cache type, which so runs its very tiles."""
    words = [
        "latent" if problem.value_dim else "grouped",
        f"{problem.heads}x{problem.kv_heads}x{problem.dim}x{problem.value_dim or problem.dim}",
        f"pages{problem.page_size}",
        problem.stored,
        "window" if problem.windowed else "",
        "sinks" if problem.sinks else "",
        "lse" if problem.lse else "",
    ]
    if indexer := problem.indexer:
        words += ["indexer{}x{}-{}".format(*indexer), f"pools{indexer.pool}" * (indexer.pool > 1)]
        words += [f"blocks{indexer.block}" * bool(indexer.block)]
    return Trial("paged_attention", "-".join(filter(None, words)), functools.partial(_trial, problem), problem)


def _trial(problem: PagedProblem, kernel: PagedAttention, dtype: np.dtype) -> list[Any]:
    """A decode step in so few programs that one takes several segments, one too short to split, and a mixed step."""
    rng = np.random.default_rng(0)
    window, top_k = _WINDOW if problem.windowed else None, _TOP_K if problem.indexer else None
    variant = Variant(problem.dim**-0.5, window, problem.value_dim, top_k)
    (table, pages), pool = _trial_cache(problem, dtype, rng), problem.indexer.pool if problem.indexer else 1
    sinks: Any = rng.normal(size=problem.heads).astype(dtype) if problem.sinks else None

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def step(kernel: PagedAttention, variant: Variant, queries: Queries, pages: Pages, batch: PagedBatch) -> list[Any]:
        results, chosen, real = list[Any](), None, 3 if batch.decode_only else _MIXED.sum()
        if problem.indexer and problem.indexer.block:
            return [_seen_blocks(kernel, queries, pages, batch, problem.indexer.block)]
        if pages.index_keys is not None:
            most = max(1, min(_TOP_K, batch.max_length // 2) // pool)
            chosen = kernel.choose_keys(queries, pages.index_keys, batch, most, pool)
            results.append(jnp.sort(chosen[:real]))
        if problem.lse and batch.decode_only:
            values, lse = kernel.attend_with_lse(queries.heads, pages, batch, variant, chosen)
            results += [values[:real], Logarithm(lse[:real])]
        elif pool == 1 and not problem.lse:
            results.append(kernel.attend(queries.heads, pages, batch, variant, sinks, chosen))
        return results

    @jax.jit
    def past(q: Array, pages: Pages, batch: PagedBatch) -> list[Any]:
        has_past = np.flatnonzero(np.repeat(_KV_LENS > _MIXED, _MIXED))
        values, lse = kernel.attend_to_past(q, pages, batch, variant)
        return [values[has_past], Logarithm(lse[has_past])]

    size = problem.page_size
    decode = PagedBatch(table, _DECODE, _KV_LENS, size, decode_only=True)
    short = PagedBatch(table[:, : -(-100 // size)], _DECODE, np.minimum(_KV_LENS, 100), size, decode_only=True)
    mixed = PagedBatch(table, _MIXED, _KV_LENS, size, decode_only=False)
    few, many = (_trial_queries(problem, tokens, dtype, rng) for tokens in (len(_DECODE), _MIXED_TOKENS))
    results = [
        step(kernel.with_few_programs(), variant._replace(window=window and _WIDE_WINDOW), few, pages, decode),
        step(kernel, variant, few, pages, short),
        step(kernel, variant, many, pages, mixed),
    ]
    if not problem.indexer and not problem.lse:
        results.append(past(many.heads, pages, mixed))
    return results


def _trial_cache(problem: PagedProblem, dtype: np.dtype, rng: np.random.Generator) -> tuple[Any, Pages]:
    """A table of shuffled pages, and their rows, which are NaN wherever no token is."""
    size, width = problem.page_size, -(-_KV_LENS.max() // problem.page_size)
    table = rng.permutation(len(_KV_LENS) * width).reshape(-1, width).astype(np.int32)
    rows = (table[:, :, None] * size + np.arange(size)).reshape(len(table), -1)
    written = rows[np.arange(rows.shape[1]) < _KV_LENS[:, None]]

    def field(values: np.ndarray, stored: str) -> Any:
        cache = np.full((rows.size, *values.shape[1:]), np.nan, np.float32)
        cache[written] = values
        return cache.astype(FP8 if stored == FP8.name else dtype)

    keys, values = (field(x, problem.stored) for x in rng.normal(size=(2, len(written), problem.kv_heads, problem.dim)))
    index = None
    if indexer := problem.indexer:  # A pooled key is written with the last of its tokens.
        index = field(rng.integers(-1, 2, (len(written), 1, indexer.dim)), indexer.stored)
        index = index[indexer.pool - 1 :: indexer.pool]
    return table, Pages(keys, None if problem.value_dim else values, index)


def _trial_queries(problem: PagedProblem, tokens: int, dtype: np.dtype, rng: np.random.Generator) -> Any:
    """The indexer's are small integers, so that its scores are exact in any order of summing, and often tie."""
    heads: Any = rng.normal(size=(tokens, problem.heads, problem.dim)).astype(dtype)
    if not problem.indexer:
        return Queries(heads)
    index: Any = rng.integers(-1, 2, (tokens, problem.indexer.heads, problem.indexer.dim + 1))
    return Queries(heads, index[..., 1:].astype(dtype), index[..., 0].astype(np.float32))


_GROUPED = PagedProblem(heads=16, kv_heads=2, dim=64, value_dim=None, page_size=32, dtype="bfloat16", stored="bfloat16")
_LATENT = _GROUPED._replace(heads=64, kv_heads=1, dim=576, value_dim=512)
_INDEXER = _LATENT._replace(heads=4, dim=128, value_dim=128)
_PROBLEMS = {
    "grouped": _GROUPED._replace(sinks=True),
    "window": _GROUPED._replace(windowed=True, dim=128, stored=FP8.name),
    "latent": _LATENT,
    "latent_fp8": _LATENT._replace(heads=16, stored=FP8.name),
    "sparse": _LATENT._replace(indexer=IndexerSizes(32, 128, "bfloat16")),
    "pooled": _INDEXER._replace(indexer=IndexerSizes(4, 128, "bfloat16", pool=4)),
    "blocks": _INDEXER._replace(indexer=IndexerSizes(4, 128, "bfloat16", block=128)),
    "lse": _LATENT._replace(dim=512, lse=True),
}
TRIALS = {name: trial_for(problem) for name, problem in _PROBLEMS.items()}
