"""One record of options: how it reaches `load`, `LLM`, the flags and the layers."""

import argparse
import inspect
import sys

import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax.commands.common.flags import add_options, given
from moe_jax.options import Natural, Options, Real
from tests.helpers import GRANITE, arrays, run


def test_load_shows_each_option_as_a_keyword_with_its_meaning():
    keywords = inspect.signature(moe_jax.load).parameters
    assert (keywords["moe_max_num_tokens"].default, keywords["seed"].default) == (16384, 0)
    assert all(f"    {name}: " in moe_jax.load.__doc__ for name in keywords)


@pytest.mark.parametrize("make", [moe_jax.load, moe_jax.LLM])
def test_load_and_llm_refuse_alike(make):
    with pytest.raises(moe_jax.MoEJaxError, match="Unknown option 'layuot'. Did you mean 'layout'"):
        make(GRANITE, layuot="dep2")
    with pytest.raises(moe_jax.MoEJaxError, match="Invalid random_weights 'maybe'"):
        make(GRANITE, random_weights="maybe")


def test_a_new_option_gets_a_flag_with_its_type_default_and_meaning():
    class Toy(Options):
        """Options for this test.

        Attributes:
            top_a: Drops 100% of the
                unlikely tokens.
            tidy: Tidy up.
            banned: Token ids.
        """

        top_a: Real = 0.25
        tidy: bool = True
        banned: tuple[Natural, ...] = ()

    add_options(parser := argparse.ArgumentParser(), "toy", Toy)
    assert "--top-a X Drops 100% of the unlikely tokens. (0.25)" in " ".join(parser.format_help().split())
    args = parser.parse_args(["--top-a", "0.5", "--no-tidy", "--banned", "1,2"])
    assert Toy(**given(args, Toy.model_fields)) == Toy(top_a=0.5, tidy=False, banned=(1, 2))


def test_the_layer_alone_loads_neither_the_engine_nor_transformers():
    program = """
import sys, moe_jax
from flax import nnx
moe_jax.MoE(moe_jax.MoEConfig(32, 32, 4, 2), rngs=nnx.Rngs(0))
print(*sys.modules)
"""
    loaded = run(sys.executable, "-c", program).stdout.split()
    assert "moe_jax.moe.layer" in loaded
    assert {"moe_jax.engine", "moe_jax.models", "transformers", "llguidance", "matplotlib"}.isdisjoint(loaded)


def test_an_llms_seed_is_that_of_its_random_weights_and_of_its_samples():
    llm = moe_jax.LLM(model=GRANITE, num_layers=1, random_weights=True, seed=1)
    np.testing.assert_equal(arrays(llm.model), arrays(moe_jax.load(GRANITE, num_layers=1, random_weights=True, seed=1)))
    first, same, other = (
        one._make_call(one.reader.completions([5], None), None).requests[0].seed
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
