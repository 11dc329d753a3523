"""Time one layer at 32 and at 256 experts, in turns, on the same number of rows."""

import statistics
import time

import jax
import jax.numpy as jnp
from flax import nnx

import moe_jax

if __name__ == "__main__":
    x, forward = jax.random.normal(jax.random.key(0), (8192, 1024), jnp.bfloat16), jax.jit(lambda layer, x: layer(x))
    configs = [moe_jax.MoEConfig(1024, 512, experts, 8) for experts in (32, 256)]
    layers = [moe_jax.MoE(config, dtype="bfloat16", param_dtype="bfloat16", rngs=nnx.Rngs(0)) for config in configs]

    def seconds(layer: moe_jax.MoE) -> float:
        start = time.perf_counter()
        forward(layer, x).block_until_ready()
        return time.perf_counter() - start

    rounds = [[seconds(layer) for layer in layers] for _ in range(8)][1:]  # The first compiles.
    few, many = map(statistics.median, zip(*rounds, strict=True))
    print(f"32 experts: {few:.3f} s, 256 experts: {many:.3f} s, {many / few:.2f}x")
