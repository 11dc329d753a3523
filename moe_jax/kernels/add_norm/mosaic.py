"""The sum and its norm in one Mosaic GPU launch. A warpgroup holds one token's row in its registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.kernels.add_norm import AddNorm, NormProblem
from moe_jax.kernels.devices import Target

_THREADS = 128
_VECTOR = 8  # Lanes that a thread reads at once: 16 bytes of a 16-bit type.
_PIECE = _THREADS * _VECTOR
_WIDEST = 8192  # A wider row would spill registers.


class Mosaic(AddNorm):
    """Hopper's kernel, for 16-bit rows of 1,024 to 8,192 values."""

    backend = "mosaic"

    @classmethod
    def suits(cls, problem: NormProblem, target: Target) -> bool:
        return problem.dtype.itemsize == 2 and _PIECE <= problem.hidden <= _WIDEST and problem.hidden % _VECTOR == 0

    def apply(self, stream: Array, update: Array, weight: Array, *, scale: float, eps: float) -> tuple[Array, Array]:
        tokens, hidden = stream.shape
        # The last piece ends with the row, so its first `repeated` lanes are in the piece before it too.
        pieces = [pl.ds(min(first, hidden - _PIECE), _PIECE) for first in range(0, hidden, _PIECE)]
        repeated, layout = -hidden % _PIECE, plgpu.Layout.WG_STRIDED((_PIECE,), vec_size=_VECTOR)

        def load(ref: Any) -> Array:
            return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)

        def body(stream_ref: Any, update_ref: Any, weight_ref: Any, total_ref: Any, normed_ref: Any) -> None:
            token = lax.axis_index("token")
            sums = [load(stream_ref.at[token, lanes]) + load(update_ref.at[token, lanes]) * scale for lanes in pieces]
            weights = [load(weight_ref.at[lanes]) for lanes in pieces]  # Now, since no load can pass a store.
            totals = [wide.astype(stream.dtype) for wide in sums]
            squares = [total.astype(jnp.float32) ** 2 for total in totals]
            if repeated:
                lane = plgpu.broadcasted_iota(jnp.int32, (_PIECE,), 0, layout=layout)
                squares[-1] = jnp.where(lane >= repeated, squares[-1], 0)
            factor = lax.rsqrt(sum(squares[1:], squares[0]).sum() / hidden + eps)
            for lanes, total, gain in zip(pieces, totals, weights, strict=True):
                total_ref[token, lanes] = total
                normed_ref[token, lanes] = (total.astype(jnp.float32) * factor * gain).astype(stream.dtype)

        return plgpu.kernel(
            body,
            out_type=(jax.ShapeDtypeStruct(stream.shape, stream.dtype),) * 2,
            grid=(tokens,),
            grid_names=("token",),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
            interpret=self.target.mosaic_interpreter,
            kernel_name="moe_add_norm",
        )(stream, update, weight)
