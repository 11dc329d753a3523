"""NVFP4 checkpoints in ModelOpt's layout, against the float checkpoints that NumPy makes of them."""

import json
import re

import jax
import ml_dtypes
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import Layout, MoEJaxError, balance, train
from moe_jax.checkpoint.copying import copy_weights
from moe_jax.checkpoint.load import DraftLoader
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import skeleton
from moe_jax.commands import fit
from moe_jax.engine.memory import estimate
from moe_jax.quant.packed import Packed
from moe_jax.sizing.report import plan_deployment
from tests import oracle
from tests.helpers import FIXTURES, TRITON, assert_close, copy_checkpoint, expected, extra, variables

E4M3, WIDTH = ml_dtypes.float8_e4m3fn, 64
IDS = expected("glm_5")["input_ids"]
# The same modules twice: as a config lists them, and as this file finds them. The draft layer is number 2.
EXCLUDED = [
    "lm_head",
    "*.q_b_proj",
    "*.wq_b",
    "model.layers.0.self_attn.indexer*",
    "model.layers.1.mlp.gate",
    "*.eh_proj",
]
PLAIN = re.compile(r"lm_head|embed_tokens|q_b|layers\.0\.self_attn\.indexer|mlp\.gate\.|eh_proj")
EXPERT = "model.layers.1.mlp.experts.3.up_proj"


def to_nvfp4(module, matrix):
    groups = matrix.reshape(len(matrix), -1, 16)
    overall = np.float32(np.abs(matrix).max() / (6 * 448))
    scales = (np.abs(groups).max(-1) / (6 * overall)).astype(E4M3)
    ratios = groups / (np.float32(scales) * overall)[..., None]
    codes = np.uint8(np.abs(ratios.reshape(*matrix.shape, 1) - oracle.FP4).argmin(-1))
    return {
        f"{module}.weight": codes[:, ::2] | codes[:, 1::2] << 4,
        f"{module}.weight_scale": scales,
        f"{module}.weight_scale_2": np.array(overall),
        f"{module}.input_scale": np.array(0.01, np.float32),
    }


def from_nvfp4(module, tensors):
    pairs = tensors[f"{module}.weight"]
    codes = np.stack([pairs % 16, pairs // 16], -1).reshape(len(pairs), -1).view(ml_dtypes.float4_e2m1fn)
    scales = np.float64(tensors[f"{module}.weight_scale"]).repeat(16, 1)
    return np.float32(np.float64(codes) * scales * np.float64(tensors[f"{module}.weight_scale_2"]))


def write(folder, tensors, settings=None):
    folder.mkdir(exist_ok=True)
    config = json.loads((FIXTURES / "glm_5/config.json").read_text())
    config |= {"intermediate_size": WIDTH, "moe_intermediate_size": WIDTH, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "float32"}))
    save_file(tensors, folder / "model.safetensors")
    if settings is not None:
        usual = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": EXCLUDED}
        content = {"producer": {"name": "modelopt", "version": "0.42.0"}, "quantization": usual | settings}
        (folder / "hf_quant_config.json").write_text(json.dumps(content, indent=4))
    return folder


@pytest.fixture(scope="module")
def tensors():
    """The packed tensors and their values. The MLPs are made wide enough to split, and each has a size of its own."""
    rng, packed, plain = np.random.default_rng(0), {}, {}
    stored = load_file(FIXTURES / "glm_5/model.safetensors") | load_file(FIXTURES / "drafts/glm_5.safetensors")
    for name, values in sorted(stored.items()):
        module = name.removesuffix(".weight")
        if module.endswith(("gate_proj", "up_proj", "down_proj")):
            values = rng.normal(0, rng.uniform(0.05, 0.3), (32, WIDTH) if "down" in name else (WIDTH, 32))
        packed[name] = plain[name] = np.float32(values)
        if values.ndim == 2 and not PLAIN.search(name) and "shared_head" not in name:
            packed |= to_nvfp4(module, plain[name])
            plain[name] = from_nvfp4(module, packed)
    for layer, side in np.ndindex(2, 2):
        packed["model.layers.{0}.self_attn.{1}_proj.{1}_scale".format(layer, "kv"[side])] = np.array(2, np.float32)
    return packed, plain


@pytest.fixture(scope="module")
def folder(tensors, tmp_path_factory):
    return write(tmp_path_factory.mktemp("nvfp4"), tensors[0], {})


@pytest.fixture(scope="module")
def reference(tensors, tmp_path_factory):
    return moe_jax.load(write(tmp_path_factory.mktemp("plain"), tensors[1]), kernels="xla")


@pytest.fixture(scope="module")
def model(folder):
    return moe_jax.load(folder)


def packed_in(module):
    values = {path: variable.get_value() for path, variable in variables(module).items()}
    return {path: value for path, value in values.items() if isinstance(value, Packed)}


def test_it_computes_what_numpys_reading_does(model, reference):
    assert_close(model(IDS), reference(IDS))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"layout": Layout(fsdp=2, tp=2, ep=2, attention_dp=False), "num_slots": 10},
        {"kernels": TRITON},
        extra({"kernels": "xla"}),
        extra({"kernels": "unsorted"}),
        extra({"layout": "dep4"}),
        extra({"layout": "dtp4"}),
    ],
    ids=str,
)
def test_every_layout_and_backend_does_too(folder, reference, options):
    assert_close(moe_jax.load(folder, **options)(IDS), reference(IDS))


def test_what_is_not_excluded_stays_packed_with_a_byte_for_each_scale(model):
    attention, mlp = ["q_down.weight", "kv_down.weight", "out.weight"], ["gate", "up", "down"]
    assert packed_in(model).keys() == {
        *(f"layers.{layer}.attention.{name}" for layer in (0, 1) for name in attention),
        "layers.1.attention.indexer.k.weight",
        *(f"layers.{owner}.{name}" for owner in ("0.mlp", "1.moe.experts", "1.moe.shared_experts") for name in mlp),
    }
    weights = 8 * WIDTH * 32
    sizes = [leaf.nbytes for leaf in jax.tree.leaves(model.layers[1].moe.experts.up.get_value())]
    assert sizes == [weights // 2, weights // 16, 8 * 4]


def test_the_config_alone_tells_the_same_weights_and_bytes(folder, model):
    made = skeleton(model.config, model.runtime, open_source(folder).format)
    assert packed_in(made).keys() == packed_in(model).keys()
    held = sum(leaf.nbytes for variable in variables(model).values() for leaf in jax.tree.leaves(variable))
    assert sum(estimate(plan_deployment(folder, {})).weight_bytes.values()) == held


def test_the_draft_layer_is_read_packed(folder, model, tensors):
    draft = packed_in(DraftLoader(open_source(folder), model).read())
    assert "join.weight" not in draft
    wanted = [tensors[1][f"model.layers.2.mlp.experts.{expert}.down_proj.weight"] for expert in range(8)]
    assert_close(oracle.unpack(draft["block.moe.experts.down"]), wanted, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("draft_is_packed", [True, False])
def test_random_weights_follow_the_config_on_any_layout(model, tmp_path, draft_is_packed):
    folder = write(tmp_path, {}, {"exclude_modules": EXCLUDED + ["model.layers.2*"] * (not draft_is_packed)})
    whole, cut = (moe_jax.load(folder, random_weights=True, layout=layout) for layout in ("single", "ttp2"))
    assert packed_in(whole).keys() == packed_in(model).keys()
    assert_close(cut(IDS), whole(IDS), 1e-4)
    assert bool(packed_in(DraftLoader(open_source(folder), whole).layer)) == draft_is_packed


def test_an_export_has_the_values_and_no_quantisation_config(model, tensors, tmp_path):
    train.export(model, tmp_path / "out")
    assert not (tmp_path / "out/hf_quant_config.json").exists()
    written = {name: x for path in tmp_path.glob("out/*.safetensors") for name, x in load_file(path).items()}
    assert written.keys() == {name for name in tensors[1] if "layers.2." not in name}
    for name, values in written.items():
        assert_close(values, tensors[1][name], 2e-7)


@pytest.mark.slow
def test_both_scales_are_copied_to_another_layout_and_move_with_their_experts(folder, model, reference):
    target = moe_jax.load(folder, random_weights=True, layout="ttp2ep2", num_slots=10)
    shapes = jax.tree.map(np.shape, packed_in(target))
    copy_weights(model, target)
    assert jax.tree.map(np.shape, packed_in(target)) == shapes
    balance.apply(target, balance.Placement([7, 6, 5, 4, 0, 3, 2, 1, 0, 7], ep=2))
    assert_close(target(IDS), reference(IDS))


@pytest.mark.slow
def test_lora_gets_the_gradients_that_it_does_over_the_values(folder, reference):
    def losses(source, **options):
        adapted = moe_jax.load(source, **options)
        train.add_lora(adapted, 4)
        trainer = train.Trainer(adapted, optax.sgd(0.5), remat=False)
        return [trainer.step(IDS)["loss"] for _ in range(3)]

    wanted = losses(reference.folder)
    assert wanted[2] < wanted[0] - 0.05
    assert losses(folder, layout="ttp2") == pytest.approx(wanted, abs=1e-4)


def with_byte(scales, byte):
    codes = scales.view(np.uint8).copy()
    codes[-1, -1] = byte
    return codes.view(E4M3)


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        ("weight_scale", lambda x: with_byte(x, 0x7F), "experts.up holds nvfp4's code for NaN"),
        ("weight_scale", lambda x: with_byte(x, 0xFF), "experts.up holds nvfp4's code for NaN"),
        ("weight_scale", lambda x: with_byte(x, 0x81), "experts.up holds a negative nvfp4 scale"),
        ("weight_scale", None, "no tensor .*3.up_proj.weight_scale,"),
        ("weight_scale", lambda x: x[:, :1].copy(), r"weight_scale has shape \(64, 1\)"),
        ("weight_scale", lambda x: x.view(np.uint8), "weight_scale has type U8"),
        ("weight_scale_2", None, "no tensor .*3.up_proj.weight_scale_2"),
        ("weight_scale_2", lambda x: np.float32([np.nan]), "weight_scale_2 is nan"),
        ("weight_scale_2", lambda x: np.float32([-1]), "weight_scale_2 is -1"),
        ("weight_scale_2", lambda x: np.float32([1e36]), r"weight_scale_2 is 1e\+36"),
        ("pre_quant_scale", lambda x: np.ones(32, np.float32), "pre_quant_scale is AWQ's"),
        ("output_scale", lambda x: np.ones(1, np.float32), "does not explain: .*output_scale"),
    ],
)
def test_a_faulty_tensor_is_named(tensors, tmp_path, ending, change, message):
    faulty, name = dict(tensors[0]), f"{EXPERT}.{ending}"
    old = faulty.pop(name, None)
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.load(write(tmp_path, faulty | ({name: change(old)} if change else {}), {}))


def test_a_layout_may_not_cut_through_a_group(folder):
    with pytest.raises(MoEJaxError, match="cuts to 8 on a rank, but nvfp4 packs them in groups of 16"):
        moe_jax.load(folder, layout="dtp8")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"quant_algo": name}, f"quant_algo = '{name}' is not") for name in ("W4A8_AWQ", "NVFP4_AWQ")),
        ({"group_size": 32}, "group_size = 32 is not supported; only 16 is"),
        ({"config_groups": {"group_0": {"weights": {"num_bits": 8}}}}, "num_bits = 8 is not"),
        ({"pre_quant_scale": True}, "pre_quant_scale is not supported"),
        ({"exclude_modules": "lm_head"}, "exclude_modules must be a list"),
        ({"ignore": [3]}, "ignore must be a list"),
    ],
)
def test_unsupported_settings_are_named_in_either_file(tmp_path, settings, message):
    with pytest.raises(MoEJaxError, match=f"hf_quant_config.json: .*{message}"):
        open_source(write(tmp_path, {}, settings))
    section = {"quant_method": "modelopt", "quant_algo": "NVFP4"} | settings
    with pytest.raises(MoEJaxError, match=f"/config.json: .*{message}"):
        open_source(copy_checkpoint(tmp_path, tmp_path.with_suffix(".inline"), quantization_config=section))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "a JSON object"),
        ("{}", "'quant_algo' is missing"),
        ('{"quantization": 4}', "mapping"),
    ],
)
def test_a_malformed_file_is_named(tmp_path, text, message):
    (write(tmp_path, {}) / "hf_quant_config.json").write_text(text)
    with pytest.raises(MoEJaxError, match=f"hf_quant_config.json.*{message}"):
        open_source(tmp_path)


def test_a_checkpoint_with_only_its_cache_calibrated_is_not_quantised(tmp_path):
    assert open_source(write(tmp_path, {}, {"quant_algo": None})).format is None


def test_fp8_may_be_named_as_torch_names_it(tmp_path):
    section = {"quant_method": "fp8", "fmt": "float8_e4m3fn"}
    assert (
        open_source(copy_checkpoint(write(tmp_path / "a", {}), tmp_path / "b", quantization_config=section)).format
        == "fp8"
    )


@pytest.mark.parametrize("prefix", ["language_model.", ""])
def test_fit_counts_each_layer_by_its_own_exclusions(tmp_path, capsys, prefix):
    """Kimi-K2.5's config has the settings inside it, and its tensors' names have a prefix."""
    text = json.loads((FIXTURES / "kimi_k2/config.json").read_text()) | {"num_hidden_layers": 12, "q_lora_rank": 32}

    def weight_bytes(*ignored):
        section = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": [prefix + name for name in ignored]}
        config = {"model_type": "kimi_k25", "text_config": text, "quantization_config": section}
        (tmp_path / "kimi.json").write_text(json.dumps(config))
        fit.main(["--model", str(tmp_path / "kimi.json"), "--layout", "single", "--request-tokens", "64", "--json"])
        return json.loads(capsys.readouterr().out)["weight_bytes_per_device"]

    def saved(weights):
        return 2 * weights - (weights // 2 + weights // 16 + 4)

    all_packed, experts, out = weight_bytes(), 12 * 3 * saved(16 * 32), saved(32 * 64)
    assert weight_bytes("model.layers.1.mlp.experts") == all_packed + experts
    assert weight_bytes("model.layers.1*.o_proj") == all_packed + 3 * out  # Layers 1, 10 and 11.
    assert weight_bytes("model.layers.0.mlp.gate") == all_packed  # That is not its `gate_proj`.
