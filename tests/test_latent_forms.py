"""Latent attention through the interpreted GPU kernels, where a step has keys in both of its forms."""

import pytest

import moe_jax
from tests.helpers import FIXTURES, expected, extra, greedy, tokens_of


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["single", extra("tep2")])
def test_prompts_read_in_chunks_beside_a_decoding_sequence_match_transformers(layout):
    wanted = expected("kimi_k2")
    model = moe_jax.load(FIXTURES / "kimi_k2", layout=layout, dtype="float32", kernels="interpret")
    llm = moe_jax.LLM(model, kv_cache={"max_tokens": 128}, max_num_tokens=7, max_batch_size=2)
    assert wanted["input_ids"].shape[1] > 2 * 7
    assert tokens_of(llm.generate(wanted["input_ids"], greedy(3))) == wanted["greedy"][:, :3].tolist()
