"""tokamax's Mosaic kernels, for Hopper and Blackwell.

Its public function neither returns the softmax's residuals nor takes them, so this calls the two operations under it.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.kernels import tokamax_internals as tokamax
from moe_jax.kernels.devices import Target
from moe_jax.kernels.flash_attention import Attended, FlashProblem, Gradients
from moe_jax.kernels.flash_attention.blockwise import Blockwise
from moe_jax.kernels.trust import versions


@dataclasses.dataclass(frozen=True)
class Tokamax(Blockwise):
    """tokamax's forward or backward `operation`, whichever the problem was, with its tiles.

    Without those it would look in a cache, and might tune inside the step. It picks the code for a GPU's generation by
    JAX's default device.
    """

    backend = "tokamax"
    operation: Any

    @classmethod
    def suits(cls, problem: FlashProblem, target: Target) -> bool:
        if problem.dtype == jnp.float32 or target.capability >= 11:  # It has only 16-bit kernels, for 9.x and 10.x.
            return False
        if not problem.backward:
            return max(problem.dim, problem.value_dim) <= 256
        if target.is_hopper:  # Its backward kernels spill registers there.
            return False
        # In 0.0.17, the gradients of grouped keys and values came from the wrong query heads.
        version = versions()["tokamax"]
        return version != "0.0.17" and problem.dim + problem.value_dim <= 320

    @classmethod
    def default(cls, problem: FlashProblem, target: Target) -> Self:
        return cls(_backward_operation() if problem.backward else _forward_operation(problem, target), target=target)

    def forward_runs(self, q: Array, k: Array, v: Array, first_key: Array, scale: float) -> Attended:
        # `is_causal` would skip the same blocks as `k_end`, but adds a second loop, and the kernel then spills.
        mask = tokamax.Mask(k_start=first_key[:, None], k_end=jnp.arange(1, q.shape[1] + 1)[None, None])
        with jax.default_device(self.target.device):
            out, (peak, total) = self.operation(q, k, v, logits_scale=scale, mask=mask, return_residuals=True)
        return Attended(out, (peak + jnp.log(total)).swapaxes(1, 2))

    def backward_runs(
        self, q: Array, k: Array, v: Array, first_key: Array, scale: float, attended: Attended, grad_out: Array
    ) -> Gradients:
        lse = attended.lse.swapaxes(1, 2)
        residuals = lse, jnp.ones_like(lse)  # It takes a weight to be `exp(score - first) / second`.
        with jax.default_device(self.target.device):
            grads = self.operation(
                *(residuals, attended.out, grad_out, q, k, v),
                precision=(lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.DEFAULT),
                logits_dtype=jnp.dtype(jnp.float32),
                logits_scale=scale,
                mask=tokamax.Mask(k_start=first_key[:, None], is_causal=True),  # Only `is_causal` skips blocks here.
                normalize_output=True,
                dropout_rate=0.0,
                **dict.fromkeys(("bias", "logits_soft_cap", "dropout_mask", "paging_info", "q_indices", "k_indices")),
            )
        return grads["q"], grads["k"], grads["v"]


def _forward_operation(problem: FlashProblem, target: Target) -> Any:
    wide = max(problem.dim, problem.value_dim) > 192  # Shared memory then holds fewer keys.
    if target.is_hopper:
        return tokamax.AttentionForward(tokamax.ConfigSM90(block_q=64, block_kv=64 if wide else 128, num_stages=2))
    pipeline = {"num_stages": 1, "num_tma_splits": 2} if wide else {"num_stages": 2}
    return tokamax.AttentionForward(tokamax.ConfigSM100(block_q=128, block_kv=128, collective=False, **pipeline))


def _backward_operation() -> Any:
    config = tokamax.VjpConfigSM100(block_q_dkv=64, block_kv_dkv=128, block_q_dq=128, block_kv_dq=64)
    return tokamax.AttentionVjp(config=config)
