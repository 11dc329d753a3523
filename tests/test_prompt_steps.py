"""Steps whose own tokens go through flash attention and earlier ones through the paged kernel, both interpreted."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax.kernels.paged_attention import PagedBatch, Pages, Queries, Variant, locate_tokens
from moe_jax.models.mixers import gqa, prompts
from moe_jax.models.mixers.context import Paged
from tests import oracle
from tests.helpers import FIXTURES, TRITON, assert_close, expected, extra, greedy, kernels, tokens_of
from tests.kernel_checks import scatter_into_pages


@pytest.mark.parametrize(("window", "stored"), [(20, "float8_e4m3fn"), (None, "float32"), extra(520, "float32")])
def test_the_blend_equals_dense_attention_with_sinks(window, stored):
    """A chunk that outruns the small window, a long decoding sequence, new prompts of 9 tokens and 1, and padding."""
    rng, query_lens, kv_lens = np.random.default_rng(0), [40, 1, 9, 1, 0], [70, 530, 9, 1, 0]
    sequences = [rng.normal(size=(max(length, 1), 2, 2, 16)).astype(jnp.dtype(stored)) for length in kv_lens]
    cache, table = scatter_into_pages(rng, sequences, 16)
    q, sinks = np.float32(rng.normal(size=(56, 4, 16))), np.float32(rng.normal(2, size=4))

    @jax.jit
    def attend(q, pages, batch, sinks):
        context = Paged(*locate_tokens(batch, len(q)), batch)
        step = prompts.PromptStep.of(context, Queries(q), pages, sinks, Variant(0.3, window), kernels(TRITON))
        past, blend = step.attend(q, step.own_entries(q.dtype), sinks, q)
        return blend.with_past(past)

    batch = PagedBatch(table, np.int32(query_lens), np.int32(kv_lens), 16, False)
    wanted, start = np.zeros(q.shape), 0
    for length, rows in zip(query_lens, map(np.float64, sequences), strict=True):
        own = slice(start, start := start + length)
        wanted[own] = oracle.attention(np.float64(q[own]), rows[:, 0], rows[:, 1], 0.3, window, sinks)
    assert_close(attend(q, Pages(cache[:, 0], cache[:, 1]), batch, sinks), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [("kimi_k2", "single"), ("gpt_oss", "single"), extra("kimi_k2", "tep2"), extra("qwen3", "tep2")],
)
def test_prompts_read_in_chunks_beside_a_decoding_sequence_match_transformers(name, layout, monkeypatch):
    monkeypatch.setattr(gqa, "LEAST_FOR_FLASH", 1)
    monkeypatch.setattr(prompts, "flash_attention", flash := mock.Mock(wraps=prompts.flash_attention))
    wanted = expected(name)
    model = moe_jax.load(FIXTURES / name, layout=layout, dtype="float32", kernels="interpret")
    llm = moe_jax.LLM(model, kv_cache={"max_tokens": 128}, max_num_tokens=7, max_batch_size=2)
    assert wanted["input_ids"].shape[1] > 2 * 7
    assert tokens_of(llm.generate(wanted["input_ids"], greedy(3))) == wanted["greedy"][:, :3].tolist()
    assert flash.called
