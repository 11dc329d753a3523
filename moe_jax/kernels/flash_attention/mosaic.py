"""The backward pass for Hopper, in Mosaic GPU. The forward pass goes to the base backend.

tokamax's backward kernels visit the blocks that a document or a window hides, and spill registers at heads of 128.
These two follow `triton.py`: one over blocks of queries and one over blocks of keys, so nothing is added atomically.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.kernels.devices import Target
from moe_jax.kernels.flash_attention import Attended, FlashProblem, Gradients
from moe_jax.kernels.flash_attention.blockwise import Blockwise, query_ends

_BLOCK = 64  # Of queries and of keys: the rows of one wgmma.
_STAGES = 2
_LOG2_E = math.log2(math.e)
_WGMMA = plgpu.Layout.WGMMA


class _Operands(NamedTuple):
    """Arrays, or the kernels' references to them. The last four have the tokens on their last axis."""

    q: Any
    k: Any
    v: Any
    grad_out: Any
    lse: Any  # In base 2.
    along_out: Any  # Each query's `out . grad_out`.
    first_key: Any
    query_ends: Any


class Mosaic(Blockwise):
    """Hopper's backward pass, for 16-bit heads whose widths are multiples of 64."""

    backend = "mosaic"

    @classmethod
    def suits(cls, problem: FlashProblem, target: Target) -> bool:
        fits = problem.dim % 64 == problem.value_dim % 64 == 0 and max(problem.dim, problem.value_dim) <= 256
        return problem.backward and problem.dtype != jnp.float32 and fits

    def backward_runs(
        self, q: Array, k: Array, v: Array, first_key: Array, scale: float, attended: Attended, grad_out: Array
    ) -> Gradients:
        lse, along_out = attended.lse.mT * _LOG2_E, attended.along(grad_out).mT
        operands = _Operands(q, k, v, grad_out, lse, along_out, first_key, query_ends(first_key, _BLOCK))
        grads = self._launch(_query_gradient, operands, scale, "q")
        if k.shape[3] + v.shape[3] <= 256:
            grads |= self._launch(_key_gradients, operands, scale, "k", "v")
        else:  # The registers cannot hold the sums of both.
            grads |= self._launch(_key_gradients, operands, scale, "k")
            grads |= self._launch(_key_gradients, operands, scale, "v")
        return grads["q"], grads["k"], grads["v"]

    def _launch(self, body: Callable[..., None], operands: _Operands, scale: float, *wanted: str) -> dict[str, Array]:
        """The gradients of the operands that are named, from a program for each row, block of tokens and head."""
        like = {name: getattr(operands, name) for name in wanted}
        batch, length, heads = like[wanted[0]].shape[:3]
        held = [plgpu.SMEM((_BLOCK, x.shape[3]), x.dtype) for x in (operands.k, operands.v)]
        return plgpu.kernel(
            functools.partial(body, scale=scale),
            out_type=[{name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in like.items()}],
            scratch_types=[*held, plgpu.Barrier(num_arrivals=2)],
            grid=(batch, length // _BLOCK, heads),
            grid_names=("row", "block", "head"),
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Warpgroup, approx_math=True
            ),
            interpret=self.target.mosaic_interpreter,
            kernel_name=f"moe_mosaic_attention_d{''.join(wanted)}",
        )(operands)[0]


def _divide(x: Array, by: int) -> Array:
    return lax.div(x, jnp.int32(by))


def _dot_rows(a_smem: Any, b_smem: Any) -> Array:
    """`a @ b.T` in float32."""

    def multiply(total: Any) -> Array:
        plgpu.wgmma(total, a_smem, b_smem.transpose((1, 0)))
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((_BLOCK, _BLOCK), jnp.float32))


def _tokens(block: Array, axis: int) -> Array:
    """The indices of a block's tokens, along one axis of a block of scores."""
    return block * _BLOCK + plgpu.broadcasted_iota(jnp.int32, (_BLOCK, _BLOCK), axis, layout=_WGMMA)


def _per_query(ref: Any, axis: int) -> Array:
    """A value for each query, along one axis of a block of scores."""
    values = plgpu.load(ref, layout=_WGMMA.reduce(1 - axis), optimized=False)
    return lax.broadcast_in_dim(values, (_BLOCK, _BLOCK), [axis])


def _write(tile: Array, staging: Any, target: Any) -> None:
    staging[...] = tile.astype(staging.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, target)
    plgpu.wait_smem_to_gmem(0)


def _query_gradient(
    refs: _Operands, results: dict[str, Any], q_smem: Any, grad_out_smem: Any, loaded: Any, *, scale: float
) -> None:
    row, head = lax.axis_index("row"), lax.axis_index("head")
    block = refs.q.shape[1] // _BLOCK - 1 - lax.axis_index("block")  # Late queries have most keys, so they start first.
    kv_head, queries = _divide(head, refs.q.shape[2] // refs.k.shape[2]), pl.ds(block * _BLOCK, _BLOCK)
    plgpu.copy_gmem_to_smem(refs.q.at[row, queries, head], q_smem, loaded)
    plgpu.copy_gmem_to_smem(refs.grad_out.at[row, queries, head], grad_out_smem, loaded)
    lse, along_out = (_per_query(ref.at[row, head, queries], 0) for ref in (refs.lse, refs.along_out))
    first_key = _per_query(refs.first_key.at[row, queries], 0)
    first_block = _divide(refs.first_key[row, block * _BLOCK], _BLOCK)  # The first query sees furthest back.
    plgpu.barrier_wait(loaded)

    def accumulate(grad_q: Any) -> Array:
        def add_keys(step: tuple[Array], k_smem: Any, v_smem: Any) -> None:
            key = _tokens(first_block + step[0], 1)
            weights = jnp.exp2(_dot_rows(q_smem, k_smem) * (scale * _LOG2_E) - lse)
            weights = jnp.where((key >= first_key) & (key <= _tokens(block, 0)), weights, 0.0)
            grad_scores = weights * (_dot_rows(grad_out_smem, v_smem) - along_out)
            plgpu.wgmma(grad_q, grad_scores.astype(k_smem.dtype), k_smem)
            plgpu.wgmma_wait(0)  # The pipeline overwrites the keys next.

        specs = [plgpu.BlockSpec((_BLOCK, ref.shape[3]), lambda i: (first_block + i, 0)) for ref in (refs.k, refs.v)]
        steps = block + 1 - first_block
        pipeline = plgpu.emit_pipeline(add_keys, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)
        pipeline(refs.k.at[row, :, kv_head], refs.v.at[row, :, kv_head])
        return grad_q[...]

    grad_q = pl.run_scoped(accumulate, plgpu.ACC(q_smem.shape, jnp.float32))
    _write(grad_q * scale, q_smem, results["q"].at[row, queries, head])


def _key_gradients(
    refs: _Operands, results: dict[str, Any], k_smem: Any, v_smem: Any, loaded: Any, *, scale: float
) -> None:
    """Of the keys, the values or both, as `results` has them. Scores are keys by queries, so none is transposed."""
    row, block, kv_head = (lax.axis_index(name) for name in ("row", "block", "head"))
    group, keys = refs.q.shape[2] // refs.k.shape[2], pl.ds(block * _BLOCK, _BLOCK)
    plgpu.copy_gmem_to_smem(refs.k.at[row, keys, kv_head], k_smem, loaded)
    plgpu.copy_gmem_to_smem(refs.v.at[row, keys, kv_head], v_smem, loaded)
    end_block = _divide(refs.query_ends[row, block] + (_BLOCK - 1), _BLOCK)
    plgpu.barrier_wait(loaded)

    # A step takes one block of queries, under one of the heads that share these keys.
    def block_of(step: Array) -> Array:
        return block + _divide(step, group)

    def head_of(step: Array) -> Array:
        return kv_head * group + lax.rem(step, jnp.int32(group))

    def accumulate(**grads: Any) -> dict[str, Array]:
        def add_queries(step: tuple[Array], q: Any, grad_out: Any, lse: Any, along_out: Any, first_key: Any) -> None:
            key, query = _tokens(block, 0), _tokens(block_of(step[0]), 1)
            weights = jnp.exp2(_dot_rows(k_smem, q) * (scale * _LOG2_E) - _per_query(lse, 1))
            weights = jnp.where((key >= _per_query(first_key, 1)) & (key <= query), weights, 0.0)
            if "k" in grads:
                grad_scores = weights * (_dot_rows(v_smem, grad_out) - _per_query(along_out, 1))
                plgpu.wgmma(grads["k"], grad_scores.astype(q.dtype), q)
            if "v" in grads:
                plgpu.wgmma(grads["v"], weights.astype(q.dtype), grad_out)
            # The pipeline overwrites this step's blocks next, so the wgmmas and the loads must have read them.
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()

        matrices = [
            plgpu.BlockSpec((_BLOCK, None, ref.shape[3]), lambda i: (block_of(i), head_of(i), 0))
            for ref in (refs.q, refs.grad_out)
        ]
        by_head = plgpu.BlockSpec((None, _BLOCK), lambda i: (head_of(i), block_of(i)))
        specs = [*matrices, by_head, by_head, plgpu.BlockSpec((_BLOCK,), lambda i: (block_of(i),))]
        steps = (end_block - block) * group
        pipeline = plgpu.emit_pipeline(add_queries, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)
        pipeline(*(ref.at[row] for ref in (refs.q, refs.grad_out, refs.lse, refs.along_out, refs.first_key)))
        return {name: total[...] for name, total in grads.items()}

    sums = {name: plgpu.ACC((_BLOCK, ref.shape[3]), jnp.float32) for name, ref in results.items()}
    grads = pl.run_scoped(accumulate, **sums)
    if "k" in grads:
        _write(grads["k"] * scale, k_smem, results["k"].at[row, keys, kv_head])
    if "v" in grads:
        _write(grads["v"], v_smem, results["v"].at[row, keys, kv_head])
