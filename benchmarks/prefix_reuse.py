"""Time the Granite model's first token for a 1,024-token prefix, cold and then repeated with another ending."""

import numpy as np

import moe_jax

if __name__ == "__main__":
    llm, rng = moe_jax.LLM("ibm-granite/granite-3.1-1b-a400m-instruct"), np.random.default_rng(0)
    params, prefix = moe_jax.SamplingParams(max_tokens=1), rng.integers(100, 49_000, 1024).tolist()
    llm.generate([1] * 520, params)  # It compiles the two steps that are used.
    for name in ("cold", "repeated"):
        llm.stats(reset=True)
        (output,) = llm.generate(prefix + rng.integers(100, 49_000, 8).tolist(), params)
        print(f"{name}: {llm.stats().time_to_first_token:.2f} s, with {output.num_cached_tokens} tokens cached")
