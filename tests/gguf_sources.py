"""The tiny checkpoints as they go into llama.cpp's converter, for `fixtures/make_gguf.py` and the tests."""

import json
import re
import shutil
import zlib
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from moe_jax.checkpoint.load import LoadOptions, make_runtime
from moe_jax.checkpoint.reading.ngrams import table_paths
from moe_jax.checkpoint.reading.source import source_of_fields
from moe_jax.checkpoint.reading.tensors import read_file
from moe_jax.checkpoint.reading.views import count_parts
from moe_jax.checkpoint.skeleton import sites, skeleton
from tests.gguf_configs import CONFIGS
from tests.helpers import FIXTURES


class Case(NamedTuple):
    """A checkpoint, with `changes` to its config where it has what a GGUF cannot say and no published model has."""

    checkpoint: str  # A folder of the fixtures, or one of `CONFIGS`.
    architecture: str  # The class that the converter goes by.
    changes: dict | None = None
    tokenizer: str | None = None  # llama.cpp's name for it, where that tells the family.
    fused: bool = False  # Whether the converter joins Q, K and V, and if it can the experts' gate and up.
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
    "deepseek_v4": Case("deepseek_v4", "DeepseekV4ForCausalLM"),
    "gemma4": Case("gemma4", "Gemma4ForCausalLM", tokenizer="gemma4"),
    "gemma4_dense": Case("gemma4_dense", "Gemma4ForCausalLM", fused=True),
    "glm5_next": Case("glm5_next", "Glm5NextForConditionalGeneration"),
    "kimi_k3": Case("kimi_k3", "KimiK3ForConditionalGeneration"),
    "kimi_linear": Case("kimi_linear", "KimiLinearForCausalLM"),
    "kimi_linear_fused": Case("kimi_linear", "KimiLinearForCausalLM", fused=True),
    "minimax_m3": Case("minimax_m3", "MiniMaxM3SparseForConditionalGeneration"),
    "nemotron_h": Case("nemotron_h", "NemotronHForCausalLM"),
    "nemotron_h_moe": Case("nemotron_h_moe", "NemotronHForCausalLM"),
    # These are last, since converting them changes a table of names that all of the converter shares.
    "qwen4": Case("qwen4", "Qwen4ExpForCausalLM"),
    # The converter joins no matrices of a checkpoint that has this field.
    "qwen4_apart": Case("qwen4", "Qwen4ExpForCausalLM", {"quantization_config": {"quant_method": "fp8"}}),
}


def pattern(name, like):
    """Values that compress well, and that any reordering of a tensor or swap of two would change."""
    numbers = (np.arange(like.size) * 37 + zlib.crc32(name.encode())).reshape(like.shape) % 251
    if like.dtype == np.uint8:
        return (numbers % 5 + 120 if name.endswith(("_scales", ".scale")) else numbers).astype(np.uint8)
    return ((numbers - 125) / 512 + ("norm" in name)).astype(like.dtype)


def drawn(name, like):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if like.dtype == np.uint8:
        return rng.integers(*(121, 124) if name.endswith(".scale") else (0, 256), like.shape, np.uint8)
    spread = 0.2 if like.ndim == 1 else like.shape[-1] ** -0.5
    return rng.normal("norm" in name or name.endswith(("scale", "scalar")), spread, like.shape).astype(like.dtype)


def blank_tensors(fields):
    """The tensors that a config calls for. Those of whole numbers have their values."""
    source, tensors = source_of_fields(fields), {}
    config, family = source.config, source.family
    for site in sites(skeleton(config, make_runtime(source, LoadOptions()))):
        place, shape = family.places(site.path, config)[0], list(site.variable.get_value().shape)
        if site.path in ("embedding.weight", "head.weight"):
            shape[0] = config.vocab_size
        if place.part:
            shape[-2] *= count_parts(place.part)
        blank = np.zeros(shape, np.float32).reshape(place.shape or shape)
        if site.path.endswith("token_routes"):
            blank = np.arange(blank.size).reshape(shape) * 5 % config.moe.num_experts
        each = dict(enumerate(blank)) if "{expert}" in place.name else {0: blank}
        tensors |= {place.name.replace("{expert}", str(expert)): one for expert, one in each.items()}
    for layer, table in config.ngrams:
        module, *of_hashes = (family.places(path, config)[0].name for path in table_paths(layer))
        sizes, shards = np.array(table.hash_sizes), np.split(np.zeros(table.shape, np.float32), table.shards)
        multipliers = 2**45 + 2 * 7 ** np.arange(9, 9 + table.longest) + 1
        tensors |= dict(zip(of_hashes, (multipliers, sizes, np.cumsum(sizes) - sizes), strict=True))
        tensors |= {f"{module}.shard_{number}.weight": shard for number, shard in enumerate(shards)}
    return tensors


def as_deepseek_publishes(tensors):
    """With no prefix, and the experts in MXFP4."""
    tensors = {name.removeprefix("model."): blank for name, blank in tensors.items()}
    for name in [name for name in tensors if ".experts." in name]:
        rows, columns = tensors[name].shape
        tensors[name] = np.zeros((rows, columns // 2), np.uint8)
        tensors[name.replace(".weight", ".scale")] = np.zeros((rows, columns // 32), np.uint8)
    return tensors


def write_made(case, folder, fill):
    fields = CONFIGS[case.checkpoint]
    tensors = blank_tensors(fields)
    if case.checkpoint == "deepseek_v4":
        tensors = as_deepseek_publishes(tensors)
    start = {"nemotron_h": "backbone.", "glm5_next": "model.language_model."}.get(fields["model_type"], "model.")
    tensors = {re.sub(r"^model\.", start, name): blank for name, blank in tensors.items()}
    folder.mkdir(parents=True)
    values = {name: blank if blank.dtype == np.int64 else fill(name, blank) for name, blank in tensors.items()}
    safetensors.numpy.save_file(values, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(fields | (case.changes or {}) | {"architectures": [case.architecture]})
    )
    return folder


def gemma_tokenizer():
    """Its merges are not in the order of their tokens, and it has no token for most letters."""
    from transformers import GemmaTokenizer

    marks = ["<|turn>", "<turn|>", "<|channel>", "<|tool_response>"]
    merges = [
        ("h", "e"),
        ("\u2581", "T"),
        ("T", "h"),
        ("\u2581T", "he"),
        ("\u2581", "\u2581"),
        ("\n", "\n"),
        ("2", "3"),
    ]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *marks, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*sorted(map("".join, merges)), *"\u2581\nThe23\xe9"]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = GemmaTokenizer(vocabulary, merges, extra_special_tokens=marks, add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}<|turn>{{ m.content }}<turn|>{% endfor %}"
    return tokenizer


def write_source(name, folder, *, patterned):
    """Write a case's checkpoint. Its weights are the fixture's own or random, or else `pattern`'s."""
    if (case := CASES[name]).checkpoint in CONFIGS:
        return write_made(case, folder, pattern if patterned else drawn)
    own = FIXTURES / case.checkpoint
    drafts = [FIXTURES / f"drafts/{own.name}.safetensors"] * (own.name in ("glm_5", "deepseek_v3_fp8"))
    files = [own / "model.safetensors", *drafts]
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
