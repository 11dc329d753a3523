"""One of two hosts of a user's own program: `python -m tests.two_engines PORT PROCESS`. It fails on a wrong token."""

import asyncio
import gc
import sys

import moe_jax
from moe_jax.sharding import hosts


def the_same_calls_on_both(llm, process, prompts, answers, greedy):
    """Each host's collector finds a dropped stream at another moment."""
    cycle = [stream := llm.stream([5], greedy(300))]
    cycle.append(cycle)
    next(stream)
    gc.disable()
    del cycle, stream
    for moment in range(3):
        if moment == process:
            gc.collect()
        assert [output.token_ids for output in llm.generate(prompts, greedy())] == answers
    assert llm.stats().running_requests == llm.stats().waiting_requests == 0


async def requests_on_the_first(llm, prompts, answers, greedy):
    async def later(i):
        await asyncio.sleep(i / 100)
        return [delta.token_id async for delta in llm.stream(prompts[i % 2], greedy())]

    endless = asyncio.create_task(llm.generate([5], moe_jax.SamplingParams(max_tokens=500, ignore_eos=True)))
    assert await asyncio.gather(*map(later, range(8))) == answers * 4
    endless.cancel()
    (output,) = await llm.generate("a", greedy(20, structured_outputs={"regex": "(ab){5}"}, prompt_logprobs=0))
    assert output.text == "ab" * 5


def main(port, process):
    hosts.join(f"127.0.0.1:{port}", 2, process, "127.0.0.1", slurm=False)
    from tests.helpers import GRANITE, expected, greedy, keep_largest_steps  # It starts JAX's backend.

    wanted = [expected("granite")[name].tolist() for name in ("input_ids", "greedy")]
    model = moe_jax.load(GRANITE, layout="dep2", dtype="float32")
    options = {"max_batch_size": 2, "max_num_tokens": 32, "speculative": {"method": "ngram"}}
    with keep_largest_steps(moe_jax.LLM(model, **options)) as llm:
        the_same_calls_on_both(llm, process, *wanted, greedy)
    with keep_largest_steps(moe_jax.AsyncLLM(model, **options)) as llm:
        if process:
            llm.follow()
        else:
            asyncio.run(requests_on_the_first(llm, *wanted, greedy))
    print(llm.stats().steps, llm.stats().accepted_tokens)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
