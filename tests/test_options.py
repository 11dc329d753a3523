"""How `load`'s options reach the layers."""

import inspect

import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax.checkpoint.load import LoadOptions
from tests.helpers import GRANITE, arrays


def test_llm_and_load_have_the_same_options_and_defaults():
    _, *keywords = inspect.signature(moe_jax.load).parameters.values()
    # With no seed, an LLM's samples differ from run to run.
    assert vars(LoadOptions()) == {keyword.name: keyword.default for keyword in keywords} | {"seed": None}


def test_an_llms_seed_is_that_of_its_random_weights_and_of_its_samples():
    llm = moe_jax.LLM(model=GRANITE, num_layers=1, random_weights=True, seed=1)
    np.testing.assert_equal(arrays(llm.model), arrays(moe_jax.load(GRANITE, num_layers=1, random_weights=True, seed=1)))
    first, same, other = (
        one._make_call(one._reader.completions([5], None), None).requests[0].seed
        for one in (llm, *(moe_jax.LLM(llm.model, seed=seed) for seed in (1, 2)))
    )
    assert first == same != other


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 8}, "vLLM's. Give a layout"),
        ({"gpu_memory_utilization": 0.9}, "free_gpu_memory_fraction"),
        ({"model": GRANITE}, "Name the model once"),
        ({"kv_cache": {"host_cache_size": "1,024MiB"}}, "no separators"),
    ],
)
def test_options_of_other_engines_and_sizes_that_could_be_misread_get_a_hint(options, message):
    with pytest.raises(moe_jax.MoEJaxError, match=message):
        moe_jax.LLM(GRANITE, **options)


@pytest.mark.parametrize("make", [moe_jax.load, lambda *args, **options: moe_jax.LLM(*args, **options).model])
def test_every_layer_has_the_models_runtime(make):
    model = make(GRANITE, num_layers=1, activations="fp8", replica_split="even")
    assert model.layers[0].moe.runtime is model.runtime
    assert (model.runtime.activations, model.runtime.replica_split) == ("fp8", "even")


def test_a_layer_takes_a_runtime_or_options_but_not_both():
    config = moe_jax.MoEConfig(32, 32, 4, 2)
    runtime = moe_jax.MoE(config, rngs=nnx.Rngs(0), activations="fp8").runtime
    assert moe_jax.MoE(config, rngs=nnx.Rngs(0), runtime=runtime).runtime.activations == "fp8"
    with pytest.raises(moe_jax.MoEJaxError, match="Give it, or give those"):
        moe_jax.MoE(config, rngs=nnx.Rngs(0), runtime=runtime, kernels="xla")
