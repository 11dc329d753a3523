"""`train.Checkpoints`: whose files it touches, and what it refuses."""

import json
import os
import shutil
import time

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import MoEJaxError, train
from moe_jax.checkpoint.reading.tensors import Tensor, digest_of
from moe_jax.engine.setup import prepare
from moe_jax.moe.layer import disabled_experts
from tests.helpers import GRANITE, arrays, assign, copy_checkpoint, variables


@pytest.fixture(scope="module")
def model():
    train.add_lora(model := moe_jax.load(GRANITE, num_layers=1), 2, targets="attention")
    return model


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def test_only_its_own_old_steps_are_deleted(model, tmp_path):
    for name in ("1/notes", "9/notes", "01/arrays", "2.orbax-checkpoint-tmp/notes", "3.orbax-checkpoint-tmp/arrays"):
        (tmp_path / name).mkdir(parents=True)
    with train.Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.save(4, model)
        checkpoints.extra()
        (tmp_path / "4/notes").write_text("The best so far.")
        checkpoints.save(np.int64(5), model)
        checkpoints.save(6, model)
        with pytest.raises(MoEJaxError, match="9 is in the way"):
            checkpoints.save(9, model)
    assert visible(tmp_path) == ["01", "1", "2.orbax-checkpoint-tmp", "4", "6", "9"]


def test_orbaxs_layout_on_disk_is_still_the_one_that_steps_are_recognised_by(model, tmp_path, monkeypatch):
    """Otherwise what a killed save left would silently stay, and every step would have the same time."""
    killed, rename = tmp_path / "killed", os.rename

    def copy_and_rename(old, new, **options):
        if os.path.basename(new) == "arrays":  # The step's folder is as a kill would leave it.
            shutil.copytree(unfinished := os.path.dirname(old), killed / os.path.basename(unfinished))
        rename(old, new, **options)

    monkeypatch.setattr(os, "rename", copy_and_rename)
    with train.Checkpoints(tmp_path / "run") as checkpoints:
        checkpoints.save(1, model)
    assert checkpoints.saved_at() == pytest.approx(time.time(), abs=600)
    assert len(visible(killed)) == 1
    with train.Checkpoints(killed) as checkpoints:
        checkpoints.start_writing()
    assert visible(killed) == []


def test_one_writes_and_a_reader_follows_it(model, tmp_path, caplog):
    reader, second = train.Checkpoints(tmp_path, read_only=True), train.Checkpoints(tmp_path)
    with train.Checkpoints(tmp_path, keep=1) as writer:
        for step in (1, 2):
            writer.save(step, model, None, {"position": np.int64(step), "loss": np.ones(2)})
            assert writer.extra() == reader.restore(model) == {"position": step, "loss": [1, 1]}
        with pytest.raises(MoEJaxError, match="Another run is writing"):
            second.save(3, model)
        with pytest.raises(MoEJaxError, match="read_only"):
            reader.save(3, model)
    with second:
        second.save(3, model)
    assert (reader.latest_step, caplog.text) == (3, "")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": 3.0}, "step must be a whole number"),
        ({"step": -1}, "step must be a whole number"),
        ({"extra": {"a": object()}}, "extra must be a mapping of JSON data"),
        ({"model": nnx.Module()}, "There is no MoE layer"),
        ({"optimizer": "adam"}, "must be an nnx.Optimizer"),
    ],
)
def test_a_save_that_could_not_be_read_back_is_refused_at_once(model, tmp_path, change, message):
    with pytest.raises(MoEJaxError, match=message):
        train.Checkpoints(tmp_path).save(**{"step": 1, "model": model} | change)
    assert visible(tmp_path) == []


@pytest.mark.parametrize("name", ["sweep[a]/run", "a\\b", "gs://bucket/run"])
def test_a_folder_that_orbax_could_not_read_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MoEJaxError, match="orbax cannot read|is a URL"):
        train.Checkpoints(name)
    assert visible(tmp_path) == []


def test_a_full_disk_costs_only_that_save(model, tmp_path, full_disk):
    with train.Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.save(1, model, None, {"n": 1})
        checkpoints.extra()
        with full_disk(1000), pytest.raises(MoEJaxError, match="Cannot save step 2 .* File too large"):
            checkpoints.save(2, model) or checkpoints.extra()
        assert (visible(tmp_path), checkpoints.restore(model)) == (["1"], {"n": 1})
        checkpoints.save(2, model)
    assert visible(tmp_path) == ["2"]


def test_a_restore_that_fails_leaves_the_model_as_it_was(model, tmp_path):
    with train.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, model)
    (tmp_path / "1/arrays/manifest.ocdbt").write_text("Torn")
    for layers, message in ((2, "another model"), (1, "damaged")):
        before = arrays(other := moe_jax.load(GRANITE, num_layers=layers))
        with pytest.raises(MoEJaxError, match=message):
            checkpoints.restore(other)
        assert other.lora is None
        np.testing.assert_equal(arrays(other), before)


def test_an_adapter_on_other_base_weights_gets_a_warning(model, tmp_path, caplog):
    with train.Checkpoints(tmp_path / "run") as checkpoints:
        checkpoints.save(1, model)
    for run in (tmp_path / "run", GRANITE.parents[1] / "released/0.1.0/run"):
        caplog.clear()
        moe_jax.load(folder := copy_checkpoint(GRANITE, tmp_path / "base"), num_layers=1, adapter=run)
        assert caplog.text == ""
        save_file(
            {name: -x for name, x in load_file(GRANITE / "model.safetensors").items()}, folder / "model.safetensors"
        )
        moe_jax.load(folder, num_layers=1, adapter=run)
        assert caplog.text.count("trained on other base weights") == 1


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.7.mlp.gate.weight", "model.norm.weight"])
def test_the_digest_sees_a_change_to_any_tensor_among_thousands_of_experts(name):
    names = [name, *(f"model.layers.{i // 1000}.mlp.experts.{i % 1000}.up_proj.weight" for i in range(9000))]
    tensors = {
        name: Tensor(name, "U8", (), np.zeros(10**6 if i == 0 else 8, np.uint8), None) for i, name in enumerate(names)
    }
    before = digest_of(tensors)
    tensors[name].data[-1] = 1
    assert digest_of(tensors) != before


def test_an_older_releases_digests_are_renewed_only_for_the_same_files():
    released = GRANITE.parents[1] / "released/0.2.0"
    old = json.loads((released / "results.jsonl").read_text().splitlines()[0])["settings"]["weights' digest"]
    stored = [{"weights' digest": digest} for digest in (old, "0" * 12)]
    (setup := prepare(GRANITE, {})).renew_digests(stored)
    assert [one["weights' digest"] for one in stored] == [setup.identity()["weights' digest"], "0" * 12]


def test_instances_with_other_adapters_are_other_models(model, tmp_path):
    for name in "ab":
        with train.Checkpoints(tmp_path / name) as checkpoints:
            checkpoints.save(1, model)
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    a, b, copy = (prepare(GRANITE, {"adapter": tmp_path / name}).description() for name in "abc")
    assert a == copy != b


def test_an_adapter_may_be_one_step_of_a_run(tmp_path):
    train.add_lora(model := moe_jax.load(GRANITE, num_layers=1), 2, targets="attention")
    name, variable = next(item for item in variables(model).items() if isinstance(item[1], nnx.LoRAParam))
    with train.Checkpoints(tmp_path / "run") as checkpoints:
        for step in (20, 40):
            assign(variable, step)
            checkpoints.save(step, model)
    shutil.copytree(tmp_path / "run/20", tmp_path / "best")
    for folder, step in (("run", 40), ("run/20/", 20), ("best", 20)):
        assert (arrays(moe_jax.load(GRANITE, num_layers=1, adapter=f"{tmp_path}/{folder}"))[name] == step).all()
    run, last, first = (
        prepare(GRANITE, {"adapter": tmp_path / "run" / step}).description() for step in ("", "40", "20")
    )
    assert run == last != first
    with pytest.raises(MoEJaxError, match=r"no folder .*30. The steps in .*run are \[20, 40\]"):
        moe_jax.load(GRANITE, num_layers=1, adapter=tmp_path / "run/30")


def test_disabled_experts_are_saved_and_cannot_be_exported(tmp_path):
    (model := moe_jax.load(GRANITE, num_layers=1)).layers[0].moe.router.disable_experts([1, 5])
    with train.Checkpoints(tmp_path / "run") as checkpoints:
        checkpoints.save(1, model)
    assert disabled_experts(moe_jax.load(GRANITE, num_layers=1, adapter=tmp_path / "run").layers[0].moe) == [1, 5]
    with pytest.raises(MoEJaxError, match=r"Layer 0 has the disabled experts \[1, 5\]"):
        train.export(model, tmp_path / "out")
