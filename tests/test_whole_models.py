"""Whole models in bfloat16 through Ampere's and Hopper's kernels, beside `xla`. With no GPU they are interpreted."""

import jax
import pytest

from moe_jax.gpu_check import models
from moe_jax.kernels.backend import Kernels
from moe_jax.models.mixers import gqa
from tests import faults
from tests.helpers import MOSAIC, ON_GPU, TRITON, extra

pytestmark = pytest.mark.slow

AMPERE = dict.fromkeys(["router", "permute", "grouped_matmul", "cache_write", "paged_attention"], frozenset(["triton"]))
AMPERE |= {"add_norm": {"xla"}, "flash_attention": {"triton"}}
HOPPER = AMPERE | dict.fromkeys(["grouped_matmul", "paged_attention", "add_norm", "linear"], frozenset(["mosaic"]))
HOPPER |= {"flash_attention": {"tokamax" if ON_GPU else "triton", "mosaic"}}  # tokamax has no interpreter.
USUAL = [("grouped", MOSAIC), ("latent", MOSAIC), ("latent", TRITON), ("linear", TRITON)]


@pytest.fixture
def picks(monkeypatch):
    """Each operation's backends, in the models that are not the reference."""
    found = {}

    def pick(kernels, trial, *rest, original=Kernels.pick, **more):
        kernel = original(kernels, trial, *rest, **more)
        if kernels.choice != "xla":
            found.setdefault(trial.operation, set()).add(kernel.backend)
        return kernel

    jax.clear_caches()  # A layer that an earlier test traced would pick nothing.
    monkeypatch.setattr(Kernels, "pick", pick)
    return found


@pytest.mark.parametrize(
    ("name", "choice"),
    [
        (name, choice) if ON_GPU or (name, choice) in USUAL else extra(name, choice)
        for name in ("grouped", "latent", "linear", "windowed")
        for choice in (TRITON, "auto" if ON_GPU else MOSAIC)
    ],
)
def test_prefill_decode_and_the_gradient_match_the_reference(name, choice, picks, monkeypatch):
    if name != "linear":  # That model's GQA layer stays in the paged kernel, as any does in so small a step.
        monkeypatch.setattr(gqa, "LEAST_FOR_FLASH", 1)
    faults_found = [(one["stage"], one["fault"]) for one in models.compare_small(name, choice)]
    assert faults_found == [("prefill", None), ("decode", None), ("gradient", None)]
    on_hopper = Kernels(choice, jax.devices()[0]).backend == "mosaic"
    if on_hopper or choice == TRITON:
        wanted = (HOPPER if on_hopper else AMPERE) | ({"gated_delta": {"triton"}} if name == "linear" else {})
        assert {operation: picks[operation] & backends for operation, backends in wanted.items()} == wanted


@pytest.mark.skipif(ON_GPU, reason="There the first-use check would find the fault, and leave its kernel out.")
@pytest.mark.parametrize(
    ("plant", "choice", "fault"),
    [
        (faults.shrink_one_sequence, "xla,interpret,paged_attention=triton", "prefill: token 20 is off"),
        (faults.spoil_the_second_turn, "xla,interpret,grouped_matmul=mosaic", "prefill: token"),
        (faults.shift_the_lse, "xla,interpret,flash_attention=triton", "gradient: layers.0.attention"),
    ],
)
def test_a_planted_fault_is_caught(plant, choice, fault, monkeypatch):
    plant(monkeypatch)
    print(found := next(filter(None, (one["fault"] for one in models.compare_small("grouped", choice)))))
    assert found.startswith(fault)
