"""`train.export`."""

import json
import os
import stat

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import MoEJaxError, train
from tests.helpers import FIXTURES, GRANITE, assert_close, assign, copy_checkpoint, expected, variables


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


def test_rounding_that_rivals_the_adapters_is_reported(tmp_path, caplog):
    train.add_lora(model := moe_jax.load(GRANITE, num_layers=1), 2, targets="attention")
    for path, variable in variables(model).items():
        if path.endswith("lora.b"):
            assign(variable, 1e-4)
    train.export(model, tmp_path / "wide", dtype="float32")
    assert caplog.text == ""
    train.export(model, tmp_path / "narrow", dtype="bfloat16")
    assert "Rounding to bfloat16 moved the weights by" in caplog.text


def test_a_full_disk_leaves_nothing(tmp_path, full_disk):
    model = moe_jax.load(GRANITE, num_layers=1)
    with full_disk(50_000), pytest.raises(MoEJaxError, match="Cannot write .*out: .*File too large"):
        train.export(model, tmp_path / "out")
    assert os.listdir(tmp_path) == []
