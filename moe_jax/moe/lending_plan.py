"""The plan of a `balanced` exchange: which rank borrows which experts, and where each row then goes.

It is integer arithmetic on one step's counts, with no loop, so every rank of a machine works out the same plan. A row
is a (token, expert) pair. A rank's pool has `2 * held` groups of rows: one for each of its own slots, and then one for
each slot of the rank that it borrows from.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.pairing import Pairing, Tiles
from moe_jax.moe.exchange import Runs


class Plan(NamedTuple):
    """A slot's rows are numbered through all the senders, and each group of a pool takes those from `first` to `end`.

    Attributes:
        lender: The one rank that each rank may borrow from.
    """

    lender: Int[Array, " ranks"]
    first: Int[Array, "ranks groups"]
    end: Int[Array, "ranks groups"]

    @property
    def held(self) -> int:
        return self.first.shape[1] // 2

    @property
    def sizes(self) -> Int[Array, "ranks groups"]:
        return self.end - self.first

    @property
    def slots(self) -> Int[Array, "ranks groups"]:
        """The slot of each group, counted from the machine's first."""
        owners = jnp.stack([jnp.arange(len(self.lender)), self.lender], 1)
        return (owners[:, :, None] * self.held + jnp.arange(self.held)).reshape(self.first.shape)

    @property
    def loans(self) -> Bool[Array, "lenders borrowers held"]:
        is_lender = self.lender == jnp.arange(len(self.lender))[:, None]
        return is_lender[:, :, None] & (self.sizes[:, self.held :] > 0)


def plan_loans(totals: Int[Array, "ranks held"]) -> Plan:
    """The plan that gives every rank an equal share of these rows of each slot, to within one row.

    A lender lines up its slots' rows, fullest slot first so that few experts travel. Its borrowers take stretches from
    the front of that line, and it keeps the rest.
    """
    rank, slot = (jnp.arange(size) for size in totals.shape)
    lender, borrowed = _match_ranks(totals.sum(1))
    lent = jnp.where(lender == rank[:, None], borrowed, 0).sum(1)
    taken_before = jnp.where((lender == lender[:, None]) & (rank < rank[:, None]), borrowed, 0).sum(1)

    others, own = totals[:, None, :], totals[:, :, None]
    is_ahead = (others > own) | (others == own) & (slot < slot[:, None])
    place_in_line = jnp.where(is_ahead, others, 0).sum(2)

    def rows_before(place: Array, owner: Array) -> Array:
        return jnp.clip(place[:, None] - place_in_line[owner], 0, totals[owner])

    first = jnp.concatenate([rows_before(lent, rank), rows_before(taken_before, lender)], 1)
    return Plan(lender, first, jnp.concatenate([totals, rows_before(taken_before + borrowed, lender)], 1))


def _match_ranks(loads: Int[Array, " ranks"]) -> tuple[Int[Array, " ranks"], Int[Array, " ranks"]]:
    """For each rank, one lender and the rows to take from it, such that all end with equal shares.

    This is the sweep that builds an alias table. The surpluses are laid end to end, and so are the shortfalls. A rank
    takes its whole shortfall from the rank in whose surplus it starts. If that overdraws the lender, the lender makes
    up the difference from the next rank that has a surplus.
    """
    each, extra = jnp.divmod(loads.sum(), len(loads))
    excess = loads - each - (jnp.arange(len(loads)) < extra)
    surplus, shortfall = jnp.maximum(excess, 0), jnp.maximum(-excess, 0)
    surplus_ends, shortfall_ends = jnp.cumsum(surplus), jnp.cumsum(shortfall)
    drawn_to = jnp.where(shortfall_ends >= surplus_ends[:, None], shortfall_ends, shortfall_ends[-1]).min(1)
    start = jnp.where(surplus > 0, surplus_ends, shortfall_ends - shortfall)
    lender = (surplus_ends[:-1] <= start[:, None]).sum(1)
    return lender, jnp.where(surplus > 0, drawn_to - surplus_ends, shortfall)


def most_loans(ranks: int, held: int) -> int:
    """The most copies of its experts that a rank can lend. Each further borrower shares at most one with the last."""
    return held + ranks - 2


def _before(sizes: Array, axis: int) -> Array:
    """The sum of the sizes before each one."""
    return jnp.cumsum(sizes, axis) - sizes


def _tile_starts(sizes: Array, height: int) -> Array:
    return _before(-(-sizes // height), -1) * height


def row_runs(plan: Plan, counts: Int[Array, "senders slots"], rank: Array, height: int) -> tuple[Runs, Runs]:
    """The runs that a rank sends and receives. Rows leave sorted by slot, and arrive in tiles of this `height`."""
    slots = plan.slots
    own_first, own_end = _before(counts, 0)[:, slots], jnp.cumsum(counts, 0)[:, slots]  # [senders, receivers, groups]
    first, end = (jnp.clip(row, own_first, own_end) for row in (plan.first, plan.end))
    at_sender = _before(counts, 1)[:, slots] + first - own_first
    at_receiver = _tile_starts(plan.sizes, height) + jnp.clip(own_first, plan.first, plan.end) - plan.first
    size = end - first
    sent = Runs(at_sender[rank], size[rank], at_receiver[rank])
    return sent, Runs(at_receiver[:, rank], size[:, rank], at_sender[:, rank])


def tiles_for(sizes: Int[Array, " groups"], most_rows: int, height: int) -> Tiles:
    """The tiles that a rank's groups arrive in. Each row is its own token, so nothing is left to sort."""
    count = min(most_rows, (most_rows + len(sizes) * (height - 1)) // height)
    starts, tile = _tile_starts(sizes, height), jnp.arange(count)
    group = (starts[1:] <= tile[:, None] * height).sum(1, dtype=jnp.int32)
    row = jnp.arange(count * height, dtype=jnp.int32).reshape(count, height)
    pair = jnp.where(row < (starts + sizes)[group, None], row, -1).ravel()
    return Tiles(Pairing(pair[:, None], pair), group, (-(-sizes // height)).sum(dtype=jnp.int32), height)


def loan_runs(plan: Plan, rank: Array) -> tuple[Runs, Runs]:
    """The runs of experts that a rank lends from its own stack, and borrows into the second half of its pool."""
    loans = plan.loans.astype(jnp.int32)
    own = jnp.broadcast_to(jnp.arange(plan.held), loans.shape[1:])
    return Runs(own, loans[rank], plan.held + own), Runs(plan.held + own, loans[:, rank], own)


def return_runs(plan: Plan, rank: Array) -> tuple[Runs, Runs]:
    """The runs of gradients that a rank returns from its pool, and gets back into a buffer of `most_loans`."""
    loans = plan.loans.astype(jnp.int32)
    place = loans * _before(loans.reshape(len(loans), -1), 1).reshape(loans.shape)
    in_pool = jnp.broadcast_to(plan.held + jnp.arange(plan.held), loans.shape[1:])
    return Runs(in_pool, loans[:, rank], place[:, rank]), Runs(place[rank], loans[rank], in_pool)
