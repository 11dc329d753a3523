"""The tiny checkpoints as they go into llama.cpp's converter, for `fixtures/make_gguf.py` and the tests of its files."""

import json
import shutil
import zlib
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from moe_jax.checkpoint.reading.tensors import read_file
from tests.helpers import FIXTURES


class Case(NamedTuple):
    """A checkpoint, with `changes` to its config where it has what a GGUF cannot say and no published model has."""

    checkpoint: str
    architecture: str  # The class that the converter goes by.
    changes: dict | None = None
    tokenizer: str | None = None  # llama.cpp's name for it, where that tells the family.
    fused: bool = False  # Whether the converter joins Q, K and V, and the experts' gate and up.
    dense: bool = False  # Whether the first expert becomes the MLP.


YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 4.0, "beta_slow": 1.0}
V2 = {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
V3 = {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "num_nextn_predict_layers": 0}
GLM = {"num_nextn_predict_layers": 0}
QWEN = {"use_sliding_window": False}
CASES = {
    "deepseek_v2": Case("deepseek_v2", "DeepseekV2ForCausalLM", V2),
    "deepseek_v32": Case("deepseek_v32", "DeepseekV32ForCausalLM", V3),
    "glm4_moe": Case("glm4_moe", "Glm4MoeForCausalLM", GLM),
    "glm4_moe_lite": Case("glm4_moe_lite", "Glm4MoeLiteForCausalLM", GLM, "glm4"),
    "glm_5": Case("glm_5", "GlmMoeDsaForCausalLM", {"num_nextn_predict_layers": 1}),
    "glm_5_2": Case("glm_5_2", "GlmMoeDsaForCausalLM", GLM),
    "gpt_oss": Case("gpt_oss", "GptOssForCausalLM"),
    "gpt_oss_mxfp4": Case("gpt_oss_mxfp4", "GptOssForCausalLM"),
    "granite": Case("granite", "GraniteMoeForCausalLM", tokenizer="refact"),
    "kimi_k2": Case("kimi_k2", "DeepseekV3ForCausalLM", V3, "kimi-k2"),
    "deepseek_v3": Case("kimi_k2", "DeepseekV3ForCausalLM", V3 | {"model_type": "deepseek_v3", "n_group": 2}),
    "llama": Case("llama", "LlamaForCausalLM"),
    "llama_fused": Case("llama", "LlamaForCausalLM", fused=True),
    "minimax_m2": Case("minimax_m2", "MiniMaxM2ForCausalLM"),
    "mixtral": Case("mixtral", "MixtralForCausalLM", {"sliding_window": None}),
    "olmoe": Case("olmoe", "OlmoeForCausalLM", {"clip_qkv": None}),
    "qwen2": Case("qwen2_moe", "Qwen2ForCausalLM", QWEN | {"model_type": "qwen2", "intermediate_size": 8}, dense=True),
    "qwen2_moe": Case("qwen2_moe", "Qwen2MoeForCausalLM", QWEN),
    "qwen3": Case("qwen3", "Qwen3ForCausalLM", {"model_type": "qwen3"}, dense=True),
    "qwen3_moe": Case("qwen3", "Qwen3MoeForCausalLM", {"rope_scaling": YARN}),
    "qwen3_5": Case("qwen3_5", "Qwen3_5MoeForCausalLM"),
    "qwen3_5_fused": Case("qwen3_5", "Qwen3_5MoeForCausalLM", fused=True),
    "qwen3_next": Case("qwen3_next", "Qwen3NextForCausalLM"),
}


def pattern(name, like):
    """Values that compress well, and that any reordering of a tensor or swap of two would change."""
    numbers = (np.arange(like.size) * 37 + zlib.crc32(name.encode())).reshape(like.shape) % 251
    if like.dtype == np.uint8:
        return (numbers % 5 + 120 if name.endswith("_scales") else numbers).astype(np.uint8)
    return ((numbers - 125) / 512 + ("norm" in name)).astype(like.dtype)


def write_source(name, folder, *, patterned):
    """Write a case's checkpoint. Its weights are the fixture's own, or else `pattern`'s."""
    case = CASES[name]
    own = FIXTURES / case.checkpoint
    files = [own / "model.safetensors", *own.glob("draft_layer.safetensors")]
    tensors = {tensor.name: tensor.array() for path in files for tensor in read_file(path)}
    if case.dense:
        tensors = {
            key.replace("experts.0.", ""): x for key, x in tensors.items() if ".mlp." not in key or "experts.0." in key
        }
    if case.checkpoint == "qwen3_next":  # llama.cpp gives every layer experts.
        tensors = {key: x for key, x in tensors.items() if ".0.mlp." not in key}
        tensors |= {key.replace(".1.mlp.", ".0.mlp."): x for key, x in tensors.items() if ".1.mlp." in key}
    folder.mkdir(parents=True)
    values = {key: pattern(key, x) if patterned else x for key, x in tensors.items()}
    safetensors.numpy.save_file(values, folder / "model.safetensors")
    config = (
        json.loads((own / "config.json").read_text()) | (case.changes or {}) | {"architectures": [case.architecture]}
    )
    config.pop("mlp_only_layers", None)
    if case.checkpoint == "kimi_k2":  # transformers has no class for its defaults.
        config |= {"norm_topk_prob": True, "scoring_func": "sigmoid"}
    (folder / "config.json").write_text(json.dumps(config))
    for path in own.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder
