"""The parts of the benchmarks that decide whether their figures mean anything."""

import gguf
import numpy as np
import pytest

import moe_jax
from benchmarks import engines, random_gguf
from tests.helpers import GRANITE, greedy, tokens_of


@pytest.mark.parametrize("kind", [gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K])
def test_random_blocks_have_the_size_that_was_asked_for(kind):
    weights = gguf.dequantize(random_gguf.random_blocks(np.random.default_rng(0), kind, (4, 16, 512), 0.02), kind)
    assert weights.shape == (4, 16, 512)
    assert weights.std() == pytest.approx(0.02, rel=0.02)
    assert abs(weights.mean()) < 0.001


def test_routing_is_described_beside_chance():
    """Tokens alternate between two of eight experts, so a neighbour never shares one, where half would by chance."""
    choices = np.arange(64) % 2
    inputs, router = np.eye(8)[choices], np.eye(8)
    routing = random_gguf.describe([router, router], [inputs, inputs], np.array([choices, choices])[..., None])
    assert routing == (1, 1, -1, 1, 1)
    assert (
        random_gguf.describe([router, router], [inputs, inputs], np.array([choices, 1 - choices])[..., None])[4] == -1
    )


@pytest.mark.slow
def test_an_engine_that_is_stopped_and_read_in_pieces_decodes_as_generate_does():
    prompts = np.arange(3, 19).reshape(2, 8)
    wanted = tokens_of(moe_jax.LLM(GRANITE).generate(prompts.tolist(), greedy(6)))
    with engines.moe_jax_engine(GRANITE, {}) as engine:
        engine.begin(prompts, 6)
        engines.step_in_turns([engine], turn=0.05)
        tokens = np.concatenate([engine.take(2).tokens, engine.take(3).tokens])
    np.testing.assert_array_equal(tokens.T, np.array(wanted)[:, 1:])


def test_an_engine_that_ends_is_reported_with_what_it_printed():
    with (
        engines.Engine("sh", "-c", "echo no model >&2") as engine,
        pytest.raises(ChildProcessError, match=r"\nno model"),
    ):
        engine.run(np.ones((1, 4), int), 1)
