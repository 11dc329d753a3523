"""`Placement`: the expert in every slot of every layer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from moe_jax.errors import MoEJaxError, check_at_most, check_count
from moe_jax.kernels.router import MAX_EXPERTS
from moe_jax.moe.replicas import check_slots

MAX_RANKS = 1024
MAX_SLOTS = 4096


class Placement:
    """The expert in each slot of each layer. Every expert has a slot, and rank `r` owns the `r`th run of slots.

    Attributes:
        slot_to_expert: Read-only integers, `[layers, slots]`, with -1 for an empty slot.
        num_experts: By default, one more than the largest id.
    """

    def __init__(self, slot_to_expert: ArrayLike, ep: int, num_experts: int | None = None) -> None:
        table = _as_layers("slot_to_expert", slot_to_expert, "slots")
        if not np.issubdtype(table.dtype, np.integer):
            raise MoEJaxError(f"slot_to_expert must hold integers, not {table.dtype}.")
        self.ep, self.num_experts = ep, int(table.max()) + 1 if num_experts is None else num_experts
        check_sizes(self.num_experts, table.shape[1], ep)
        for layer, row in enumerate(table):
            check_row(f"Layer {layer} of the placement", row.tolist(), self.num_experts)
        self.slot_to_expert = table.astype(np.int32)
        self.slot_to_expert.flags.writeable = False

    @property
    def num_layers(self) -> int:
        return len(self.slot_to_expert)

    @property
    def num_slots(self) -> int:
        return self.slot_to_expert.shape[1]

    def __getitem__(self, layers: int | slice | Sequence[int] | np.ndarray) -> "Placement":
        """The placement of some of the layers."""
        return Placement(self.slot_to_expert[layers], self.ep, self.num_experts)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Placement):
            return False
        return self.ep == other.ep and np.array_equal(self.slot_to_expert, other.slot_to_expert)

    def __repr__(self) -> str:
        return (
            f"Placement({self.num_layers} layers, {self.num_experts} experts in {self.num_slots} slots, ep={self.ep})"
        )

    def require(self, whose: str, **sizes: int) -> None:
        for name, size in sizes.items():
            if getattr(self, name) != size:
                raise MoEJaxError(f"The placement has {name} = {getattr(self, name)}, but {whose} {name} = {size}.")


def twins(placement: Placement) -> np.ndarray:
    """`[layers, slots]`: whether an earlier slot of the same rank holds the same expert."""
    table = placement.slot_to_expert
    by_rank = table.reshape(len(table), placement.ep, -1)
    repeated = np.tril(by_rank[..., :, None] == by_rank[..., None, :], -1).any(-1)
    return repeated.reshape(table.shape) & (table >= 0)


def check_sizes(num_experts: int, num_slots: int, ep: int) -> None:
    check_count("ep", ep)
    check_at_most("num_experts", num_experts, MAX_EXPERTS)
    check_slots(num_slots, num_experts, ep)


def check_row(place: str, row: Sequence[int], num_experts: int) -> None:
    for slot, expert in enumerate(row):
        if not -1 <= expert < num_experts:
            raise MoEJaxError(f"{place} has expert {expert} in slot {slot}, but ids are from 0 to {num_experts - 1}.")
    if missing := sorted(set(range(num_experts)).difference(row)):
        raise MoEJaxError(f"{place} has no slot for expert {missing[0]}. Each of the {num_experts} needs at least one.")


def as_placement(value: object) -> Placement:
    if not isinstance(value, Placement):
        raise MoEJaxError(f"Expected a moe_jax.balance.Placement, not a {type(value).__name__}.")
    return value


def _as_layers(name: str, value: ArrayLike, columns: str) -> np.ndarray:
    """`[layers, columns]`, from that or from one layer's row."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise MoEJaxError(f"{name} must be a rectangular array, [layers, {columns}].") from None
    if array.ndim not in (1, 2) or not array.size or not np.can_cast(array.dtype, np.float64):
        raise MoEJaxError(f"{name} must be numbers of shape [layers, {columns}], not {array.dtype}{list(array.shape)}.")
    return np.atleast_2d(array)


def as_loads(name: str, value: ArrayLike) -> np.ndarray:
    loads = _as_layers(name, value, "experts").astype(np.float64)
    if (faults := np.argwhere(~(np.isfinite(loads) & (loads >= 0)))).size:
        layer, expert = faults[0]
        raise MoEJaxError(
            f"{name} has {loads[layer, expert]} for expert {expert} of layer {layer}. Each must be finite and >= 0."
        )
    return loads
