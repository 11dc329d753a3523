"""One layer's attention at the published sizes, compiled for GPUs that are not there, with the default kernels."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

from benchmarks.layer_costs import glue_bytes
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import place, skeleton
from moe_jax.kernels.paged_attention import PagedBatch, Pages
from moe_jax.kernels.paged_attention.triton import SCORES_AT_ONCE
from moe_jax.models.mixers.context import Paged
from moe_jax.moe.runtime import Runtime
from moe_jax.sharding.layout import as_layout
from moe_jax.sizing.compiled import read_costs
from moe_jax.sizing.gpus import GPUS, on_absent_gpus
from tests.absent_gpu import array, assert_no_spills, compile_for, in_its_own_process
from tests.helpers import extra

pytestmark = pytest.mark.h100

SEQUENCES, CACHED, PAGE, FP8 = 32, 65_536, 32, "float8_e4m3fn"
ROWS = CACHED + 3 * PAGE  # Mosaic dumps a kernel only the first time that a process compiles it, so this size is odd.
DECODE, PREFILL = SEQUENCES, 2048


def compile_attention(model, tokens, gpu="h100", stored="bfloat16", dtype="bfloat16"):
    """What each rank runs under attention DP. A step of at most `SEQUENCES` tokens only decodes."""
    layout, dtype = on_absent_gpus(as_layout("single"), GPUS[gpu]), jnp.dtype(dtype)
    config = dataclasses.replace(open_source(model).config, num_layers=1)
    attention = place(skeleton(config, Runtime(layout, dtype, dtype, "auto", "auto", 16_384))).layers[0].attention
    ints, sequences = functools.partial(array, dtype=jnp.int32), min(tokens, SEQUENCES)
    batch = PagedBatch(ints(sequences, CACHED // PAGE), ints(sequences), ints(sequences), PAGE, tokens == sequences)
    fields = config.states[0].fields
    pages = Pages(**{name: array(ROWS, *row, dtype=jnp.dtype(stored)) for name, row in fields.items()})
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(layout.mesh, jax.P())),
        (array(tokens, config.hidden_size, dtype=dtype), Paged(ints(tokens), ints(tokens), batch), pages),
    )
    run = jax.jit(lambda attention, *inputs: attention(*inputs), donate_argnums=3)
    return compile_for(layout, lambda: run.lower(attention, *inputs))


def ptx_of(program, name):
    found = [kernel.ptx for kernel in program.kernels if kernel.name == f"moe_{name}"]
    assert found
    return found


def test_grouped_decode_takes_five_launches():
    program = compile_attention("qwen3-30b-a3b", DECODE)
    assert_no_spills(program, "cache_write", "mosaic_attention")
    assert len(read_costs(program.text, 1, 1).launches) <= 5


@pytest.mark.parametrize("stored", ["bfloat16", extra(FP8)])
def test_latent_decode_uses_wgmma_and_tma_and_copies_no_weights(stored):
    program = compile_attention("kimi-k2.5", DECODE, stored=stored)
    assert_no_spills(program, "cache_write", "absorb", "mosaic_attention", "emit")
    for ptx in ptx_of(program, "mosaic_attention"):
        assert "wgmma.mma_async" in ptx
        assert "cp.async.bulk.tensor" in ptx
    costs = read_costs(program.text, 1, 1)
    assert len(costs.launches) <= 12
    assert sum(map(glue_bytes, costs.launches)) <= 14e6  # A copy of either half of kv_up would move 17 MB.


@pytest.mark.matrix
def test_latent_prefill_expands_its_own_tokens_and_still_splits_decode_rows():
    program = compile_attention("kimi-k2.5", PREFILL)
    assert_no_spills(program, "mosaic_attention")
    assert "moe_mosaic_merge" in program.text
    assert "flash_attention" in program.text
    assert sum(map(glue_bytes, read_costs(program.text, 1, 1).launches)) <= 250e6


@pytest.mark.parametrize("tokens", [DECODE, extra(PREFILL), extra(4 * PREFILL)])
def test_the_indexer_has_no_loop_or_sort_in_xla_and_holds_one_rounds_scores(tokens):
    program = compile_attention("glm-5", tokens)
    assert_no_spills(program, "score_keys", "select_keys", "paged_attention")
    assert program.count("while") == program.count("sort") == 0
    assert all("wgmma.mma_async" in ptx for name in ("score_keys", "paged_attention") for ptx in ptx_of(program, name))
    absorbed = tokens * 64 * (576 + 512) * 2
    assert program.memory.temp_size_in_bytes < 1.2 * max(absorbed, 4 * SCORES_AT_ONCE + absorbed / 2)


@pytest.mark.parametrize(
    ("model", "tokens", "gpu", "stored"),
    [
        ("gpt-oss-120b", DECODE, "a100", FP8),
        *(
            extra(model, tokens, gpu, stored)
            for i, model in enumerate(["kimi-k2", "deepseek-v3.2", "gpt-oss-120b", "qwen3-30b-a3b"])
            for j, tokens in enumerate([1, PREFILL])
            for k, gpu in enumerate(["h100", "a100", "b200"])
            for stored in [FP8 if (i + j + k) % 2 else "bfloat16"]
        ),
    ],
)
def test_every_gpu_gets_tensor_cores_and_no_spills(model, tokens, gpu, stored):
    if gpu == "b200" and tokens == PREFILL:
        program = in_its_own_process(compile_attention, model, tokens, gpu, stored)
    else:
        program = compile_attention(model, tokens, gpu, stored)
    in_mosaic = gpu == "h100" and model != "deepseek-v3.2"
    assert_no_spills(program, "cache_write")
    assert all("mma" in ptx for ptx in ptx_of(program, "mosaic_attention" if in_mosaic else "paged_attention"))
