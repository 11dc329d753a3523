"""Joining hosts, and `--slurm` with the variables that srun's manual lists. Nothing but loopback is contacted."""

import os
import socket
import subprocess
import sys

import jax
import pytest

from moe_jax import MoEJaxError
from moe_jax.sharding import hosts
from moe_jax.sharding.slurm import read_task

# What sbatch gives a script for six nodes. It has a task's number, but no step.
BATCH = {
    "SLURM_JOB_ID": "8197",
    "SLURM_JOB_NODELIST": "node[000-004,007]",
    "SLURM_JOB_NUM_NODES": "6",
    "SLURM_NTASKS": "6",
    "SLURM_TASKS_PER_NODE": "1(x6)",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}


def step(**changes):
    """The fourth task of a step on five of those nodes."""
    values = {"STEP_ID": 0, "STEP_NODELIST": "node[001-004,007]", "STEP_NUM_NODES": 5, "STEP_NUM_TASKS": 5}
    values |= {"STEP_TASKS_PER_NODE": "1(x5)", "PROCID": 3, "NODEID": 3, "GPUS_ON_NODE": 8} | changes
    return BATCH | {f"SLURM_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("node[001-004,007]", "node001"),
        ("node[007,010-013]", "node007"),
        ("gpu-a,gpu-b[1-4]", "gpu-a"),
        ("gpu[9],cpu[1-4]", "gpu9"),
        ("rack[2-3]-node[08-11]", "rack2-node08"),
        ("n[1-5].cluster", "n1.cluster"),
    ],
)
def test_the_coordinator_is_the_steps_first_node(nodes, first):
    assert read_task(step(STEP_NODELIST=nodes)) == (f"{first}:61445", 5, 3, None)


def test_steps_and_jobs_that_may_share_a_node_have_ports_of_their_own():
    tasks = [read_task(step(JOB_ID=8197 + job, STEP_ID=number)) for job in range(4) for number in range(4)]
    assert len({task.coordinator for task in tasks}) == 16
    assert read_task(step() | {"JAX_COORDINATOR_PORT": "9000"}).coordinator == "node001:9000"


@pytest.mark.parametrize(
    ("changes", "visible", "gpus"),
    [
        ({"NODEID": 2, "LOCALID": 1}, "0,1,2,3,4,5,6,7", [4, 5, 6, 7]),
        ({"NODEID": 3, "LOCALID": 2}, "0,1,2,3,4,5,6,7", [4, 5]),
        ({"NODEID": 4}, "0,1,2,3,4,5,6,7", None),
        ({"NODEID": 0, "LOCALID": 1}, "4,5,6,7", None),
        ({"NODEID": 0, "LOCALID": 1, "GPUS_PER_TASK": 4, "GPUS_ON_NODE": 4}, "0,1,2,3", None),
        ({"NODEID": 0, "LOCALID": 1, "GPU_BIND": "verbose,none"}, "0,1,2,3,4,5,6,7", [4, 5, 6, 7]),
        (
            {"NODEID": 0, "GPUS_PER_TASK": 4, "TRES_BIND": "gres/gpu:none+gres/nic:closest"},
            "0,1,2,3,4,5,6,7",
            [0, 1, 2, 3],
        ),
        ({"NODEID": 0, "TRES_BIND": "gres/gpu:per_task:4", "GPUS_ON_NODE": 4}, "0,1,2,3", None),
        ({"NODEID": 0, "GPU_BIND": "closest"}, "0,1,2,3", None),
    ],
)
def test_tasks_on_one_node_divide_its_gpus_unless_slurm_has(changes, visible, gpus):
    environment = step(STEP_TASKS_PER_NODE="2(x3),4,1", STEP_NUM_TASKS=11, **changes)
    assert read_task(environment | {"CUDA_VISIBLE_DEVICES": visible}).gpus == gpus


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({}, "Slurm's variables are not set"),
        (BATCH, "has no step. Put srun before"),
        (step(STEP_ID=4294967290), "has no step"),
        (step(STEP_TASKS_PER_NODE="3(x5)"), "3 tasks cannot share this node's 8 GPU"),
        (
            step(STEP_TASKS_PER_NODE="4(x5)", GPU_BIND="closest") | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"},
            "4 tasks share GPUs",
        ),
    ],
)
def test_variables_that_name_no_task_are_refused(environment, message):
    with pytest.raises(MoEJaxError, match=message):
        read_task(environment)


@pytest.fixture
def started(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **options: calls.append((*args, options)))
    monkeypatch.setattr(jax.config, "update", lambda *args: None)
    monkeypatch.setattr(hosts, "_bind_cpu_collectives", lambda host: None)
    return calls


def test_flags_override_slurm_and_jax_detects_nothing(started, monkeypatch):
    monkeypatch.setattr(os, "environ", step(STEP_TASKS_PER_NODE="2(x5)", STEP_NUM_TASKS=10, PROCID=7, LOCALID=1))
    assert hosts.join("127.0.0.1:9000", None, None, "127.0.0.1", slurm=True) == 10
    ((*place, options),) = started
    assert place == ["127.0.0.1:9000", 10, 7]
    assert (options["local_device_ids"], options["cluster_detection_method"]) == ([4, 5, 6, 7], "deactivate")


def test_a_coordinators_port_that_is_taken_is_named(started):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(MoEJaxError, match=f"Port {port} on 127.0.0.1 is taken.*--coordinator"):
            hosts.join(f"127.0.0.1:{port}", 2, 0, "127.0.0.1", slurm=False)
        assert not started
        hosts.join(f"127.0.0.1:{port}", 2, 1, "127.0.0.1", slurm=False)  # To the others, that is the coordinator.


ONE_HOST = """
import sys
import jax
from moe_jax.sharding import hosts

hosts.join(sys.argv[1], 1, 0, "127.0.0.1", slurm=False)
assert jax.devices("cpu")
sender, receiver = hosts.Channel(), hosts.Channel()
vars(receiver).update(vars(sender))  # As another host's would be.
for message in range(100):
    sender.send(message)
    assert receiver.receive() == message
"""


@pytest.mark.slow
def test_jaxs_private_runtime_still_binds_gloo_and_carries_messages():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    result = subprocess.run([sys.executable, "-c", ONE_HOST, address], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
