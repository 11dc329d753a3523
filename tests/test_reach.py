"""Step sizes, and which of them a job can reach. The real engine runs here, with its device replaced."""

import types

import numpy as np
import pytest

import moe_jax
from moe_jax import LLM, SamplingParams
from moe_jax.engine.batch import Samples
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.step import buckets, smallest_bucket
from moe_jax.engine.warm_up import reach_of
from tests.helpers import FIXTURES, copy_checkpoint, engine_of, extra

STOP = 9


@pytest.mark.parametrize(("batch", "tokens"), [(64, 512), (48, 3000), (1, 1)])
def test_under_half_of_a_step_is_padding(batch, tokens):
    choices = buckets(EngineConfig(max_batch_size=batch, max_num_tokens=tokens))
    steps = [[1] * count for count in range(1, batch + 1)] + [[length] for length in range(17, tokens + 1)]
    for lengths in steps:
        bucket = smallest_bucket(choices, sum(lengths), decode_only=max(lengths) == 1)
        assert sum(lengths) <= bucket.tokens < 2 * sum(lengths)


def run_without_a_device(llm, prompts, params, rng):
    """The buckets that were predicted, and those that were used. Samples end at random."""
    runner, used = engine_of(llm).runner, set()

    def forward(packing, wants_counts):
        used.add(packing.bucket)
        return types.SimpleNamespace(packing=packing, results={})

    def read(flight):
        return Samples(rng.integers(5, 60, len(flight.packing.rows))), None, None

    runner.forward, runner.read, runner.programs.has_step = forward, read, lambda bucket: True
    runner.allocate = runner.update_tables = runner.sample = lambda *args: None
    reach = reach_of(llm.reader.completions(prompts, params), llm.reader, llm.model, llm.config)
    llm.generate(prompts, params)
    return reach, used


@pytest.mark.parametrize("layout", [extra("single"), "dep2"])
def test_no_job_takes_a_step_that_was_not_foreseen(layout):
    model, rng = moe_jax.load(FIXTURES / "gpt_oss", layout=layout), np.random.default_rng(0)
    preempted = 0
    for _ in range(60):
        cache = {"tokens_per_block": 4, "max_tokens": rng.choice([96, 2048]), "host_cache_size": 0}
        cache |= {"manager": str(rng.choice(["v1", "v2"])), "enable_block_reuse": bool(rng.integers(2))}
        llm = LLM(model, max_batch_size=rng.choice([2, 8]), max_num_tokens=rng.choice([40, 256]), kv_cache=cache)
        prompts = [[int(rng.integers(3, 6))] * int(rng.choice([1, 3, 20, 41, 90])) for _ in range(rng.integers(1, 7))]
        params = [
            SamplingParams(n=rng.choice([1, 1, 3]), max_tokens=rng.choice([1, 2, 60]), stop_token_ids=[STOP])
            for _ in prompts
        ]
        reach, used = run_without_a_device(llm, prompts, params, rng)
        assert used <= set(reach.buckets)
        assert reach.evicts or not llm.stats().preemptions
        preempted += llm.stats().preemptions
    assert preempted


@pytest.mark.parametrize(
    ("lengths", "max_tokens", "prefill", "decode"),
    [([20], 2, [32], [1]), ([20], 1, [32], []), ([300], 9, [256, 64], [1]), ([30, 30, 30], 9, [128], [1, 2, 4])],
)
def test_a_short_job_compiles_no_step_that_it_cannot_take(lengths, max_tokens, prefill, decode):
    llm = LLM(FIXTURES / "mixtral", num_layers=1, max_num_tokens=256)
    prompts = [[3 + i] * length for i, length in enumerate(lengths)]
    reach, _ = run_without_a_device(llm, prompts, SamplingParams(max_tokens=max_tokens), np.random.default_rng(0))
    wanted = [(size, False) for size in prefill] + [(size, True) for size in decode]
    assert [(bucket.tokens, bucket.decode_only) for bucket in reach.buckets] == wanted


def test_a_lone_reply_with_no_limit_compiles_no_more_than_a_short_one(tmp_path):
    llm = LLM(copy_checkpoint(FIXTURES / "granite", tmp_path, max_position_embeddings=2**14), num_layers=1)
    short, unlimited = (
        reach_of(llm.reader.completions([[5, 6]], params), llm.reader, llm.model, EngineConfig())
        for params in (SamplingParams(max_tokens=4), SamplingParams())
    )
    assert unlimited == short
