import copy
import subprocess
import sys

import jax
import numpy as np
import pytest

import moe_jax
from moe_jax import Layout, MoEJaxError
from moe_jax.sharding import Partition, partition
from moe_jax.sharding.layout import as_layout


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("single", Layout()),
        ("dep8", Layout(ep=8)),
        ("tep8", Layout(ep=8, attention_dp=False)),
        ("dtp8", Layout(tp=8)),
        ("ttp8", Layout(tp=8, attention_dp=False)),
        ("dtp2ep4", Layout(ep=4, tp=2)),
        ("ttp2ep4", Layout(ep=4, tp=2, attention_dp=False)),
        ("dp4", Layout(dp=4)),
        ("dp2-fsdp3-tep2", Layout(dp=2, fsdp=3, ep=2, attention_dp=False)),
    ],
)
def test_names_and_layouts_convert_both_ways(name, layout):
    assert Layout.parse(name) == Layout.parse(f" {name.upper()} ") == layout
    assert str(layout) == name


@pytest.mark.parametrize("name", ["", "dep", "ep8", "tp8", "d", "dep8x", "dep-8", "dep2tp2", "dep2-dp2", "dp2-"])
def test_an_unknown_name_is_refused_with_examples(name):
    with pytest.raises(MoEJaxError, match=f"Unknown layout '{name}'.*dep8"):
        Layout.parse(name)


@pytest.mark.parametrize("size", [0, -1, 2.0, True, "2"])
def test_sizes_must_be_positive_whole_numbers(size):
    with pytest.raises(MoEJaxError, match="ep must be a whole number of at least 1"):
        Layout(ep=size)


def test_one_device_makes_no_mesh_and_several_make_an_auto_one():
    assert Layout().mesh is None
    mesh = Layout(dp=2, ep=4).mesh
    assert dict(mesh.shape) == {"dp": 2, "fsdp": 1, "ep": 4, "tp": 1}
    assert not mesh.explicit_axes


@pytest.mark.parametrize(
    ("fields", "experts", "senders"),
    [
        ({"ep": 16}, 16, 16),
        ({"ep": 16, "ranks_per_machine": 8}, 8, 8),
        ({"ep": 4, "ranks_per_machine": 8}, 4, 4),
        ({"ep": 12, "ranks_per_machine": 8}, 4, 4),
        ({"ep": 8, "tp": 2, "ranks_per_machine": 8}, 4, 8),
        ({"ep": 2, "tp": 16, "ranks_per_machine": 8}, 1, 8),
        ({"dp": 4, "ep": 6, "ranks_per_machine": 8}, 2, 2),
        ({"ep": 144, "ranks_per_machine": 72}, 72, 72),  # More devices than there are.
    ],
)
def test_ranks_that_share_a_machine(fields, experts, senders):
    partition = Partition(as_layout(fields))
    assert (partition.ranks_per_machine("experts"), partition.ranks_per_machine("senders")) == (experts, senders)


@pytest.mark.parametrize(("ep", "wanted"), [("a", 1), ("b", 4), (("a", "b"), 4), (("b", "a"), 1)])
def test_machines_are_read_from_the_devices_of_a_callers_mesh(ep, wanted, monkeypatch):
    monkeypatch.setattr(partition, "machine_of", lambda device: device.id // 4)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[40:48], (2, 4)), ("a", "b"))
    assert Partition(Layout.from_mesh(mesh, ep=ep)).ranks_per_machine("experts") == wanted


@pytest.mark.parametrize("size", [0, 2.0, "8"])
def test_ranks_per_machine_must_be_a_positive_whole_number(size):
    with pytest.raises(MoEJaxError, match="ranks_per_machine must be a whole number of at least 1"):
        Layout(ep=8, ranks_per_machine=size)


def test_too_few_devices_points_to_simulation():
    with pytest.raises(MoEJaxError, match=r"dep128 needs 128 devices, but JAX has 64.*simulate_devices\(128\)"):
        _ = Layout(ep=128).mesh


def test_simulating_more_devices_after_jax_has_started_says_to_restart():
    jax.devices()
    moe_jax.simulate_devices(8)
    with pytest.raises(MoEJaxError, match="restart the kernel"):
        moe_jax.simulate_devices(65)


def test_from_mesh_takes_sizes_from_the_callers_axes():
    mesh = jax.make_mesh((2, 2, 4), ("data", "node", "gpu"))
    layout = Layout.from_mesh(mesh, fsdp="data", ep=("node", "gpu"))
    assert (layout.dp, layout.fsdp, layout.ep, layout.tp, layout.mesh) == (1, 2, 8, 1, mesh)
    assert copy.deepcopy(layout) == layout
    with pytest.raises(MoEJaxError, match="no axis 'gpus'. Did you mean 'gpu'"):
        Layout.from_mesh(mesh, ep="gpus")
    with pytest.raises(MoEJaxError, match="'gpu' is given two roles"):
        Layout.from_mesh(mesh, ep="gpu", tp="gpu")


def test_importing_the_package_changes_nothing():
    script = """
import os, sys, jax, flax.nnx
from jax._src import xla_bridge
before = dict(os.environ), dict(jax.config.values)
import moe_jax
assert (dict(os.environ), dict(jax.config.values)) == before
assert not xla_bridge.backends_are_initialized()
assert not {"torch", "transformers", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
