"""A GGUF's tensors as the model's weights, with all that llama.cpp's converter did to them undone."""

import itertools
from collections.abc import Mapping

import numpy as np

from moe_jax.checkpoint.reading.gguf.header import Entry
from moe_jax.checkpoint.reading.gguf.matrices import FLOAT32, joined, mapped, values_of, with_columns_moved
from moe_jax.checkpoint.reading.gguf.paths import layer_of, path_of
from moe_jax.checkpoint.reading.gguf.stored import Weights, stored_tensors
from moe_jax.checkpoint.reading.views import Converted
from moe_jax.errors import MoEJaxError
from moe_jax.models.config import GatedStreams, ModelConfig
from moe_jax.models.mixers.config import AttentionConfig, GatedDeltaConfig, KDAConfig, LatentAttentionConfig
from moe_jax.moe.config import MoEConfig

# The architectures whose RoPE pairs were made adjacent, even if they have no RoPE.
_PERMUTED = ("llama", "granitemoe", "nemotron_h", "nemotron_h_moe")


def read_weights(
    architecture: str,
    entries: Mapping[str, Entry],
    hashes: Mapping[str, list[int]],
    parts: list[np.ndarray],
    config: ModelConfig,
    layers: int,
) -> Weights:
    """The weights outside the blocks, and those of so many `layers`.

    Args:
        hashes: The numbers that go with any n-gram table, by the ends of their paths.
        parts: The bytes of the files.
    """
    found: Weights = {}
    in_blocks: list[Weights] = [{} for _ in range(layers)]
    for name, weight in stored_tensors(architecture, entries, parts).items():
        if (layer := layer_of(name)) is not None and layer >= layers:
            continue
        if (path := path_of(architecture, name)) is None:
            raise MoEJaxError(f"Tensor {name} is no part of the architecture {architecture} as it is supported.")
        (found if layer is None else in_blocks[layer])[path] = weight
    _undo_connections(found, config)
    for layer, own in enumerate(in_blocks):
        _undo_block(own, architecture, config, layer)
        if config.ngrams_of(layer):
            table = own["ngrams.table.rows"] = found.pop("ngrams.table.rows")
            own |= {f"ngrams.table.{part}": table.holding(np.array(ids, np.int64)) for part, ids in hashes.items()}
        found |= {f"layers.{layer}.{path}": weight for path, weight in own.items()}
    if config.zero_centred_norms:  # But for linear attention's own norm.
        norms = [path for path in found if path.endswith("norm.weight") and not path.endswith("attention.norm.weight")]
        found |= {path: found[path].changed(lambda norm: mapped(norm, lambda values: values - 1)) for path in norms}
    return found


def _undo_block(block: Weights, architecture: str, config: ModelConfig, layer: int) -> None:
    _undo_experts(block, config.moe)
    _undo_connections(block, config)
    match mixer := config.mixer_of(layer):
        case AttentionConfig():
            _undo_attention(block, mixer, is_permuted=architecture in _PERMUTED)
        case LatentAttentionConfig():
            _undo_latent_attention(block, mixer)
        case GatedDeltaConfig():
            _undo_gated_delta(block, mixer)
        case KDAConfig():
            _cut(block, "attention.qkv.weight", {f"attention.{name}.weight": mixer.query_width for name in "qkv"})
    if rate := block.get("attention.log_rate"):  # It was stored as -exp(log_rate).
        block["attention.log_rate"] = rate.changed(lambda stored: mapped(stored, lambda rows: np.log(-rows)))


def _cut(block: Weights, path: str, sizes: dict[str, int], count: int = 1) -> None:
    """If there is a tensor at `path`, replace it with the weights whose rows it has, so many for each."""
    if whole := block.pop(path, None):
        whole.check(sum(sizes.values()), count=count)
        for (own, size), end in zip(sizes.items(), itertools.accumulate(sizes.values()), strict=True):
            block[own] = whole.take(np.s_[end - size : end])


def _undo_experts(block: Weights, config: MoEConfig) -> None:
    experts, width = config.num_experts, config.intermediate_size
    _cut(block, "moe.experts.gate_up", {"moe.experts.gate": width, "moe.experts.up": width}, experts)
    for path, weight in block.items():
        if path.startswith("moe.experts."):
            weight.check((config.latent_size or config.hidden_size) if "down" in path else width, count=experts)
    down = block.get("moe.experts.down")
    if config.expert_scales and down and down.matrices[0].storage.format == "nvfp4":  # They are in its overall scales.
        block["moe.router.expert_scales"] = down.holding(np.ones(experts, np.float32))


def _undo_connections(weights: Weights, config: ModelConfig) -> None:
    for name in ("attention_connection", "mlp_connection", "head_connection"):
        if isinstance(streams := config.residual, GatedStreams):
            sizes = {f"{name}.down.weight": streams.rank, f"{name}.inject.weight": streams.count}
            _cut(weights, f"{name}.down_inject.weight", sizes)
        elif query := weights.get(f"{name}.query"):  # It has been multiplied by its norm's weight.
            weights[f"{name}.norm.weight"] = query.holding(np.ones(config.hidden_size, np.float32))


def _undo_attention(block: Weights, config: AttentionConfig, *, is_permuted: bool) -> None:
    queries, keys = config.num_heads * config.head_dim * (1 + config.gated), config.num_kv_heads * config.head_dim
    for leaf in ("weight", "bias"):
        sizes = {f"attention.{name}.{leaf}": size for name, size in {"q": queries, "k": keys, "v": keys}.items()}
        _cut(block, f"attention.qkv.{leaf}", sizes)
        for path, count in {f"attention.q.{leaf}": queries, f"attention.k.{leaf}": keys}.items():
            if is_permuted and path in block:
                weight = block[path].check(count)
                block[path] = weight.take(np.arange(count).reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel())
    apart = [f"attention.indexer.{name}.weight" for name in "qk"]
    if (indexer := config.indexer) and indexer.fused and all(path in block for path in apart):
        q, k = map(block.pop, apart)
        k.check(indexer.head_dim, *q.matrices[0].shape[1:])
        block["attention.indexer.qk.weight"] = q._replace(matrices=[joined(q.matrices + k.matrices)])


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


def _undo_gated_delta(block: Weights, config: GatedDeltaConfig) -> None:
    key_heads, heads = config.num_key_heads, config.num_heads
    keys, values = key_heads * config.key_dim, heads * config.value_dim
    _cut(block, "attention.qkv_z.weight", {"attention.qkv.weight": 2 * keys + values, "attention.z.weight": values})
    _cut(block, "attention.b_a.weight", {"attention.b.weight": heads, "attention.a.weight": heads})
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
