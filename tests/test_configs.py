"""A `config.json` means what it means to transformers, whose own config classes are the oracle."""

import copy
import json
import math

import numpy as np
import pytest
from huggingface_hub.errors import StrictDataclassError
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.checkpoint.load import LoadOptions, make_runtime
from moe_jax.checkpoint.reading.source import open_source
from tests.helpers import FIXTURES, GRANITE, copy_checkpoint

FAMILIES = ["mixtral", "qwen3", "granite", "gpt_oss"]
FAMILIES += ["deepseek_v3_fp8", "kimi_k2", "kimi_k25_int4", "deepseek_v32", "glm_5"]
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
NO_ROPE = {"rope_theta": ..., "rope_scaling": ...}

# Each is tried on every family, whether or not the family reads it. `...` removes a key.
VARIANTS = [
    {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}, "rope_scaling": {}},
    {"rope_parameters": YARN | {"rope_theta": 77.0, "beta_fast": 9.0}, "rope_scaling": {"type": "yarn", "factor": 2.0}},
    NO_ROPE,
    NO_ROPE | {"rope_parameters": {}},
    NO_ROPE | {"rope_parameters": None, "rope_scaling": None},
    NO_ROPE | {"rope_parameters": {"rope_theta": 77.0}, "rope_scaling": YARN},
    {"rope_scaling": YARN | {"rope_theta": 77.0}},
    {"rope_scaling": YARN | {"type": "default"}},
    {"rope_scaling": YARN | {"type": "yarn", "rope_type": "default"}},
    {"rope_scaling": YARN | {"factor": None, "max_position_embeddings": 128}},
    {"rope_scaling": YARN | {"truncate": None, "beta_fast": None, "beta_slow": 0, "attention_factor": 1.5}},
    {"rope_scaling": YARN | {"mscale": 0.5}},
    {"rope_scaling": YARN | {"mscale_all_dim": 0.5}},
    {"rope_scaling": YARN, "original_max_position_embeddings": 48},
    {"rope_scaling": YARN, "beta_fast": 3, "mscale": 2, "mscale_all_dim": 3, "attention_factor": 4, "truncate": False},
    {"num_experts": 16},
    {"num_local_experts": 16},
    {"num_experts": 16, "num_local_experts": 32, "n_routed_experts": 64},
    {"num_experts": 16, "n_routed_experts": 64},
    {"num_experts_per_tok": ..., "experts_per_token": 1},
    {"mlp_layer_types": ["sparse", "dense"], "num_hidden_layers": 2},
    {"layer_types": ["full_attention", "sliding_attention"], "num_hidden_layers": 2},
    {"mlp_only_layers": [1]},
    {"decoder_sparse_step": 2},
    {"use_sliding_window": True},
    {"use_sliding_window": True, "sliding_window": None},
    {"attention_bias": True},
    {"norm_topk_prob": False, "tie_word_embeddings": True},
    {"head_dim": 16},
    {"indexer_types": ["full", "full"], "index_topk_freq": 4, "index_skip_topk_offset": 0, "num_hidden_layers": 2},
]


def changed(config, changes):
    if "text_config" in config:
        return config | {"text_config": changed(config["text_config"], changes)}
    return {name: value for name, value in (config | changes).items() if value is not ...}


def fixture_config(name):
    return json.loads((FIXTURES / name / "config.json").read_text())


def their_config(config):
    fields = copy.deepcopy(config)
    model_type = fields.pop("model_type")
    return AutoConfig.for_model("deepseek_v3" if model_type == "kimi_k2" else model_type, **fields)


def their_rope(config):
    config.standardize_rope_params()  # As the model does when it is built.
    rope = config.rope_parameters
    meaning = {"theta": rope["rope_theta"], "yarn": None, "context": config.max_position_embeddings}
    if rope["rope_type"] == "default":
        return meaning, 1
    length = rope["original_max_position_embeddings"]
    factor = rope["factor"] or config.max_position_embeddings / length
    rotary, overall = (1 + 0.1 * (rope.get(name) or 0) * math.log(factor) for name in ("mscale", "mscale_all_dim"))
    amplitude = rotary / overall if rope.get("mscale") and rope.get("mscale_all_dim") else 1 + 0.1 * math.log(factor)
    betas = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
    yarn = factor, length, *betas, bool(rope.get("truncate", True)), round(rope.get("attention_factor", amplitude), 9)
    return meaning | {"yarn": yarn, "context": max(meaning["context"], length * factor)}, overall**2


def their_meaning(fields):
    """The attributes that transformers' modelling code reads, used as it uses them."""
    whole = their_config(fields)
    config = whole.text_config if whole.model_type == "kimi_k25" else whole
    kind, layers, heads = config.model_type, range(config.num_hidden_layers), config.num_attention_heads
    meaning, gain = their_rope(config)
    width, dense, windowed, routing = config.intermediate_size, [], [], (True, 1, 1, 1, 0)
    if kind in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa"):
        width, head = config.moe_intermediate_size, config.qk_nope_head_dim + config.qk_rope_head_dim
        attention = config.q_lora_rank, config.kv_lora_rank, head, config.qk_rope_head_dim, config.v_head_dim
        scale = head**-0.5 * gain
        groups = config.n_group, config.topk_group
        routing = bool(config.norm_topk_prob), *groups, config.routed_scaling_factor, width * config.n_shared_experts
        if kind == "deepseek_v3":
            dense = [i for i in layers if i < config.first_k_dense_replace]
            meaning["interleaved"] = bool(config.rope_interleave)
        else:
            dense = [i for i in layers if config.mlp_layer_types[i] == "dense"]
            meaning["interleaved"] = True
            meaning["indexer"] = config.index_n_heads, config.index_head_dim, config.index_topk, kind == "glm_moe_dsa"
    else:
        head = getattr(config, "head_dim", None) or config.hidden_size // heads
        attention, scale = (config.num_key_value_heads, head), getattr(config, "attention_multiplier", head**-0.5)
        if kind != "granitemoe" and config.sliding_window:
            windowed = [i for i in layers if kind != "gpt_oss" or config.layer_types[i] == "sliding_attention"]
    if kind == "qwen3_moe":
        width, routing = config.moe_intermediate_size, (config.norm_topk_prob, 1, 1, 1, 0)
        dense = [i for i in layers if i in config.mlp_only_layers or (i + 1) % config.decoder_sparse_step]
    multipliers = ("embedding_multiplier", "residual_multiplier", "logits_scaling")
    return meaning | {
        "sizes": (config.vocab_size, config.hidden_size, len(layers), heads, config.rms_norm_eps),
        "tied": config.tie_word_embeddings,
        "attention": (*attention, round(scale, 9), kind != "mixtral" and config.attention_bias),
        "experts": (int(config.num_local_experts), int(config.num_experts_per_tok), width, *routing),
        "dense": dict.fromkeys(dense, config.intermediate_size),
        "windows": dict.fromkeys(windowed, getattr(config, "sliding_window", None)),
        "multipliers": tuple(float(getattr(config, name, 1)) for name in multipliers),
    }


def our_meaning(config):
    own, moe, yarn = config.attention, config.moe, config.attention.rope.yarn
    meaning = {"theta": own.rope.theta, "yarn": None, "context": config.max_positions}
    if yarn:
        betas = yarn.beta_fast, yarn.beta_slow
        meaning["yarn"] = yarn.factor, yarn.original_length, *betas, yarn.truncate, round(yarn.amplitude, 9)
    if hasattr(own, "kv_rank"):
        attention = own.q_rank, own.kv_rank, own.nope_dim + own.rope_dim, own.rope_dim, own.value_dim
        meaning["interleaved"] = own.rope.interleaved
        if index := own.indexer:
            meaning["indexer"] = index.num_heads, index.head_dim, index.top_k, index.rope.interleaved
    else:
        attention = own.num_kv_heads, own.head_dim
    routing = moe.renormalize, moe.num_groups, moe.top_k_groups, moe.routed_scaling_factor, moe.shared_intermediate_size
    return meaning | {
        "sizes": (config.vocab_size, config.hidden_size, config.num_layers, own.num_heads, config.norm_eps),
        "tied": config.tie_embeddings,
        "attention": (*attention, round(own.scale, 9), own.bias),
        "experts": (moe.num_experts, moe.top_k, moe.intermediate_size, *routing),
        "dense": dict.fromkeys(config.dense_layers, config.dense_width),
        "windows": dict.fromkeys(config.windowed_layers, config.window),
        "multipliers": (config.embedding_scale, config.residual_scale, 1 / config.logit_scale),
    }


@pytest.fixture
def read(tmp_path):
    def read(config):
        (path := tmp_path / "lone.json").write_text(json.dumps(config))
        return open_source(path)

    return read


def bare_config(name):
    return {"model_type": fixture_config(name)["model_type"]}


def keys_of(name):
    """The fixture's, and every one that transformers would write."""
    config = fixture_config(name)
    return sorted(
        {*config.get("text_config", config), *their_config(config).get_text_config().to_dict()} - {"model_type"}
    )


def can_run(meaning):
    """A default need not suit the fixture's other sizes. transformers then fails in its first step."""
    experts, top_k, _, _, groups, kept, *_ = meaning["experts"]
    heads, attention = meaning["sizes"][3], meaning["attention"]
    if None in (groups, kept) or None in attention[1:]:
        return False
    routes = experts % groups == 0 and kept <= groups and top_k <= kept * experts // groups
    if "interleaved" in meaning:
        return routes and ("indexer" not in meaning or meaning["indexer"][1] >= attention[3])
    return routes and heads % attention[0] == 0 and attention[1] % 2 == 0


def assert_same_meaning(read, config):
    if can_run(wanted := their_meaning(config)) and wanted["theta"]:
        assert our_meaning(read(config).config) == wanted, config
    else:
        with pytest.raises(MoEJaxError):
            read(config)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_default_is_transformers_own(read, name):
    assert our_meaning(read(bare_config(name)).config) == their_meaning(bare_config(name))


LATER_TYPES = "olmoe qwen2_moe deepseek_v2 glm4_moe glm4_moe_lite minimax_m2 llama qwen2 qwen3 qwen3_next qwen3_5_moe"
LATER_TYPES += " qwen4_moe deepseek_v4 glm5_next kimi_linear nemotron_h minimax_m3_vl"


@pytest.mark.parametrize("model_type", LATER_TYPES.split())
@pytest.mark.parametrize("given", [{}, {"use_sliding_window": True, "num_hidden_layers": 30}])
def test_a_later_familys_defaults_read_as_they_do_once_transformers_has_written_them_out(read, model_type, given):
    bare = {"model_type": model_type} | given | ({"num_experts_per_tok": 2} if model_type == "deepseek_v2" else {})
    bare |= {"head_dim": 64} if model_type == "glm4_moe" else {}  # The default has an odd number of rotary lanes.
    assert read(bare).config == read(json.loads(their_config(bare).to_json_string(use_diff=False))).config


@pytest.mark.parametrize(
    "sharing",
    [{"index_topk_pattern": "FSFFSSF"}, {"index_topk_freq": 3}, {"index_topk_freq": 2, "index_skip_topk_offset": 3}],
)
def test_the_layers_that_share_an_indexer_are_transformers(read, sharing):
    fields = changed(fixture_config("glm_5"), sharing | {"num_hidden_layers": 7})
    config = read(fields).config
    assert ["full" if config.mixer_of(i).indexer else "shared" for i in range(7)] == their_config(fields).indexer_types


@pytest.mark.parametrize("name", FAMILIES)
def test_each_key_may_be_left_out(read, name):
    config = changed(fixture_config(name), {"layer_types": ...})  # It would fix the number of layers.
    for key in config.get("text_config", config).keys() - {"model_type"}:
        assert_same_meaning(read, changed(config, {key: ...}))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_null_means_what_it_does_wherever_transformers_takes_one(read, name):
    compared = 0
    for key in keys_of(name):
        try:
            their_meaning(config := changed(fixture_config(name), {key: None}))
        except (StrictDataclassError, TypeError, ZeroDivisionError):
            continue
        assert_same_meaning(read, config)
        compared += 1
    assert compared > 10


@pytest.mark.parametrize("name", FAMILIES)
def test_spellings_have_transformers_precedence(read, name):
    for changes in VARIANTS:
        assert_same_meaning(read, changed(fixture_config(name), changes))


@pytest.mark.parametrize("name", FAMILIES)
def test_what_transformers_saves_reads_alike(read, name):
    saved = json.loads(their_config(config := fixture_config(name)).to_json_string(use_diff=False))
    saved |= {"tie_word_embeddings": False} if "text_config" in saved else {}  # As published.
    assert our_meaning(read(saved).config) == their_meaning(config)


def test_only_a_multimodal_family_reads_text_config_and_it_reads_no_outer_size(read):
    outer = {"rms_norm_eps": 0.5, "rope_parameters": {"rope_theta": 9.0}, "num_local_experts": 64, "n_group": 2}
    kimi = changed(fixture_config("kimi_k25_int4"), {"rms_norm_eps": ..., "rope_scaling": ...})
    assert_same_meaning(read, kimi | outer)
    assert read(fixture_config("mixtral") | {"text_config": outer}).config == read(fixture_config("mixtral")).config


def test_the_outer_type_tie_and_quantisation_outrank_the_nested_ones(read):
    nested = changed(fixture_config("kimi_k25_int4"), {"dtype": "float16", "tie_word_embeddings": True})
    outer = {"torch_dtype": "float32", "tie_word_embeddings": False, "quantization_config": {"quant_method": "fp8"}}
    theirs, ours = their_config(nested | outer), read(nested | outer)
    assert make_runtime(ours, LoadOptions()).dtype.name == theirs.dtype
    assert ours.config.tie_embeddings == theirs.tie_word_embeddings
    assert ours.format == theirs.quantization_config["quant_method"]


@pytest.mark.parametrize("types", [{"dtype": "float16"}, {"dtype": None}, {"torch_dtype": None, "dtype": "float32"}])
def test_dtype_outranks_torch_dtype(read, types):
    config = fixture_config("mixtral") | types
    assert make_runtime(read(config), LoadOptions()).dtype.name == their_config(config).dtype


def test_with_no_dtype_a_folder_has_its_weights_own(tmp_path):
    path = copy_checkpoint(GRANITE, tmp_path, torch_dtype=...) / "model.safetensors"
    save_file({name: x.astype(np.float16) for name, x in load_file(path).items()}, path)
    assert moe_jax.load(tmp_path).runtime.dtype == np.float16


def test_a_base_that_rope_scaling_discards_is_warned_of(read, caplog):
    read(changed(fixture_config("qwen3"), NO_ROPE | {"rope_parameters": {"rope_theta": 77.0}, "rope_scaling": YARN}))
    assert "the rope_theta there is not used" in caplog.text


def test_yarn_extends_the_context_and_no_further(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4}
    folder = copy_checkpoint(FIXTURES / "qwen3", tmp_path, rope_scaling=yarn, max_position_embeddings=5)
    assert open_source(folder).config.max_positions == 16
    with pytest.raises(MoEJaxError, match="context length, which is 16"):
        moe_jax.LLM(folder, max_seq_len=17)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granite", {"num_hidden_layers": 100_000}, "num_hidden_layers must be at most 512"),
        ("qwen3", {"num_hidden_layers": 1e18}, "num_hidden_layers must be at most 512"),
        ("kimi_k2", {"num_nextn_predict_layers": 10**9}, "num_nextn_predict_layers must be at most 512"),
        ("granite", {"hidden_size": 2**40}, "hidden_size must be at most 1,048,576"),
        ("granite", {"vocab_size": 10**400}, "vocab_size must be at most"),
        ("granite", {"rms_norm_eps": 10**400}, "rms_norm_eps must be from"),
        ("granite", {"rms_norm_eps": math.nan}, "rms_norm_eps must be from"),
        ("granite", {"rope_scaling": YARN | {"beta_slow": 1e-320}}, "beta_slow must be from"),
        ("granite", {"is_causal": False}, "is_causal = False is not supported"),
        ("granite", {"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config is not supported"),
        ("granite", {"transformers_weights": "other.safetensors"}, "transformers_weights is not supported"),
        ("gpt_oss", {"rope_scaling": {"full_attention": YARN}}, "for each type of layer"),
        ("qwen3", {"mlp_only_layers": [[0]]}, "must be a list of layer numbers"),
        ("glm_5", {"index_topk_pattern": "SF"}, "first layer must have a full indexer"),
        ("glm_5", {"index_topk_pattern": "FX"}, "index_topk_pattern must list one of full, shared"),
        ("llama", {"mlp_bias": True}, "mlp_bias = True is not supported"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic"}}, "Unknown RoPE type 'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not supported"),
        ("glm4_moe", {"partial_rotary_factor": 1.5}, "must be at most 1"),
        ("glm4_moe", {"partial_rotary_factor": 0.4}, "even number of lanes, not 3"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type = 'per_head' is not supported"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "Unknown topk_method"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "cannot share 3 key heads"),
        ("qwen3_next", {"linear_conv_kernel_dim": 10**6}, "linear_conv_kernel_dim must be at most 64"),
        ("kimi_k25_int4", {"model_type": "deepseek_v32"}, "model_type = 'deepseek_v32' is not supported"),
    ],
)
def test_what_is_absurd_or_would_change_the_arithmetic_is_refused(read, name, changes, message):
    with pytest.raises(MoEJaxError, match=message):
        read(changed(fixture_config(name), changes))


def test_random_weights_that_no_memory_could_hold_are_refused(tmp_path):
    folder = copy_checkpoint(GRANITE, tmp_path, hidden_size=2**15, intermediate_size=2**20, num_local_experts=1024)
    with pytest.raises(MoEJaxError, match="The weights take 4..,...\\.. GB"):
        moe_jax.load(folder, random_weights=True)


@pytest.mark.parametrize(("name", "value"), [("deepseek_v2", True), ("qwen3_5", False)])
def test_norm_topk_prob_is_followed_even_where_transformers_ignores_it(tmp_path, caplog, name, value):
    assert open_source(copy_checkpoint(FIXTURES / name, tmp_path, norm_topk_prob=value)).config.moe.renormalize == value
    assert "transformers ignores it" in caplog.text


@pytest.mark.parametrize(
    "change",
    [{"output_gate_type": "gelu"}, {"dual_chunk_attention_config": {"chunk_size": 8}}, {"attention_dropout": 1}],
)
def test_arithmetic_that_is_not_supported_is_refused_by_its_key(tmp_path, change):
    with pytest.raises(MoEJaxError, match=next(iter(change))):
        open_source(copy_checkpoint(FIXTURES / "qwen3_5", tmp_path, **change))
