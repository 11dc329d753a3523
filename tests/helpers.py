import contextlib
import json
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
from flax import nnx

import moe_jax
from moe_jax.checkpoint.copying import rows_of
from moe_jax.checkpoint.skeleton import sites
from moe_jax.kernels import table
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.grouped_matmul import ExpertKernels, mlp, problem_of
from moe_jax.moe.replicas import Table
from moe_jax.quant.packed import Storage

FIXTURES = Path(__file__).parent / "fixtures"
GRANITE = FIXTURES / "granite"
ON_GPU = jax.default_backend() == "gpu"
TRITON, MOSAIC = ("triton", "mosaic") if ON_GPU else ("interpret", "mosaic,interpret")
CHECKPOINTS = sorted(path.parent.name for path in FIXTURES.glob("*/expected.npz"))
# test_families.py takes these through more than the others.
LATER = ["olmoe", "qwen2_moe", "deepseek_v2", "glm4_moe", "glm4_moe_lite", "minimax_m2", "glm_5_2", "llama"]
LATER += ["qwen3_next", "qwen3_5"]
# And test_newer_families.py these.
NEWER = ["qwen4", "deepseek_v4", "gemma4", "glm5_next", "kimi_k3", "kimi_linear", "nemotron_h", "minimax_m3"]
# What published files become on a device, other than each format's usual storage.
STORAGES = {
    "Q4_0": Storage("int4", (1, 32), "float16"),
    "Q4_K": Storage("int4", (1, 32), "float16", "float16"),
    "Q5_0": Storage("int5", (1, 32), "float16"),
    "Q5_K": Storage("int5", (1, 32), "float16", "float16"),
    "Q6_K": Storage("int6", (1, 16), "float16"),
    "Q8_0": Storage("int8", (1, 32), "float16"),
    "Q2_K": Storage("int4", (1, 16), "float16", "float16"),
    "IQ4_XS": Storage("iq4", (1, 32)),
    "awq": Storage("int4", (1, 128), "float16", "uint8"),
    "int4-g64": Storage("int4", (1, 64), offsets="uint8"),
    "int8-g128": Storage("int8", (1, 128), "float16", "uint8"),
    "int8-channel": Storage("int8", (1, 2**20)),
    "fp8-channel": Storage("fp8", (1, 2**20)),
    "fp8-32x32": Storage("fp8", (32, 32)),
    "mxfp8": Storage("fp8", (1, 32), "bfloat16"),
}


def storage_of(name):
    """From a key of `STORAGES`, a format, a float type, or a `Storage`."""
    return name if isinstance(name, Storage) else STORAGES.get(name) or Storage.usual(name)


def extra(*values):
    """A further case of a test, which only `make check SUITES=matrix` runs."""
    return pytest.param(*values, marks=pytest.mark.matrix)


def kernels(name):
    return Kernels(name, jax.devices()[0])


def kernel_of(operation, backend, **settings):
    """With no GPU, a GPU's kernel is interpreted."""
    choice = {"triton": TRITON, "mosaic": MOSAIC}.get(backend, backend)
    return table.kernel_class(operation, backend)(**settings, target=kernels(choice).target)


def _runnable(operation):
    """Mosaic's interpreter is too slow for the tests that every backend takes, so it has its own."""
    return [name for name in table.backends_of(operation) if name == "triton" or not kernels("auto").obstacle(name)]


def backends_of(operation):
    """Values of `kernels` for the table's rows that this machine can run."""
    return [TRITON if name == "triton" else name for name in _runnable(operation)]


def kernels_of(operation, **for_triton):
    """A test parameter for each of their variants, such as the native backend's vector paths."""
    return [
        pytest.param(kernel, id=f"{name}{index or ''}")
        for name in _runnable(operation)
        for index, kernel in enumerate(kernel_of(operation, name, **for_triton if name == "triton" else {}).variants())
    ]


def expected(name):
    return dict(np.load(FIXTURES / name / "expected.npz"))


def greedy(max_tokens=8, **values):
    return moe_jax.SamplingParams(**{"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True} | values)


def rounding_of(name):
    """A factor for a checkpoint's gradient tolerances. Qwen3.5's first layer amplifies float32's rounding: a
    gradient there moves by 5e-5 with the layout and the kernels."""
    return 5 if name == "qwen3_5" else 1


def assert_close(actual, wanted, tolerance=1e-5):
    """Within `tolerance` of the largest wanted value. NaN never passes."""
    wanted = np.asarray(wanted, np.float64)
    allowed = tolerance * np.abs(wanted).max(initial=0)
    np.testing.assert_allclose(np.asarray(actual, np.float64), wanted, rtol=0, atol=allowed, equal_nan=False)


def variables(module):
    flat = nnx.to_flat_state(nnx.state(module, nnx.Not(Table)))
    return {".".join(map(str, path)): variable for path, variable in flat}


def arrays(module):
    return {path: np.asarray(variable[...], np.float64) for path, variable in variables(module).items()}


def assign(variable, value):
    old = variable.get_value()
    variable.set_value(jax.device_put(np.broadcast_to(value, old.shape).astype(old.dtype), old.sharding))


def perturb_adapters(model):
    """Move all that `add_lora` has added, as training would. An expert's replicas stay equal."""
    for number, site in enumerate(sites(model)):
        if isinstance(site.variable, nnx.LoRAParam):
            rows, value = rows_of(model, site), np.asarray(site.variable[...])
            count = len(value) if rows is None else rows.max() + 1
            noise = np.random.default_rng(number).normal(0, 0.05, (count, *value.shape[1:]))
            assign(site.variable, value + (noise if rows is None else noise[rows]))
    return model


def make_layer(config, **options):
    """A layer whose biases are random too."""
    layer, rng = moe_jax.MoE(config, rngs=nnx.Rngs(0), **options), np.random.default_rng(1)
    for path, variable in variables(layer).items():
        if path.endswith("bias") and not options.get("num_slots"):  # Replicas must stay equal.
            assign(variable, rng.normal(0, 0.2, variable.shape))
    return layer


def copy_checkpoint(source, folder, **changes):
    """A copy with some fields of its config changed. `...` removes a field."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
    return folder


def with_draft_layer(name, folder):
    """A copy of a checkpoint, in two shards, of which the second is its draft layer. It gets Granite's tokenizer."""
    nested = json.loads((FIXTURES / name / "config.json").read_text()).get("text_config")
    count = {"num_nextn_predict_layers": 1}
    changes = {"text_config": nested | count, "image_token_id": 200} if nested else count  # No text has that token.
    copy_checkpoint(FIXTURES / name, folder, **changes)
    (folder / "model.safetensors").rename(folder / "layers.safetensors")
    shutil.copy(FIXTURES / "drafts" / f"{name}.safetensors", folder / "draft_layer.safetensors")
    files = {}
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            files |= dict.fromkeys(file.keys(), path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for path in GRANITE.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def engine_of(llm):
    """The one way in to an `LLM`'s engine, for tests that watch it or make it fail."""
    return llm._loop.engine


def keep_largest_steps(llm):
    """One decode step and one mixed step are enough to compile."""
    runner = engine_of(llm).runner
    runner.buckets = list({bucket.decode_only: bucket for bucket in runner.buckets}.values())
    return llm


def assert_no_page_is_held(llm):
    def check(engine):
        assert not engine.scheduler.requests
        for manager in engine.scheduler.managers:
            assert sorted([*manager.free, *manager.idle]) == list(range(manager.plan.num_pages))

    llm._loop.call(check)


def check_against_transformers(model, name):
    """Both prompts run in the same steps, so that only two are compiled."""
    wanted = expected(name)
    assert_close(model(wanted["input_ids"]), wanted["logits"], 1e-4)
    llm = moe_jax.LLM(model, kv_cache={"max_tokens": 128}, max_num_tokens=64, max_batch_size=2)
    outputs = llm.generate(wanted["input_ids"], greedy())
    assert [output.token_ids for output in outputs] == wanted["greedy"].tolist()


def check_engine(model, prompts, wanted, **sampling):
    """Greedy tokens in small chunks: from nothing, from cached prefixes, and after a preemption."""
    steps, length = len(wanted[0]), len(prompts[0])
    page = moe_jax.LLM(model, kv_cache={"tokens_per_block": 4}).config.kv_cache.tokens_per_block  # Whole pools.
    cache = {"tokens_per_block": page, "max_tokens": (2 * -(-length // page) + 1) * page, "manager": "v1"}
    llm = keep_largest_steps(moe_jax.LLM(model, kv_cache=cache, max_num_tokens=13, max_batch_size=2))
    for prompt, tokens in zip(prompts, wanted, strict=True):
        last_snapshot = length - page if model.config.sequence_states() else length - 1
        for cached in (0, last_snapshot // page * page):
            (output,) = llm.generate(prompt, greedy(steps, **sampling))
            assert (output.token_ids, output.num_cached_tokens) == (tokens, cached)
    apart = [greedy(steps, cache_salt=str(i), **sampling) for i in range(2 * len(prompts))]
    assert tokens_of(llm.generate([*prompts] * 2, apart)) == wanted * 2
    assert llm.stats().preemptions


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == status, result.stderr[-3000:]
    return result


def then_ctrl_c(function):
    """The function, with a real SIGINT just as it returns."""

    def interrupted(*args, **options):
        result = function(*args, **options)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return result

    return interrupted


def tokens_of(outputs):
    return [output.token_ids for output in outputs]


@contextlib.contextmanager
def compilations():
    """The list of what is compiled in the block."""
    names = []

    def listen(event, duration, **details):
        names.extend([details.get("fun_name")] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def with_its_backend(kernel, problem):
    """A grouped matmul, with the rest of its backend's kernels around it. A problem that it refuses is skipped."""
    if obstacle := kernel.obstacle(problem):
        pytest.skip(obstacle)
    return ExpertKernels(kernel, problem, kernels(kernel.backend + ",interpret" * kernel.target.interpret))


def gathered_matmul(x, projections, tiles, kernel, activation=None, gather=True):
    weight = projections[0].weight
    chosen = with_its_backend(kernel.changed({"rows": tiles.rows}), problem_of(weight, len(x), 1, len(weight), x.dtype))
    return mlp.matmul(chosen, x, projections, tiles, gather=gather, activation=activation)
