"""All that we pass to tokamax's kernels, through its XLA implementations, which take the same arguments."""

import functools
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels import table
from moe_jax.kernels.grouped_matmul import ExpertKernels, Projection, mlp, problem_of
from moe_jax.kernels.pairing import plan_tiles, take
from tests.helpers import assert_close, extra, kernels
from tests.kernel_checks import check_flash_attention, matmul_example, matmul_reference

pytestmark = pytest.mark.h100  # Only those environments have tokamax.


def gradients_from_residuals(residuals, out, grad_out, q, k, v, *, mask, logits_scale, **_):
    """What its backward kernels compute. Its XLA backward pass takes the softmax afresh, so it cannot see a sink."""
    (peak, total), group = residuals, q.shape[2] // k.shape[2]

    def scores_of(q, k):
        return jnp.einsum("bqhd,bkhd->bhqk", q, k.repeat(group, 2)) * logits_scale

    scores, to_q_and_k = jax.vjp(scores_of, q, k)
    visible = mask.as_array(q.shape[1], k.shape[1])
    weights = jnp.where(visible, jnp.exp(scores - peak[..., None]) / total[..., None], 0)
    mix = jax.vjp(lambda weights, v: jnp.einsum("bhqk,bkhd->bqhd", weights, v.repeat(group, 2)), weights, v)[1]
    grad_weights, grad_v = mix(grad_out)
    grad_q, grad_k = to_q_and_k(weights * (grad_weights - jnp.einsum("bqhd,bqhd->bhq", out, grad_out)[..., None]))
    return {"q": grad_q, "k": grad_k, "v": grad_v}


@pytest.mark.parametrize(
    ("length", "sizes", "options"),
    [
        (60, (4, 2, 24, 16), {"window": 17, "sinks": True}),
        extra(60, (4, 2, 24, 16), {"window": 17}),
        extra(128, (4, 2, 64, 64), {"contiguous": True, "dtype": "bfloat16"}),
        extra(150, (2, 2, 192, 128), {"contiguous": True, "window": 40, "sinks": True}),
    ],
)
def test_attention_gets_the_right_masks_scale_and_residuals(length, sizes, options):
    from tokamax._src.ops.attention import base

    kernel = functools.partial(table.kernel_class("flash_attention", "tokamax"), target=kernels("auto").target)
    backward = gradients_from_residuals if options.get("sinks") else base.DotProductAttentionVjp()
    passes = kernel(base.DotProductAttention()), kernel(backward)
    chosen = types.SimpleNamespace(pick=lambda trial, dtype, problem, workload: passes[problem.backward])
    check_flash_attention(chosen, length, sizes, **options)


@pytest.mark.parametrize(("activation", "rows"), [("silu", 16), extra(None, 128)])
def test_ragged_dot_gets_each_experts_tiles_as_a_group(activation, rows, monkeypatch):
    def on_a_cpu(x, weights, group_sizes, dtype, config):
        y = jax.lax.ragged_dot(x, weights, group_sizes, preferred_element_type=jnp.float32).astype(dtype)
        return jnp.where(jnp.arange(len(x))[:, None] < group_sizes.sum(), y, jnp.nan)  # It writes no other rows.

    monkeypatch.setattr("moe_jax.kernels.tokamax_internals.ragged_dot_on_blackwell", on_a_cpu)
    values, ids = matmul_example(70, 128, 64, jnp.bfloat16)
    values |= {name: np.zeros_like(values[name]) for name in ("b0", "b1")}
    tiles, kernel = plan_tiles(jnp.asarray(ids), 4, rows), table.kernel_class("grouped_matmul", "tokamax")(rows)
    projections = [Projection(values[f"w{i}"]) for i in range(2 if activation else 1)]
    chosen = ExpertKernels(kernel, problem_of(values["w0"], 70, 2, 4, jnp.bfloat16), kernels("xla"))
    matmul = jax.jit(lambda *args: mlp.matmul(chosen, *args, gather=True, activation=activation))
    out = take(matmul(values["x"], projections, tiles), tiles.pairing.row)
    assert_close(out, matmul_reference(jax.tree.map(np.float64, values), ids, activation), 1e-2)


@pytest.mark.matrix
def test_importing_the_package_does_not_import_it_and_it_leaves_the_command_line_alone():
    code = """
import sys, jax, moe_jax, moe_jax.train
assert "tokamax" not in sys.modules
import tokamax
tokamax.config.cross_compile.value
"""
    subprocess.run([sys.executable, "-c", code, "-v", "-x"], check=True)  # absl's own `-v` would want a number.
