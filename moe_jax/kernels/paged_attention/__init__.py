"""Causal attention of a packed batch over cached pages, for decode and for prefill, in memory linear in length."""

from jaxtyping import Array, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.paged_attention.batch import PagedBatch, Pages, Queries, Variant, index_scores, locate_tokens
from moe_jax.kernels.paged_attention.interface import PagedAttention, PagedProblem, Xla
from moe_jax.kernels.paged_attention.trial import TRIALS, trial_for

__all__ = ["TRIALS", "PagedBatch", "Pages", "Queries", "Variant", "Xla", "index_scores", "locate_tokens"]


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
    kernel = choose(PagedProblem.of(queries, pages, batch, variant, sinks), kernels)
    return attend_with(kernel, variant, queries, pages, batch, sinks)


def choose_keys(
    queries: Queries, pages: Pages, batch: PagedBatch, *, variant: Variant, kernels: Kernels
) -> Int[Array, "tokens top_k"]:
    """The indexer's half of `paged_attention`, whose result can then be given to it in `queries`."""
    kernel = choose(PagedProblem.of(queries, pages, batch, variant, None), kernels)
    return _chosen_by(kernel, variant, queries, pages, batch)


def choose(problem: PagedProblem, kernels: Kernels) -> PagedAttention:
    return kernels.pick(trial_for(problem), problem.dtype, problem)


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
    return kernel.choose_keys(queries, pages.index_keys, batch, variant.top_k)
