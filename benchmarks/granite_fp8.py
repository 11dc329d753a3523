"""The Granite model's perplexity through the KV cache, with and without FP8 pages and FP8 activations.

    python benchmarks/granite_fp8.py [--only plain cache activations both] [--quantize fp8] [--kernels xla]

The text is that of `granite_runs.passages`. Each passage is read in chunks, as the engine reads a prompt, so every
key and value that a query meets has been stored in a page and read back.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from granite_runs import MODEL, passages

import moe_jax
from moe_jax.engine.cache.pages import Cache, DeviceCache
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig
from moe_jax.kernels.dense import compiler_options
from moe_jax.kernels.paged_attention import PagedBatch
from moe_jax.models.decoder import Model, Place, embed, for_head, run_blocks, score
from moe_jax.models.mixers.context import Paged

CHUNK = 256
# The cache's type, and the activations'.
SETTINGS = {"plain": ("auto", None), "cache": ("fp8", None), "activations": ("auto", "fp8"), "both": ("fp8", "fp8")}


def read_chunk(
    model: Model, cache: Cache, batch: PagedBatch, ids: jax.Array, following: jax.Array
) -> tuple[jax.Array, Cache]:
    """The log-probability of the token that follows each of `ids`, and the cache with them in it."""
    context = Paged.locate(batch, len(ids), model.runtime)
    residual, cache, _ = run_blocks(
        model, embed(model, ids, context.real), [Place(context, layer) for layer in range(len(cache))], cache
    )
    logits = score(model, for_head(model, residual))
    return jnp.take_along_axis(jax.nn.log_softmax(logits), following[:, None], 1)[:, 0], cache


def perplexity(texts: np.ndarray, cache_dtype: str, activations: str | None, **options: Any) -> float:
    model, length = moe_jax.load(MODEL, activations=activations, **options), texts.shape[1]
    plan = plan_cache(model.config, EngineConfig(kv_cache={"dtype": cache_dtype, "max_tokens": length}))
    cache, table = DeviceCache(model, plan).buffers, np.arange(plan.num_pages, dtype=np.int32)[None]
    run = jax.jit(read_chunk, donate_argnums=1, compiler_options=compiler_options(model.runtime.partition.device))
    log_probs = np.zeros(texts.shape)
    for row, ids in enumerate(texts):
        for first in range(0, length, CHUNK):
            batch = PagedBatch(table, np.int32([CHUNK]), np.int32([first + CHUNK]), plan.page_size, decode_only=False)
            own = slice(first, first + CHUNK)
            log_probs[row, own], cache = run(model, cache, batch, ids[own], np.roll(ids, -1)[own])
    return float(np.exp(-log_probs[:, :-1].mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--quantize", help="with fp8 weights, every matmul but the head's takes FP8 activations")
    args = parser.parse_args()
    texts, found = passages(), {}
    for name in args.only:
        found[name] = perplexity(texts, *SETTINGS[name], kernels=args.kernels, quantize=args.quantize)
        rise = f"{found[name] / found['plain'] - 1:+.2%}" if name != "plain" and "plain" in found else ""
        print(f"{name:12}{found[name]:8.3f}{rise:>9}", flush=True)


if __name__ == "__main__":
    main()
