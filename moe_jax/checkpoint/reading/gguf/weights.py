"""A GGUF's tensors as the model's weights, with all that llama.cpp's converter did to them undone."""

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from moe_jax.checkpoint.reading.gguf import blocks
from moe_jax.checkpoint.reading.gguf.header import Entry
from moe_jax.checkpoint.reading.gguf.matrices import FLOAT32, joined, mapped, values_of, with_columns_moved
from moe_jax.checkpoint.reading.views import Converted
from moe_jax.errors import MoEJaxError
from moe_jax.files import blaming
from moe_jax.models.config import ModelConfig
from moe_jax.models.mixers.config import AttentionConfig, GatedDeltaConfig, LatentAttentionConfig
from moe_jax.quant.packed import Packed

_OUTSIDE = {
    "token_embd.weight": "embedding.weight",
    "output_norm.weight": "norm.weight",
    "output.weight": "head.weight",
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
    "indexer.attn_q_b": "attention.indexer.q",
    "indexer.attn_k": "attention.indexer.k",
    "indexer.k_norm": "attention.indexer.k_norm",
    "indexer.proj": "attention.indexer.head_weights",
    "attn_gate": "attention.z",
    "ssm_in": "attention.qkvz",
    "ssm_ba": "attention.ba",
    "ssm_beta": "attention.b",
    "ssm_alpha": "attention.a",
    "ssm_norm": "attention.norm",
    "ssm_out": "attention.out",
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
}
_STACKS = ("moe.experts.", "attention.k_up", "attention.v_up")
# RoPE's factors went into the config. The draft layer's tables are copies, and activations are not quantised.
_UNREAD = re.compile(r"rope_freqs\.weight|.*\.(nextn\.(embed_tokens|shared_head_head)\.weight|(input|k|v)_scale)")
_BLOCK = re.compile(r"blk\.(\d{1,4})\.(.+)")
_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,4})\.weight")  # As in Mixtral's first files.
_PERMUTED = ("llama", "granitemoe")  # The architectures whose RoPE pairs were made adjacent.


class Weight(NamedTuple):
    """One of the model's weights.

    Attributes:
        name: The tensor that it comes from.
        part: The number of the file that holds it.
        matrices: One matrix or vector, or one for each expert or head.
        data: For each of those, stored bytes that stand for it in a digest.
    """

    name: str
    part: int
    matrices: list[Converted]
    data: list[np.ndarray]

    def changed(self, change: Callable[[Converted], Converted]) -> "Weight":
        return self._replace(matrices=[change(matrix) for matrix in self.matrices])

    def take(self, rows: slice | np.ndarray) -> "Weight":
        return self.changed(lambda matrix: matrix.take(rows))

    def check(self, *shape: int, count: int = 1) -> "Weight":
        """Itself, if it has `count` matrices whose shapes start so."""
        own = self.matrices[0].shape
        if own[: len(shape)] != shape or len(self.matrices) != count:
            stored, wanted = ((len(self.matrices), *own), (count, *shape)) if count > 1 else (own, shape)
            raise MoEJaxError(
                f"Tensor {self.name} has shape {stored}, but the metadata calls for it to start {wanted}."
            )
        return self


type Weights = dict[str, Weight]  # By path in the model, or in a block.


def read_weights(
    architecture: str, entries: Mapping[str, Entry], parts: list[np.ndarray], config: ModelConfig, layers: int
) -> Weights:
    """The weights outside the blocks, and those of so many `layers`. `parts` are the bytes of the files."""
    found, in_blocks = dict[str, Weight](), [dict[str, Weight]() for _ in range(layers)]
    for name, weight in _stored(entries, parts).items():
        block = _BLOCK.fullmatch(name)
        if block and int(block[1]) >= layers:
            continue
        if (path := _path_of(name)) is None:
            raise MoEJaxError(f"Tensor {name} is no part of the architecture {architecture} as it is supported.")
        (in_blocks[int(block[1])] if block else found)[path] = weight
    for layer, own in enumerate(in_blocks):
        _undo_block(own, architecture, config, layer)
        found |= {f"layers.{layer}.{path}": weight for path, weight in own.items()}
    if config.zero_centred_norms:  # But for linear attention's own norm.
        norms = [path for path in found if path == "norm.weight" or path.endswith("_norm.weight")]
        found |= {path: found[path].changed(lambda norm: mapped(norm, lambda values: values - 1)) for path in norms}
    return found


def _path_of(name: str) -> str | None:
    return _IN_A_BLOCK.get(block[2]) if (block := _BLOCK.fullmatch(name)) else _OUTSIDE.get(name)


def _stored(entries: Mapping[str, Entry], parts: list[np.ndarray]) -> Weights:
    """The tensors as they are stored, by their own names. NVFP4's overall scales have joined their matrices."""
    data = {name: parts[entry.part][entry.start :][: entry.size] for name, entry in entries.items()}
    scale_names = {name: name.removesuffix("weight") + "scale" for name in entries if entries[name].type == "NVFP4"}
    found, apart = dict[str, Weight](), dict[str, dict[int, Weight]]()
    for name in sorted(entries.keys() - scale_names.values()):
        if _UNREAD.fullmatch(name):
            continue
        kind, shape, path = entries[name].type, entries[name].shape, _path_of(name) or ""
        count, shape = (shape[0], shape[1:]) if path.startswith(_STACKS) and len(shape) > 1 else (1, shape)
        if path == "moe.shared_gate":
            shape = (1, math.prod(shape))
        if len(shape) > 2 or count > 2**14 or (len(shape) == 1 and blocks.TYPES[kind].unpack):
            raise MoEJaxError(f"Tensor {name} has shape {entries[name].shape} in {kind}, which no such weight has.")
        scale = scale_names.get(name, "")
        if scale in entries and (entries[scale].type, entries[scale].size) != ("F32", 4 * count):
            raise MoEJaxError(f"Tensor {scale} must be {count} float32 scales, so the file is damaged.")
        each, scales = list(data[name].reshape(count, -1)), data.get(scale, np.ones(count, np.float32).view(np.uint8))
        matrices = [_matrix(name, kind, shape, *own) for own in zip(each, scales.reshape(count, 4), strict=True)]
        weight = Weight(name, entries[name].part, matrices, each)
        if expert := _ONE_EXPERT.fullmatch(name):
            apart.setdefault(f"{expert[1]}_exps.weight", {})[int(expert[2])] = weight
        else:
            found[name] = weight
    for name, experts in apart.items():
        ordered = [experts[number] for number in range(len(experts)) if number in experts]
        found[name] = Weight(
            name,
            min(one.part for one in experts.values()),
            [one.matrices[0] for one in ordered],
            [one.data[0] for one in ordered],
        )
        if len(ordered) != len(experts):
            raise MoEJaxError(f"The tensors of the experts in {name} are not numbered from 0 without a gap.")
    return found


def _matrix(name: str, kind: str, shape: tuple[int, ...], data: np.ndarray, overall_scale: np.ndarray) -> Converted:
    def read(rows: np.ndarray) -> np.ndarray | Packed:
        with blaming(f"Tensor {name}"):
            converted = blocks.convert(kind, data.reshape(shape[0], -1)[rows], overall_scale.view(np.float32).item())
        return converted.reshape(len(rows), *shape[1:]) if isinstance(converted, np.ndarray) else converted

    return Converted(shape, blocks.TYPES[kind].storage, read)


def _undo_block(block: Weights, architecture: str, config: ModelConfig, layer: int) -> None:
    experts, width = config.moe.num_experts, config.moe.intermediate_size
    if both := block.pop("moe.experts.gate_up", None):
        both.check(2 * width, count=experts)
        block |= {"moe.experts.gate": both.take(np.s_[:width]), "moe.experts.up": both.take(np.s_[width:])}
    for path, weight in block.items():
        if path.startswith("moe.experts."):
            weight.check(config.hidden_size if "down" in path else width, count=experts)
    match mixer := config.mixer_of(layer):
        case AttentionConfig():
            _undo_attention(block, mixer, is_permuted=architecture in _PERMUTED)
        case LatentAttentionConfig():
            _undo_latent_attention(block, mixer)
        case GatedDeltaConfig():
            _undo_linear_attention(block, mixer)


def _undo_attention(block: Weights, config: AttentionConfig, *, is_permuted: bool) -> None:
    queries, keys = config.num_heads * config.head_dim * (1 + config.gated), config.num_kv_heads * config.head_dim
    rows = {"q": np.s_[:queries], "k": np.s_[queries:-keys], "v": np.s_[-keys:]}
    for leaf in ("weight", "bias"):
        if all_three := block.pop(f"attention.qkv.{leaf}", None):
            all_three.check(queries + 2 * keys)
            block |= {f"attention.{name}.{leaf}": all_three.take(own) for name, own in rows.items()}
        for path, count in {f"attention.q.{leaf}": queries, f"attention.k.{leaf}": keys}.items():
            if is_permuted and path in block:
                weight = block[path].check(count)
                block[path] = weight.take(np.arange(count).reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel())


def _undo_latent_attention(block: Weights, config: LatentAttentionConfig) -> None:
    """Join each head's key and value projections, of which the first was transposed. Older files have them whole."""
    if config.indexer is None:  # Some files give a layer that borrows an indexer a copy of it.
        for path in [path for path in block if ".indexer." in path]:
            del block[path]
    keys, values = block.pop("attention.k_up", None), block.pop("attention.v_up", None)
    if keys is None or values is None or "attention.kv_up" in block:
        return
    of_keys = keys.check(config.kv_rank, config.nope_dim, count=config.num_heads).matrices
    of_values = values.check(config.value_dim, config.kv_rank, count=config.num_heads).matrices

    def transposed(matrix: Converted) -> Converted:
        return Converted(matrix.shape[::-1], FLOAT32, lambda rows: values_of(matrix).T[rows])

    whole = joined([part for key, value in zip(of_keys, of_values, strict=True) for part in (transposed(key), value)])
    block["attention.kv_up"] = keys._replace(matrices=[whole], data=keys.data[:1])


def _undo_linear_attention(block: Weights, config: GatedDeltaConfig) -> None:
    key_heads, heads = config.num_key_heads, config.num_heads
    keys, values = key_heads * config.key_dim, heads * config.value_dim
    if not config.fused:  # Qwen3.5's value heads were tiled over the key heads, and not grouped by them.
        order = np.arange(heads).reshape(-1, key_heads).T.ravel()
        rows = np.arange(values).reshape(heads, -1)[order].ravel()
        after_keys = np.concatenate([np.arange(2 * keys), 2 * keys + rows])
        moved = {"qkv.weight": after_keys, "conv": after_keys, "z.weight": rows}
        for name, own in (moved | dict.fromkeys(["a.weight", "b.weight", "log_rate", "step_bias"], order)).items():
            if weight := block.get(f"attention.{name}"):
                block[f"attention.{name}"] = weight.check(len(own)).take(own)
        if out := block.get("attention.out.weight"):
            out.check(len(out.matrices[0]), values)
            block["attention.out.weight"] = out.changed(lambda matrix: with_columns_moved(matrix, order))
    elif "attention.qkv.weight" in block and "attention.z.weight" in block:  # Qwen3-Next has them key head by key head.
        qkv = block.pop("attention.qkv.weight").check(2 * keys + values)
        z = block.pop("attention.z.weight").check(values, *qkv.matrices[0].shape[1:])
        each = np.split(np.arange(2 * keys + 2 * values), np.cumsum([keys, keys, values]))
        rows = np.concatenate([part.reshape(key_heads, -1) for part in each], axis=1).ravel()
        block["attention.qkvz.weight"] = qkv._replace(matrices=[joined(qkv.matrices + z.matrices).take(rows)])
    if conv := block.get("attention.conv"):
        shape = (2 * keys + values, 1, config.conv_width)
        conv.check(*shape[::2])
        block["attention.conv"] = conv.changed(lambda taps: mapped(taps, lambda rows: rows[:, None], shape))
    if rate := block.get("attention.log_rate"):  # It was stored as -exp(log_rate).
        block["attention.log_rate"] = rate.changed(lambda stored: mapped(stored, lambda rows: np.log(-rows)))
