"""Compiling training's attention at the published sizes, for the tests of each generation of GPU."""

import re

import jax
import jax.numpy as jnp

from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.models.mixers.context import Sequences
from tests.absent_gpu import array, assert_no_spills, compile_function

LENGTH = 4096
# Heads, KV heads, the widths of a key and of a value, the window, and whether there are sinks.
QWEN3, GPT_OSS = (32, 4, 128, 128, None, False), (64, 8, 64, 64, 128, True)
DEEPSEEK, GLM_5 = (128, 128, 192, 128, None, False), (64, 64, 256, 256, None, False)


def compile_attention(heads, kv_heads, dim, value_dim, window, sinks, *, gpu="h100", dtype=jnp.bfloat16):
    """As a training step runs it: forward, forward again, and backward."""

    def step(kernels, context, inputs, grad_out):
        def attend(inputs):
            q, k, v, sinks = inputs
            return context.attend(Variant(0.1, window), kernels, Queries(q), Pages(k, v), sinks)

        out, backward = jax.vjp(jax.checkpoint(attend), inputs)
        return out, backward(grad_out)

    context = Sequences(array(LENGTH, dtype=jnp.int32), array(LENGTH, dtype=bool), array(1, LENGTH, dtype=jnp.int32))
    shapes = (heads, dim), (kv_heads, dim), (kv_heads, value_dim), (heads, value_dim)
    q, k, v, grad_out = (array(LENGTH, *shape, dtype=dtype) for shape in shapes)
    inputs = q, k, v, array(heads, dtype=jnp.float32) if sinks else None
    return compile_function(step, context, inputs, grad_out, backend="auto", gpu=gpu)


def assert_runs(program, names):
    """Those kernels and no others, with no spills and no atomic arithmetic."""
    assert {kernel.name for kernel in program.kernels} == names
    assert_no_spills(program)
    assert not [kernel.name for kernel in program.kernels if re.search(r"\s(atom|red|cp\.reduce)\.", kernel.ptx)]
