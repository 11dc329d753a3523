"""What a backend implements to run experts. Only `matmul` is required: the other steps default to XLA's."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.kernels import pairing
from moe_jax.kernels.dense import Activation
from moe_jax.kernels.grouped_matmul import xla_gradients
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles, plan_tiles
from moe_jax.kernels.table import Kernel
from moe_jax.quant.activations import quantize_rows
from moe_jax.quant.packed import Packed, Storage, expand


class Problem(NamedTuple):
    """One rank's matmuls. It holds `held` of the `slots`, and receives `tokens` rows of `top_k` choices each."""

    tokens: int
    top_k: int
    held: int
    slots: int
    inputs: int
    outputs: int
    dtype: str
    storage: Storage
    fp8_activations: bool = False
    biased: bool = False

    @property
    def rows_per_slot(self) -> float:
        return self.tokens * self.top_k / self.slots

    @property
    def busy_rows(self) -> int:
        """A power of two of rows that holds all of a slot's, unless it is more than twice as busy as the mean."""
        return 2 ** math.ceil(math.log2(max(1, min(self.tokens, 2 * self.rows_per_slot))))

    @property
    def packed(self) -> bool:
        return self.storage.block is not None


@dataclasses.dataclass(frozen=True)
class GroupedMatmul(Kernel):
    """Attributes:
    rows: The height of a tile. A short one reads an expert's weights once more; a tall one multiplies padding.
    """

    rows: int = 16

    @classmethod
    def candidates(cls, problem: Problem, device: jax.Device) -> list[Self]:
        """The settings that are worth timing, with the default first."""
        return [cls.default(problem, device)]

    def other_heights(self, problem: Problem) -> list[int]:
        heights = self.rows // 2, self.rows * 2, self.rows * 4
        return [rows for rows in heights if 1 <= rows < 2 * max(32, problem.tokens)]

    def sort(self, ids: Int[Array, "tokens k"], num_experts: int) -> Tiles:
        return plan_tiles(ids, num_experts, self.rows)

    def matmul(
        self,
        x: Float[Array, "tokens_or_rows in"],
        projections: Sequence[Projection],
        tiles: Tiles,
        *,
        gather: bool,
        activation: Activation | None = None,
    ) -> Float[Array, "rows out"]:
        """Apply to each row of `tiles` its expert's projections. Rows that hold no pair come back as garbage.

        Args:
            gather: `x` has a row for each token, not one for each row of the tiles.
            activation: Takes each projection's result in float32. Without it there is one projection.
        """
        raise NotImplementedError

    def matmul_fp8(
        self,
        x: Packed,
        projections: Sequence[Projection],
        tiles: Tiles,
        *,
        gather: bool,
        activation: Activation | None = None,
        dtype: DTypeLike,
    ) -> Float[Array, "rows out"]:
        """`matmul` of FP8 rows with FP8 weights, giving `dtype`."""
        return self.matmul(expand(x, dtype), projections, tiles, gather=gather, activation=activation)

    def quantize(self, rows: Float[Array, "rows d"], tiles: Tiles) -> Packed:
        return quantize_rows(rows)

    def map_rows(
        self, fn: Callable[..., Sequence[Array]], arrays: Sequence[Float[Array, "rows d"]], tiles: Tiles
    ) -> list[Float[Array, "rows d"]]:
        """An elementwise `fn(*arrays)`, computed in float32 for the rows that hold a pair."""
        return [out.astype(arrays[0].dtype) for out in fn(*(x.astype(jnp.float32) for x in arrays))]

    def combine(
        self, rows: Float[Array, "rows d"], tiles: Tiles, weights: Float[Array, "tokens k"] | None
    ) -> Float[Array, "tokens d"]:
        """Each token's sum of its rows, times any `weights`."""
        return pairing.collect(rows, tiles.pairing, weights)

    def combine_gradient(
        self, rows: Float[Array, "rows d"], tiles: Tiles, weights: Float[Array, "tokens k"], grad: Array
    ) -> tuple[Float[Array, "rows d"], Float[Array, "tokens k"]]:
        return pairing.collect_gradient(rows, tiles.pairing, weights, grad)

    def input_gradient(
        self, grads: Sequence[Float[Array, "rows out"]], projections: Sequence[Projection], tiles: Tiles
    ) -> Float[Array, "rows in"]:
        return xla_gradients.input_gradient(grads, projections, tiles)

    def projection_gradient(
        self, x: Array, grad: Float[Array, "rows out"], like: Projection, tiles: Tiles, *, gather: bool
    ) -> tuple[Array | None, Array | None]:
        """The gradients of the weight, unless it is packed, and of any bias."""
        return xla_gradients.projection_gradient(x, grad, like, tiles, gather=gather)
