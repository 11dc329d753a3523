"""Reading checkpoints: ordinary variations load alike, and every fault is named before a weight is read."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.checkpoint import load as load_module
from tests.helpers import FIXTURES, GRANITE, arrays, copy_checkpoint

NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


@pytest.fixture
def folder(tmp_path):
    return copy_checkpoint(GRANITE, tmp_path)


@pytest.fixture
def refused(monkeypatch):
    def refused(source, message, **options):
        with monkeypatch.context() as patch:
            patch.setattr(load_module, "read_weight", lambda *args: pytest.fail("A weight was read."))
            with pytest.raises(MoEJaxError, match=message):
                moe_jax.load(source, **options)

    return refused


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change(tensors), folder / "model.safetensors")


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def assert_loads_alike(source, original=GRANITE):
    model, wanted = moe_jax.load(source), moe_jax.load(original)
    assert model.config == wanted.config
    np.testing.assert_equal(arrays(model), arrays(wanted))


def test_shards_load_like_one_file(folder):
    shard(folder)
    assert_loads_alike(folder)


def test_newer_config_spellings_and_a_bom_load_alike(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500}
    folder = copy_checkpoint(GRANITE, tmp_path, rope_theta=..., rope_parameters=rope, torch_dtype=..., dtype="bfloat16")
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert_loads_alike(str(folder))


def test_a_tied_checkpoint_may_repeat_its_embedding_as_a_head(folder):
    rewrite(folder, lambda tensors: tensors | {"lm_head.weight": tensors[EMBEDDING]})
    assert_loads_alike(folder)


def test_fused_experts_load_like_a_tensor_for_each(tmp_path):
    def fuse(tensors):
        for mlp in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            gate, up, down = (
                np.stack([tensors.pop(f"{mlp}.{e}.{part}_proj.weight") for e in range(8)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{mlp}.gate_up_proj": np.concatenate([gate, up], 1), f"{mlp}.down_proj": down}
        return tensors

    rewrite(copy_checkpoint(FIXTURES / "qwen3", tmp_path), fuse)
    assert_loads_alike(tmp_path, FIXTURES / "qwen3")


def test_a_tie_in_the_nested_text_config_counts(tmp_path, refused):
    folder = copy_checkpoint(FIXTURES / "kimi_k25_int4", tmp_path)
    rewrite(folder, lambda tensors: {k: v for k, v in tensors.items() if "lm_head" not in k})
    refused(folder, "no tensor language_model.lm_head.weight")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["tie_word_embeddings"] = True
    (folder / "config.json").write_text(json.dumps(config))
    assert moe_jax.load(folder).head is None  # One weight, so training cannot untie it.


def test_a_draft_layer_is_skipped_only_if_the_config_declares_it(tmp_path, refused):
    rewrite(
        copy_checkpoint(GRANITE, tmp_path), lambda tensors: tensors | {"model.layers.2.enorm.weight": tensors[NORM]}
    )
    refused(tmp_path, "does not explain: model.layers.2.enorm.weight")
    config = json.loads((tmp_path / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_loads_alike(tmp_path)


def test_a_model_does_not_depend_on_its_files_afterwards(folder):
    model = moe_jax.load(folder)
    with open(folder / "model.safetensors", "r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    np.testing.assert_equal(arrays(model), arrays(moe_jax.load(GRANITE)))


@pytest.mark.parametrize("name", ["granit", "./no/such/folder", "/no-such-folder", ""])
def test_an_unknown_model_is_named(refused, name):
    refused(name, f"Unknown model '{name}'")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, r"config.json: Unknown model_type 'mamba'.*granitemoe"),
        ({"num_local_experts": None}, "'num_local_experts' is null"),
        ({"dtype": {"names": 1}}, "dtype must be a name"),
        ({"hidden_size": "64"}, "hidden_size must be a whole number"),
        ({"num_experts_per_tok": 9}, "top_k = 9 is more than num_experts"),
        ({"rope_scaling": {"type": "longrope"}}, "RoPE type 'longrope'"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": 128}}, "must be two sizes"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"num_hidden_layers": 1}, "9 tensor.s. that its config.json does not explain: model.layers.1"),
        ({"vocab_size": 260}, r"embed_tokens.weight has shape \(259, 64\), but config.json calls for \(260, 64\)"),
    ],
)
def test_a_faulty_config_is_refused(tmp_path, refused, changes, message):
    refused(copy_checkpoint(GRANITE, tmp_path, **changes), message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {k: v for k, v in tensors.items() if k != NORM}, f"no tensor {NORM}"),
        (lambda tensors: tensors | {NORM: np.ones(64, np.uint16)}, f"{NORM} has type U16"),
        (lambda tensors: tensors | {"lm_head.weight": -tensors[EMBEDDING]}, "a different head"),
    ],
)
def test_faulty_tensors_are_refused(folder, refused, change, message):
    rewrite(folder, change)
    refused(folder, message)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_cut_off_file_is_refused(folder, refused, keep):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    refused(folder, "model.safetensors is cut off")


def test_a_missing_shard_is_refused(folder, refused):
    shard(folder)
    (folder / "part-1.safetensors").unlink()
    refused(folder, "part-1.safetensors is missing")


@pytest.mark.parametrize("target", ["../model.safetensors", str(GRANITE / "model.safetensors")])
def test_an_index_may_not_point_outside_its_folder(folder, refused, target):
    shard(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: target}}))
    refused(folder, "points outside its folder")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a\0b"], "not a file's name"),
        (["\ud83d"], "not a file's name"),
        (["x" * 10**6], "not a file's name"),
        (["pipe"], "not a folder or a pipe"),
        ([str(i) for i in range(10_001)], "above the limit of 10,000"),
    ],
)
def test_an_index_must_list_a_sane_number_of_plain_files(folder, refused, files, message):
    shard(folder)
    os.mkfifo(folder / "pipe")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(files))}))
    refused(folder, message)


def test_a_deeply_nested_header_is_refused(folder, refused):
    header = b'{"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0],"x":' + b"[" * 10**6 + b"]" * 10**6 + b"}}"
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    refused(folder, "is not a safetensors file")


def test_pickle_files_are_never_read(folder, refused):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "Pickle files .* are never read")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "wide"}, "Unknown layout 'wide'"),
        ({"layout": "ttp2ep8"}, "num_attention_heads = 8 over ep x tp = 16"),
        ({"layout": "dp128"}, "simulate_devices"),
        ({"dtype": "float8"}, "Unsupported dtype"),
        ({"kernels": "triton"}, "NVIDIA GPU"),
        ({"activations": "int8"}, "Unknown activations 'int8'. Choose from: fp8"),
    ],
)
def test_bad_options_are_refused(refused, options, message):
    refused(GRANITE, message, **options)
