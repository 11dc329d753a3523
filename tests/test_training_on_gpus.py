"""Training's attention and embedding, compiled for GPUs that are not there."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import place, skeleton
from moe_jax.models.layers import TokenTable
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import WeightMaker
from moe_jax.sizing.compiled import parse, shape_bytes
from moe_jax.train.step import TrainBatch, TrainConfig, lower_train_step
from tests.absent_gpu import array, assert_no_spills, compile_for, compile_function, on_h100s
from tests.attention_compiles import DEEPSEEK, GLM_5, GPT_OSS, LENGTH, QWEN3, assert_runs, compile_attention
from tests.helpers import extra

pytestmark = pytest.mark.h100

MOSAIC = {"flash_attention_sm90", "moe_mosaic_attention_dq"}
TRITON = {"moe_flash_attention", "moe_flash_attention_dq", "moe_flash_attention_dkv"}


def bytes_moved(program, scope=""):
    """The operands and results of every launch in a scope, which may hold no loop."""
    module = parse(program.text)
    entry = module.computations[module.entry]
    steps = [one for one in entry.values() if scope in one.scope]
    assert not [one.name for one in steps if one.opcode in ("while", "conditional", "call")]
    launches = [
        one for one in steps if one.opcode not in ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
    ]
    return sum(shape_bytes(x.shape) for one in launches for x in (one, *map(entry.get, one.operands)))


def unordered_sums(program):
    """The scatters of floats whose indices may repeat."""
    every = [one for body in parse(program.text).computations.values() for one in body.values()]
    floats = [one for one in every if one.opcode == "scatter" and re.match("b?f", one.shape)]
    return [one.scope for one in floats if "unique_indices=true" not in one.attributes]


def test_qwen3s_attention_moves_at_most_2_gb_a_layer():
    program = compile_attention(*QWEN3)
    assert_runs(program, MOSAIC | {"moe_mosaic_attention_dkv"})
    print(f"{bytes_moved(program) / 1e9:.2f} GB")
    assert 4 * LENGTH * 32 * 128 * 2 < bytes_moved(program) <= 2e9  # At least q, the output and their gradients.
    assert not unordered_sums(program)


@pytest.mark.parametrize(
    ("sizes", "options", "names"),
    [
        extra(GPT_OSS, {}, MOSAIC | {"moe_mosaic_attention_dkv"}),
        extra(QWEN3, {"dtype": jnp.float16}, MOSAIC | {"moe_mosaic_attention_dkv"}),
        *[extra(x, {}, MOSAIC | {"moe_mosaic_attention_dk", "moe_mosaic_attention_dv"}) for x in (DEEPSEEK, GLM_5)],
        *[extra(x, {"gpu": "a100"}, TRITON) for x in (QWEN3, GPT_OSS, DEEPSEEK, GLM_5)],
        *[extra(x, {"dtype": jnp.float32}, TRITON) for x in (QWEN3, GPT_OSS, DEEPSEEK, GLM_5)],
    ],
)
def test_other_attention_compiles_and_stores_no_scores(sizes, options, names):
    program = compile_attention(*sizes, **options)
    assert_runs(program, names)
    assert not re.search(rf"\[[\d,]*{LENGTH},{LENGTH}[\d,]*\]", program.text)
    assert not program.count("while")
    assert not [kernel.name for kernel in program.kernels if "tf32" in kernel.ptx]


def runtime_on(layout):
    return Runtime(on_h100s(layout), jnp.dtype("bfloat16"), jnp.dtype("float32"), "auto", "auto", 16_384)


@pytest.mark.parametrize("layout", ["fsdp2-tep2", *map(extra, ["single", "dep8", "tep4", "dp2-dtp2ep2", "dp2-ttp2"])])
def test_the_embeddings_gradient_adds_in_a_fixed_order(layout):
    runtime, size, hidden, tokens = runtime_on(layout), 4000, 128, 64
    vocabulary = nnx.eval_shape(lambda: TokenTable(size, hidden, WeightMaker(runtime, nnx.Rngs(0)), is_head=False))
    gradient = jax.grad(lambda vocabulary, ids, grad: (vocabulary.embed(ids) * grad).sum())
    operands = vocabulary, array(tokens, dtype=jnp.int32), array(tokens, hidden, dtype=jnp.float32)
    program = compile_function(lambda _, *args: gradient(*args), *operands, layout=layout)
    assert program.count("scatter")
    assert not unordered_sums(program)
    assert not re.search(r" dot\(|gemm", program.text)


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "gpt-oss-20b"])
def test_a_whole_training_step_keeps_the_budget(name):
    runtime = runtime_on("single")
    model = place(skeleton(open_source(name, 1).config, runtime))
    optimizer = nnx.eval_shape(lambda model: nnx.Optimizer(model, optax.sgd(1e-5), wrt=nnx.Param), model)
    ids = array(1, LENGTH, dtype=jnp.int32)
    batch = TrainBatch(ids, array(1, LENGTH, dtype=bool), ids, ids)
    program = compile_for(runtime.layout, lambda: lower_train_step(model, optimizer, TrainConfig(), batch))
    assert_no_spills(program, "mosaic_attention_dq", "mosaic_attention_dkv")
    core, block = bytes_moved(program, "flash_attention"), bytes_moved(program, "attention")
    print(f"{core / 1e9:.2f} GB, and {block / 1e9:.2f} with the projections and norms; {unordered_sums(program)}")
    assert 0 < core <= 2e9
    assert not [scope for scope in unordered_sums(program) if "embed" in scope or "attention" in scope]
