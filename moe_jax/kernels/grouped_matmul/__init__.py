"""Multiply each row by its own expert's weights, doing work only for the rows that exist."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.kernels import tuned
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, GroupedProblem, Projection, Xla
from moe_jax.kernels.grouped_matmul.mlp import ExpertKernels, LowRank, every_expert_mlp, expert_mlp, unfused_mlp
from moe_jax.kernels.grouped_matmul.trial import OPERATION, TRIALS, trial_for
from moe_jax.kernels.grouped_matmul.workload import forward_workload, in_its_class
from moe_jax.kernels.table import kernel_class
from moe_jax.kernels.timing import Workload
from moe_jax.quant.packed import Matrix, Storage

__all__ = ["TRIALS", "GroupedMatmul", "LowRank", "Projection", "Xla", "every_expert_mlp", "expert_mlp", "unfused_mlp"]


def problem_of(
    weight: Matrix,
    tokens: int,
    top_k: int,
    slots: int,
    dtype: DTypeLike,
    activations: str | None = None,
    biased: bool = False,
    activation: str = "silu",
    up_and_down: Sequence[Matrix] = (),
) -> GroupedProblem:
    """`weight` is the gate projection's. The others are taken to be stored like it, unless they are given."""
    gate, up, down = (Storage.of(one)._replace(reordered=False) for one in (weight, *(up_and_down or [weight] * 2)))
    fp8 = gate == up and activations == gate.format == down.format == "fp8"
    held, outputs, inputs = weight.shape
    sizes, others = (tokens, top_k, held, slots, inputs, outputs), None if gate == up == down else (up, down)
    return GroupedProblem(*sizes, jnp.dtype(dtype).name, gate, fp8, biased, activation, up_and_down=others)


def choose(problem: GroupedProblem, kernels: Kernels, layout: str) -> ExpertKernels:
    """The kernel with tuned tiles, if there is one and it may still be used, or else a backend's default."""
    trial, found = trial_for(problem), find_tuned(problem, kernels, layout)
    default = kernels.pick(trial, problem.dtype, problem, workload_for(in_its_class(problem), kernels))
    usable = found and not kernels.fault(found.backend, trial, problem.dtype, problem)
    return ExpertKernels(found if found and usable else default, problem, kernels)


def workload_for(problem: GroupedProblem, kernels: Kernels, routing: str = "random") -> Workload:
    def mlp(kernel: GroupedMatmul, *arguments: Any) -> Array:
        # Hosts trace their candidates in any order, so the steps around the matmuls must be chosen without asking them.
        return expert_mlp(ExpertKernels(kernel, problem, kernels.by_rules_alone()), *arguments)

    return forward_workload(problem, mlp, routing)


def tuning_key(problem: GroupedProblem, kernels: Kernels, layout: str) -> dict[str, Any]:
    """Token counts share a key from one power of two up to the next."""
    bucket = problem._replace(tokens=1 << problem.tokens.bit_length() - 1)
    machine = {"device": kernels.device.device_kind, "choice": kernels.choice, "kernels": str(kernels)}
    return bucket._asdict() | machine | {"layout": layout}


def find_tuned(problem: GroupedProblem, kernels: Kernels, layout: str) -> GroupedMatmul | None:
    found = tuned.find(tuning_key(problem, kernels, layout), kernels.spans_hosts)
    return kernel_class(OPERATION, found["backend"])(**found["settings"], target=kernels.target) if found else None


def store_tuned(problem: GroupedProblem, kernels: Kernels, layout: str, kernel: GroupedMatmul) -> None:
    entry = {"backend": kernel.backend, "settings": kernel.settings}
    tuned.store(tuning_key(problem, kernels, layout), entry, kernels.spans_hosts)
