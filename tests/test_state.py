"""Layers that differ in their state, and the FP8 cache: on the devices, in the tiers, in the handoff and in `fit`."""

import dataclasses
import functools
import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from moe_jax import LLM, MoEJaxError, fit
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import place, skeleton
from moe_jax.engine.cache.pages import DeviceCache, cache_shapes
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.disaggregation.handoff import CHUNK, KVTransfer
from moe_jax.engine.disaggregation.remote import RemoteInstance, _Listener
from moe_jax.engine.setup import prepare
from moe_jax.models import families
from tests import oracle
from tests.absent_gpu import compile_for, on_h100s
from tests.helpers import FIXTURES, arrays, assert_close, copy_checkpoint, engine_of, expected, extra, greedy, variables

MIXTRAL = FIXTURES / "mixtral"
PROMPT = expected("mixtral")["input_ids"][0].tolist()
FLOAT32 = {"dtype": "float32", "random_weights": True}


def read_config(fields):
    """A letter for each layer: `a` and `b` differ in their KV heads, and `l` is latent. A capital has a window."""
    base, letters = families.get("mixtral").read_config(fields), fields["layers"]
    mixers = {
        "a": dataclasses.replace(base.attention, num_heads=4, num_kv_heads=2, head_dim=8),
        "b": dataclasses.replace(base.attention, num_heads=2, num_kv_heads=1, head_dim=12),
        "l": open_source(FIXTURES / "glm_5").config.attention,  # Keys of 24 lanes, and the indexer's of 16.
    }
    return dataclasses.replace(
        base,
        num_layers=len(letters),
        mixers=tuple((layer, mixers[letter]) for layer, letter in enumerate(letters.lower())),
        windowed_layers=tuple(layer for layer, letter in enumerate(letters) if letter.isupper()),
        window=6,
    )


@pytest.fixture
def mixed(monkeypatch, tmp_path):
    monkeypatch.setitem(families._FAMILIES, "mixed", families.Family(read_config, {}))
    return lambda letters: copy_checkpoint(MIXTRAL, tmp_path / "model", model_type="mixed", layers=letters)


def engine(source, cache, **options):
    """Room for 40 tokens, and one program for every step."""
    cache = {"manager": "v2", "tokens_per_block": 4, "max_tokens": 40} | cache
    llm = LLM(source, kv_cache=cache, **{"max_batch_size": 1, "max_num_tokens": 16} | options)
    engine_of(llm).runner.buckets = engine_of(llm).runner.buckets[-1:]
    return llm


def run(llm):
    """The tokens after `PROMPT`, their log-probabilities, and how much of the prompt was cached."""
    (output,) = llm.generate(PROMPT, greedy(logprobs=0))
    steps = zip(output.token_ids, output.outputs[0].logprobs, strict=True)
    return output.token_ids, [step[token].logprob for token, step in steps], output.num_cached_tokens


def assert_follows(result, logits_of, tolerance=1e-4):
    tokens, reported, _ = result
    wanted = jax.nn.log_softmax(np.float32(logits_of(PROMPT + tokens[:-1])))[len(PROMPT) - 1 :]
    assert tokens == wanted.argmax(1).tolist()
    assert_close(reported, wanted.max(1), tolerance)


def assert_survives_the_tiers(llm, first):
    """Another request evicts the prompt's pages, which pass through host memory to disk."""
    llm.generate([7] * 32, greedy(8))
    tokens, log_probs, cached = run(llm)
    assert (tokens, cached) == (first[0], 20)
    assert_close(log_probs, first[1])
    assert llm.stats().pages_from_disk


def tiers(folder):
    return {"host_cache_size": 0, "disk_cache_size": 2**20, "disk_cache_path": folder}


def cache_bytes(llm):
    """On one device."""
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(engine_of(llm).runner.cache.buffers))


@pytest.mark.parametrize(
    ("letters", "groups"),
    [
        ("aBbA", [((0, 2), None), ((3, 1), 6)]),
        ("AAaAAa", [((0, 1), 6), ((3, 4), 6), ((2, 5), None)]),
        ("ABaBAb", [((0, 1), 6), ((4, 3), 6), ((2, 5), None)]),
        ("lal", [((0, 2, 1), None)]),
        ("AbA", [((0, 2, 1), None)]),  # No page of `b`'s format could serve a windowed layer.
    ],
)
def test_groups_have_the_same_formats_in_the_same_order(mixed, letters, groups):
    plan = plan_cache(open_source(mixed(letters)).config, EngineConfig(kv_cache={"manager": "v2"}))
    assert [group[:2] for group in plan.groups] == groups


@pytest.mark.parametrize(("letters", "layout"), [("Al", "single"), extra("aBbA", "tep2"), extra("lAl", "tep2")])
def test_layers_that_differ_generate_as_without_a_cache_and_through_the_tiers(mixed, letters, layout, tmp_path):
    llm = engine(mixed(letters), tiers(tmp_path), layout=layout, **FLOAT32)
    assert_follows(first := run(llm), lambda ids: llm.model([ids])[0])
    assert_survives_the_tiers(llm, first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("letters", "decode", "prefill"),
    [("aBbA", "v1", "v2"), extra("aBbA", "v2", "v1"), extra("lAl", "v2", "v2")],
)
def test_layers_that_differ_are_handed_over_between_layouts_and_managers(mixed, letters, decode, prefill):
    split = {"prefill": [{"layout": "tep2", "kv_cache": {"manager": prefill, "tokens_per_block": 3}}]}
    llm = engine(mixed(letters), {"manager": decode}, disaggregation=split, **FLOAT32)
    assert_follows(run(llm), lambda ids: llm.model([ids])[0])
    assert (llm.stats().handoffs, llm.stats().failed_handoffs) == (1, 0)


@pytest.mark.parametrize(("dtype", "size"), [("auto", 4), ("fp8", 1)])
def test_fit_counts_each_layers_own_weights_and_rows(mixed, capsys, dtype, size):
    folder = mixed("blaa")
    flags = ["--layout=tep2", "--dtype=float32", "--kv-cache-tokens=64", f"--kv-cache-dtype={dtype}", "--json"]
    fit.main(["--model", str(folder), *flags])
    found = json.loads(capsys.readouterr().out)
    # A rank holds all of a lone head, and one of two.
    assert found["cache_bytes_per_device"] == 64 * (2 * 12 + (24 + 16) + 2 * 2 * 8) * size
    model = skeleton(open_source(folder).config, prepare(folder, {}).runtime)
    assert found["parameters"] == sum(leaf.size for leaf in jax.tree.leaves(variables(model)))


@pytest.mark.parametrize(
    ("mixers", "message"),
    [
        (lambda own: {0: own}, "must be a tuple of"),
        (lambda own: ((0, "latent"),), "must be a tuple of"),
        (lambda own: ((1, own), (1, own)), "names a layer twice"),
    ],
)
def test_malformed_mixers_are_refused(mixers, message):
    config = open_source(MIXTRAL).config
    with pytest.raises(MoEJaxError, match=message):
        dataclasses.replace(config, mixers=mixers(config.attention))


def test_every_layers_heads_must_divide_over_the_ranks(mixed):
    with pytest.raises(MoEJaxError, match="num_attention_heads = 2"):
        prepare(mixed("ab"), {"layout": "tep4"})


def to_fp8(x):
    return np.float64(np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn))


def mixtral_in_numpy(model, stored, ids):
    """Its logits, if keys and values pass through `stored`."""
    w = {name: np.float64(value) for name, value in load_file(MIXTRAL / "model.safetensors").items()}
    config, own = model.config, model.config.attention

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps) * w[f"{name}.weight"]

    def rotate(x):
        angles = np.outer(np.arange(len(x)), own.rope.theta ** -np.arange(0, 1, 2 / own.head_dim))[:, None]
        turned = (x[..., : own.head_dim // 2] + 1j * x[..., own.head_dim // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = w["model.embed_tokens.weight"][ids]
    for i, block in enumerate(model.layers):
        layer = f"model.layers.{i}"
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            (normed @ w[f"{layer}.self_attn.{name}_proj.weight"].T).reshape(len(x), -1, own.head_dim) for name in "qkv"
        )
        mixed = oracle.attention(rotate(q), stored(rotate(k)), stored(v), own.scale, config.window_of(i))
        x = x + mixed.reshape(len(x), -1) @ w[f"{layer}.self_attn.o_proj.weight"].T
        x = x + oracle.moe(config.moe, arrays(block.moe), norm(x, f"{layer}.post_attention_layernorm"))[0]
    return norm(x, "model.norm") @ w["lm_head.weight"].T


@pytest.mark.parametrize("kernels", ["auto", extra("xla"), extra("interpret")])
def test_an_fp8_cache_matches_numpy_with_the_same_rounding_and_through_the_tiers(kernels, tmp_path):
    llm = engine(MIXTRAL, {"dtype": "fp8"} | tiers(tmp_path), dtype="float32", kernels=kernels)
    exact, rounded = (functools.partial(mixtral_in_numpy, llm.model, stored) for stored in (np.float64, to_fp8))
    assert_close(exact(PROMPT), expected("mixtral")["logits"][0], 1e-4)  # The oracle itself is transformers' model.
    assert_follows(first := run(llm), rounded)
    with pytest.raises(AssertionError):
        assert_follows(first, exact)
    assert_survives_the_tiers(llm, first)


def test_fp8_halves_the_pool_and_the_tiers_pages():
    plain, fp8 = (engine(MIXTRAL, {"dtype": dtype}, dtype="bfloat16") for dtype in ("auto", "fp8"))
    assert cache_bytes(plain) == 2 * cache_bytes(fp8)
    plain_page, fp8_page = (engine_of(llm).runner.cache.read([[0]])()[0][0] for llm in (plain, fp8))
    assert len(plain_page) == 2 * len(fp8_page) == 2 * cache_bytes(fp8) // 10


def test_no_step_or_move_on_a_cpu_copies_an_fp8_buffer():
    llm = engine(MIXTRAL, {"dtype": "fp8", "max_tokens": 2**18}, num_layers=1)
    runner, cache = engine_of(llm).runner, engine_of(llm).runner.cache
    (rows,) = cache._batches([[0]])
    move = cache._put.lower(cache.buffers, rows, cache._take(cache.buffers, rows)).compile()
    for program in (runner.programs.step(runner.buckets[0]), move):
        assert program.memory_analysis().temp_size_in_bytes < cache.buffers[0].keys.nbytes / 2


def test_a_share_of_free_memory_holds_twice_the_tokens_in_fp8(monkeypatch):
    monkeypatch.setattr("moe_jax.engine.sizes.free_bytes", lambda partition: 2**20)
    llm = LLM(FIXTURES / "granite", kv_cache={"free_gpu_memory_fraction": 0.03, "dtype": "fp8"})
    assert llm.config.kv_cache.max_tokens == 480  # 64 bytes a token, in pages of 32.


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dep2", extra("ttp2ep2")])
def test_fp8_pages_are_handed_over_as_they_are(layout):
    llm = engine(MIXTRAL, {"dtype": "fp8"}, dtype="float32", disaggregation={"prefill": [{"layout": layout}]})
    assert_follows(run(llm), functools.partial(mixtral_in_numpy, llm.model, to_fp8))
    assert (llm.stats().handoffs, llm.stats().failed_handoffs) == (1, 0)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(engine_of(llm).transfer.shapes)} == {"float8_e4m3fn"}


@pytest.mark.h100
@pytest.mark.matrix
def test_on_an_h100_fp8_pages_move_without_a_copy_of_the_pool():
    layout = on_h100s("dep8")
    setup = prepare(
        "granite-1b", {"layout": layout, "num_layers": 2, "kv_cache": {"dtype": "fp8", "max_tokens": 2**17}}
    )
    model, partition = place(skeleton(setup.source.config, setup.runtime)), setup.runtime.partition
    transfer = KVTransfer(model, DeviceCache(model, plan := plan_cache(model.config, setup.config)))
    rows = jax.ShapeDtypeStruct((1, 8 * CHUNK), np.int32, sharding=partition.sharding(None, "tokens"))
    chunk = jax.tree.map(lambda like: like.update(sharding=partition.sharding()), transfer.shapes)
    for move, args in ((transfer._pack, [rows]), (transfer._unpack, [rows, chunk])):
        program = compile_for(layout, functools.partial(move.lower, cache_shapes(model, plan), *args))
        assert program.memory.temp_size_in_bytes < 2**17 * 8 * 64 / 8


@pytest.mark.parametrize(("decode", "prefill"), [("auto", "fp8"), ("fp8", "auto")])
def test_instances_whose_caches_differ_in_type_are_refused(decode, prefill):
    message = f"kv_cache.dtype is {prefill}, and the decode instance's is {decode}"
    with pytest.raises(MoEJaxError, match=message):
        LLM(MIXTRAL, kv_cache={"dtype": decode}, disaggregation={"prefill": [{"kv_cache": {"dtype": prefill}}]})
    ours, theirs = (prepare(MIXTRAL, {"kv_cache": {"dtype": dtype}}) for dtype in (decode, prefill))
    with _Listener("127.0.0.1", 0, theirs.description()) as listener, listener.in_background():
        remote = RemoteInstance(f"127.0.0.1:{listener.server_port}", ours, timeout=60)
        with pytest.raises(MoEJaxError, match=message):
            remote.greet()


def test_results_record_fp8_only_where_it_is_on():
    plain, fp8 = (
        prepare(MIXTRAL, one).identity() for one in ({}, {"activations": "fp8", "kv_cache": {"dtype": "fp8"}})
    )
    assert fp8.items() - plain.items() == {("activations", "fp8"), ("kv_cache.dtype", "fp8")}
    assert not {"activations", "kv_cache.dtype"} & plain.keys()


def test_an_unknown_cache_type_is_refused():
    with pytest.raises(MoEJaxError, match="Invalid dtype 'int8'.*'auto' or 'fp8'"):
        LLM(MIXTRAL, kv_cache={"dtype": "int8"})
