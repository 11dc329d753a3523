"""The steps around the experts' matmuls: sorting pairs, copying tokens to their rows, and summing those rows again.

Copying and summing are each other's gradients, so no float is ever scatter-added, and results repeat exactly.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from moe_jax.kernels.activation import EXAMPLES, activation_named
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.pairing import Pairing, Tiles, plan_tiles, take
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.timing import Workload, normal, size_class, small_numbers
from moe_jax.kernels.trust import Trial
from moe_jax.quant.packed import Packed, expand
from moe_jax.quant.quantize import as_packed, quantize_rows


class Permute(Kernel):
    """The interface. A row that holds no pair may get anything, and whatever it holds reaches no other row."""

    def sort(self, ids: Int[Array, "tokens k"], num_experts: int, rows: int) -> Tiles:
        """As `plan_tiles`."""
        raise NotImplementedError

    def spread(self, x: Shaped[Array, "tokens d"], pairing: Pairing) -> Shaped[Array, "rows d"]:
        """Copy each token to its rows."""
        raise NotImplementedError

    def spread_fp8(self, x: Packed, pairing: Pairing) -> Packed:
        return as_packed(self.spread(x.words, pairing), self.spread(x.scales, pairing))

    def collect(
        self,
        rows: Float[Array, "rows d"],
        pairing: Pairing,
        weights: Float[Array, "tokens k"] | None = None,
        skip_unrouted: bool = False,
    ) -> Float[Array, "tokens d"]:
        """Each token's weighted sum of its rows, in float32. With `skip_unrouted`, one with none may get anything."""
        raise NotImplementedError

    def collect_gradient(
        self, rows: Array, pairing: Pairing, weights: Array, grad: Float[Array, "tokens d"]
    ) -> tuple[Float[Array, "rows d"], Float[Array, "tokens k"]]:
        """The gradients of `collect`'s rows and weights."""
        raise NotImplementedError

    def activate(self, name: str, gate: Array, up: Array, tiles: Tiles) -> Float[Array, "rows d"]:
        """The activation of this name, computed in float32."""
        raise NotImplementedError

    def activate_gradient(self, name: str, gate: Array, up: Array, tiles: Tiles, grad: Array) -> list[Array]:
        """The gradients of `gate` and `up`."""
        raise NotImplementedError

    def quantize(self, rows: Float[Array, "rows d"], tiles: Tiles) -> Packed:
        """As `quantize_rows`. The result has all the tiles' rows, even if `rows` ends before they do."""
        raise NotImplementedError


class Xla(Permute):
    """Gathers, which visit every row of a buffer, and leave zeros in those that hold no pair."""

    def sort(self, ids: Array, num_experts: int, rows: int) -> Tiles:
        return plan_tiles(ids, num_experts, rows)

    def spread(self, x: Array, pairing: Pairing) -> Array:
        return take(x, pairing.token)

    def collect(
        self, rows: Array, pairing: Pairing, weights: Array | None = None, skip_unrouted: bool = False
    ) -> Array:
        picked = take(rows, pairing.row).astype(jnp.float32)
        if weights is not None:
            picked *= jnp.where(pairing.row >= 0, weights, 0)[:, :, None]
        return picked.sum(1).astype(rows.dtype)

    def collect_gradient(self, rows: Array, pairing: Pairing, weights: Array, grad: Array) -> tuple[Array, Array]:
        grad_weights = (take(rows, pairing.row).astype(jnp.float32) * grad[:, None]).sum(-1)
        grad_rows = self.spread(grad, pairing) * take(weights.ravel(), pairing.pair)[:, None]
        return grad_rows.astype(rows.dtype), jnp.where(pairing.row >= 0, grad_weights, 0)

    def activate(self, name: str, gate: Array, up: Array, tiles: Tiles) -> Array:
        return activation_named(name)(gate.astype(jnp.float32), up.astype(jnp.float32)).astype(gate.dtype)

    def activate_gradient(self, name: str, gate: Array, up: Array, tiles: Tiles, grad: Array) -> list[Array]:
        # Otherwise XLA shares this with the forward pass, and keeps its float32 steps from then until now.
        gate, up, grad = jax.lax.optimization_barrier((gate, up, grad))
        return list(jax.vjp(lambda gate, up: self.activate(name, gate, up, tiles), gate, up)[1](grad))

    def quantize(self, rows: Array, tiles: Tiles) -> Packed:
        return quantize_rows(jnp.pad(rows, [(0, tiles.total_rows - len(rows)), (0, 0)]))


class PermuteSizes(NamedTuple):
    """A rank holds `held` of the `slots`, and receives `tokens` rows of this `width`, with `top_k` choices each."""

    tokens: int
    top_k: int
    held: int
    slots: int
    width: int


def choose(kernels: Kernels, dtype: DTypeLike, case: str = "forward", sizes: PermuteSizes | None = None) -> Permute:
    """For the methods that one of `TRIALS` tries. Given the `sizes` of the experts' step, it is timed on them."""
    return kernels.pick(TRIALS[case], dtype, workload=sizes and workload_for(case, sizes, dtype))


def workload_for(case: str, sizes: PermuteSizes, dtype: DTypeLike) -> Workload:
    """Sorting, copying and summing, with the case's own steps between the last two."""
    tokens, top_k, held, slots, width = sizes._replace(tokens=size_class(sizes.tokens))

    def inputs(seed: Array) -> tuple[Array, Array]:
        ids = jax.lax.top_k(normal(seed, jnp.float32, tokens, slots), top_k)[1]
        return small_numbers(seed, dtype, tokens, width), jnp.where(ids < held, ids, -1)

    def run(kernel: Permute, _: tuple, inputs: tuple[Array, Array]) -> Array:
        (x, ids), shares = inputs, jnp.ones((tokens, top_k), jnp.float32)
        tiles = kernel.sort(ids, held, 16)
        # The barriers stand for the matmuls. Without them, XLA would never write the rows.
        rows = jax.lax.optimization_barrier(kernel.spread(x, tiles.pairing))
        if case == "training":
            rows = jax.lax.optimization_barrier(kernel.collect_gradient(rows, tiles.pairing, shares, x)[0])
        if case == "fp8":
            return take(jax.lax.optimization_barrier(kernel.quantize(rows, tiles)).scales, tiles.pairing.row.max(1))
        return kernel.collect(rows, tiles.pairing, shares)

    return Workload("permute", f"{case}-{width}-top{top_k}-{held}of{slots}", tokens, dtype, None, run, inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def spread(kernel: Permute, x: Shaped[Array, "tokens d"], pairing: Pairing) -> Shaped[Array, "rows d"]:
    return kernel.spread(x, pairing)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def collect(kernel: Permute, rows: Float[Array, "rows d"], pairing: Pairing) -> Float[Array, "tokens d"]:
    return kernel.collect(rows, pairing)


spread.defvjp(
    lambda kernel, x, pairing: (spread(kernel, x, pairing), pairing),
    lambda kernel, pairing, grad: (collect(kernel, grad, pairing), None),
)
collect.defvjp(
    lambda kernel, rows, pairing: (collect(kernel, rows, pairing), pairing),
    lambda kernel, pairing, grad: (spread(kernel, grad, pairing), None),
)


def _trial(case: str, kernel: Permute, dtype: np.dtype) -> list[Array]:
    """Rows are wider than a program takes at once, and some tokens have no expert."""
    rng, (tokens, experts, width) = np.random.default_rng(0), (50, 6, 1100)
    ids = rng.permuted(np.tile(np.arange(-6, experts, dtype=np.int32).clip(-1), (tokens, 1)), axis=1)[:, :3]
    # FP8 holds these exactly, so no two kernels can round one differently.
    x, other = (rng.integers(-7, 8, (2, tokens, width)) * 2).astype(dtype)

    def run(kernel: Permute, x: Array, other: Array, ids: Array, weights: Array) -> list[Array]:
        tiles = kernel.sort(ids, experts, 16)
        pairing = tiles.pairing
        gate, up = kernel.spread(x, pairing), kernel.spread(other, pairing)
        if case == "forward":
            whole = [
                *pairing,
                take(tiles.expert, pairing.row // 16),
                tiles.occupied,
                kernel.collect(gate, pairing, weights),
            ]
            by_row = [gate]
        elif case == "training":
            grad_rows, grad_weights = kernel.collect_gradient(gate, pairing, weights, other)
            whole, by_row = [grad_weights.ravel(), kernel.collect(gate, pairing)], [grad_rows]
            for name in EXAMPLES:
                by_row += kernel.activate(name, gate, up, tiles), *kernel.activate_gradient(name, gate, up, tiles, up)
        else:
            both = kernel.quantize(gate, tiles), kernel.spread_fp8(quantize_rows(x), pairing)
            whole, by_row = [], [expand(rounded, dtype) for rounded in both]
        return whole + [take(rows, pairing.row) for rows in by_row]

    jitted, arrays = jax.jit(run, static_argnums=0), (x, other, ids, rng.random(ids.shape, np.float32))
    return jitted(kernel, *(array[:3] for array in arrays)) + jitted(kernel.with_few_programs(), *arrays)


TRIALS = {case: Trial("permute", case, functools.partial(_trial, case)) for case in ("forward", "training", "fp8")}
