"""`train.export(packed=True)` of models that were quantised here. `test_formats.py` exports what others quantised."""

import contextlib
import json
import os

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import moe_jax
from moe_jax import MoEJaxError, train
from moe_jax.checkpoint.skeleton import fill_randomly, pack_chosen, place, sites, storages_of
from moe_jax.checkpoint.writing.export import write_model
from moe_jax.quant.packed import Packed, Storage
from tests import oracle
from tests.helpers import FIXTURES, GRANITE, STORAGES, assert_close, copy_checkpoint, expected, extra, variables
from tests.quantised_files import CASES, LAYER, modules_of, write_expanded
from tests.test_export import tensors_in

IDS = expected("granite")["input_ids"]


def values_in(model):
    held = {path: jax.device_get(variable.get_value()) for path, variable in variables(model).items()}
    return {path: oracle.unpack(x) if isinstance(x, Packed) else np.float64(x) for path, x in held.items()}


def bytes_in(model):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(variables(model)))


def with_storages(folder, storages):
    model = moe_jax.load(folder, dtype="float32")
    pack_chosen(model, model.runtime, storages.items())
    fill_randomly(place(model))
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantize", "options"),
    [("int4-all", {"layout": "tep2", "num_slots": 10}), ("fp8", {}), extra("int4", {}), extra("int8", {})],
)
def test_granite_is_saved_as_the_mixtral_that_has_its_logits(tmp_path, quantize, options):
    model = moe_jax.load(GRANITE, quantize=quantize, dtype="float32", **options)
    train.export(model, tmp_path / "out", packed=True)
    assert moe_jax.load(tmp_path / "out").config == model.config
    again = moe_jax.load(copy_checkpoint(tmp_path / "out", tmp_path / "as others see it", moe_jax_original=...))
    assert again.model_type == "mixtral"
    assert dict(storages_of(again))["layers.1.moe.experts.down"].format == quantize.removesuffix("-all")
    assert_close(again(IDS), model(IDS))


@pytest.mark.parametrize("quantize", ["int4-all", "int8", "fp8"])
def test_a_saved_model_has_the_same_weights_in_the_same_storages(tmp_path, caplog, quantize):
    source = copy_checkpoint(write_expanded(tmp_path / "plain", "gptq"), tmp_path / "source", dtype="bfloat16")
    train.export(model := moe_jax.load(source, quantize=quantize), tmp_path / "out", packed=True)
    again = moe_jax.load(tmp_path / "out")
    np.testing.assert_equal(values_in(again), values_in(model))
    assert (storages_of(again), caplog.text) == (storages_of(model), "")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] < 1.06 * bytes_in(model)


def test_an_experts_scales_are_written_in_a_type_that_holds_their_products(tmp_path):
    """transformers multiplies them by the codes in that type, and keeps all the experts in the type of the first."""
    source = write_expanded(tmp_path / "source", "gptq")
    for quantize, dtype, largest in (("int4", np.float16, 8), ("int8", np.float32, 128)):
        train.export(moe_jax.load(source, quantize=quantize), tmp_path / quantize, packed=True)
        first, scales = (
            tensors_in(tmp_path / quantize)[f"{LAYER}mlp.experts.{i}.up_proj.weight_scale"] for i in (0, 1)
        )
        codes = np.arange(-largest, largest)[:, None, None]
        np.testing.assert_array_equal(scales * codes.astype(dtype), np.float64(scales) * codes)
        assert (first.dtype, scales.dtype) == (np.float32, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["Q6_K", "int4-g64", "fp8-32x32", extra("Q5_0"), extra("mxfp8")])
def test_a_tied_table_and_fused_experts_are_saved_in_other_storages(tmp_path, caplog, storage):
    source = copy_checkpoint(FIXTURES / "gpt_oss_mxfp4", tmp_path / "source", tie_word_embeddings=True)
    tensors = {name: x for name, x in tensors_in(source).items() if name != "lm_head.weight"}
    save_file(tensors, source / "model.safetensors")
    paths = ["embedding.weight", *(f"layers.0.moe.experts.{name}" for name in ("gate", "up", "down"))]
    model = with_storages(source, dict.fromkeys(paths, STORAGES[storage]))
    train.export(model, tmp_path / "out", packed=True)
    np.testing.assert_equal(values_in(moe_jax.load(tmp_path / "out")), values_in(model))
    assert "transformers cannot read packed experts in fused tensors" in caplog.text


def test_gpt_oss_is_saved_with_the_tensors_that_it_was_published_with(tmp_path):
    train.export(moe_jax.load(FIXTURES / "gpt_oss_mxfp4"), tmp_path / "out", packed=True)
    np.testing.assert_equal(tensors_in(tmp_path / "out"), tensors_in(FIXTURES / "gpt_oss_mxfp4"))
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"


def test_each_group_of_weights_is_needed_only_while_it_is_loaded(tmp_path):
    model, groups = moe_jax.load(GRANITE, quantize="int4-all"), []
    train.export(model, tmp_path / "whole", packed=True)
    held = {site.path: site.variable.get_value() for site in sites(model)}

    @contextlib.contextmanager
    def loaded(group):
        groups.append({tuple(site.path.split(".")[:2]) for site in group})
        for site in group:
            site.variable.set_value(held[site.path])
        yield
        place(model)

    write_model(place(model), tmp_path / "streamed", packed=True, loaded=loaded)
    np.testing.assert_equal(tensors_in(tmp_path / "streamed"), tensors_in(tmp_path / "whole"))
    assert [len(group) for group in groups] == [1] * 4


@pytest.mark.parametrize(
    ("name", "storage", "message"),
    [
        ("granite", STORAGES["Q4_K"], "no float offsets"),
        ("granite", STORAGES["IQ4_XS"], "no table of levels"),
        ("gpt_oss_mxfp4", Storage.usual("int8"), "cannot hold it in one tensor with layers.1.moe.experts.up"),
    ],
)
def test_what_compressed_tensors_cannot_hold_is_refused_before_anything_is_written(tmp_path, name, storage, message):
    model = moe_jax.load(FIXTURES / name)
    pack_chosen(model, model.runtime, [("layers.1.moe.experts.gate", storage)])
    with pytest.raises(MoEJaxError, match=f"layers.1.moe.experts.gate is in .*{message}"):
        train.export(model, tmp_path / "out", packed=True)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_an_adapter_is_merged_only_into_weights_that_are_not_packed(tmp_path):
    source = write_expanded(tmp_path / "source", "gptq")
    train.add_lora(model := moe_jax.load(source, quantize="int4"), 2)
    with pytest.raises(MoEJaxError, match=r"experts\.\w+ is packed.*quantise that folder.*export_adapter"):
        train.export(model, tmp_path / "out", packed=True)
    train.add_lora(model := moe_jax.load(source, quantize="int4"), 2, targets=["attention"])
    q = model.layers[0].attention.q
    q.lora.b.set_value(q.lora.b[...] + 1)
    train.export(model, tmp_path / "out", packed=True)
    wanted = q.weight[...] + q.lora.scale * np.asarray(q.lora.b[...]) @ np.asarray(q.lora.a[...])
    assert_close(tensors_in(tmp_path / "out")[f"{LAYER}self_attn.q_proj.weight"], wanted)


@pytest.mark.parametrize("case", ["gptq-reordered", "awq", "ct-int4-zero-points", "ct-nvfp4"])
def test_a_draft_layer_in_any_layout_is_exported_expanded(tmp_path, case):
    settings = CASES[case].settings | {"ignore": ["re:model|lm_head"], "modules_to_not_convert": ["model"]}
    source = copy_checkpoint(FIXTURES / "qwen3_5", tmp_path / "source", quantization_config=settings)
    (parts, values), module = modules_of(case)[f"{LAYER}self_attn.v_proj"], "mtp.layers.0.self_attn.v_proj"
    draft = {f"{module}.{ending}": x.copy(order="C") for ending, x in parts.items()}
    save_file(tensors_in(source) | draft, source / "model.safetensors")
    train.export(moe_jax.load(source, dtype="float32"), tmp_path / "out")
    written = {name: x for name, x in tensors_in(tmp_path / "out").items() if name.startswith("mtp.")}
    assert written.keys() == {f"{module}.weight"}
    assert_close(written[f"{module}.weight"], values, 3e-7)
