"""The `config.json` that a GGUF was converted from, rebuilt from its metadata and its table of tensors.

The converter drops a few fields. Those take the value that every published model of the family has.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np

from moe_jax.checkpoint.reading.gguf.header import Header
from moe_jax.errors import MoEJaxError, check_at_most, check_choice

type Config = dict[str, Any]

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
# Older converters did not store groups of experts. By hidden size and experts: the groups, and how many are chosen.
_PUBLISHED_GROUPS = {(2048, 64): (1, 1), (5120, 160): (8, 3), (7168, 256): (8, 4), (7168, 384): (1, 1)}
_CLASSES = {
    "deepseek_v2": "DeepseekV2",
    "deepseek_v3": "DeepseekV3",
    "deepseek_v32": "DeepseekV32",
    "glm4_moe": "Glm4Moe",
    "glm4_moe_lite": "Glm4MoeLite",
    "glm_moe_dsa": "GlmMoeDsa",
    "gpt_oss": "GptOss",
    "granitemoe": "GraniteMoe",
    "kimi_k2": "DeepseekV3",
    "llama": "Llama",
    "minimax_m2": "MiniMaxM2",
    "mixtral": "Mixtral",
    "olmoe": "Olmoe",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_5_moe_text": "Qwen3_5Moe",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_next": "Qwen3Next",
}


class _Model:
    """A header's metadata by keys that leave out the architecture, and its tensors by names inside a block."""

    def __init__(self, header: Header) -> None:
        self.metadata, self.tensors = header
        self._prefix = f"{self.metadata['general.architecture']}."
        check_at_most(f"{self._prefix}block_count", blocks := self.count("block_count"), 512)
        self.layers = range(blocks - self.count("nextn_predict_layers", 0, minimum=0))
        stored = {int(found[1]) for name in self.tensors if (found := re.match(r"blk\.(\d{1,9})\.", name))}
        if not self.layers or not stored.issuperset(self.layers) or max(stored) >= blocks:
            raise MoEJaxError(
                f"The metadata calls for {len(self.layers)} layers, but there are tensors for {len(stored)}."
            )
        self.draft_layers = len(stored) - len(self.layers)

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(self._prefix + key, default)

    def count(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        return self.metadata.count(self._prefix + key, default=default, minimum=minimum)

    def number(self, key: str, default: float | None = None) -> float:
        return self.metadata.number(self._prefix + key, default=default)

    def flags(self, key: str) -> list[bool] | None:
        """A switch for each layer, if the key is there."""
        if (values := self.get(key)) is not None and not (isinstance(values, list) and len(values) >= len(self.layers)):
            raise MoEJaxError(f"{self._prefix}{key} must have a value for each of the {len(self.layers)} layers.")
        return values and values[: len(self.layers)]

    def layers_with(self, name: str) -> list[int]:
        return [layer for layer in self.layers if f"blk.{layer}.{name}" in self.tensors]

    def width(self, key: str, tensor: str) -> int:
        """The value of a key that older converters left out, or else the inputs of a tensor."""
        layers = self.layers_with(tensor)
        return self.count(key, self.tensors[f"blk.{layers[0]}.{tensor}"].shape[-1] if layers else None)


def architecture_of(header: Header) -> str:
    """The file's architecture, if it is a language model of a family that is supported."""
    for key in ("general.type", "general.architecture"):
        if kind := _NOT_MODELS.get(str(header.metadata.get(key))):
            raise MoEJaxError(f"This is {kind}, not a language model. Name the model's own GGUF file.")
    check_choice("GGUF architecture", architecture := header.metadata.get("general.architecture"), sorted(_READERS))
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise MoEJaxError("The weights are rotated (prism.hadamard), which is not supported. Use a plain GGUF.")
    return str(architecture)


def config_of(header: Header, rope_factors: np.ndarray | None) -> Config:
    """The model's config. `rope_factors` are the values of the tensor rope_freqs, if there is one."""
    architecture, model = architecture_of(header), _Model(header)
    for key, neutral in _UNSUPPORTED.items():
        model.metadata.require(f"{architecture}.{key}", neutral)
    hidden, heads = model.count("embedding_length"), model.count("attention.head_count")
    table = model.tensors.get("token_embd.weight")
    if table is None or table.shape[1:] != (hidden,):
        raise MoEJaxError(
            f"The metadata calls for a tensor token_embd.weight with rows of {hidden}, and there is none."
        )
    config = {
        "dtype": "float32" if {entry.type for entry in model.tensors.values()} == {"F32"} else "bfloat16",
        "vocab_size": table.shape[0],
        "hidden_size": hidden,
        "intermediate_size": model.get("feed_forward_length") or model.count("expert_feed_forward_length"),
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": heads,
        "num_key_value_heads": model.count("attention.head_count_kv", heads),
        "head_dim": model.count("attention.key_length", hidden // heads),
        "attention_bias": any(model.layers_with(f"attn_{name}.bias") for name in ("q", "qkv", "output")),
        "max_position_embeddings": model.count("context_length"),
        "rms_norm_eps": model.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "rope_parameters": _rope(model),
    }
    if rope_factors is not None:
        config["rope_parameters"] |= _llama3_rope(rope_factors, config)
    config |= _READERS[architecture](model, config)
    config = {"architectures": [f"{_CLASSES[config['model_type']]}ForCausalLM"], **config}
    if "partial_rotary_factor" not in config and "kv_lora_rank" not in config:
        model.metadata.require(f"{architecture}.rope.dimension_count", config["head_dim"])
    return config


def _rope(model: _Model) -> Config:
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


def _experts(model: _Model, field: str) -> Config:
    return {field: model.count("expert_count"), "num_experts_per_tok": model.count("expert_used_count")}


def _partial_rope(model: _Model, config: Config) -> Config:
    share = model.count("rope.dimension_count") / config["head_dim"]
    return {
        "partial_rotary_factor": share,
        "rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": share},
    }


def _llama(model: _Model, config: Config) -> Config:
    if not model.get("expert_count"):
        return {"model_type": "llama"}
    return {"model_type": "mixtral", **_experts(model, "num_local_experts")}


def _granite(model: _Model, config: Config) -> Config:
    return _experts(model, "num_local_experts") | {
        "model_type": "granitemoe",
        "attention_multiplier": model.number("attention.scale"),
        "embedding_multiplier": model.number("embedding_scale"),
        "residual_multiplier": model.number("residual_scale"),
        "logits_scaling": model.number("logit_scale"),
    }


def _olmoe(model: _Model, config: Config) -> Config:
    return {"model_type": "olmoe", **_experts(model, "num_experts"), "norm_topk_prob": False}


def _minimax(model: _Model, config: Config) -> Config:
    own = {"model_type": "minimax_m2", "rotary_dim": model.count("rope.dimension_count")}
    return own | _experts(model, "num_local_experts") | _partial_rope(model, config)


def _gpt_oss(model: _Model, config: Config) -> Config:
    rope = config["rope_parameters"]
    return _experts(model, "num_local_experts") | {
        "model_type": "gpt_oss",
        "sliding_window": model.count("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _qwen_experts(model: _Model, *, shared: bool, renormalised: bool) -> Config:
    own = _experts(model, "num_experts") | {
        "moe_intermediate_size": model.width("expert_feed_forward_length", "ffn_down_exps.weight"),
        "norm_topk_prob": model.get("expert_weights_norm", renormalised),
        "mlp_only_layers": model.layers_with("ffn_down.weight"),
    }
    if shared:
        own["shared_expert_intermediate_size"] = model.width(
            "expert_shared_feed_forward_length", "ffn_down_shexp.weight"
        )
    return own


def _qwen2_moe(model: _Model, config: Config) -> Config:
    own = {"model_type": "qwen2_moe", "qkv_bias": config["attention_bias"]}
    return own | _qwen_experts(model, shared=True, renormalised=False)


def _qwen3_moe(model: _Model, config: Config) -> Config:
    return {"model_type": "qwen3_moe", **_qwen_experts(model, shared=False, renormalised=True)}


def _qwen_hybrid(model: _Model, config: Config) -> Config:
    linear, heads = model.layers_with("ssm_a"), model.count("ssm.time_step_rank")
    return {
        "model_type": "qwen3_next" if model.metadata["general.architecture"] == "qwen3next" else "qwen3_5_moe_text",
        **_qwen_experts(model, shared=True, renormalised=True),
        **_partial_rope(model, config),
        "layer_types": ["linear_attention" if layer in linear else "full_attention" for layer in model.layers],
        "linear_conv_kernel_dim": model.count("ssm.conv_kernel"),
        "linear_key_head_dim": model.count("ssm.state_size"),
        "linear_value_head_dim": model.count("ssm.inner_size") // heads,
        "linear_num_key_heads": model.count("ssm.group_count"),
        "linear_num_value_heads": heads,
    }


def _deepseek_experts(model: _Model, usual_groups: tuple[int, int] | None) -> Config:
    """The experts of DeepSeek's design. `usual_groups` are for a file that does not state them."""
    is_biased, gating = bool(model.layers_with("exp_probs_b.bias")), gguf.ExpertGatingFuncType
    stored = model.count("expert_gating_func", gating.SIGMOID if is_biased else gating.SOFTMAX)
    groups, chosen = usual_groups or (None, None)
    if groups is None and model.get("expert_group_count") is None:
        raise MoEJaxError("The file does not say how its experts are grouped. Convert it with a newer llama.cpp.")
    groups = model.count("expert_group_count", groups, minimum=0) or 1
    return _experts(model, "n_routed_experts") | {
        "first_k_dense_replace": model.count("leading_dense_block_count", 0, minimum=0),
        "moe_intermediate_size": model.count("expert_feed_forward_length"),
        "n_shared_experts": model.count("expert_shared_count", minimum=0),
        "routed_scaling_factor": model.number("expert_weights_scale", 1),
        "norm_topk_prob": model.get("expert_weights_norm", False),
        "scoring_func": gating(stored).name.lower() if stored in gating else stored,
        "topk_method": "noaux_tc" if is_biased else "group_limited_greedy" if groups > 1 else "greedy",
        "n_group": groups,
        "topk_group": model.count("expert_group_used_count", chosen) if groups > 1 else 1,
        "num_nextn_predict_layers": model.draft_layers,
    }


def _glm4(model: _Model, config: Config) -> Config:
    own = {"model_type": "glm4_moe", "use_qk_norm": bool(model.layers_with("attn_q_norm.weight"))}
    return own | _deepseek_experts(model, (1, 1)) | _partial_rope(model, config)


def _latent_attention(model: _Model, config: Config) -> Config:
    rope_dim = model.count("rope.dimension_count")
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": rope_dim,
        "q_lora_rank": model.count("attention.q_lora_rank", 0, minimum=0) or None,
        "kv_lora_rank": model.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        # Files with a whole attn_kv_b have a head's sizes under the plain keys.
        "qk_nope_head_dim": model.count("attention.key_length_mla", model.get("attention.key_length")) - rope_dim,
        "v_head_dim": model.count("attention.value_length_mla", model.get("attention.value_length")),
    }


def _deepseek(model: _Model, config: Config) -> Config:
    """DeepSeek-V2 and V3, and the models of V3's design, which only their tokenizers tell apart."""
    groups = _PUBLISHED_GROUPS.get((config["hidden_size"], model.count("expert_count")))
    own = _latent_attention(model, config) | _deepseek_experts(model, groups)
    if own["topk_method"] != "noaux_tc":
        return own | {"model_type": "deepseek_v2"}
    tokenizer = model.metadata.get("tokenizer.ggml.pre")
    if tokenizer != "glm4":
        return own | {"model_type": "kimi_k2" if tokenizer == "kimi-k2" else "deepseek_v3"}
    kinds = ["dense" if layer < own["first_k_dense_replace"] else "sparse" for layer in model.layers]
    return own | {"model_type": "glm4_moe_lite", "mlp_layer_types": kinds}


def _indexer(model: _Model) -> Config:
    keys = {"index_n_heads": "head_count", "index_head_dim": "key_length", "index_topk": "top_k"}
    return {field: model.count(f"attention.indexer.{key}") for field, key in keys.items()}


def _deepseek_v32(model: _Model, config: Config) -> Config:
    return _deepseek(model, config) | _indexer(model) | {"model_type": "deepseek_v32"}


def _glm5(model: _Model, config: Config) -> Config:
    if (is_full := model.flags("attention.indexer.types")) is None:
        stored = model.layers_with("indexer.attn_k.weight")
        is_full = [layer in stored for layer in model.layers]
        if all(is_full) and config["max_position_embeddings"] >= 2**20:  # GLM-5.2, with its shared indexers copied.
            raise MoEJaxError("The file does not say which layers share an indexer. Convert it with a newer llama.cpp.")
    own = {"model_type": "glm_moe_dsa", "indexer_types": ["full" if full else "shared" for full in is_full]}
    return own | _latent_attention(model, config) | _deepseek_experts(model, (1, 1)) | _indexer(model)


# By llama.cpp's name for an architecture: the fields that its family has beyond the common ones.
_READERS: dict[str, Callable[[_Model, Config], Config]] = {
    "deepseek2": _deepseek,
    "deepseek32": _deepseek_v32,
    "glm-dsa": _glm5,
    "glm4moe": _glm4,
    "gpt-oss": _gpt_oss,
    "granitemoe": _granite,
    "llama": _llama,
    "minimax-m2": _minimax,
    "olmoe": _olmoe,
    "qwen2": lambda model, config: {"model_type": "qwen2"},
    "qwen2moe": _qwen2_moe,
    "qwen3": lambda model, config: {"model_type": "qwen3"},
    "qwen35moe": _qwen_hybrid,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen_hybrid,
}
