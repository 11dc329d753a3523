"""The `config.json` that a GGUF was converted from, rebuilt from its metadata and its table of tensors."""

import math

import numpy as np

from moe_jax.checkpoint.reading.gguf.families import READERS
from moe_jax.checkpoint.reading.gguf.header import Header
from moe_jax.checkpoint.reading.gguf.metadata import Config, Metadata
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models import families

_NOT_MODELS = {
    "mmproj": "a vision tower (mmproj)",
    "clip": "a vision tower (mmproj)",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "controlvector": "a control vector",
}
# Metadata that changes the result in a way that no family here follows, with the value that changes nothing.
_UNSUPPORTED = {
    "attention.causal": True,
    "attention.temperature_scale": 0,
    "attention.rope_pattern": None,
    "rope.scale_linear": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": None,  # It is written for either of two fields, which mean different things.
    "rope.scaling.yarn_ext_factor": 1,
}
_CLASSES = {
    "deepseek_v2": "DeepseekV2",
    "deepseek_v3": "DeepseekV3",
    "deepseek_v32": "DeepseekV32",
    "deepseek_v4": "DeepseekV4",
    "gemma4_text": "Gemma4",
    "glm4_moe": "Glm4Moe",
    "glm4_moe_lite": "Glm4MoeLite",
    "glm5_next": "Glm5Next",
    "glm_moe_dsa": "GlmMoeDsa",
    "gpt_oss": "GptOss",
    "granitemoe": "GraniteMoe",
    "kimi_k2": "DeepseekV3",
    "kimi_k3": "KimiK3",
    "kimi_linear": "KimiLinear",
    "llama": "Llama",
    "minimax_m2": "MiniMaxM2",
    "minimax_m3_vl": "MiniMaxM3Sparse",
    "mixtral": "Mixtral",
    "nemotron_h": "NemotronH",
    "olmoe": "Olmoe",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_5_moe_text": "Qwen3_5Moe",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_next": "Qwen3Next",
    "qwen4_exp_text": "Qwen4Exp",
}


def architecture_of(header: Header) -> str:
    """The file's architecture, if it is a language model of a family that is supported."""
    for key in ("general.type", "general.architecture"):
        if kind := _NOT_MODELS.get(str(header.metadata.get(key))):
            raise MoEJaxError(f"This is {kind}, not a language model. Name the model's own GGUF file.")
    check_choice("GGUF architecture", architecture := header.metadata.get("general.architecture"), sorted(READERS))
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise MoEJaxError("The weights are rotated (prism.hadamard), which is not supported. Use a plain GGUF.")
    return str(architecture)


def config_of(model: Metadata) -> Config:
    """The language model's fields."""
    for key, neutral in _UNSUPPORTED.items():
        model.require(key, neutral)
    hidden, heads = model.count("embedding_length"), model.count("attention.head_count")
    table = model.tensors.get("token_embd.weight")
    if table is None or table.shape[1:] != (hidden,):
        raise MoEJaxError(
            f"The metadata calls for a tensor token_embd.weight with rows of {hidden}, and there is none."
        )
    config: Config = {
        "dtype": "float32" if {entry.type for entry in model.tensors.values()} == {"F32"} else "bfloat16",
        "vocab_size": table.shape[0],
        "hidden_size": hidden,
        "intermediate_size": model.get("feed_forward_length") or model.count("expert_feed_forward_length"),
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": heads,
        "head_dim": model.count("attention.key_length", hidden // heads),
        "attention_bias": any(model.layers_with(f"attn_{name}.bias") for name in ("q", "qkv", "output")),
        "max_position_embeddings": model.count("context_length"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "rope_parameters": _rope(model),
    }
    if model.rope_factors is not None and model.architecture != "gemma4":  # Gemma's mean something else.
        config["rope_parameters"] |= _llama3_rope(model.rope_factors, config)
    config |= READERS[model.architecture](model, config)
    if "num_key_value_heads" not in config:
        config["num_key_value_heads"] = model.shared("attention.head_count_kv") or heads
    if "layer_norm_epsilon" not in config:
        config["rms_norm_eps"] = model.number("attention.layer_norm_rms_epsilon")
    if config["rope_parameters"] is None:
        del config["rope_parameters"]
    elif not config.keys() & {"partial_rotary_factor", "kv_lora_rank", "global_head_dim"}:
        model.require("rope.dimension_count", config["head_dim"])
    return config


def config_json(config: Config, special_ids: Config) -> Config:
    """The whole file, from the language model's fields and the ids that the tokenizer gives."""
    whole, model_type = config | {"pad_token_id": None} | special_ids, config["model_type"]
    if "eos_token_id" in config:  # N-grams stop at the first of the ends.
        whole["eos_token_id"] = list(dict.fromkeys([config["eos_token_id"], *(special_ids.get("eos_token_id") or [])]))
    if not (text_types := families.get(model_type).text_types):
        return {"architectures": [f"{_CLASSES[model_type]}ForCausalLM"], **whole}
    return {
        "architectures": [f"{_CLASSES[model_type]}ForConditionalGeneration"],
        **{name: config[name] for name in ("model_type", "dtype", "tie_word_embeddings")},
        "text_config": whole | {"model_type": text_types[0]},
    }


def _rope(model: Metadata) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": model.number("rope.freq_base", 10_000)}
    kind = model.get("rope.scaling.type", "linear")
    if kind == "none" or (kind == "linear" and model.number("rope.scaling.factor", 1) in (0, 1)):
        return rope
    check_choice("RoPE scaling", kind, ["none", "yarn"])
    rope |= {
        "rope_type": "yarn",
        "factor": model.number("rope.scaling.factor"),
        "original_max_position_embeddings": model.count("rope.scaling.original_context_length"),
    }
    stored = {name: model.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow", "truncate")}
    if strength := round(10 * model.number("rope.scaling.yarn_log_multiplier", 0), 6):
        rope |= {"mscale": strength, "mscale_all_dim": strength}  # Only the second is stored.
    return rope | {name: value for name, value in stored.items() if value is not None}


def _llama3_rope(factors: np.ndarray, config: Config) -> Config:
    """The parameters of Llama 3's RoPE that give these divisors of the frequencies."""
    theta, size, factor = config["rope_parameters"]["rope_theta"], config["head_dim"], float(factors.max())
    if config["rope_parameters"]["rope_type"] == "default" and 2 * len(factors) == size and theta > 1 and factor >= 1:
        turns_a_token = theta ** -(np.arange(0, size, 2) / size) / (2 * math.pi)
        for length in (8192, *(2**power for power in range(4, 21))):
            kept = np.clip((length * turns_a_token - 1) / 3, 0, 1)
            if np.allclose(factors, 1 / ((1 - kept) / factor + kept), rtol=1e-4):
                ramp = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": length}
                return {"rope_type": "llama3", "factor": factor, **ramp}
    raise MoEJaxError("Tensor rope_freqs.weight does not hold Llama 3's scaling of RoPE, and no other is supported.")
