"""Reading each library's quantised safetensors, against the values that NumPy makes of the same codes."""

import json

import jax
import numpy as np
import pytest

import moe_jax
from moe_jax import MoEJaxError, train
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import skeleton, storages_of
from moe_jax.quant.packed import Packed, Storage
from tests import oracle
from tests.helpers import FIXTURES, assert_close, copy_checkpoint, extra, variables
from tests.quantised_files import (
    CASES,
    LAYER,
    MATRICES,
    compressed,
    group,
    modules_of,
    tensors_of,
    write,
    write_expanded,
    write_packed,
)

IDS = [[5, 9, 17, 30, 8, 21, 20, 6]]
UP = f"{LAYER}mlp.experts.1.up_proj"


def assert_holds(model, case):
    held = variables(model)
    for module, (path, _) in MATRICES.items():
        weight = jax.device_get(held[path].get_value())
        weight = weight[int(module.split(".")[-2])] if ".experts." in module else weight
        assert_close(oracle.unpack(weight) if isinstance(weight, Packed) else weight, modules_of(case)[module][1], 3e-7)


def size_of(model):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(variables(model)))


@pytest.mark.parametrize("case", CASES)
def test_a_format_is_read_packed_as_its_config_declares_and_survives_a_packed_export(tmp_path, case):
    model = moe_jax.load(folder := write_packed(tmp_path / "in", case))
    assert_holds(model, case)
    packed = {MATRICES[module][0] for module, (parts, _) in modules_of(case).items() if len(parts) > 1}
    assert dict(storages_of(model)).keys() == packed
    assert size_of(skeleton(model.config, model.runtime, open_source(folder).format)) == size_of(model)
    if not case.endswith(("2-bit", "3-bit", "int3")):  # These are widened to 4 bits.
        assert size_of(model) < 1.15 * sum(tensor.nbytes for tensor in tensors_of(case).values())
    train.export(model, tmp_path / "out", packed=True)
    assert_holds(again := moe_jax.load(tmp_path / "out"), case)
    assert dict(storages_of(again)).keys() == packed
    assert size_of(again) < 1.05 * size_of(model)


IN_CI = ("gptq-reordered", "awq", "ct-mixed", "modelopt-mixed", "fp8-with-fp4-experts")


@pytest.mark.slow
@pytest.mark.parametrize("case", [case if case in IN_CI else extra(case) for case in CASES])
def test_a_format_gives_the_logits_of_its_values_on_one_device_and_on_two(tmp_path, case):
    wanted = moe_jax.load(write_expanded(tmp_path / "plain", case), kernels="xla")(IDS)
    for layout in ("single", "tep2"):
        assert_close(moe_jax.load(write_packed(tmp_path / "packed", case), layout=layout)(IDS), wanted, 1e-4)


@pytest.mark.parametrize("case", ["gptq-zero-points", "gptq-reordered", "ct-int5", "ct-fp8-channel", "modelopt-fp8"])
def test_a_layout_that_cuts_every_matrix_changes_no_value_and_leaves_no_trace_in_an_export(tmp_path, case):
    folder = write_packed(tmp_path / "in", case)
    cut = moe_jax.load(folder, layout="ttp2")
    if case != "gptq-reordered":  # What is cut along its reordered inputs is expanded.
        for name, model in {"whole": moe_jax.load(folder), "cut": cut}.items():
            train.export(model, tmp_path / name, packed=True)
        assert (tmp_path / "cut/config.json").read_text() == (tmp_path / "whole/config.json").read_text()
        assert_holds(moe_jax.load(tmp_path / "cut"), case)
    assert_holds(cut, case)


@pytest.mark.parametrize(
    ("case", "storage"),
    [
        ("gptq", Storage("int4", (1, 32), "float16")),
        ("gptq-reordered", Storage("int4", (1, 32), "float16", "uint8", reordered=True)),
        ("ct-fp8-channel", Storage("fp8", (1, 128))),
        ("modelopt-fp8", Storage.usual("fp8")),
        ("modelopt-mxfp8", Storage("fp8", (1, 32), "bfloat16")),
    ],
)
def test_a_format_becomes_the_storage_that_the_kernels_are_made_for(tmp_path, case, storage):
    assert dict(storages_of(moe_jax.load(write_packed(tmp_path, case))))["layers.0.moe.experts.up"] == storage


@pytest.mark.parametrize(
    ("case", "name", "content"),
    [
        ("gptq-v2", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False, "format": "gptq_v2"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
        ("modelopt-fp8", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_settings_may_be_in_the_librarys_own_file_which_is_not_exported(tmp_path, case, name, content):
    (write(tmp_path / "in", tensors_of(case)) / name).write_text(json.dumps(content))
    assert_holds(model := moe_jax.load(tmp_path / "in"), case)
    train.export(model, tmp_path / "out")
    assert open_source(tmp_path / "out").format is None


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gptq-8-bit-reordered", {"dynamic": {"-:.*": {}}}),
        ("ct-int5", {"ignore": ["Linear"]}),
        ("ct-mxfp8", {"ignore": ["re:model"]}),
    ],
)
def test_a_packed_weight_that_the_config_leaves_out_is_read_by_its_shapes(tmp_path, case, changes):
    assert_holds(moe_jax.load(write(tmp_path, tensors_of(case), CASES[case].settings | changes)), case)


def with_first(value):
    def change(tensor):
        tensor = tensor.copy()
        tensor.flat[0] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("case", "ending", "change", "message"),
    [
        ("gptq", "g_idx", with_first(4), "g_idx has groups from 0 to 4, not from 0 to 3"),
        ("gptq", "g_idx", with_first(-1), "g_idx has groups from -1 to 3"),
        ("gptq", "g_idx", with_first(1), "g_idx does not put 32 inputs in each group"),
        ("gptq-reordered", "g_idx", None, "no tensor .*up_proj.g_idx"),
        ("gptq", "qzeros", with_first(0), "up_proj is symmetric, but its zero points are not all 8"),
        ("gptq", "scales", lambda x: x[:2], r"scales has shape \(2, 64\), but config.json calls for \(4, 64\)"),
        ("gptq", "scales", with_first(np.inf), "scales has a scale that is not finite"),
        ("gptq", "bias", with_first(1), "does not explain: .*up_proj.bias"),
        ("awq", "qweight", np.transpose, r"qweight has shape \(8, 128\)"),
        ("ct-int4-zero-points", "weight_zero_point", None, "no tensor .*weight_zero_point"),
        ("ct-int4", "weight_shape", with_first(65), r"has shape \(65, 128\)"),
        ("ct-int4", "weight_scale", lambda x: x[:, :1], r"weight_scale has shape \(64, 1\)"),
        ("ct-int4-bytes-tensor", "weight", with_first(8), "does not fit its config's 4 bits"),
        ("ct-nvfp4", "weight_global_scale", with_first(0), "weight_global_scale is 0"),
        ("ct-mxfp8", "weight_scale", with_first(255), "weight_scale has a scale that is not finite"),
        ("ct-fp8-channel", "weight_zero_point", lambda x: np.ones(1, np.float32), "does not explain: .*zero_point"),
        ("fp8-32x32", "weight_scale_inv", None, "no tensor .*weight_scale_inv"),
    ],
)
def test_an_inconsistent_tensor_is_named(tmp_path, case, ending, change, message):
    tensors, name = tensors_of(case), f"{UP}.{ending}"
    old = tensors.pop(name, None)
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.load(write(tmp_path, tensors | ({name: change(old)} if change else {}), CASES[case].settings))


def weights(**changes):
    return compressed("pack-quantized", group(**changes))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptq", {"bits": 5}, "bits = 5 is not"),
        ("gptq", {"group_size": 0}, "group_size must be"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin' is not"),
        ("gptq", {"rotation": "hadamard"}, "rotation is not"),
        ("gptq", {"dynamic": {"+:(": {}}}, r"'\(' is not a regular expression"),
        ("gptq", {"dynamic": {".*": {"bits": 16}}}, "bits = 16 is not"),
        ("awq", {"version": "gemv"}, "version = 'gemv' is not supported; only 'gemm' is"),
        ("awq", {"bits": 8}, "bits = 8 is not"),
        ("ct-int4", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config is not"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("ct-int4", {"format": "marlin-24"}, "format = 'marlin-24' is not"),
        ("ct-int4", weights(type="codebook"), "type of weights 'codebook'"),
        ("ct-int4", weights(type="float", num_bits=6, group_size=32), "Floats with num_bits = 6"),
        ("ct-int4", weights(strategy="block", block_structure=[0, 1]), "block_structure must be"),
        ("ct-int4", {"ignore": [r"re:(?:(.)|.|..)*\1\1\1\1\1"]}, "takes too long to match"),
        ("ct-int4", {"ignore": ["re:((a{999}){999}){999}"]}, "more than 10,000 repeats"),
        ("modelopt-mixed", {"quantized_layers": {"lm_head": {"quant_algo": "W4A8_AWQ"}}}, "'W4A8_AWQ' is not"),
        ("modelopt-mixed", {"quantized_layers": None}, "needs quantized_layers"),
        ("fp8-32x32", {"weight_block_size": [32]}, "weight_block_size must be two sizes"),
        ("fp8-32x32", {"fmt": "e5m2"}, "fmt = 'e5m2' is not"),
    ],
)
def test_unsupported_settings_are_named(tmp_path, case, changes, message):
    with pytest.raises(MoEJaxError, match=f"config.json: .*{message}"):
        open_source(write(tmp_path, {}, CASES[case].settings | changes))


def test_scales_that_do_not_fit_their_declared_type_are_not_rounded_to_it(tmp_path):
    tensors = tensors_of("ct-int4")
    tensors[f"{UP}.weight_scale"] = with_first(0.1)(tensors[f"{UP}.weight_scale"])
    with pytest.raises(MoEJaxError, match="up_proj.weight_scale has scales that are not bfloat16"):
        moe_jax.load(write(tmp_path, tensors, weights(group_size=64, scale_dtype="torch.bfloat16")))


def test_ignoring_linear_attention_leaves_the_other_layers_output_projection_packed(tmp_path):
    settings = compressed("pack-quantized", group(group_size=32), ignore=["re:.*linear_attn.*"])
    source = open_source(copy_checkpoint(FIXTURES / "qwen3_next", tmp_path, quantization_config=settings))
    linear = dict(source.config.mixers)
    is_packed = ["attention.out.weight" in dict(layer) for layer in source.format.layers[:-1]]
    assert is_packed == [layer not in linear for layer in range(source.config.num_layers)]
    assert set(is_packed) == {True, False}
