"""The measurements of `granite_vs_transformers.py`, which runs each in a process of its own.

    python benchmarks/granite_runs.py FUNCTION [JSON_ARGUMENT ...]

It prints the result as JSON. The functions for transformers need no JAX, so they can run in another environment.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Given prompts and a number of steps, yields once after each step; the first is the prefill.
Steps = Callable[[np.ndarray, int], Iterator[object]]


def _rates(steps: Steps, repeats: int, columns: int = 3) -> list[float]:
    """Tokens per second: decode at batches of 1 and 16, and prefill. Those after the first `columns` are NaN."""
    rng = np.random.default_rng(0)

    def step_times(batch: int, length: int, count: int) -> list[float]:
        prompts = rng.integers(100, 49_000, (batch, length))
        marks = [time.perf_counter(), *(time.perf_counter() for _ in steps(prompts, count))]
        return [after - before for before, after in itertools.pairwise(marks)]

    # The first steps, and the first prefill, are the warm-up.
    decode = [batch / statistics.mean(step_times(batch, 32, 4 + 8 * repeats)[3:-1]) for batch in (1, 16)[:columns]]
    if columns < 3:
        return decode + [np.nan] * (3 - columns)
    return [*decode, 512 / statistics.median([step_times(1, 512, 1)[0] for _ in range(1 + repeats)][1:])]


def moe_jax_rates(repeats: int, options: dict[str, Any]) -> list[float]:
    import moe_jax

    moe_jax.simulate_devices(moe_jax.Layout.parse(options.get("layout", "single")).num_devices)
    llm = moe_jax.LLM(MODEL, dtype="bfloat16", **options)

    def steps(prompts: np.ndarray, count: int) -> Iterator[object]:
        stream = llm.stream(prompts.tolist(), moe_jax.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))
        return itertools.batched(stream, len(prompts))

    return _rates(steps, repeats)


def transformers_rates(repeats: int, dtype: str, experts: str, columns: int) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, experts_implementation=experts)

    def steps(prompts: np.ndarray, count: int) -> Iterator[object]:
        ids, cache = torch.as_tensor(prompts), None
        for _ in range(count):
            out = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
            ids, cache = out.logits.argmax(-1), out.cache
            yield ids.tolist()

    with torch.inference_mode():
        return _rates(steps, repeats, columns)


def transformers_answer() -> str:
    """Two tokens, in the way that its documentation shows."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    chat = [{"role": "user", "content": "Hello"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=2, do_sample=False)[0, -2:])


def passages() -> np.ndarray:
    """8 evenly spaced passages of 512 tokens from the language reference that comes with Python."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL).encode("\n".join(topics.values()), verbose=False)
    return np.array([ids[start : start + 512] for start in np.linspace(0, len(ids) - 512, 8, dtype=int)], np.int32)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*map(json.loads, sys.argv[2:]))))
