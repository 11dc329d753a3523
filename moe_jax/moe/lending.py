"""The `balanced` exchange, after Moonshot's MoonEP: ranks lend each other experts, so that all multiply as many rows.

Tokens cross the network as they do for an all-to-all. Inside a machine, ranks then share their counts and make one
plan from them. Each fetches the experts that it borrows into a pool, and its rows arrive straight in their tiles. So
its buffers have room for its share of the rows and no more, whatever the routing. All of it runs under `shard_map`.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from moe_jax.kernels import grouped_matmul
from moe_jax.kernels.grouped_matmul import ExpertKernels, LowRank, problem_of
from moe_jax.kernels.grouped_matmul.interface import GroupedProblem
from moe_jax.kernels.grouped_matmul.mlp import combine, expert_rows, unfused_rows
from moe_jax.kernels.pairing import Pairing, Tiles, sort_into_groups
from moe_jax.kernels.permute import spread
from moe_jax.moe import lending_plan
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.exchange import BufferSizes, Exchange, Peers, RoutedTokens, Runs, move, room_for, transfer
from moe_jax.moe.experts import Gated, is_reordered, with_bias_once
from moe_jax.moe.lending_plan import Plan
from moe_jax.moe.runtime import Runtime
from moe_jax.quant.packed import Matrix, Packed, expand

type Weights = tuple[Gated, list[LowRank | None]]  # A stack of experts, and their adapters.


class Lending(NamedTuple):
    """A `balanced` exchange: the all-gathers of `to_machines`, and then lending among a machine's `peers`."""

    to_machines: Exchange
    peers: Peers


def run_balanced(
    lending: Lending, own: Weights, config: MoEConfig, runtime: Runtime, tokens: RoutedTokens
) -> tuple[Float[Array, "tokens hidden"], Int[Array, ""]]:
    """Dispatch, compute and combine. Returns this rank's tokens' outputs, and the number of rows that it multiplied."""
    peers, (experts, adapters), dtype = lending.peers, own, tokens.x.dtype
    held, (x, slots, weights) = len(experts.up.weight), lending.to_machines.dispatch(tokens)[0]
    machine, rank = jnp.divmod(lax.axis_index(peers.axes), peers.size)
    rounded = None if adapters or is_reordered(experts) else runtime.activations
    (gate, up, down), _ = jax.eval_shape(functools.partial(_as_multiplied, dtype=dtype), own)
    details = dtype, rounded, config.expert_bias, config.activation, (up.weight, down.weight)
    problem = problem_of((gate or up).weight, len(slots), slots.shape[1], held * runtime.layout.ep, *details)
    chosen = grouped_matmul.choose(pool_problem(problem, peers.size), runtime.kernels, str(runtime.layout))
    most_rows = chosen.problem.tokens  # That a rank sends, and so that it receives.

    with jax.named_scope("plan_loans"):
        slots -= machine * peers.size * held
        slots = jnp.where((slots >= 0) & (slots < peers.size * held), slots, -1)
        pairing, counts = sort_into_groups(slots, peers.size * held, num_rows=most_rows)
        counts = lax.all_gather(counts, peers.axes, axis_index_groups=peers.groups)
        plan = lending_plan.plan_loans(counts.sum(0).reshape(peers.size, held))
        sent, received = lending_plan.row_runs(plan, counts, rank, chosen.forward.rows)
        tiles = lending_plan.tiles_for(plan.sizes[rank], most_rows, chosen.forward.rows)
        sizes = BufferSizes(most_rows, tiles.total_rows, most_rows)

    with jax.named_scope("dispatch"):
        rows = jax.tree.map(lambda part: move(peers, sizes, spread(peers.kernel, part, pairing), sent, received), x)

    with jax.named_scope("experts"):
        rows = _with_pool(peers, chosen, (with_bias_once(experts, runtime), adapters), rows, tiles, plan)

    with jax.named_scope("return"):
        at_sender = chosen._replace(problem=problem._replace(held=peers.size * held))  # The sizes that it sums for.
        y = combine(at_sender, False, move(peers, sizes.swapped, rows, received, sent), pairing, weights)
    return lending.to_machines.combine(y, None), received.size.sum(dtype=jnp.int32)


def pool_problem(problem: GroupedProblem, peers: int) -> GroupedProblem:
    """A rank's matmuls with its pool, from the `problem` of the tokens that it sends to its peers, and its own stack.

    It has room for as many rows as it sends. Its machine expects an equal part of those, which about as many experts
    share as a rank holds. That sets the `slots`, from which kernels choose the height of their tiles.
    """
    rows = problem.tokens * min(problem.top_k, peers * problem.held)
    return problem._replace(tokens=rows, top_k=1, held=2 * problem.held, slots=problem.slots // peers)


def _multiply(chosen: ExpertKernels, tiles: Tiles, pool: Weights, rows: Array | Packed) -> Array:
    if is_reordered(pool[0]):
        return unfused_rows(chosen, expand(rows, chosen.problem.dtype), tiles, *pool, gather=False)
    rows = rows if chosen.problem.fp8_activations else expand(rows, chosen.problem.dtype)
    return expert_rows(chosen, rows, tiles, *pool, gather=False)


def _as_multiplied(own: Weights, dtype: DTypeLike) -> Weights:
    """The weights, with matrices that are wider than the compute type rounded to it, as a kernel would round them."""

    def rounded(weight: Matrix) -> Matrix:
        return (
            weight.astype(dtype)
            if isinstance(weight, jax.Array) and weight.itemsize > jnp.dtype(dtype).itemsize
            else weight
        )

    experts, adapters = own
    return Gated._make(one and one._replace(weight=rounded(one.weight)) for one in experts), adapters


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_pool(
    peers: Peers, chosen: ExpertKernels, own: Weights, rows: Array | Packed, tiles: Tiles, plan: Plan
) -> Array:
    """The rows' results, from a pool of this rank's `own` weights and those that it borrows.

    The backward pass borrows again and keeps no pool, so every layer's pool can have the same memory.
    """
    return _multiply(chosen, tiles, _borrow(peers, own, plan, chosen.problem.dtype), rows)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Trained:
    """For each array of a rank's weights, whether its gradient is wanted."""

    flags: tuple[bool, ...]


def _with_pool_forward(peers: Peers, chosen: ExpertKernels, *primals: PyTree) -> tuple[Array, tuple]:
    own, rows, tiles, plan = jax.tree.map(lambda primal: primal.value, primals)
    trained = [one.perturbed and jnp.issubdtype(one.value.dtype, jnp.floating) for one in jax.tree.leaves(primals[0])]
    pool, multiply = _borrow(peers, own, plan, chosen.problem.dtype), functools.partial(_multiply, chosen, tiles)
    results, backward = jax.vjp(multiply, pool, rows, saveable_args=(False, True))
    return results, (backward, own, plan, _Trained(tuple(trained)))


def _with_pool_backward(peers: Peers, chosen: ExpertKernels, saved: tuple, grad: Array | SymbolicZero) -> tuple:
    if isinstance(grad, SymbolicZero):
        return None, None, None, None
    backward, own, plan, trained = saved
    plan, grad = lax.optimization_barrier((plan, grad))  # Or XLA would keep the forward pass's pool for this one.
    backward.args_res = [_borrow(peers, own, plan, chosen.problem.dtype), *backward.args_res[1:]]
    of_pool, of_rows = backward(grad)
    stacks, structure = jax.tree.flatten(own)
    of_own = [
        _return_gradient(peers, of_stack, plan, stack.dtype) if is_trained else None
        for stack, of_stack, is_trained in zip(stacks, jax.tree.leaves(of_pool), trained.flags, strict=True)
    ]
    # Without the barrier, XLA leaves every layer's weight gradients to the end, and keeps all their rows until then.
    of_own, of_rows = lax.optimization_barrier((of_own, of_rows))
    return jax.tree.unflatten(structure, of_own), of_rows, None, None


_with_pool.defvjp(_with_pool_forward, _with_pool_backward, symbolic_zeros=True)


@jax.named_scope("borrow")
def _borrow(peers: Peers, own: Weights, plan: Plan, dtype: DTypeLike) -> Weights:
    """Each stack, followed by the lender's. Of those, the experts that this rank does not borrow are garbage."""
    own, plan = lax.optimization_barrier((own, plan))  # No pool is begun before its layer's turn.
    runs = lending_plan.loan_runs(plan, lax.axis_index(peers.axes) % peers.size)

    def fill(stack: Array) -> Array:
        pool = lax.dynamic_update_slice_in_dim(room_for(stack, 2 * len(stack)), stack, 0, 0)
        return _send_experts(peers, stack, pool, runs).reshape(pool.shape)

    return jax.tree.map(fill, _as_multiplied(own, dtype))


@jax.named_scope("return_gradients")
def _return_gradient(peers: Peers, of_pool: Array, plan: Plan, dtype: DTypeLike) -> Array:
    """The gradient of one of this rank's stacks: its own part, plus its borrowers' parts, summed in a fixed order."""
    runs = _, arrived = lending_plan.return_runs(plan, lax.axis_index(peers.axes) % peers.size)
    shape, height = of_pool.shape[1:], math.prod(of_pool.shape[1:-1])
    returned = _send_experts(peers, of_pool, room_for(of_pool, lending_plan.most_loans(peers.size, plan.held)), runs)
    # Each row of an expert's matrix is summed as a token's results are, from one row for each borrower.
    first, is_there = arrived.start.T[:, None] * height, arrived.size.T[:, None] > 0
    rows = jnp.where(is_there, first + jnp.arange(height)[:, None], -1).reshape(-1, peers.size)
    sums = peers.kernel.collect(returned, Pairing(rows, jnp.zeros(len(returned), jnp.int32)))
    return of_pool[: plan.held].astype(dtype) + sums.reshape(plan.held, *shape).astype(dtype)


def _send_experts(peers: Peers, stack: Array, into: Array, runs: tuple[Runs, Runs]) -> Float[Array, "rows width"]:
    """`transfer` for runs of whole experts. They go as rows, since XLA's kernel has few threads for few rows."""
    height, width = math.prod(stack.shape[1:-1]), stack.shape[-1]
    source, target = jax.tree.map(lambda experts: experts * height, runs)
    longest = source.size.shape[1] * height
    return transfer(peers, stack.reshape(-1, width), into.reshape(-1, width), source, target, longest)
