"""The tensors of Kimi-K2.5's vision tower, as its publisher and transformers name them."""

import logging
import re

import numpy as np

from moe_jax.checkpoint.skeleton import sites
from moe_jax.checkpoint.source import Source
from moe_jax.checkpoint.stored import StoredWeights
from moe_jax.checkpoint.tensors import FLOATS, Tensor
from moe_jax.errors import MoEJaxError
from moe_jax.models.config import VisionConfig
from moe_jax.models.vision import Vision

logger = logging.getLogger(__name__)

_BLOCK, _HELD_BLOCK = "vision_tower.encoder.blocks.{layer}", "model.vision_tower.layers.{layer}"
# For each module, the published name, and then those that transformers writes.
_NAMES = {
    "patches": [
        f"{tower}.patch_embed.proj" for tower in ("vision_tower", "vision_tower.encoder", "model.vision_tower")
    ],
    "positions": [
        "vision_tower.patch_embed.pos_emb.weight",
        "model.vision_tower.patch_embed.pos_emb.position_embeddings",
    ],
    "layers.{layer}.attention_norm": [f"{_BLOCK}.norm0", f"{_HELD_BLOCK}.norm1"],
    "layers.{layer}.qkv": [f"{_BLOCK}.wqkv"],
    "layers.{layer}.out": [f"{_BLOCK}.wo", f"{_HELD_BLOCK}.attn.proj"],
    "layers.{layer}.mlp_norm": [f"{_BLOCK}.norm1", f"{_HELD_BLOCK}.norm2"],
    "layers.{layer}.up": [f"{_BLOCK}.mlp.fc0", f"{_HELD_BLOCK}.mlp.fc1"],
    "layers.{layer}.down": [f"{_BLOCK}.mlp.fc1", f"{_HELD_BLOCK}.mlp.fc2"],
    "norm": ["vision_tower.encoder.final_layernorm", "model.vision_tower.final_layernorm"],
    "projector_norm": ["mm_projector.pre_norm", "model.mm_projector.pre_norm"],
    "projector_in": ["mm_projector.proj.0", "model.mm_projector.in_proj"],
    "projector_out": ["mm_projector.proj.2", "model.mm_projector.out_proj"],
}
_PATH = re.compile(r"(?:layers\.(?P<layer>\d+)\.)?(?P<module>\w+)(?P<leaf>\.weight|\.bias|)")


def match_tower(tower: Vision, source: Source, tensors: dict[str, Tensor]) -> dict[str, np.ndarray] | None:
    """The stored values of each weight, by its path in the tower. None if the model can only take text."""
    if not (own := {name: tensor for name, tensor in tensors.items() if name.startswith(source.family.skipped)}):
        return None
    stored = StoredWeights(own)
    try:
        found = {site.path: _find(stored, tower.config, site.path, site.variable.shape) for site in sites(tower)}
        if left := sorted(own.keys() - stored.used):
            raise MoEJaxError(f"Its config.json does not explain the tensor {left[0]}.")
    except MoEJaxError as error:
        logger.warning("The vision tower is left out, so the model takes only text. %s", error)
        return None
    return found


def as_published(config: VisionConfig, path: str, values: np.ndarray) -> tuple[str, np.ndarray]:
    return _names(path)[0], values.reshape(_stored_shape(config, path, values.shape))


def _parts(path: str) -> re.Match[str]:
    parts = _PATH.fullmatch(path)
    assert parts is not None
    return parts


def _names(path: str) -> list[str]:
    parts = _parts(path)
    names = _NAMES[parts["module"] if parts["layer"] is None else "layers.{layer}." + parts["module"]]
    return [name.format(layer=parts["layer"]) + parts["leaf"] for name in names]


def _stored_shape(config: VisionConfig, path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    size, side = config.hidden_size, config.patch_size
    return {"patches.weight": (size, 3, side, side), "positions": (*config.position_grid, size)}.get(path, shape)


def _find(stored: StoredWeights, config: VisionConfig, path: str, shape: tuple[int, ...]) -> np.ndarray:
    parts, names = _parts(path), _names(path)
    apart = [f"{_HELD_BLOCK.format(layer=parts['layer'])}.attn.{one}_proj{parts['leaf']}" for one in "qkv"]
    if parts["module"] == "qkv" and stored.has(apart[0]):
        q, k, v = (stored.array(name, (shape[0] // 3, *shape[1:]), FLOATS) for name in apart)
        return np.concatenate([_interleaved(q, config.num_heads), _interleaved(k, config.num_heads), v])
    name = next(filter(stored.has, names), names[0])
    return stored.array(name, _stored_shape(config, path, shape), FLOATS).reshape(shape)


def _interleaved(rows: np.ndarray, heads: int) -> np.ndarray:
    """Reorder a projection's rows from transformers' RoPE pairs, half a head apart, to the publisher's adjacent."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
