"""The `load_balancer` option, whose fields are those of TensorRT-LLM's balancer file and a few more."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic

from moe_jax.balance.placement import MAX_SLOTS, Placement, check_row, twins
from moe_jax.balance.statistics import DECAY
from moe_jax.errors import MoEJaxError
from moe_jax.files import as_path, blaming, read_text, read_yaml
from moe_jax.moe.replicas import check_slots
from moe_jax.options import Count, Natural, Options, Real, Whole

logger = logging.getLogger(__name__)

# TensorRT-LLM's format has no field for the number of ranks, so our files give it in a comment.
EP_COMMENT = "# Planned for ep = "


class BalancerConfig(Options):
    """The options of expert-parallel load balancing (EPLB).

    Attributes:
        num_slots: Expert slots in a layer, over all `ep` ranks.
        layer_updates_per_iter: Layers that are replanned after each step, in turn. 0 keeps the first placement.
        initial_global_assignments: For each MoE layer's number in the model, the expert in each slot.
        planned_for_ep: The `ep` that the assignments were planned for. Running on another gives a warning.
        max_moves: The most slots of a layer that one plan changes. By default, 15%.
        max_moves_per_step: The most slots that change after one step, over all layers. By default, one for every two
            ranks, and at least 2, for each of `layer_updates_per_iter`.
        decay: Multiplies the loads after each step.
        planner: Called as `planner(loads, num_slots=, ep=, previous=, max_moves=)`. Its result must be the same on
            every host.
    """

    num_slots: Annotated[Count, pydantic.Field(le=MAX_SLOTS)]
    layer_updates_per_iter: Natural = 0
    initial_global_assignments: dict[Natural, list[Whole]] | None = pydantic.Field(None, repr=False)
    planned_for_ep: Count | None = None
    max_moves: Natural | None = None
    max_moves_per_step: Annotated[Whole, pydantic.Field(ge=2)] | None = None  # A swap takes two.
    decay: Annotated[Real, pydantic.Field(ge=0, le=1)] = DECAY
    planner: Callable[..., Placement] | None = None

    def assignments(self, layer_ids: Sequence[int], num_experts: int, ep: int) -> Placement | None:
        """The first placement, if one is given, checked against a model. Entries past its last layer are for MTP."""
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

    def warn_if_ill_suited(self, assignments: Placement, layer_ids: Sequence[int]) -> None:
        """Warn if the assignments are for another `ep`, or waste slots. That costs balance, and changes no output."""
        ep, faults = assignments.ep, []
        if self.planned_for_ep not in (None, ep):
            faults.append(f"were planned for ep = {self.planned_for_ep}")
        if (wasted := np.argwhere(twins(assignments))).size:
            layer, slot = wasted[0]
            faults.append(
                f"waste {len(wasted)} slot(s): rank {slot * ep // self.num_slots} holds expert "
                f"{assignments.slot_to_expert[layer, slot]} of layer {layer_ids[layer]} twice"
            )
        if faults:
            logger.warning(
                "On ep = %d ranks, initial_global_assignments may balance badly. They %s. "
                "Plan again with `moe-jax balance plan --ep %d`.",
                ep,
                ", and ".join(faults),
                ep,
            )


def read_balancer(value: Any) -> Any:
    """A `BalancerConfig` from the name of a YAML file. Any other value is returned as it is, for pydantic."""
    if not isinstance(value, str | os.PathLike):
        return value
    fields = read_yaml(path := as_path(value))
    # A pipe cannot be read a second time.
    if path.is_file() and (comment := re.search(rf"^{EP_COMMENT}(\d{{1,9}})\b", read_text(path), re.MULTILINE)):
        fields.setdefault("planned_for_ep", int(comment[1]))
    with blaming(value):
        return BalancerConfig(**{str(name): field for name, field in fields.items()})
