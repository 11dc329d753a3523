"""A task's place among the hosts, from the variables that Slurm's `srun` sets."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from moe_jax.errors import MoEJaxError

_FIRST_PORT, _PORTS = 61440, 4096  # Above those that Linux hands out by default.
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers a batch script and salloc's shell from here on.


class Task(NamedTuple):
    """This process's place in a Slurm step, as `jax.distributed` needs it."""

    coordinator: str
    num_processes: int
    process_id: int
    gpus: list[int] | None  # Its share of the GPUs that it can see, or None for all of them.


def read_task(environment: Mapping[str, str]) -> Task:
    """This task, from the step's variables and not the job's, since a step may have only some of the job's nodes."""
    step = int(environment.get("SLURM_STEP_ID", 0))
    if "SLURM_STEP_NODELIST" not in environment or step >= _SPECIAL_STEPS:
        found = "this Slurm job has no step" if "SLURM_JOB_ID" in environment else "Slurm's variables are not set"
        raise MoEJaxError(f"--slurm is for a task that srun started, and {found}. Put srun before the command.")
    # Jobs and steps that share a node need ports of their own, and jobs that start together have ids in a row.
    port = _FIRST_PORT + (int(environment["SLURM_JOB_ID"]) + 101 * step) % _PORTS
    count = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environment else "SLURM_NTASKS"
    host = _first_node(environment["SLURM_STEP_NODELIST"])
    return Task(
        coordinator=f"{host}:{environment.get('JAX_COORDINATOR_PORT', port)}",
        num_processes=int(environment[count]),
        process_id=int(environment["SLURM_PROCID"]),
        gpus=_own_gpus(environment),
    )


def _first_node(nodes: str) -> str:
    """The first node of a Slurm node list: `rack1-node07` for `rack[1-2]-node[07,09],spare`."""
    return re.sub(r"\[([0-9]+)[0-9,-]*\]", r"\1", nodes).partition(",")[0]


def _tasks_on_this_node(environment: Mapping[str, str]) -> int:
    """This node's task count. Slurm's `2(x3),1` means two on each of the first three nodes, and one on the fourth."""
    counts = environment.get("SLURM_STEP_TASKS_PER_NODE")
    if counts is None:
        return 1
    by_node = []
    for tasks, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", counts):
        by_node += [int(tasks)] * int(repeats or 1)
    return by_node[int(environment["SLURM_NODEID"])]


def _gpu_binding(environment: Mapping[str, str]) -> str:
    """Slurm's GPU binding, such as `none`, `closest` or `per_task:2`. Asking for GPUs by the task implies one."""
    found = re.search(r"gpu:([^+]*)", environment.get("SLURM_TRES_BIND", ""))
    given = found[1] if found else environment.get("SLURM_GPU_BIND", "")
    by_task = "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get("SLURM_TRES_PER_TASK", "")
    return given.lower().removeprefix("verbose").lstrip(",") or ("per_task" if by_task else "none")


def _own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of the GPUs if all tasks see the whole node, as each would fill every GPU. Otherwise None."""
    gpus, tasks = int(environment.get("SLURM_GPUS_ON_NODE", 0)), _tasks_on_this_node(environment)
    visible = len(environment["CUDA_VISIBLE_DEVICES"].split(",")) if "CUDA_VISIBLE_DEVICES" in environment else gpus
    if tasks <= 1 or not gpus or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    if (binding := _gpu_binding(environment)) == "closest" and visible > 1 and visible * tasks > gpus:
        raise MoEJaxError(
            f"With --gpu-bind=closest, this node's {tasks} tasks share GPUs. Use --gpu-bind=none, or --gpus-per-task."
        )
    if visible < gpus or binding != "none":
        return None
    if gpus % tasks:
        raise MoEJaxError(f"{tasks} tasks cannot share this node's {gpus} GPU(s) evenly. Use --ntasks-per-node=1.")
    first = int(environment["SLURM_LOCALID"]) * gpus // tasks
    return list(range(first, first + gpus // tasks))
