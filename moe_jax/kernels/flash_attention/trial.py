"""The first-use trial. Tiles do not depend on the length, so a few blocks with a problem's heads will do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels.flash_attention.interface import Attended, FlashAttention, Gradients, Inputs, Problem, Settings
from moe_jax.kernels.flash_attention.xla import Xla
from moe_jax.kernels.trust import Trial


def trial_for(problem: Problem) -> Trial:
    return _trial(problem.heads, problem.kv_heads, problem.dim, problem.value_dim, problem.backward)


@functools.cache
def _trial(heads: int, kv_heads: int, dim: int, value_dim: int, backward: bool) -> Trial:
    def run(kernel_class: type[FlashAttention], dtype: np.dtype, device: jax.Device) -> Attended | Gradients:
        rng, shape = np.random.default_rng(0), (2, 500)

        def draw(*shape: int) -> Array:
            return jnp.asarray(rng.normal(size=shape), dtype)

        # One row is a single document. In the other, documents start inside blocks, one resumes, and padding follows.
        segments = np.stack([np.zeros(500, np.int32), np.repeat(np.int32([3, 1, 3, 2, -1]), [70, 200, 30, 180, 20])])
        q, k, v = draw(*shape, heads, dim), draw(*shape, kv_heads, dim), draw(*shape, kv_heads, value_dim)
        inputs = Inputs(q, k, v, jnp.asarray(segments), jnp.asarray(segments >= 0), draw(heads))
        settings = Settings(dim**-0.5, window=400, contiguous=False)
        kernel = kernel_class.default(Problem(heads, kv_heads, dim, value_dim, dtype, backward), device)
        if not backward:
            return jax.jit(kernel.forward, static_argnums=1)(inputs, settings)
        attended = jax.jit(Xla().forward, static_argnums=1)(inputs, settings)
        return jax.jit(kernel.backward, static_argnums=1)(inputs, settings, attended, draw(*attended.out.shape))

    return Trial(
        "flash_attention", f"{heads}x{dim}-{kv_heads}x{value_dim}-{'backward' if backward else 'forward'}", run
    )


# The widths of Qwen3, gpt-oss, DeepSeek-V3 and GLM-5, with a few of their heads.
_SIZES = {"grouped": (8, 2, 128, 128), "narrow": (8, 1, 64, 64), "latent": (2, 2, 192, 128), "wide": (2, 2, 256, 256)}
TRIALS = {
    name + suffix: _trial(*sizes, backward)
    for name, sizes in _SIZES.items()
    for suffix, backward in (("", False), ("-backward", True))
}
