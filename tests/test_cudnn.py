"""All that is around the call of cuDNN's attention. The call itself needs a GPU, so XLA's takes its place."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from moe_jax import MoEJaxError
from moe_jax.kernels import table, trust
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.flash_attention import TRIALS, flash_attention
from moe_jax.kernels.flash_attention.cudnn import Cudnn
from tests.helpers import extra, kernels
from tests.kernel_checks import check_flash_attention

CHOICE = "interpret,flash_attention=cudnn"


@pytest.fixture
def calls(monkeypatch):
    """Those of JAX's attention, with the backend allowed on any device."""
    monkeypatch.setitem(table.BACKENDS, "cudnn", table.BACKENDS["cudnn"]._replace(obstacle=lambda _: None, imitates=8))
    monkeypatch.setattr(jax.nn, "dot_product_attention", spy := mock.Mock(wraps=jax.nn.dot_product_attention))
    return spy


@pytest.fixture
def stand_in(calls, monkeypatch):
    monkeypatch.setattr(Cudnn, "implementation", "xla")
    return calls


def loss(chosen, q, k, v, sinks=None):
    segments = jnp.zeros(q.shape[:2], jnp.int32)
    return flash_attention(q, k, v, segments, segments == 0, sinks, scale=0.1, kernels=chosen).sum()


@pytest.mark.parametrize("options", [{"window": 37}, extra({"contiguous": True})])
def test_documents_padding_and_windows_match_numpy(stand_in, options):
    check_flash_attention(kernels(CHOICE), 75, (4, 2, 16, 16), dtype="bfloat16", **options)
    assert stand_in.call_count == 1  # The backward pass does not run the forward one again.


@pytest.mark.slow
def test_it_passes_its_trial(stand_in):
    assert trust.compare(TRIALS["grouped-backward"], Cudnn(target=kernels("auto").target)) is None


@pytest.mark.parametrize(
    ("changes", "used"),
    [
        ({}, True),
        ({"batch": 3}, False),
        ({"sinks": jnp.zeros(2)}, False),
        ({"dtype": jnp.float32}, False),
        ({"value_dim": 32}, False),
        ({"gradient": False}, False),
    ],
)
def test_what_it_cannot_do_is_left_to_its_base(stand_in, changes, used):
    def trace(batch=2, sinks=None, dtype=jnp.bfloat16, value_dim=64, gradient=True):
        q, v = (jax.ShapeDtypeStruct((batch, 8192, 2, dim), dtype) for dim in (64, value_dim))
        run = functools.partial(loss, kernels(CHOICE))
        jax.eval_shape(jax.grad(run) if gradient else run, q, q, v, sinks)

    trace(**changes)
    assert stand_in.called == used


@pytest.mark.h100
def test_a_layer_lowers_to_cudnns_two_calls_and_a_mask_without_heads(calls, monkeypatch):
    """Compiling it needs a GPU, which is why the backend is otherwise refused for absent ones."""
    from tests.absent_gpu import on_h100s

    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    mesh = on_h100s("dep2").mesh
    chosen, rows = Kernels("auto,flash_attention=cudnn", mesh.devices.flat[0]), jax.P(mesh.axis_names)
    gradient = jax.grad(jax.checkpoint(functools.partial(loss, chosen)), (0, 1, 2))
    q, k = (
        jax.ShapeDtypeStruct((2, 4096, heads, 128), jnp.bfloat16, sharding=jax.NamedSharding(mesh, rows))
        for heads in (32, 4)
    )
    on_ranks = jax.shard_map(gradient, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    text = jax.jit(on_ranks).lower(q, k, k).as_text()
    assert re.findall(r"custom_call @__cudnn\$fmha(\w+)", text) == ["ScaleBiasSoftmax", "ScaleBiasSoftmaxBackward"]
    assert "1x1x4096x4096xbf16" in text
    assert "32x4096x4096" not in text


def test_it_is_in_no_chain_and_is_refused_on_a_cpu():
    assert "cudnn" not in {backend.base for backend in table.BACKENDS.values()}
    with pytest.raises(MoEJaxError, match="need an NVIDIA GPU"):
        Kernels("auto,flash_attention=cudnn", jax.devices("cpu")[0])
