"""Matching the model's weights to a checkpoint's tensors, so that every one on each side is accounted for.

`WeightFinder` finds the language model's, by its family's table of names, and `match_tower` the vision tower's.
"""

import logging
import math
import re
from collections.abc import Iterable

import numpy as np

from moe_jax.checkpoint.reading.codes import ordered_alike
from moe_jax.checkpoint.reading.formats import settings_of
from moe_jax.checkpoint.reading.ngrams import has_rows, open_table, table_paths
from moe_jax.checkpoint.reading.source import Source
from moe_jax.checkpoint.reading.tensors import FLOATS, Tensor, digest_of, sampled_digest_of
from moe_jax.checkpoint.reading.views import View, count_parts, part_of, storage_of
from moe_jax.checkpoint.reading.weights import KEY_SCALES, VALUE_SCALES, StoredWeights
from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.checkpoint.stand_ins import unscaled
from moe_jax.errors import MoEJaxError
from moe_jax.models.block import TokenRoutes
from moe_jax.models.config import NgramConfig, VisionConfig
from moe_jax.models.decoder import Origin
from moe_jax.models.families import Stored
from moe_jax.models.ngrams import NgramTable
from moe_jax.models.vision import Vision
from moe_jax.moe.runtime import Runtime

logger = logging.getLogger(__name__)


class WeightFinder:
    """A lookup of a model's weights among a checkpoint's tensors, which tracks the tensors that are left over."""

    def __init__(self, source: Source, tensors: dict[str, Tensor]) -> None:
        self._source, self._tensors = source, tensors
        self._stored = StoredWeights(tensors, settings_of(source.fields))
        stand_in = source.family.stand_in if source.stand_in else None
        self._factors = stand_in(source.fields, source.config).factors if stand_in else {}

    def has(self, path: str) -> bool:
        return self._exists(self.find(path))

    def view(self, path: str, shape: tuple[int, ...]) -> View:
        """The stored values of the weight at `path`."""
        place = self.find(path)
        if place.shape:
            return self._stored.vector(place.name, shape[0])
        whole = self._stored.view(place.name, _whole(place, shape), transposed=place.transposed)
        return unscaled(part_of(whole, place.part), self._factors.get(path, 1))

    def expert_views(self, path: str, shape: tuple[int, ...]) -> list[View]:
        """The stored values of a weight whose first axis is the experts, as one view for each expert."""
        place, count = self.find(path), shape[0]
        each = _whole(place, shape[1:])
        if "{expert}" in place.name:
            names = (place.name.replace("{expert}", str(expert)) for expert in range(count))
            views = [self._stored.view(name, each, transposed=place.transposed) for name in names]
        else:
            views = self._stored.views(place.name, (count, *each), transposed=place.transposed)
        views = ordered_alike(views)
        if len({storage if storage.block else None for storage in map(storage_of, views)}) > 1:
            raise MoEJaxError(f"The tensors {place.name} are not all stored in one format.")
        return [part_of(view, place.part) for view in views]

    def match(
        self, site: Site, shape: tuple[int, ...], slot_to_expert: np.ndarray, runtime: Runtime
    ) -> View | list[View]:
        """A weight's view, or one for each expert slot. A weight that is stored packed is made packed in the model."""
        view: View | list[View]
        if site.variable.dims[0] == "experts":
            each = self.expert_views(site.path, (self._source.config.moe.num_experts, *shape[1:]))
            view = [each[expert] for expert in slot_to_expert]  # No token goes to an empty slot, whatever it holds.
        elif isinstance(site.variable, TokenRoutes):
            view = self._stored.ids(self.find(site.path).name, shape, self._source.config.moe.num_experts)
        else:
            view = self.view(site.path, shape)
        site.pack(runtime, storage_of(view[0] if isinstance(view, list) else view))
        return view

    def ngram_table(self, layer: int, config: NgramConfig) -> NgramTable:
        """A layer's table, which stays in the checkpoint's files."""
        names = [self.find(path).name for path in table_paths(layer)]
        return open_table(self._stored, self._tensors, config, self._source.config.vocab_size, names)

    def origin(self, paths: Iterable[str]) -> Origin:
        """The `Origin` of the tensors matched so far, with the places of the weights at `paths`."""
        used = {name: tensor for name, tensor in self._tensors.items() if name in self._stored.used}
        family, config = self._source.family, self._source.config
        places = {path: family.places(path, config)[0] if self._source.stand_in else self.find(path) for path in paths}
        return Origin(digest_of(used), sampled_digest_of(used), places, self._source.hub_id)

    def cache_scales(self, layer: int) -> tuple[float, float]:
        """The layer's FP8 key and value scales, or ones. Of per-head scales, the largest, which clips nothing."""
        attention = self.find(f"layers.{layer}.attention.out.weight").name.rsplit(".", 2)[0]

        def scale(endings: tuple[str, ...]) -> float:
            name = next((name for ending in endings if (name := f"{attention}.{ending}") in self._tensors), None)
            value = float(self._stored.array(name, self._tensors[name].shape, FLOATS).max(initial=0)) if name else 1.0
            return value if 0 < value < math.inf else 1.0  # vLLM marks one that was not calibrated with -1.

        return scale(KEY_SCALES), scale(VALUE_SCALES)

    def check_all_used(self) -> None:
        skipped = self._source.unread_prefixes()
        left = sorted(
            name
            for name in self._tensors.keys() - self._stored.used
            if not name.startswith(skipped) and not name.endswith("rotary_emb.inv_freq")
        )
        if left:
            some = ", ".join(left[:3]) + ", ..." * (len(left) > 3)
            raise MoEJaxError(
                f"The checkpoint has {len(left)} tensor(s) that its config.json does not explain: {some}."
            )

    def _exists(self, place: Stored) -> bool:
        return self._stored.has(place.name.replace("{expert}", "0")) or has_rows(self._tensors, place.name)

    def find(self, path: str) -> Stored:
        places = (self._source.stand_in or self._source).family.places(path, self._source.config)
        return next(filter(self._exists, places), places[0])


def _whole(place: Stored, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the stored matrix or vector that a weight is all of, or a part of."""
    return shape[0] * count_parts(place.part), *shape[1:]


# The vision tower and one of its blocks, as its publisher names them and as transformers does.
_TOWER, _HELD = "vision_tower", "model.vision_tower"
_BLOCK, _HELD_BLOCK = _TOWER + ".encoder.blocks.{layer}", _HELD + ".layers.{layer}"
# For each module, the published name, and then those that transformers writes.
_TOWER_NAMES = {
    "patches": [f"{tower}.patch_embed.proj" for tower in (_TOWER, f"{_TOWER}.encoder", _HELD)],
    "positions": [f"{_TOWER}.patch_embed.pos_emb.weight", f"{_HELD}.patch_embed.pos_emb.position_embeddings"],
    "attention_norm": [f"{_BLOCK}.norm0", f"{_HELD_BLOCK}.norm1"],
    "qkv": [f"{_BLOCK}.wqkv"],
    "out": [f"{_BLOCK}.wo", f"{_HELD_BLOCK}.attn.proj"],
    "mlp_norm": [f"{_BLOCK}.norm1", f"{_HELD_BLOCK}.norm2"],
    "up": [f"{_BLOCK}.mlp.fc0", f"{_HELD_BLOCK}.mlp.fc1"],
    "down": [f"{_BLOCK}.mlp.fc1", f"{_HELD_BLOCK}.mlp.fc2"],
    "norm": [f"{_TOWER}.encoder.final_layernorm", f"{_HELD}.final_layernorm"],
    "projector_norm": ["mm_projector.pre_norm", "model.mm_projector.pre_norm"],
    "projector_in": ["mm_projector.proj.0", "model.mm_projector.in_proj"],
    "projector_out": ["mm_projector.proj.2", "model.mm_projector.out_proj"],
}
_TOWER_PATH = re.compile(r"(?:layers\.(\d+)\.)?(\w+)(\.weight|\.bias|)")


def match_tower(tower: Vision, source: Source, tensors: dict[str, Tensor]) -> dict[str, np.ndarray] | None:
    """The stored values of each weight, by its path in the tower. None if the model can only take text."""
    if not (own := {name: tensor for name, tensor in tensors.items() if name.startswith(source.family.skipped)}):
        return None
    stored = StoredWeights(own)
    try:
        found = {site.path: _tower_view(stored, tower.config, site.path, site.variable.shape) for site in sites(tower)}
        if left := sorted(own.keys() - stored.used):
            raise MoEJaxError(f"Its config.json does not explain the tensor {left[0]}.")
    except MoEJaxError as error:
        logger.warning("The vision tower is left out, so the model takes only text. %s", error)
        return None
    return found


def as_published(config: VisionConfig, path: str, values: np.ndarray) -> tuple[str, np.ndarray]:
    return _tower_names(path)[0], values.reshape(_stored_shape(config, path, values.shape))


def _tower_names(path: str) -> list[str]:
    [(layer, module, leaf)] = _TOWER_PATH.findall(path)
    return [name.format(layer=layer) + leaf for name in _TOWER_NAMES[module]]


def _stored_shape(config: VisionConfig, path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    size, side = config.hidden_size, config.patch_size
    return {"patches.weight": (size, 3, side, side), "positions": (*config.position_grid, size)}.get(path, shape)


def _tower_view(stored: StoredWeights, config: VisionConfig, path: str, shape: tuple[int, ...]) -> np.ndarray:
    [(layer, module, leaf)] = _TOWER_PATH.findall(path)
    apart = [f"{_HELD_BLOCK.format(layer=layer)}.attn.{one}_proj{leaf}" for one in "qkv"]
    if module == "qkv" and stored.has(apart[0]):
        q, k, v = (stored.array(name, (shape[0] // 3, *shape[1:]), FLOATS) for name in apart)
        return np.concatenate([_interleaved(q, config.num_heads), _interleaved(k, config.num_heads), v])
    names = _tower_names(path)
    name = next(filter(stored.has, names), names[0])
    return stored.array(name, _stored_shape(config, path, shape), FLOATS).reshape(shape)


def _interleaved(rows: np.ndarray, heads: int) -> np.ndarray:
    """Reorder a projection's rows from transformers' RoPE pairs, half a head apart, to the publisher's adjacent."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
