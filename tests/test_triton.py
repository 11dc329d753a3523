"""The jax-triton router. Triton either interprets or compiles in one process, so `make test-oldest` runs this twice."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import MoEConfig
from moe_jax.kernels import router
from moe_jax.kernels.backend import Kernels
from moe_jax.moe.config import routing_rule
from tests import oracle
from tests.absent_gpu import assemble, on_h100s, tool
from tests.helpers import assert_close

pytestmark = pytest.mark.triton
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
CONFIGS = [
    MoEConfig(8, 8, 6, 2),
    MoEConfig(8, 8, 40, 3, renormalize=False, routed_scaling_factor=2.5),
    MoEConfig(8, 8, 384, 8, scoring="sigmoid", selection_bias=True),
    MoEConfig(8, 8, 120, 6, scoring="sigmoid", selection_bias=True, num_groups=6, top_k_groups=5),
]


def interpret(*arrays, kernel, out_type, grid, num_warps, **constants):
    from triton.runtime import interpreter

    class Buffer:
        """The little of a torch tensor that the interpreter asks for."""

        def __init__(self, array):
            self.array, self.dtype = array, array.dtype

        def data_ptr(self):
            return self.array.ctypes.data

    executor = interpreter.GridExecutor(kernel.rewrite(), kernel.arg_names, grid)
    executor._init_args_hst, executor._restore_args_dev = lambda *both: both, lambda *_: None
    outputs = [np.full(like.shape, -7, like.dtype) for like in out_type]
    executor(*map(Buffer, [*map(np.array, arrays), *outputs]), **constants)
    return outputs


@pytest.mark.skipif(not INTERPRETING, reason="It needs TRITON_INTERPRET=1.")
@pytest.mark.parametrize("config", CONFIGS)
def test_it_equals_the_oracle_with_ties_negative_biases_and_nan(config):
    from moe_jax.kernels.router import triton

    rng = np.random.default_rng(0)
    logits = rng.normal(size=(6, config.num_experts)).astype(np.float32)
    logits[0], logits[-1] = 0, np.nan
    bias = -np.float32(rng.integers(20, 24, config.num_experts) / 8) if config.selection_bias else None
    ids, weights = triton.route(logits, bias, routing_rule(config), interpret)
    wanted_ids, wanted_weights = oracle.route(config, logits[:-1], bias)
    np.testing.assert_array_equal(ids[:-1], wanted_ids)
    assert_close(weights[:-1], wanted_weights)
    assert len(set(ids[-1]) & set(range(config.num_experts))) == config.top_k


@pytest.mark.skipif(INTERPRETING, reason="Triton cannot compile while it interprets.")
@pytest.mark.parametrize("config", CONFIGS)
def test_it_compiles_for_the_h100_with_its_gradient(config, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{tool('ptxas').parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("jax_triton.triton_lib._JAX_TRITON_DUMP_DIR", str(tmp_path))  # Its variable is read on import.
    mesh = on_h100s("single").mesh
    kernels, rule = Kernels("triton", mesh.devices.flat[0]), routing_rule(config)
    logits = jax.ShapeDtypeStruct((64, config.num_experts), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    loss = jax.grad(lambda z: (router.route(z, z[0] if config.selection_bias else None, rule, kernels)[1] ** 2).sum())
    assert "triton_kernel_call" in jax.jit(loss).lower(logits).compile().as_text()
    assert [assemble("router", path).spilled_bytes for path in Path(tmp_path).rglob("*.ptx")] == [0]
