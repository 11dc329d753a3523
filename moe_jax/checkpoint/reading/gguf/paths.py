"""ggml's names of tensors, with the paths of the weights that they are in the model.

A few paths are of no weight, but of a tensor that `weights` cuts up or joins to another.
"""

import re

NGRAM_TABLE = "per_layer_token_embd.weight"

_BLOCK = re.compile(r"blk\.(\d{1,4})\.(.+)")
_SUBLAYERS = {"attn": "attention_connection", "ffn": "mlp_connection"}
_CONNECTION = {
    **{"fn": "mix", "base": "base", "scale": "scale"},
    **{name: f"{name}.weight" for name in ("norm", "down", "up", "inject", "down_inject")},
}
_OUTSIDE = {
    "token_embd.weight": "embedding.weight",
    "output_norm.weight": "norm.weight",
    "output.weight": "head.weight",
    **{f"output_hc_{name}.weight": f"head_connection.{path}" for name, path in _CONNECTION.items()},
    "output_res_score.weight": "head_connection.query",
    NGRAM_TABLE: "ngrams.table.rows",
}
# ggml's names in a block, with the paths of the modules whose `weight` and `bias` they are.
_MODULES = {
    "attn_norm": "attention_norm",
    "ffn_norm": "mlp_norm",
    "post_attention_norm": "mlp_norm",
    **{f"attn_{name}": f"attention.{name}" for name in ("q", "k", "v", "q_norm", "k_norm", "qkv")},
    "attn_output": "attention.out",
    "attn_q_a": "attention.q_down",
    "attn_q_a_norm": "attention.q_norm",
    "attn_q_b": "attention.q",
    "attn_kv_a_mqa": "attention.kv_down",
    "attn_kv_a_norm": "attention.kv_norm",
    "attn_kv": "attention.kv",
    "attn_output_b": "attention.out",
    "attn_compressor_kv": "attention.compressor.kv",
    "attn_compressor_gate": "attention.compressor.pooler.gate",
    "attn_compressor_norm": "attention.compressor.pooler.norm",
    "indexer_compressor_kv": "attention.indexer.k",
    "indexer_compressor_gate": "attention.indexer.pooler.gate",
    "indexer_compressor_norm": "attention.indexer.pooler.norm",
    "indexer.q_proj": "attention.indexer.q",
    "indexer.k_proj": "attention.indexer.k",
    "indexer.q_norm": "attention.indexer.q_norm",
    "indexer.attn_q_b": "attention.indexer.q",
    "indexer.attn_k": "attention.indexer.k",
    "indexer.k_norm": "attention.indexer.k_norm",
    "indexer.proj": "attention.indexer.head_weights",
    "attn_gate": "attention.z",
    "attn_qkv_gate": "attention.qkv_z",
    "ssm_beta_alpha": "attention.b_a",
    "ssm_in": "attention.qkvz",
    "ssm_ba": "attention.ba",
    "ssm_beta": "attention.b",
    "ssm_alpha": "attention.a",
    "ssm_norm": "attention.norm",
    "ssm_out": "attention.out",
    "ssm_f_a": "attention.decay_down",
    "ssm_f_b": "attention.decay",
    "ssm_g_a": "attention.gate_down",
    "ssm_g_b": "attention.gate",
    "ssm_g": "attention.gate",
    **{f"ple_{name}": f"ngrams.{name}" for name in ("key", "value")},
    **{f"ple_norm_{name}": f"ngrams.{name}_norm" for name in ("key", "query", "conv")},
    "ffn_gate_inp": "moe.router",
    "nextn.enorm": "embedding_norm",
    "nextn.hnorm": "hidden_norm",
    "nextn.eh_proj": "join",
    "nextn.shared_head_norm": "norm",
}
_PROJECTIONS = ("gate", "up", "down")
_IN_A_BLOCK = {
    **{f"{name}.{leaf}": f"{path}.{leaf}" for name, path in _MODULES.items() for leaf in ("weight", "bias")},
    **{f"ffn_{name}.weight": f"mlp.{name}" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp.weight": f"moe.shared_experts.{name}" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps.weight": f"moe.experts.{name}" for name in (*_PROJECTIONS, "gate_up")},
    **{f"ffn_{name}_exps.bias": f"moe.experts.{name}_bias" for name in _PROJECTIONS},
    "ffn_gate_inp_shexp.weight": "moe.shared_gate",
    "exp_probs_b.bias": "moe.router.selection_bias",
    "attn_sinks.weight": "attention.sinks",
    "attn_kv_b.weight": "attention.kv_up",
    "attn_k_b.weight": "attention.k_up",
    "attn_v_b.weight": "attention.v_up",
    "ssm_conv1d.weight": "attention.conv",
    "ssm_a": "attention.log_rate",
    "ssm_dt.bias": "attention.step_bias",
    "ssm_conv1d.bias": "attention.conv_bias",
    **{f"ssm_conv1d_{name}.weight": f"attention.{name}_conv" for name in "qkv"},
    "ssm_d": "attention.skip",
    "attn_output_a.weight": "attention.out_down",
    "attn_compressor_ape.weight": "attention.compressor.pooler.position_bias",
    "indexer_compressor_ape.weight": "attention.indexer.pooler.position_bias",
    "ple_conv1d.weight": "ngrams.conv",
    "ffn_gate_tid2eid.weight": "token_routes",
    **{f"ffn_latent_{name}.weight": f"moe.latent.{name}" for name in ("down", "up")},
    **{f"ffn_routed_{name}.weight": f"moe.latent.{name}" for name in ("down", "norm", "up")},
    **{f"{name}_res_score.weight": f"{path}.query" for name, path in _SUBLAYERS.items()},
    **{
        f"hc_{sublayer}_{name}.weight": f"{connection}.{path}"
        for sublayer, connection in _SUBLAYERS.items()
        for name, path in _CONNECTION.items()
    },
}
_NEMOTRON = {f"ssm_in.{leaf}": f"attention.project.{leaf}" for leaf in ("weight", "bias")}
# By architecture: the names in a block that only it has, or that mean something else in it.
_OWN = {
    "gemma4": {
        "post_attention_norm.weight": "attention_post_norm.weight",
        "pre_ffw_norm_2.weight": "moe_norm.weight",
        "post_ffw_norm_1.weight": "dense_post_norm.weight",
        "post_ffw_norm_2.weight": "moe_post_norm.weight",
        "post_ffw_norm.weight": "mlp_post_norm.weight",
        "layer_output_scale.weight": "scale",
        "ffn_gate_inp.scale": "router_norm.weight",
        "ffn_down_exps.scale": "moe.router.expert_scales",
    },
    "kimi-k3": {"attn_gate.weight": "attention.gate.weight"},
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
    "qwen4exp": {"indexer.k_norm.weight": "attention.indexer.pooler.norm.weight"},
}


def layer_of(name: str) -> int | None:
    return int(block[1]) if (block := _BLOCK.fullmatch(name)) else None


def path_of(architecture: str, name: str) -> str | None:
    """A tensor's path in its block, or in the model if it is in no block. None if it is not known."""
    if block := _BLOCK.fullmatch(name):
        return _OWN.get(architecture, {}).get(block[2]) or _IN_A_BLOCK.get(block[2])
    return _OUTSIDE.get(name)
