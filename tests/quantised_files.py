"""A small checkpoint in each library's quantised layout, with random codes, and the values that they stand for.

`test_transformers.py` holds the layouts of compressed-tensors and of FP8 to those libraries' own decoders.
"""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests import oracle

BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
CONFIG = {"model_type": "qwen3_moe", "vocab_size": 37, "hidden_size": 128, "num_hidden_layers": 1, "dtype": "float32"}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 64}
CONFIG |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "intermediate_size": 64}
LAYER = "model.layers.0."
# Each weight that may be packed, with its path in the model and its shape.
MATRICES = {
    f"{LAYER}self_attn.{path[0]}_proj": (f"layers.0.attention.{path}.weight", (rows, 128))
    for path, rows in {"q": 128, "k": 64, "v": 64, "out": 128}.items()
} | {
    f"{LAYER}mlp.experts.{expert}.{path}_proj": (f"layers.0.moe.experts.{path}", shape)
    for expert in range(2)
    for path, shape in {"gate": (64, 128), "up": (64, 128), "down": (128, 64)}.items()
}
PLAIN = {"model.embed_tokens": (37, 128), "lm_head": (37, 128), f"{LAYER}mlp.gate": (2, 128), "model.norm": (128,)}
PLAIN |= {f"{LAYER}{name}_layernorm": (128,) for name in ("input", "post_attention")}
PLAIN |= {f"{LAYER}self_attn.{name}_norm": (32,) for name in "qk"}


def words(codes, bits):
    """Each row's codes as one long number, with the first lowest, cut into int32 words."""
    size = -(-codes.shape[1] * bits // 32) * 4
    rows = (sum(code << bits * place for place, code in enumerate(row)) for row in codes.tolist())
    return np.stack([np.frombuffer(row.to_bytes(size, "little"), np.int32) for row in rows])


def grid(shape, block):
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def spread(of_blocks, shape, block):
    return np.float64(of_blocks)[np.arange(shape[0]) // block[0]][:, np.arange(shape[1]) // block[1]]


def integers(rng, shape, bits, block, symmetric, reordered, dtype):
    """Unsigned codes, zero points, scales, each input's group, and the values."""
    codes, blocks = rng.integers(0, 2**bits, shape), grid(shape, block)
    zeros = np.full(blocks, 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, blocks)
    scales = (rng.uniform(0.1, 0.3, blocks) / 2**bits).astype(BF16).astype(dtype)
    groups = np.arange(shape[1]) // block[1]
    groups = rng.permutation(groups) if reordered else groups
    of_each = np.ix_(np.arange(shape[0]) // block[0], groups)
    return codes, zeros, scales, np.int32(groups), (codes - zeros[of_each]) * np.float64(scales)[of_each]


def gptq(rng, module, shape, bits=4, group=32, sym=True, desc_act=False, v2=False):
    reordered = desc_act and ".experts.0." not in module  # One expert's order happens to be the plain one.
    codes, zeros, scales, groups, values = integers(rng, shape, bits, (1, group), sym, reordered, np.float16)
    if v2:
        qzeros = words(zeros.T, bits)
    elif bits == 3:
        qzeros = words((zeros.T - 1) % 8, bits)
    else:
        qzeros = words(zeros.T, bits) - words(np.ones_like(zeros.T), bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}
    return tensors | {"bias": np.zeros(shape[0], np.float16)}, values


def awq(rng, module, shape):
    codes, zeros, scales, _, values = integers(rng, shape, 4, (1, 32), False, False, np.float16)
    outputs = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    return {"qweight": words(codes[outputs].T, 4), "qzeros": words(zeros[outputs].T, 4), "scales": scales.T}, values


def compressed_int(rng, module, shape, bits=4, block=(1, 32), symmetric=True, reordered=False, in_bytes=False):
    codes, zeros, scales, groups, values = integers(rng, shape, bits, block, symmetric, reordered, np.float32)
    tensors = {"weight_scale": scales.reshape(1) if block[0] == 999 else scales}
    if in_bytes:
        tensors |= {"weight": np.int8(codes - 2 ** (bits - 1)), "input_scale": np.ones(1, np.float32)}
    else:
        tensors |= {"weight_packed": words(codes, bits), "weight_shape": np.array(shape)}
    if not symmetric:
        tensors["weight_zero_point"] = np.int8(zeros - 2 ** (bits - 1)) if in_bytes else words(zeros.T, bits).T
    return tensors | ({"weight_g_idx": groups} if reordered else {}), values


def fp8(rng, module, shape, block, name="weight_scale", dtype=np.float32, reshape=lambda scales: scales):
    codes = rng.normal(0, 50, shape).astype(E4M3)
    if dtype in (np.uint8, E8M0):
        exponents = rng.integers(116, 120, grid(shape, block), np.uint8)
        stored, scales = exponents.view(dtype), 2.0 ** (exponents - 127.0)
    else:
        stored = scales = rng.uniform(1e-3, 3e-3, grid(shape, block)).astype(dtype)
    return {"weight": codes, name: reshape(stored)}, np.float64(codes) * spread(scales, shape, block)


def mxfp4(rng, module, shape, names=("weight_packed", "weight_scale"), dtypes=(np.uint8, np.uint8)):
    codes, exponents = rng.integers(0, 16, shape), rng.integers(120, 124, grid(shape, (1, 32)), np.uint8)
    tensors = {names[0]: words(codes, 4).view(dtypes[0]), names[1]: exponents.view(dtypes[1])}
    return tensors, oracle.FP4[codes] * spread(2.0 ** (exponents - 127.0), shape, (1, 32))


def nvfp4(rng, module, shape, modelopt=False):
    codes, scales = rng.integers(0, 16, shape), rng.uniform(100, 400, grid(shape, (1, 16))).astype(E4M3)
    divisor, packed = np.float32([rng.uniform(5e3, 1e4)]), words(codes, 4).view(np.uint8)
    tensors = {"weight_packed": packed, "weight_global_scale": divisor, "input_global_scale": divisor}
    if modelopt:
        tensors = {"weight": packed, "weight_scale_2": (1 / divisor).reshape(())}
    return tensors | {"weight_scale": scales}, oracle.FP4[codes] * spread(scales, shape, (1, 16)) / divisor


def by_module(**packers):
    """The packer of the first word that a module's name has. A module with none is not packed."""

    def pack(rng, module, shape):
        own = next((packer for word, packer in packers.items() if word in module), None)
        return own(rng, module, shape) if own else plain(rng, module, shape)

    return pack


def plain(rng, module, shape):
    values = np.float32(rng.normal(len(shape) == 1, 0.1, shape))
    return {"weight": values}, values


class Case(NamedTuple):
    settings: dict
    pack: Callable


def group(*targets, **weights):
    return {"targets": list(targets or ["Linear"]), "weights": {"type": "int", "num_bits": 4} | weights}


def compressed(format, *groups, ignore=()):
    settings = {"quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed"}
    groups = {f"group_{index}": one for index, one in enumerate(groups)}
    return settings | {"config_groups": groups, "ignore": ["lm_head", "re:.*mlp.gate$", *ignore]}


def gptq_case(pack=None, **settings):
    own = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False} | settings
    size, v2 = 999 if own["group_size"] == -1 else own["group_size"], "checkpoint_format" in own
    return Case(own, pack or using(gptq, bits=own["bits"], group=size, sym=own["sym"], desc_act=own["desc_act"], v2=v2))


def int_case(bits, weights, **options):
    own = group(num_bits=bits, symmetric=options.get("symmetric", True), **weights)
    format = "int-quantized" if options.get("in_bytes") else "pack-quantized"
    return Case(compressed(format, own), using(compressed_int, bits=bits, **options))


def float_case(format, bits, pack, **weights):
    return Case(compressed(f"{format}-quantized", group(type="float", num_bits=bits, **weights)), pack)


def modelopt_case(algorithm, pack, **settings):
    return Case({"quant_method": "modelopt", "quant_algo": algorithm} | settings, pack)


using = functools.partial
TENSOR, CHANNEL, IN_32 = (999, 999), (1, 999), {"strategy": "group", "group_size": 32}
fp8_by_tensor = using(fp8, block=TENSOR, reshape=lambda scales: scales.reshape(()))
mxfp8 = using(fp8, block=(1, 32), dtype=np.uint8)
CASES = {
    "gptq": gptq_case(),
    "gptq-zero-points": gptq_case(sym=False, group_size=128),
    "gptq-v2": gptq_case(sym=False, checkpoint_format="gptq_v2"),
    "gptq-reordered": gptq_case(sym=False, desc_act=True),
    "gptq-8-bit-rows": gptq_case(bits=8, group_size=-1, sym=False),
    "gptq-8-bit-reordered": gptq_case(bits=8, desc_act=True),
    "gptq-3-bit": gptq_case(bits=3, sym=False),
    "gptq-2-bit": gptq_case(bits=2),
    "gptq-dynamic": gptq_case(
        by_module(down_proj=using(gptq, bits=8, group=64), experts=gptq),
        dynamic={"-:.*attn.*": {}, r"+:.*\.0\..*down": {"bits": 8, "group_size": 64}},
    ),
    "awq": Case(
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "modules_to_not_convert": ["k_proj"]},
        by_module(k_proj=plain, proj=awq),
    ),
    "ct-int4": int_case(4, {"strategy": "group", "group_size": 64}, block=(1, 64)),
    "ct-int4-small-groups": int_case(4, {"strategy": "group", "group_size": 8}, block=(1, 8)),
    "ct-int4-zero-points": int_case(4, IN_32, symmetric=False),
    "ct-int4-reordered": int_case(4, IN_32 | {"actorder": "group"}, symmetric=False, reordered=True),
    "ct-int3": int_case(3, IN_32),
    "ct-int5": int_case(5, IN_32, symmetric=False),
    "ct-int6": int_case(6, {"strategy": "group", "group_size": 16}, block=(1, 16)),
    "ct-int8-channel": int_case(8, {"strategy": "channel"}, block=CHANNEL),
    "ct-int8-bytes": int_case(8, {"strategy": "channel"}, block=CHANNEL, symmetric=False, in_bytes=True),
    "ct-int4-bytes-tensor": int_case(4, {"strategy": "tensor"}, block=TENSOR, in_bytes=True),
    "ct-fp8-channel": float_case("float", 8, using(fp8, block=CHANNEL, dtype=BF16), strategy="channel"),
    "ct-fp8-tensor": float_case("float", 8, using(fp8, block=TENSOR, reshape=np.ravel), strategy="tensor"),
    "ct-fp8-block": float_case("float", 8, using(fp8, block=(64, 32)), strategy="block", block_structure=[64, 32]),
    "ct-nvfp4": float_case("nvfp4-pack", 4, nvfp4, strategy="tensor_group", group_size=16),
    "ct-mxfp4": float_case("mxfp4-pack", 4, mxfp4, **IN_32, scale_dtype="torch.uint8"),
    "ct-mxfp8": float_case("mxfp8", 8, mxfp8, **IN_32, scale_dtype="torch.uint8"),
    "ct-mixed": Case(
        compressed(
            "mixed-precision",
            group(type="float", num_bits=8, strategy="channel") | {"format": "float-quantized"},
            group("re:.*experts.*", "re:.*q_proj", **IN_32) | {"format": "pack-quantized"},
            group(f"{LAYER}self_attn.q_proj", num_bits=8, **IN_32) | {"format": "pack-quantized"},
            ignore=[f"{LAYER}self_attn.v_proj"],
        ),
        by_module(
            experts=compressed_int, q_proj=using(compressed_int, bits=8), v_proj=plain, proj=using(fp8, block=CHANNEL)
        ),
    ),
    "modelopt-fp8": modelopt_case("FP8", fp8_by_tensor),
    "modelopt-fp8-channel": modelopt_case("FP8_PER_CHANNEL_PER_TOKEN", using(fp8, block=CHANNEL, reshape=np.ravel)),
    "modelopt-fp8-block": modelopt_case(
        "fp8_pb_wo", using(fp8, block=(128, 128), reshape=lambda x: x[:, None, :, None])
    ),
    "modelopt-mxfp8": modelopt_case("MXFP8", mxfp8),
    "modelopt-mixed": modelopt_case(
        "MIXED_PRECISION",
        by_module(
            experts=using(nvfp4, modelopt=True), q_proj=fp8_by_tensor, o_proj=using(mxfp8, name="weight_scale_inv")
        ),
        quantized_layers={
            f"{LAYER}mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
            f"{LAYER}self_attn.q_proj": {"quant_algo": "FP8"},
            f"{LAYER}self_attn.o_proj": {"quant_algo": "MXFP8"},
        },
    ),
    "fp8-32x32": Case(
        {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
        using(fp8, block=(32, 32), name="weight_scale_inv", dtype=E8M0),
    ),
    "fp8-tensor": Case(
        {"quant_method": "fp8", "weight_block_size": None}, using(fp8_by_tensor, name="weight_scale_inv")
    ),
    "fp8-mx": Case({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, using(mxfp8, name="weight_scale_inv")),
    "fp8-with-fp4-experts": Case(
        {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
        by_module(
            experts=using(mxfp4, names=("weight", "scale"), dtypes=(np.int8, E8M0)),
            proj=using(fp8, block=(128, 128), name="scale", dtype=E8M0),
        ),
    ),
}


@functools.cache
def modules_of(case):
    """For each module, its tensors by the endings of their names, and its weight's values."""
    rng = np.random.default_rng(0)
    modules = {module: plain(rng, module, shape) for module, shape in PLAIN.items()}
    return modules | {module: CASES[case].pack(rng, module, shape) for module, (_, shape) in MATRICES.items()}


def tensors_of(case):
    return {f"{module}.{end}": x for module, (tensors, _) in modules_of(case).items() for end, x in tensors.items()}


def write(folder, tensors, settings=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | ({"quantization_config": settings} if settings else {})))
    save_file({name: x.copy(order="C") for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def write_packed(folder, case):
    return write(folder, tensors_of(case), CASES[case].settings)


def write_expanded(folder, case):
    return write(folder, {f"{module}.weight": np.float32(values) for module, (_, values) in modules_of(case).items()})
