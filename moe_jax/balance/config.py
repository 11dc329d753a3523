"""The `load_balancer` option, whose fields are those of TensorRT-LLM's balancer file and a few more."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import pydantic

from moe_jax.balance.limits import MAX_LAYER_ID, MAX_SLOTS
from moe_jax.balance.placement import Placement, check_row
from moe_jax.balance.statistics import DECAY
from moe_jax.errors import MoEJaxError
from moe_jax.files import as_path, read_yaml
from moe_jax.moe.slots import check_slots
from moe_jax.options import Count, Natural, Options, Real, Whole

_LayerId = Annotated[Natural, pydantic.Field(le=MAX_LAYER_ID)]
_Row = Annotated[list[Whole], pydantic.Field(max_length=MAX_SLOTS)]


class BalancerConfig(Options):
    """Attributes:
    num_slots: Expert slots in a layer, over all `ep` ranks.
    layer_updates_per_iter: Layers that are replanned after each step, in turn. 0 keeps the first placement.
    initial_global_assignments: For each MoE layer's number in the model, the expert in each slot.
    max_moves: The most slots of a layer that one update changes. By default, a quarter.
    decay: Multiplies the loads after each step.
    planner: Called as `balance.plan` is. It must give the same result on every host.
    """

    num_slots: Annotated[Count, pydantic.Field(le=MAX_SLOTS)]
    layer_updates_per_iter: Natural = 0
    initial_global_assignments: dict[_LayerId, _Row] | None = pydantic.Field(None, repr=False)
    max_moves: Natural | None = None
    decay: Annotated[Real, pydantic.Field(ge=0, le=1)] = DECAY
    planner: Callable[..., Placement] | None = None

    def assignments(self, layer_ids: Sequence[int], num_experts: int, ep: int) -> Placement | None:
        """The first placement, if one is given, checked against a model. Layers past its last are for drafting."""
        check_slots(self.num_slots, num_experts, ep)
        if not layer_ids:
            raise MoEJaxError("There is nothing to balance: the model is cut off before its first MoE layer.")
        if (given := self.initial_global_assignments) is None:
            return None
        known = f"The model's MoE layers are {layer_ids[0]} to {layer_ids[-1]}."
        for layer in layer_ids:
            if layer not in given:
                raise MoEJaxError(f"initial_global_assignments has no layer {layer}. {known}")
        for layer, row in given.items():
            place = f"Layer {layer} of initial_global_assignments"
            if layer not in layer_ids and layer < layer_ids[-1]:
                raise MoEJaxError(f"{place} is a dense layer. {known}")
            if len(row) != self.num_slots:
                raise MoEJaxError(f"{place} lists {len(row)} slots, but num_slots is {self.num_slots}.")
            check_row(place, row, num_experts)
        return Placement([given[layer] for layer in layer_ids], ep, num_experts)


def read_balancer(value: Any) -> Any:
    """A file's name becomes its options. Anything else is left for pydantic."""
    if not isinstance(value, str | os.PathLike):
        return value
    fields: Mapping[str, Any] = read_yaml(as_path(value))
    try:
        return BalancerConfig(**{str(name): field for name, field in fields.items()})
    except MoEJaxError as error:
        raise MoEJaxError(f"{value}: {error}") from None
