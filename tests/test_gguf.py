"""GGUF files: each type against the gguf package's decoder, and each family against what llama.cpp converted."""

import dataclasses
import json
import logging
import os
import re
import subprocess
import sys

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import moe_jax
from moe_jax import MoEJaxError, train
from moe_jax.checkpoint.load import DraftLoader
from moe_jax.checkpoint.reading.gguf import blocks
from moe_jax.checkpoint.reading.gguf.matrices import Fused
from moe_jax.checkpoint.reading.shards import values_of_view
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.reading.views import Converted, part_of
from moe_jax.checkpoint.skeleton import sites, skeleton, storages_of
from moe_jax.quant.packed import Storage
from tests.gguf_configs import CONFIGS
from tests.gguf_files import Type, as_floats, changed, converted, decoded, random_blocks, read, write
from tests.gguf_sources import CASES, write_source
from tests.helpers import GRANITE, STORAGES, assert_close, expected, extra, greedy, tokens_of

PACKED = [kind for kind, own in blocks.TYPES.items() if own.unpack]
IDS = np.arange(3, 243, 10).reshape(2, 12)


@pytest.mark.parametrize("kind", PACKED)
def test_a_type_decodes_as_in_the_gguf_package(kind):
    for scale in (2**-20, 2**-8, 2**8):  # In float16, the first is subnormal, and the last times 127 is near the top.
        tensor = random_blocks(kind, (6, 512), scale=scale)
        packed, wanted = blocks.convert(kind, tensor[0]), decoded(tensor)
        assert Storage.of(packed) == STORAGES.get(kind, blocks.TYPES[kind].storage) == blocks.TYPES[kind].storage
        groups = np.abs(wanted).reshape(6, -1, 256).max(-1).repeat(256, -1)
        # A product of scales is rounded once. Below 2^-14, the eighths of a scale are rounded to 2^-24.
        allowed = 0 if kind in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4") else 2**-10 * groups
        allowed += 43 * 2**-25 * kind.startswith(("IQ1", "IQ2", "IQ3"))
        assert (np.abs(values_of_view(packed) - wanted) <= allowed).all()


def test_every_type_that_the_package_decodes_is_read():
    def is_decoded(kind):
        try:
            return decoded((np.zeros((1, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)).size > 0
        except NotImplementedError:
            return False

    assert {kind.name for kind in Type if is_decoded(kind)} <= blocks.TYPES.keys()


@pytest.mark.parametrize(("kind", "scale"), [("Q4_0", np.nan), ("Q6_K", 60_000)])
def test_a_scale_that_float16_cannot_hold_is_refused(kind, scale):
    with pytest.raises(MoEJaxError, match="NaN or beyond float16"):
        blocks.convert(kind, random_blocks(kind, (2, 256), scale=scale)[0])


def weights_of(module):
    """With any n-gram tables. A GGUF has only the product of an attention residual's query and its norm."""
    values = {site.path: jax.device_get(site.variable.get_value()) for site in sites(module)}
    for path in [path for path in values if path.endswith("_connection.query")]:
        values[path] = values[path] * values.pop(path.replace("query", "norm.weight"))
    for layer, block in enumerate(getattr(module, "layers", ())):
        if block.ngrams is not None:
            values[f"layers.{layer}.ngrams"] = block.ngrams.table.look_up(np.arange(1200).reshape(-1, 3) * 7 % 277)
    return {
        path: np.stack([values_of_view(one[i]) for i in range(len(one))])
        if len(one.shape) == 3
        else values_of_view(one)
        for path, one in values.items()
    }


def assert_same_weights(actual, wanted, tolerance=1e-6):
    actual, wanted = weights_of(actual), weights_of(wanted)
    assert actual.keys() == wanted.keys()
    for path, values in wanted.items():
        np.testing.assert_allclose(
            actual[path], values, rtol=0, atol=tolerance * max(1, np.abs(values).max()), err_msg=path
        )


def load(path, **options):
    return moe_jax.load(path, dtype="float32", **options)


QUICK = ("granite", "gpt_oss_mxfp4", "deepseek_v2", "qwen3_5", "qwen4", "gemma4")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_a_converted_family_has_its_sources_config_and_weights(name, tmp_path):
    path, folder = converted(name, tmp_path), write_source(name, tmp_path / "source", patterned=True)
    model, source = load(path), load(folder)
    assert model.model_type == source.model_type
    assert model.config == source.config
    assert_same_weights(model, source)
    if name == "glm_5":
        assert_same_weights(
            DraftLoader(open_source(model.folder), model).read(), DraftLoader(open_source(folder), source).read()
        )


@pytest.fixture(scope="module")
def newly_converted(tmp_path_factory):
    if not (checkout := os.environ.get("LLAMA_CPP")):
        pytest.skip("LLAMA_CPP names no checkout of llama.cpp")
    folder = tmp_path_factory.mktemp("converted")
    subprocess.run([sys.executable, "-m", "tests.fixtures.make_gguf", checkout, folder], check=True)
    return folder


@pytest.mark.torch
@pytest.mark.parametrize("name", CASES)
def test_a_family_through_llama_cpps_converter_has_its_sources_logits(name, newly_converted, tmp_path):
    if (checkpoint := CASES[name].checkpoint) in CONFIGS:  # DeepSeek-V4's largest pool has 128 tokens.
        ids, layout = np.random.default_rng(0).integers(0, 280, (1, 140)), "single"
    else:
        ids, layout = expected(checkpoint)["input_ids"], "tep2"
    wanted = load(write_source(name, tmp_path / "source", patterned=False))(ids)
    assert_close(load(newly_converted / f"{name}.gguf", layout=layout)(ids), wanted, 1e-4)


@pytest.mark.torch
@pytest.mark.parametrize(
    "name",
    [
        *("granite", "gpt_oss_mxfp4", "deepseek_v2", "glm4_moe_lite", "llama", "qwen3_5"),
        *("qwen4", "gemma4", "deepseek_v4", "kimi_linear", "nemotron_h_moe"),
    ],
)
def test_transformers_loads_an_export(name, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = load(converted(name, tmp_path))
    train.export(model, tmp_path / "export")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "export", experts_implementation="eager")
    assert_close(theirs(torch.tensor(IDS)).logits.detach().numpy(), model(IDS), 1e-4)
    if name == "granite":
        ours, source = (AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "export", GRANITE))
        assert ours.encode("<bos>é 1") == source.encode("<bos>é 1")


@pytest.mark.torch
@pytest.mark.parametrize("name", ["glm5_next", "minimax_m3"])
def test_transformers_loads_an_export_that_lacks_its_vision_tower(name, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    model = load(converted(name, tmp_path))
    train.export(model, folder := tmp_path / "export")
    small = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 8, "out_hidden_size": 32}
    fields = json.loads((folder / "config.json").read_text()) | {"projector_hidden_size": 8}
    config = AutoConfig.for_model(**fields, vision_config=small | {"num_heads": 2, "num_attention_heads": 2})
    theirs = AutoModelForImageTextToText.from_pretrained(folder, config=config, experts_implementation="eager")
    short = IDS[:, :6]  # No indexer leaves out a key, so none breaks ties among the pattern's scores.
    assert_close(theirs(torch.tensor(short)).logits.detach().numpy(), model(short), 1e-4)


def test_files_of_older_converters_give_the_same_model(tmp_path):
    metadata, tensors = read(path := converted("deepseek_v2", tmp_path))
    source = load_file(write_source("deepseek_v2", tmp_path / "source", patterned=True) / "model.safetensors")
    for layer in range(2):
        whole = source[f"model.layers.{layer}.self_attn.kv_b_proj.weight"].astype(np.float32), Type.F32
        tensors |= {f"blk.{layer}.attn_{k}_b.weight": value for k, value in {"kv": whole, "k": None, "v": None}.items()}
    sizes = {"key_length": 12, "value_length": 8, "key_length_mla": None, "value_length_mla": None, "head_count_kv": 8}
    metadata |= {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    assert_same_weights(load(write(tmp_path / "whole_kv.gguf", metadata, tensors)), load(path))

    metadata, tensors = read(path := converted("mixtral", tmp_path))
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{i}"): (x, Type.F32) for i, x in enumerate(tensors.pop(name)[0])}
    assert_same_weights(load(write(tmp_path / "apart.gguf", metadata, tensors)), load(path))


def quantised(name, folder, kinds):
    """A converted model at sizes that whole blocks fill, with `kinds` in turn for its matrices; and it in float32."""
    metadata, tensors = read(converted(name, folder))
    prefix = metadata["general.architecture"]
    keys, sides = {
        "granite": (
            {"embedding_length": 256, "feed_forward_length": 256, "rope.dimension_count": 32},
            {64: 256, 32: 256, 16: 64},
        ),
        "deepseek_v2": (
            {
                "embedding_length": 256,
                "feed_forward_length": 256,
                "expert_feed_forward_length": 128,
                "attention.kv_lora_rank": 128,
            },
            {32: 256, 16: 128},
        ),
        "qwen3_next": ({"embedding_length": 256, "ssm.inner_size": 256}, {32: 256}),
        "qwen3_5": ({"embedding_length": 256, "ssm.inner_size": 256}, {32: 256}),
    }[name]
    own = {"attn_kv_a_mqa": (136, 256)}
    if "ssm.inner_size" in keys:
        own = {"attn_qkv": (280, 256), "attn_gate": (256, 256), "ssm_out": (256, 256), "ssm_norm": (64,)}
        own["ssm_conv1d"] = (280, metadata[f"{prefix}.ssm.conv_kernel"])
    rng = np.random.default_rng(0)
    for number, (key, (values, _)) in enumerate(tensors.items()):
        shape = own.get(key.split(".")[-2]) or tuple(sides.get(side, side) for side in values.shape)
        if len(shape) > 1 and shape[-1] % 128 == 0 and "gate_inp" not in key:
            kind = kinds[number % len(kinds)]
            tensors[key] = random_blocks(kind if shape[-1] % 256 == 0 else "Q5_0", shape, number)
        elif shape != values.shape:
            tensors[key] = rng.normal("norm" in key, 0.05, shape).astype(np.float32), Type.F32
    metadata |= {f"{prefix}.{key}": value for key, value in keys.items()}
    return write(folder / "packed.gguf", metadata, tensors), write(folder / "floats.gguf", metadata, as_floats(tensors))


MIXED = ["Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "Q5_K", "Q4_0", "Q2_K"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "kinds"),
    [
        ("granite", "tep2", MIXED),
        ("deepseek_v2", "single", MIXED),
        ("qwen3_next", "single", MIXED[:4]),
        ("qwen3_5", "tep2", MIXED),
        *(extra("qwen3_next", "single", kinds) for kinds in (MIXED[1:3], MIXED[2:4], ["MXFP4", "Q4_1"], ["NVFP4"])),
        extra("granite", "ttp2ep2", PACKED),
    ],
)
def test_a_file_of_mixed_types_stays_packed_and_has_the_decoded_weights(name, layout, kinds, tmp_path):
    packed, floats = quantised(name, tmp_path, kinds)
    model, source = load(packed, layout=layout), open_source(packed)
    assert_same_weights(model, load(floats, layout=layout), 5e-4)
    stored = storages_of(model)
    assert {"embedding.weight", "layers.1.moe.experts.gate"} <= dict(stored).keys()
    assert name == "deepseek_v2" or "layers.0.attention.out.weight" in dict(stored)
    assert storages_of(skeleton(source.config, model.runtime, source.format)) == stored  # As `fit` sizes it.
    assert name != "qwen3_next" or "FP4" in kinds[0] or "layers.0.attention.qkvz.weight" in dict(stored)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen4", "gemma4", *map(extra, sorted(CONFIGS.keys() - {"qwen4", "gemma4"}))])
def test_a_newer_family_stays_packed_and_has_the_decoded_weights(name, tmp_path):
    metadata, tensors = read(converted(name, tmp_path))
    for number, (key, (values, kind)) in enumerate(tensors.items()):
        if kind == Type.F32 and values.ndim > 1 and values.shape[-1] % 32 == 0 and not re.search("norm|gate_inp", key):
            tensors[key] = random_blocks(["Q4_0", "Q8_0", "IQ4_NL"][number % 3], values.shape, number)
    packed, floats = write(tmp_path / "packed.gguf", metadata, tensors), tmp_path / "floats.gguf"
    model, source = load(packed), open_source(packed)
    assert_same_weights(model, load(write(floats, metadata, as_floats(tensors))))
    assert "embedding.weight" in dict(stored := storages_of(model))
    assert storages_of(skeleton(source.config, model.runtime, source.format)) == stored


def with_table(kind, path):
    """Qwen4 with rows of 256 in its n-gram table, and those rows as the device's formats give them."""
    table = random_blocks(kind, (512, 256))
    wider = {
        f"blk.1.ple_{name}.weight": random_blocks("Q8_0", (rows, 1024)) for name, rows in [("key", 96), ("value", 32)]
    }
    changed("qwen4", path, tensors=wider | {"per_layer_token_embd.weight": table})
    return path, values_of_view(blocks.convert(kind, table[0]))


@pytest.mark.parametrize("kind", [kind if kind == "Q4_K" else extra(kind) for kind in PACKED])
def test_a_quantised_ngram_table_stays_in_its_file_and_is_decoded_without_jax(kind, tmp_path, caplog):
    path, wanted = with_table(kind, tmp_path / "model.gguf")
    table, rows = load(path).layers[1].ngrams.table, np.array([511, 0, 7, 7, 300])
    with jax.transfer_guard("disallow_explicit"):
        assert_close(table.read(rows), wanted[rows], 2**-9)
    assert "widened" not in caplog.text
    os.truncate(path, 1000)
    with pytest.raises(MoEJaxError, match="model.gguf has changed"):
        table.read(rows)


@pytest.mark.slow
def test_a_step_reads_a_quantised_ngram_table_and_an_export_has_it(tmp_path):
    path, _ = with_table("Q6_K", tmp_path / "model.gguf")
    metadata, tensors = read(path)
    model = load(path)
    assert_close(model(IDS), load(write(tmp_path / "floats.gguf", metadata, as_floats(tensors)))(IDS), 1e-4)
    train.export(model, tmp_path / "export")
    assert_same_weights(load(tmp_path / "export"), model)


def test_ngrams_stop_at_their_own_token_whatever_ends_a_reply(tmp_path):
    vocabulary = {key: value for key, value in read(converted("granite", tmp_path))[0].items() if "tokenizer" in key}
    source = open_source(changed("qwen4", tmp_path / "model.gguf", vocabulary))
    assert (source.config.ngrams_of(1).separator_id, source.fields["eos_token_id"]) == (13, [13, 2])


@pytest.mark.slow
def test_gemmas_scales_of_experts_are_applied_once_when_nvfp4_has_them(tmp_path):
    metadata, tensors = read(converted("gemma4", tmp_path))
    for layer in range(3):
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = random_blocks("Q8_0", (6, 128, 32))
        tensors[f"blk.{layer}.ffn_down_exps.weight"] = down = random_blocks("NVFP4", (6, 32, 64))
        tensors[f"blk.{layer}.ffn_down_exps.scale"] = (scales := np.linspace(0.5, 2, 6, dtype=np.float32)), Type.F32
    weights = weights_of(
        load(write(tmp_path / "model.gguf", metadata | {"gemma4.expert_feed_forward_length": 64}, tensors))
    )
    product = weights["layers.2.moe.experts.down"] * weights["layers.2.moe.router.expert_scales"][:, None, None]
    assert_close(product, decoded(down) * scales[:, None, None], 1e-6)


@pytest.mark.parametrize("parts", [("first_half", "second_half"), ("odd", "even")])
def test_gate_and_up_of_different_types_are_one_tensor_and_two(parts):
    tensors = {"Q8_0": random_blocks("Q8_0", (4, 32)), "IQ4_NL": random_blocks("IQ4_NL", (4, 32))}
    halves = [
        Converted(
            (4, 32), blocks.TYPES[kind].storage, lambda rows, kind=kind: blocks.convert(kind, tensors[kind][0][rows])
        )
        for kind in tensors
    ]
    fused = Fused.of(dict(zip(parts, halves, strict=True)))
    for part, half, tensor in zip(parts, halves, tensors.values(), strict=True):
        assert part_of(fused, part) is half
        np.testing.assert_array_equal(part_of(values_of_view(fused), part), decoded(tensor))


def test_nvfp4s_overall_scales_are_applied(tmp_path):
    name, scales = "blk.1.ffn_down_exps", np.linspace(0.5, 2, 8, dtype=np.float32)
    tensor = random_blocks("NVFP4", (8, 32, 64))
    changes = {f"{name}.weight": tensor, f"{name}.scale": (scales, Type.F32), f"{name}.input_scale": (scales, Type.F32)}
    weights = weights_of(load(changed("gpt_oss_mxfp4", tmp_path / "model.gguf", tensors=changes)))
    assert_close(weights["layers.1.moe.experts.down"], decoded(tensor) * scales[:, None, None], 1e-6)


def test_one_line_gives_the_cost_of_widening(tmp_path, caplog):
    path, _ = quantised("granite", tmp_path, ["IQ2_XXS"])
    weights = sum(decoded(tensor).size for tensor in read(path)[1].values() if tensor[1] == Type.IQ2_XXS)
    with caplog.at_level(logging.WARNING):
        open_source(path)
    [line] = caplog.messages
    assert f"IQ2_XXS are widened without loss, and take {weights * 8.5 / 8e6:.1f} MB" in line
    assert f"{weights * 66 / 256e6:.1f} MB in the file" in line


@pytest.mark.slow
def test_a_packed_file_chats_trains_and_exports(tmp_path):
    packed, floats = quantised("granite", tmp_path, ["Q8_0", "Q4_0", "IQ4_NL"])  # These are exact.
    reference, chat = load(floats), [{"role": "user", "content": "héllo"}]
    options = {"dtype": "float32", "kv_cache": {"max_tokens": 256}, "max_batch_size": 1, "max_num_tokens": 32}
    with moe_jax.LLM(packed, **options) as llm:
        [reply] = llm.chat(chat, greedy(1))
    assert tokens_of([reply]) == [[int(reference(np.array([reply.prompt_token_ids]))[0, -1].argmax())]]

    (data := tmp_path / "data.jsonl").write_text(json.dumps({"text": "one two three four"}) + "\n")
    recipe = train.FinetuneConfig(
        data=data,
        output=tmp_path / "run",
        export=tmp_path / "export",
        steps=2,
        lora_rank=2,
        learning_rate=0.03,
        seq_len=32,
        eval_fraction=0,
    )
    train.finetune(packed, recipe, dtype="float32")
    tuned = load(packed, adapter=tmp_path / "run")(IDS)
    assert np.abs(tuned - reference(IDS)).max() > 1e-2
    assert_close(load(tmp_path / "export")(IDS), tuned, 1e-4)
    assert not list((tmp_path / "export").glob("gguf*"))
    assert (tmp_path / "export" / "tokenizer.json").exists()


@pytest.mark.slow
def test_quantize_packs_a_file_of_floats_as_it_does_the_source(tmp_path):
    metadata, tensors = read(converted("granite", tmp_path))
    halves = {name: (x.astype(np.float16), Type.F16) for name, (x, _) in tensors.items() if x.ndim > 1}
    model = load(write(tmp_path / "f16.gguf", metadata, tensors | halves), quantize="int4-all")
    source = load(write_source("granite", tmp_path / "source", patterned=True), quantize="int4-all")
    assert storages_of(model) == storages_of(source) != frozenset()
    assert_same_weights(model, source)
    with pytest.raises(MoEJaxError, match="already quantised, as GGUF MXFP4"):
        load(converted("gpt_oss_mxfp4", tmp_path), quantize="int4")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3_next", "gpt_oss", *map(extra, ["kimi_k2", "gemma4", "glm5_next", "minimax_m3"])]
)
def test_an_export_has_the_sources_tensors(name, tmp_path):
    model = load(converted(name, tmp_path))
    train.export(model, tmp_path / "export")
    source = load_file(write_source(name, tmp_path / "source", patterned=True) / "model.safetensors")
    exported = {key: x for path in (tmp_path / "export").glob("*.safetensors") for key, x in load_file(path).items()}
    assert exported.keys() == source.keys()
    for key, values in source.items():
        np.testing.assert_allclose(exported[key], values.astype(np.float32), atol=1e-6, err_msg=key)
    assert open_source(tmp_path / "export").config == model.config


def test_a_model_cut_short_has_the_first_layers(tmp_path):
    path = converted("gpt_oss_mxfp4", tmp_path)
    whole, short = load(path), load(path, num_layers=1)
    assert short.config == dataclasses.replace(whole.config, num_layers=1)
    assert_same_weights(short.layers[0], whole.layers[0])
