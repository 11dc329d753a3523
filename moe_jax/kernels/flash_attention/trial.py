"""The first-use trial. Tiles do not depend on the length, so a few blocks with a problem's heads will do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels.flash_attention.interface import Attended, FlashAttention, Gradients, Inputs, Problem, Settings
from moe_jax.kernels.flash_attention.xla import Xla
from moe_jax.kernels.trust import Trial


@functools.cache
def trial_for(problem: Problem) -> Trial:
    heads = f"{problem.heads}x{problem.dim}-{problem.kv_heads}x{problem.value_dim}"
    case = f"{heads}-{'backward' if problem.backward else 'forward'}"
    return Trial("flash_attention", case, functools.partial(_run, problem), problem, problem.dtype.name)


def _run(problem: Problem, kernel: FlashAttention, dtype: np.dtype, device: jax.Device) -> Attended | Gradients:
    rng = np.random.default_rng(0)
    # One row is a single document. In the other, documents start inside blocks, one resumes, and padding follows.
    segments = np.stack([np.full(500, 0), np.repeat([3, 1, 3, 2, -1], [70, 200, 30, 180, 20])]).astype(np.int32)

    def draw(heads: int, dim: int) -> Array:
        return jnp.asarray(rng.normal(size=(*segments.shape, heads, dim)), dtype)

    q, grad_out = draw(problem.heads, problem.dim), draw(problem.heads, problem.value_dim)
    k, v = draw(problem.kv_heads, problem.dim), draw(problem.kv_heads, problem.value_dim)
    sinks = jnp.asarray(rng.normal(size=problem.heads), jnp.float32)
    inputs = Inputs(q, k, v, jnp.asarray(segments), jnp.asarray(segments >= 0), sinks)
    settings = Settings(problem.dim**-0.5, window=400, contiguous=False)
    if not problem.backward:
        return jax.jit(kernel.forward, static_argnums=1)(inputs, settings)
    attended = jax.jit(Xla().forward, static_argnums=1)(inputs, settings)
    return jax.jit(kernel.backward, static_argnums=1)(inputs, settings, attended, grad_out)


# The widths of Qwen3, gpt-oss, DeepSeek-V3 and GLM-5, with a few of their heads.
_SIZES = {"grouped": (8, 2, 128, 128), "narrow": (8, 1, 64, 64), "latent": (2, 2, 192, 128), "wide": (2, 2, 256, 256)}
TRIALS = {
    name + suffix: trial_for(Problem(*sizes, jnp.dtype(jnp.bfloat16), backward))
    for name, sizes in _SIZES.items()
    for suffix, backward in (("", False), ("-backward", True))
}
