"""`train.export`."""

import dataclasses
import json
import os
import stat

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import MoEJaxError, train
from moe_jax.checkpoint.writing.export import NewFolder
from tests.helpers import FIXTURES, GRANITE, assert_close, assign, copy_checkpoint, expected


def tensors_in(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


@pytest.mark.parametrize("name", ["granite", "gpt_oss", "mixtral", "glm_5"])
def test_an_export_has_the_tensors_that_transformers_wrote(name, tmp_path):
    train.export(moe_jax.load(FIXTURES / name, layout="tep4"), tmp_path / "copy")
    np.testing.assert_equal(tensors_in(tmp_path / "copy"), load_file(FIXTURES / name / "model.safetensors"))


def test_kimi_k2_is_exported_under_the_name_that_transformers_knows(tmp_path):
    from transformers import AutoConfig

    train.export(moe_jax.load(FIXTURES / "kimi_k2", dtype="float32"), tmp_path / "copy")
    assert type(AutoConfig.from_pretrained(tmp_path / "copy")).__name__ == "DeepseekV3Config"
    wanted = expected("kimi_k2")
    logits = moe_jax.load(tmp_path / "copy", dtype="float32")(wanted["input_ids"])
    assert_close(logits, wanted["logits"], 1e-4)


def test_it_needs_no_weight_files_and_keeps_what_goes_with_them(tmp_path):
    source = copy_checkpoint(GRANITE, tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    kept = {
        "LICENSE": "Terms",
        "additional_chat_templates/tool_use.jinja": "{{ tools }}",
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["splitting.Own", null]}}',
        "splitting.py": "from .declaring import tools",
        "declaring.py": "tools = 1",
    }
    for name, text in (kept | {"private.py": ""}).items():
        (source / name).write_text(text)
    model, out = moe_jax.load(source), tmp_path / "elsewhere"
    (source / "model.safetensors").unlink()
    (tmp_path / "link").symlink_to(out)
    before = os.umask(0o027)
    try:
        train.export(model, tmp_path / "link")
    finally:
        os.umask(before)
    np.testing.assert_equal(tensors := tensors_in(out), tensors_in(GRANITE))
    assert {name: (out / name).read_text() for name in kept} == kept
    assert not (out / "private.py").exists()
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.rglob("*")} == {0o640, 0o750}
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in tensors.values())


def test_kimis_vision_weights_are_carried_over(tmp_path):
    source, vision = copy_checkpoint(FIXTURES / "kimi_k25_int4", tmp_path / "source"), np.arange(3, dtype=np.float32)
    save_file(tensors_in(source) | {"vision_tower.a": vision}, source / "model.safetensors")
    train.export(moe_jax.load(source, num_layers=1), tmp_path / "out")
    np.testing.assert_equal(tensors_in(tmp_path / "out")["vision_tower.a"], vision)


@pytest.mark.parametrize(("size", "dtype"), [(1e-4, "float32"), (1.0, "bfloat16")])
def test_by_default_an_export_is_as_wide_as_the_adapters_change_needs(tmp_path, caplog, size, dtype):
    train.add_lora(model := moe_jax.load(GRANITE, dtype="bfloat16", num_layers=1), 2, targets="attention")
    assign((q := model.layers[0].attention.q).lora.b, size)
    train.export(model, tmp_path / "out")
    written = tensors_in(tmp_path / "out")["model.layers.0.self_attn.q_proj.weight"]
    change = 2 * np.asarray(q.lora.b[...]) @ np.asarray(q.lora.a[...])
    assert_close(np.float32(written) - np.float32(q.weight[...]), change, 0.02)
    assert (written.dtype.name, moe_jax.load(tmp_path / "out").runtime.dtype.name, caplog.text) == (dtype, dtype, "")
    train.export(model, tmp_path / "narrow", dtype="bfloat16")
    assert ("Rounding to bfloat16 moves the weights by" in caplog.text) == (dtype == "float32")


def test_a_draft_layers_packed_weights_are_expanded(tmp_path):
    source, name = copy_checkpoint(FIXTURES / "qwen3_5", tmp_path / "source"), "mtp.layers.0.self_attn.q_proj.weight"
    draft = {name: np.full((130, 32), 224, jnp.float8_e4m3fn), name + "_scale_inv": np.float32([[0.5], [0.25]])}
    save_file(tensors_in(source) | draft | {"mtp.norm.weight": np.ones(3, np.float32)}, source / "model.safetensors")
    train.export(moe_jax.load(source), tmp_path / "out")
    drafts = {name: x for name, x in tensors_in(tmp_path / "out").items() if name.startswith("mtp.")}
    np.testing.assert_equal(drafts, {name: np.tile([[112]] * 128 + [[56]] * 2, 32), "mtp.norm.weight": np.ones(3)})


def test_an_export_that_would_lack_the_sources_draft_layer_fetches_it_or_is_refused(tmp_path, monkeypatch):
    source = copy_checkpoint(FIXTURES / "qwen3_5", tmp_path / "source")
    shards = dict.fromkeys(tensors_in(source), "main.safetensors") | {"mtp.norm.weight": "draft.safetensors"}
    (source / "model.safetensors").rename(source / "main.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    model = moe_jax.load(source, num_layers=1)
    with pytest.raises(MoEJaxError, match=r"copies the tensors mtp\.\*.*draft.safetensors is missing"):
        train.export(model, tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]

    def fetch(hub_id, folder, names):
        assert (hub_id, folder.name, names) == ("org/tiny", "source", ["draft.safetensors"])
        save_file({"mtp.norm.weight": np.ones(3, np.float32)}, folder / names[0])

    monkeypatch.setattr("moe_jax.checkpoint.reading.hub.fetch", fetch)
    model.origin = dataclasses.replace(model.origin, hub_id="org/tiny")
    train.export(model, tmp_path / "out")
    assert tensors_in(tmp_path / "out")["mtp.norm.weight"].tolist() == [1, 1, 1]


def test_what_a_killed_export_left_goes_with_the_next_but_a_running_ones_stays(tmp_path):
    killed, running = NewFolder(tmp_path / "killed"), NewFolder(tmp_path / "running")
    for draft in (killed, running):
        draft.add({"a": np.zeros(1)})
    killed._lock.close()  # As the end of its process would.
    train.export(moe_jax.load(GRANITE, num_layers=1), tmp_path / "out")
    running.finish({"config.json": {}})
    running.close()
    assert (sorted(os.listdir(tmp_path)), list(tmp_path.glob("*/.*"))) == (["out", "running"], [])


def test_a_full_disk_leaves_nothing(tmp_path, full_disk):
    model = moe_jax.load(GRANITE, num_layers=1)
    with full_disk(50_000), pytest.raises(MoEJaxError, match="Cannot write .*out: .*File too large"):
        train.export(model, tmp_path / "out")
    assert os.listdir(tmp_path) == []
