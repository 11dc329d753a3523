"""One layer's attention at the published sizes, compiled for GPUs that are not there, with the default kernels."""

import dataclasses
import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.layer_costs import glue_bytes
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import place, skeleton
from moe_jax.kernels import table
from moe_jax.kernels.paged_attention import PagedBatch, mosaic, triton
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


def compile_attention(
    model, tokens, gpu="h100", stored="bfloat16", dtype="bfloat16", sequences=SEQUENCES, kernels="auto"
):
    """What each rank runs under attention DP. A step of at most `sequences` tokens only decodes."""
    layout, dtype = on_absent_gpus(as_layout("single"), GPUS[gpu]), jnp.dtype(dtype)
    config = dataclasses.replace(open_source(model).config, num_layers=1)
    attention = place(skeleton(config, Runtime(layout, dtype, dtype, kernels, "auto", 16_384))).layers[0].attention
    ints, sequences = functools.partial(array, dtype=jnp.int32), min(tokens, sequences)
    batch = PagedBatch(ints(sequences, CACHED // PAGE), ints(sequences), ints(sequences), PAGE, tokens == sequences)
    fields = config.paged_states[0].fields
    pages = {name: array(ROWS, row.heads, row.lanes, dtype=jnp.dtype(stored)) for name, row in fields.items()}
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


def own_launches(program):
    """Without those that make the work list, which have only integers. A step's layers share those."""
    return [one for one in read_costs(program.text, 1, 1).launches if re.search(r"f\d+\[", one.instruction.shape)]


def test_grouped_decode_takes_five_launches():
    program = compile_attention("qwen3-30b-a3b", DECODE)
    assert_no_spills(program, "cache_write", "mosaic_attention")
    assert len(own_launches(program)) <= 5
    assert len(read_costs(program.text, 1, 1).launches) <= 5 + 10
    assert program.count("while") == program.count("conditional") == 0


MIXES = {
    "one long": [32_768] + [256] * 63,
    "long in the middle": [256] * 30 + [32_768] + [256] * 33,
    "one alone": [65_536] + [0] * 63,
    "equal": [4096] * 64,
    "rising": [1 + 131 * i for i in range(64)],
    "a few long among tiny": [20_000, *[3] * 15] * 4,
}


@pytest.mark.parametrize(
    ("model", "choice", "head_blocks"),
    [
        ("qwen3-30b-a3b", "mosaic", 4),
        ("kimi-k2.5", "mosaic", 1),
        extra("qwen3-30b-a3b", "triton", 4),
        extra("kimi-k2.5", "triton", 2),
    ],
)
def test_no_program_of_decode_attention_gets_much_more_than_the_mean_work(model, choice, head_blocks, monkeypatch):
    """The grid is the compiled kernel's. What that kernel would be given is then computed on the CPU."""
    kind, calls = table.kernel_class("paged_attention", choice), []
    monkeypatch.setattr(kind, "attend", lambda *args, original=kind.attend: calls.append(args) or original(*args))
    launcher, name = (mosaic.plgpu, "kernel") if choice == "mosaic" else (triton, "launch")
    monkeypatch.setattr(launcher, name, spy := mock.Mock(wraps=getattr(launcher, name)))
    assert_no_spills(compile_attention(model, 64, sequences=64, kernels=f"auto,paged_attention={choice}"))
    if choice == "mosaic":
        (grid,) = (one.kwargs["grid"] for one in spy.mock_calls if one.kwargs["kernel_name"] == "moe_mosaic_attention")
    else:
        (grid,) = (one.args[1] for one in spy.mock_calls if one.args[0] is triton.moe_paged_attention)
    assert math.prod(grid) % GPUS["h100"].cores == 0

    kernel, q, pages, batch, variant, *_ = calls[0]
    q, pages = jax.tree.map(lambda x: array(*x.shape, dtype=x.dtype), (q, pages))
    monkeypatch.setattr(kind, "launch", launch := mock.Mock())
    monkeypatch.setattr(kind, "merge", mock.Mock())
    for mix, lengths in MIXES.items():
        lens = np.int32(lengths)
        batch = PagedBatch(array(*batch.page_table.shape), np.minimum(lens, 1), lens, PAGE, True)
        kernel.attend(q, pages, batch, variant, None, None)
        _, _, segments, by_piece, _ = launch.call_args.args
        keys = [part.sum() for part in np.split(np.asarray(segments.end - segments.start), np.asarray(by_piece))[1:-1]]
        assert (len(keys) * head_blocks, sum(keys)) == (math.prod(grid), sum(lengths))
        print(mix, ratio := max(keys) / np.mean(keys))
        assert ratio <= 1.3, mix


@pytest.mark.parametrize(
    ("model", "tokens", "flash"),
    [("qwen3-30b-a3b", PREFILL, True), extra("qwen3-30b-a3b", 512, False), extra("gpt-oss-120b", PREFILL, False)],
)
def test_grouped_prompts_use_the_flash_kernel_unless_the_step_or_the_window_is_small(model, tokens, flash):
    program = compile_attention(model, tokens)
    assert_no_spills(program, "mosaic_attention")
    assert ("flash_attention_sm90" in {kernel.name for kernel in program.kernels}) == flash
    assert program.count("while") == program.count("sort") == program.count("conditional") == 0
    if flash:  # The blend reads two results and writes one. A copy would add two.
        glue = sum(glue_bytes(one) for one in own_launches(program) if "dot_general" not in one.instruction.scope)
        assert glue <= 4.5 * tokens * 32 * 128 * 2


@pytest.mark.parametrize("stored", ["bfloat16", extra(FP8)])
def test_latent_decode_uses_wgmma_and_tma_and_copies_no_weights(stored):
    program = compile_attention("kimi-k2.5", DECODE, stored=stored)
    assert_no_spills(program, "cache_write", "absorb", "mosaic_attention", "emit")
    for ptx in ptx_of(program, "mosaic_attention"):
        assert "wgmma.mma_async" in ptx
        assert "cp.async.bulk.tensor" in ptx
    costs = read_costs(program.text, 1, 1)
    assert len(own_launches(program)) <= 12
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
