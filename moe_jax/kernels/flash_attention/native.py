"""Flash attention on a CPU. Its forward pass is the native code that attends over pages."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.devices import Target
from moe_jax.kernels.flash_attention import Attended, FlashProblem, Gradients
from moe_jax.kernels.flash_attention.blockwise import LENGTH_MULTIPLE, Blockwise
from moe_jax.kernels.paged_attention.native import with_positive_scale


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, Blockwise):
    """Its backward pass is XLA's matmuls, on each pair of a block of queries and a block of keys that they see."""

    @classmethod
    def suits(cls, problem: FlashProblem, target: Target) -> bool:
        """The two passes round a score differently, which shows in float32 gradients. Those are the reference's."""
        return not problem.backward or problem.dtype != jnp.float32

    def forward_runs(self, q: Array, k: Array, v: Array, first_key: Array, scale: float) -> Attended:
        assert k.dtype == v.dtype
        out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), v.dtype)
        results = out, jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
        q, positive = with_positive_scale(q, scale)
        return Attended(*native.call("flash_attention", results, q, k, v, first_key, scale=positive, path=self.path))

    def backward_runs(
        self, q: Array, k: Array, v: Array, first_key: Array, scale: float, attended: Attended, grad_out: Array
    ) -> Gradients:
        (batch, length, kv_heads, _), size = k.shape, LENGTH_MULTIPLE

        def in_blocks(x: Array) -> Array:
            """`[blocks, batch, kv_heads, rows, dim]`. A block of queries has a row for each head of each token."""
            blocks = x.reshape(batch, -1, size, kv_heads, x.shape[2] // kv_heads, x.shape[3])
            return blocks.transpose(1, 0, 3, 2, 4, 5).reshape(length // size, batch, kv_heads, -1, x.shape[3])

        def from_blocks(blocks: Array, like: Array) -> Array:
            by_token = blocks.reshape(len(blocks), batch, kv_heads, size, -1).transpose(1, 0, 3, 2, 4)
            return by_token.reshape(like.shape).astype(like.dtype)

        keys, values, group = in_blocks(k), in_blocks(v), q.shape[2] // kv_heads

        def of_queries(sums: tuple[Array, Array], block: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
            index, first, queries, grad, lse, along = block
            own = (index * size + jnp.arange(size)).repeat(group)[:, None]

            def add_keys(at: Array, sums: Gradients) -> Gradients:
                key = at * size + jnp.arange(size)
                scores = einsum("bhqd,bhkd->bhqk", queries, keys[at]) * scale
                weights = jnp.where((key >= first[:, None, :, None]) & (key <= own), jnp.exp(scores - lse), 0)
                slopes = (weights * (einsum("bhqd,bhkd->bhqk", grad, values[at]) - along) * scale).astype(q.dtype)
                return (
                    sums[0] + einsum("bhqk,bhkd->bhqd", slopes, keys[at]),
                    _add_at(sums[1], at, einsum("bhdq,bhqk->bhdk", queries.mT, slopes)),
                    _add_at(sums[2], at, einsum("bhdq,bhqk->bhdk", grad.mT, weights.astype(grad.dtype))),
                )

            zeros = jnp.zeros(queries.shape, jnp.float32)
            grad_q, grad_k, grad_v = lax.fori_loop(first.min() // size, index + 1, add_keys, (zeros, *sums))
            return (grad_k, grad_v), grad_q

        firsts = first_key.reshape(batch, -1, size).swapaxes(0, 1).repeat(group, 2)
        by_query = map(in_blocks, (q, grad_out, attended.lse[..., None], attended.along(grad_out)[..., None]))
        zeros = jnp.zeros(keys.mT.shape, jnp.float32), jnp.zeros(values.mT.shape, jnp.float32)
        (grad_k, grad_v), grad_q = lax.scan(of_queries, zeros, (jnp.arange(len(keys)), firsts, *by_query))
        return from_blocks(grad_q, q), from_blocks(grad_k.mT, k), from_blocks(grad_v.mT, v)


def _add_at(blocks: Array, index: Array, block: Array) -> Array:
    return lax.dynamic_update_index_in_dim(blocks, blocks[index] + block, index, 0)
