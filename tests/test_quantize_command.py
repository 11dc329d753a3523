"""`moe-jax quantize`: what it writes, how much it holds, and what it refuses."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.checkpoint.memory import total_bytes
from moe_jax.checkpoint.writing.export import NewFolder
from moe_jax.commands import quantize as command
from tests.helpers import FIXTURES, GRANITE, copy_checkpoint, expected, extra


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantize", "dtype"),
    [
        ("granite", "int4-all", "bfloat16"),
        extra("granite", "int4", "float32"),
        extra("granite", "int8", "float32"),
        extra("granite", "int4-all", "float16"),
    ],
)
def test_the_folder_reloads_as_the_model_that_load_quantises(name, quantize, dtype, tmp_path):
    ids, folder = expected("granite")["input_ids"] % 100, tmp_path / "packed"
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"token_ids": ids.ravel().tolist()}))
    flags = f"--model {FIXTURES / name} --quantize {quantize} --calibration {file} --dtype {dtype} --output {folder}"
    command.main(flags.split())
    saved, wanted = (
        moe_jax.load(folder),
        moe_jax.load(FIXTURES / name, quantize=quantize, calibration=file, dtype=dtype),
    )
    assert (saved.model_type, saved.config, total_bytes(saved)) == (
        wanted.model_type,
        wanted.config,
        total_bytes(wanted),
    )
    np.testing.assert_array_equal(saved(ids), wanted(ids))
    moe_jax.train.export(saved, tmp_path / "expanded", dtype="float32")
    assert (
        load_file(tmp_path / "expanded/model-00002.safetensors").keys()
        < load_file(GRANITE / "model.safetensors").keys()
    )
    assert moe_jax.load(tmp_path / "expanded").config == wanted.config


def test_only_one_layer_is_held_at_a_time(tmp_path, monkeypatch):
    def held():
        return sum(array.nbytes for array in jax.live_arrays() if id(array) not in before)

    def add(self, tensors, add=NewFolder.add):
        sizes.append(held())
        add(self, tensors)

    model = moe_jax.load(GRANITE, quantize="int8")
    before, sizes = {id(array): array for array in jax.live_arrays()}, []
    monkeypatch.setattr(NewFolder, "add", add)
    moe_jax.quantize(GRANITE, tmp_path / "packed", "int8")
    assert 0.9 < max(sizes) / total_bytes(model.layers[0]) < 1.1


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (FIXTURES / "deepseek_v3_fp8", {}, "already quantised, as fp8"),
        (FIXTURES / "llama", {"quantize": "int4"}, "packs only experts, and this model has none"),
        (GRANITE, {"quantize": "q4_k_m"}, "int4-all"),
        (GRANITE, {"adapter": "run"}, "Unknown option 'adapter'"),
        (GRANITE, {"calibration": "absent.txt"}, "absent.txt"),
        ("granite-1b", {}, "A preset has no weights"),
    ],
)
def test_a_refusal_writes_nothing(source, options, message, tmp_path):
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.quantize(source, tmp_path / "packed", **options)
    assert not list(tmp_path.iterdir())


def test_the_source_is_never_overwritten(tmp_path):
    with pytest.raises(MoEJaxError, match="already exists"):
        moe_jax.quantize(copy_checkpoint(GRANITE, tmp_path), tmp_path)
