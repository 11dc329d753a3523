"""The residual sum and its norm: the kernel in Mosaic's interpreter, its gradient, and what the H100 would run."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.checkpoint.reading.source import open_source
from moe_jax.kernels import native
from moe_jax.kernels.add_norm import Xla, through_kernel
from moe_jax.kernels.add_norm.mosaic import Mosaic
from moe_jax.kernels.add_norm.native import Native
from moe_jax.sharding import Layout, Partition
from moe_jax.sizing.compiled import costs_on, largest_steps, lower_for, parse, shape_bytes
from moe_jax.sizing.gpus import GPUS
from moe_jax.sizing.report import plan_deployment
from tests import oracle
from tests.absent_gpu import array, assert_no_spills, compile_for, compile_function, on_h100s
from tests.helpers import assert_close, extra, kernel_of

SETTINGS = {"scale": 0.22, "eps": 0.5}


def example(tokens, hidden):
    rng = np.random.default_rng(0)
    stream, update = rng.normal(size=(2, tokens, hidden)) * np.arange(1, tokens + 1)[:, None]
    return {"stream": stream, "update": update, "weight": rng.normal(size=hidden)}


def in_numpy(stream, update, weight):
    total = stream + 0.22 * update
    return total, total / np.sqrt((total**2).mean(1, keepdims=True) + 0.5) * weight


@pytest.mark.parametrize(("hidden", "dtype"), [(2880, "float16"), extra(2048, "bfloat16"), extra(1032, "bfloat16")])
def test_the_mosaic_kernel_is_right_and_has_no_race(hidden, dtype):
    values = [jnp.asarray(x, dtype) for x in example(3, hidden).values()]
    outputs = kernel_of("add_norm", "mosaic").apply(*values, **SETTINGS)
    for found, wanted in zip(outputs, in_numpy(*map(np.float64, values)), strict=True):
        assert_close(found, wanted, 1.5 * jnp.finfo(dtype).eps)


@pytest.mark.parametrize("kernel", Native().variants(), ids=native.paths())
@pytest.mark.parametrize(("hidden", "dtype"), [(1024, "bfloat16"), (45, "bfloat16"), (83, "float32")])
def test_the_native_kernel_is_right(kernel, hidden, dtype):
    values = [jnp.asarray(x, dtype) for x in example(3, hidden).values()]
    for found, wanted in zip(kernel.apply(*values, **SETTINGS), in_numpy(*map(np.float64, values)), strict=True):
        assert_close(found, wanted, 2 * jnp.finfo(dtype).eps)


@pytest.mark.parametrize("layout", ["dp2-tep2", extra("single")])
def test_a_kernels_gradient_is_that_of_the_formula(layout):
    values, partition = example(4, 16), Partition(Layout.parse(layout))

    def loss(apply, values):
        total, normed = apply(values["stream"], values["update"], values["weight"])
        return (total**3).sum() / 100 + (normed**3).sum()

    apply = functools.partial(through_kernel, Xla(), partition, *SETTINGS.values())
    gradients = jax.jit(jax.grad(functools.partial(loss, apply)))(jax.tree.map(np.float32, values))
    oracle.check_gradients(functools.partial(loss, in_numpy), values, gradients)


@pytest.mark.h100
@pytest.mark.parametrize(
    ("hidden", "stored"), [(2880, "bfloat16"), extra(7168, "bfloat16"), extra(8192, "float32"), extra(1024, "bfloat16")]
)
def test_the_mosaic_kernel_compiles(hidden, stored):
    rows, weight = array(64, hidden), array(hidden, dtype=jnp.dtype(stored))
    program = compile_function(lambda _, *args: Mosaic().apply(*args, **SETTINGS), rows, rows, weight)
    assert_no_spills(program, "add_norm")


@pytest.mark.h100
@pytest.mark.parametrize(
    ("whole", "layout", "step"),
    [
        (False, "dep16", "prefill"),
        extra(True, "dep16", "prefill"),
        extra(True, "dep16", "decode"),
        extra(True, "tep8", "prefill"),
    ],
)
def test_kimis_sums_and_norms_are_two_launches_a_layer_within_their_budget(whole, layout, step):
    deployment = plan_deployment("kimi-k2.5", {"layout": layout, "num_layers": 2})
    if not whole:  # Only the stream's width matters, and plainer layers compile sooner.
        plain = {"attention": open_source("granite-1b").config.attention, "dense_layers": (0, 1), "dense_width": 128}
        deployment = deployment._replace(config=dataclasses.replace(deployment.config, **plain), format=None)
    bucket = largest_steps(deployment)[step]
    program = compile_for(on_h100s(layout), lambda: lower_for(deployment, GPUS["h100"], bucket))
    module = parse(program.text)
    entry = module.computations[module.entry]
    launches = [launch.instruction for launch in costs_on(program.text, on_h100s(layout), GPUS["h100"]).launches]
    ours = [one for one in launches if "moe_add_norm" in one.scope]
    moved = sum(shape_bytes(entry[name].shape) for one in ours for name in (one.name, *one.operands))
    assert len(ours) == 2 * 2
    assert moved / 2 <= 240e6 * bucket.tokens / 2048 + 2 * 7168 * 2
    # Each takes the stream straight from the one before, so nothing copies or widens it on the way.
    for before, after in itertools.pairwise(ours):
        assert entry[after.operands[0]].operands == [before.name]
