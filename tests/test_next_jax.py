"""The package on the first JAX above its cap, so that raising the cap needs only a Flax that imports there."""

import importlib
import pkgutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytestmark = pytest.mark.next_jax

GRANITE = Path(__file__).parent / "fixtures/granite"


@pytest.fixture(scope="module")
def moe_jax():
    """Flax 0.12.12 imports a private registry that is gone, and only asks it whether a type is a pytree's node."""

    class Registry:
        def __contains__(self, kind):
            return jax.tree_util.is_tree_node(kind)

    assert jax.__version_info__ >= (0, 12, 2)
    importlib.import_module("jax._src.tree_util")._registry = Registry()
    return importlib.import_module("moe_jax")


def test_every_module_imports(moe_jax):
    names = [module.name for module in pkgutil.walk_packages(moe_jax.__path__, "moe_jax.")]
    assert "moe_jax.kernels.grouped_matmul.mosaic" in names
    for name in names:
        if not name.endswith(".libkernels"):
            importlib.import_module(name)


@pytest.mark.parametrize("kernels", ["auto", "interpret"])
def test_a_model_generates_transformers_tokens(moe_jax, kernels):
    wanted = np.load(GRANITE / "expected.npz")
    llm = moe_jax.LLM(GRANITE, dtype="float32", kernels=kernels, max_num_tokens=32, max_batch_size=1)
    (output,) = llm.generate(
        wanted["input_ids"][:1], moe_jax.SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
    )
    assert output.token_ids == wanted["greedy"][0, :3].tolist()


def test_every_mosaic_kernel_lowers(moe_jax):
    from moe_jax.kernels.backend import Kernels
    from moe_jax.kernels.devices import Target

    operations = set()
    for trial, kernel in Kernels("mosaic,interpret", jax.devices()[0]).on_trial():
        if kernel.backend == "mosaic":
            for_hopper = trial.kernel("mosaic", Target(capability=9))
            traced = jax.jit(trial.run, static_argnums=(0, 1)).trace(for_hopper, jnp.dtype(trial.dtype))
            assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text(), trial.name
            operations.add(trial.operation)
    assert operations == {"grouped_matmul", "linear", "add_norm", "paged_attention", "flash_attention"}
