"""The experts' MLP and its gradient, from one backend's matmuls and another's steps around them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels import low_rank, permute
from moe_jax.kernels.activation import activation_named
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, GroupedProblem, Projection
from moe_jax.kernels.grouped_matmul.trial import trial_for
from moe_jax.kernels.grouped_matmul.workload import gradient_workload, in_its_class
from moe_jax.kernels.pairing import Pairing, Tiles
from moe_jax.quant.packed import Packed, expand, without_order

type Projections = Sequence[Any]  # `gate`, `up` and `down`. Each is a `Projection`, but `gate` may be None.
type Adapters = Sequence[Any]  # A `LowRank` for each of those that there is, or else empty.


class ExpertKernels(NamedTuple):
    """A problem's forward matmul, and where to pick the rest. Those are picked, and so checked, only when used."""

    forward: GroupedMatmul
    problem: GroupedProblem
    kernels: Kernels

    def backward(self, tiles: Tiles) -> GroupedMatmul:
        problem = self.problem._replace(gradient_rows=tiles.rows, fp8_activations=False)
        return self.kernels.pick(trial_for(problem), problem.dtype, problem, gradient_workload(in_its_class(problem)))

    def steps(self, case: str = "forward") -> permute.Permute:
        problem = self.problem
        sizes = permute.PermuteSizes(problem.tokens, problem.top_k, problem.held, problem.slots, problem.inputs)
        return permute.choose(self.kernels, problem.dtype, case, sizes)

    def for_adapters(self, adapters: Adapters, tiles: Tiles) -> low_rank.LowRankMatmul:
        return low_rank.choose(self.kernels, self.problem.dtype, adapters[0].a.shape[1], tiles)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """It adds `scale * b @ a` to a matrix, or to each expert's."""

    a: Any  # [..., rank, in]
    b: Any  # [..., out, rank]
    scale: float = dataclasses.field(metadata={"static": True})


def expert_mlp(
    chosen: ExpertKernels,
    x: Float[Array, "tokens hidden"] | Packed,
    ids: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    mlp: Projections,
    adapters: Adapters = (),
    *,
    skip_unrouted: bool = False,
) -> Float[Array, "tokens hidden"]:
    """Each token's weighted sum over its experts of `down(activation(gate(x), up(x)))`. An id of -1 adds nothing.

    Args:
        x: If it is FP8, so are the weights, and so will `down`'s input be. There is then no gradient.
        adapters: They are never merged with the weights, and do not go with FP8 inputs.
        skip_unrouted: Whether a token with no expert here may get garbage, in place of zeros.
    """
    with jax.named_scope("sort"):
        tiles = chosen.steps().sort(ids, len(mlp[1].weight), chosen.forward.rows)
    rows = expert_rows(chosen, x, tiles, mlp, adapters)
    with jax.named_scope("combine"):
        return combine(chosen, skip_unrouted, rows, tiles.pairing, weights)


def expert_rows(
    chosen: ExpertKernels,
    x: Float[Array, "tokens hidden"] | Packed,
    tiles: Tiles,
    mlp: Projections,
    adapters: Adapters = (),
    *,
    gather: bool = True,
) -> Float[Array, "rows hidden"]:
    """The matmuls of `expert_mlp`: for each row of the tiles, its expert's output for its token.

    Without `gather`, `x` already has a row for each row of the tiles.
    """
    (gate, up, down), activation, dtype = mlp, chosen.problem.activation, chosen.problem.dtype
    first = [up] if gate is None else [gate, up]
    if isinstance(x, Packed):
        kernel, steps = chosen.forward, chosen.steps("fp8")
        with jax.named_scope("gate_up"):
            x = steps.spread_fp8(x, tiles.pairing) if gather and not kernel.gathers else x
            fused = None if gate is None else activation
            inner = kernel.matmul_fp8(x, first, tiles, gather=gather and kernel.gathers, activation=fused, dtype=dtype)
            inner = inner if fused else chosen.steps("training").activate(activation, inner, inner, tiles)
        with jax.named_scope("down"):
            rows = kernel.matmul_fp8(steps.quantize(inner, tiles), [down], tiles, gather=False, dtype=dtype)
    else:
        with jax.named_scope("gate_up"):
            own = adapters[2 - len(first) : 2]
            inner = matmul(chosen, x, first, tiles, gather=gather, activation=activation, adapters=own)
        with jax.named_scope("down"):
            rows = matmul(chosen, inner, [down], tiles, adapters=adapters[2:])
    return rows


def unfused_mlp(
    chosen: ExpertKernels,
    x: Float[Array, "tokens hidden"],
    ids: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    mlp: Projections,
    adapters: Adapters,
) -> Float[Array, "tokens hidden"]:
    """`expert_mlp` a projection at a time, for those that want their inputs in another order."""
    tiles = chosen.steps().sort(ids, len(mlp[1].weight), chosen.forward.rows)
    return combine(chosen, False, unfused_rows(chosen, x, tiles, mlp, adapters), tiles.pairing, weights)


def unfused_rows(
    chosen: ExpertKernels,
    x: Float[Array, "tokens hidden"],
    tiles: Tiles,
    mlp: Projections,
    adapters: Adapters = (),
    *,
    gather: bool = True,
) -> Float[Array, "rows hidden"]:
    """The matmuls of `unfused_mlp`, with the arguments of `expert_rows`."""

    def project(rows: Array, i: int) -> Array:
        (weight, order), own = without_order(mlp[i].weight), adapters[i : i + 1]
        if order is not None:
            by_tile = rows.reshape(len(tiles.expert), tiles.rows, -1)
            rows = jnp.take_along_axis(by_tile, order[tiles.expert][:, None], 2, mode="clip").reshape(rows.shape)
            own = [LowRank(jnp.take_along_axis(one.a, order[:, None], 2, mode="clip"), one.b, one.scale) for one in own]
        out = matmul(chosen, rows, [mlp[i]._replace(weight=weight)], tiles, adapters=own)
        return jnp.where((tiles.pairing.pair >= 0)[:, None], out, 0).astype(jnp.float32)

    rows = permute.spread(permute.Xla(), x, tiles.pairing) if gather else x
    up = project(rows, 1)
    inner = activation_named(chosen.problem.activation)(up if mlp[0] is None else project(rows, 0), up).astype(x.dtype)
    return project(inner, 2).astype(x.dtype)


def every_expert_mlp(
    activation: str,
    x: Float[Array, "tokens hidden"],
    ids: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    mlp: Projections,
    adapters: Adapters,
) -> Float[Array, "tokens hidden"]:
    """The same with no sorting: every expert takes every row. It is slow, but JAX can take any derivative of it."""

    def times(rows: Array, matrices: Array) -> Array:
        return einsum("eti,eoi->eto", rows.astype(x.dtype), matrices.astype(x.dtype))

    def project(rows: Array, i: int) -> Array:
        weight, bias = mlp[i]
        out = times(rows, jax.vmap(lambda matrix: expand(matrix, x.dtype))(weight))
        if adapters:
            out += adapters[i].scale * times(times(rows, adapters[i].a), adapters[i].b)
        return out if bias is None else out + bias[:, None].astype(jnp.float32)

    chosen = ids == jnp.arange(len(mlp[1].weight))[:, None, None]  # [experts, tokens, k]
    used = chosen.any(2, keepdims=True)
    rows = jnp.where(used, x, 0)
    up = project(rows, 1)
    out = project(activation_named(activation)(up if mlp[0] is None else project(rows, 0), up), 2)
    shares = jnp.where(chosen, weights, 0).sum(2, keepdims=True)
    return (jnp.where(used, out, 0) * shares).sum(0).astype(x.dtype)


def matmul(
    chosen: ExpertKernels,
    x: Float[Array, "tokens_or_rows in"],
    projections: Sequence[Projection],
    tiles: Tiles,
    *,
    gather: bool = False,
    activation: str | None = None,
    adapters: Adapters = (),
) -> Float[Array, "rows out"]:
    """`GroupedMatmul.matmul`, with a gradient, and with an adapter for each projection or for none.

    An activation that is not gated has one projection.
    """
    return _matmul(chosen, gather, activation, x, tuple(projections), tuple(adapters), tiles)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _matmul(
    chosen: ExpertKernels,
    gather: bool,
    activation: str | None,
    x: Array,
    projections: tuple,
    adapters: tuple,
    tiles: Tiles,
) -> Array:
    if adapters or (activation and (len(projections) == 1 or not chosen.forward.joins(projections))):
        return _forward(chosen, gather, activation, x, projections, adapters, tiles)[0]
    x, gather = _as_read_by(chosen.forward, chosen, x, tiles, gather)
    return chosen.forward.matmul(x, projections, tiles, gather=gather, activation=activation)


def _as_read_by(
    kernel: GroupedMatmul, chosen: ExpertKernels, x: Array, tiles: Tiles, gather: bool
) -> tuple[Array, bool]:
    """`x` and `gather` for a kernel, which may need the tokens copied to their tiles."""
    return (chosen.steps().spread(x, tiles.pairing), False) if gather and not kernel.gathers else (x, gather)


def _forward(
    chosen: ExpertKernels,
    gather: bool,
    activation: str | None,
    x: Array,
    projections: tuple,
    adapters: tuple,
    tiles: Tiles,
) -> tuple[Array, tuple]:
    """The fused kernel stores none of the activation's inputs. Making them apart is cheaper than making them again."""
    rows, gathers = _as_read_by(chosen.forward, chosen, x, tiles, gather)
    parts, narrow = [_matmul(chosen, gathers, None, rows, (one,), (), tiles) for one in projections], []
    if adapters:
        with jax.named_scope("lora"):
            kernel, (a, bs) = chosen.for_adapters(adapters, tiles), _factors(adapters, x.dtype)
            narrow = jnp.split(kernel.matmul(x, a, tiles, gather=gather), len(adapters), 1)
            parts = [kernel.matmul(own, b, tiles, onto=part) for own, b, part in zip(narrow, bs, parts, strict=True)]
    saved = x, projections, adapters, tiles, narrow
    if activation is None:
        return parts[0], (*saved, [])
    return chosen.steps("training").activate(activation, parts[0], parts[-1], tiles), (*saved, parts)


def _factors(adapters: Adapters, dtype: jnp.dtype) -> tuple[Array, list[Array]]:
    """All the adapters' `a` as one factor, so that their input is read once, and each one's `b` times its scale."""
    a = jnp.concatenate([one.a for one in adapters], 1)
    return a.astype(dtype), [(one.scale * one.b).astype(dtype) for one in adapters]


def _backward(
    chosen: ExpertKernels, gather: bool, activation: str | None, saved: tuple, grad: Array
) -> tuple[Array, tuple[Projection, ...], tuple[LowRank, ...], None]:
    x, projections, adapters, tiles, narrow, parts = saved
    kernel, steps = chosen.backward(tiles), chosen.steps("training")
    grads = steps.activate_gradient(activation, parts[0], parts[-1], tiles, grad) if activation else [grad]
    if len(grads) > len(projections):
        grads = [grads[0] + grads[1]]
    grad_rows = kernel.input_gradient(grads, projections, tiles)
    rows, gathers = _as_read_by(kernel, chosen, x, tiles, gather)
    grad_projections = tuple(
        Projection._make(kernel.projection_gradient(rows, part, projection, tiles, gather=gathers))
        for part, projection in zip(grads, projections, strict=True)
    )
    if adapters:
        grad_rows, adapters = _through_adapters(chosen, gather, x, adapters, tiles, narrow, grads, grad_rows)
    return steps.collect(grad_rows, tiles.pairing) if gather else grad_rows, grad_projections, adapters, None


@jax.named_scope("lora")
def _through_adapters(
    chosen: ExpertKernels,
    gather: bool,
    x: Array,
    adapters: Adapters,
    tiles: Tiles,
    narrow: Sequence[Float[Array, "rows rank"]],
    grads: Sequence[Float[Array, "rows out"]],
    grad_rows: Float[Array, "rows in"],
) -> tuple[Array, tuple[LowRank, ...]]:
    """`grad_rows` with the adapters' part added, and their factors' gradients. `narrow` is `x` times each `a`."""
    kernel, (a, bs) = chosen.for_adapters(adapters, tiles), _factors(adapters, x.dtype)
    grad_narrow = jnp.concatenate([kernel.matmul(grad, b.mT, tiles) for grad, b in zip(grads, bs, strict=True)], 1)
    of_a = jnp.split(kernel.factor_gradient(x, grad_narrow, len(a), tiles, gather=gather), len(adapters), 1)
    of_b = [kernel.factor_gradient(own, grad, len(a), tiles) for own, grad in zip(narrow, grads, strict=True)]
    found = tuple(
        LowRank(grad_a.astype(one.a.dtype), (one.scale * grad_b).astype(one.b.dtype), one.scale)
        for one, grad_a, grad_b in zip(adapters, of_a, of_b, strict=True)
    )
    return kernel.matmul(grad_narrow, a.mT, tiles, onto=grad_rows), found


_matmul.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def combine(chosen: ExpertKernels, skip_unrouted: bool, rows: Array, pairing: Pairing, weights: Array) -> Array:
    """`Permute.collect`, with a gradient."""
    return chosen.steps().collect(rows, pairing, weights, skip_unrouted)


def _combine_backward(
    chosen: ExpertKernels, skip_unrouted: bool, saved: tuple[Array, Pairing, Array], grad: Array
) -> tuple:
    grad_rows, grad_weights = chosen.steps("training").collect_gradient(*saved, grad)
    return grad_rows, None, grad_weights


combine.defvjp(lambda *args: (combine(*args), args[2:]), _combine_backward)
