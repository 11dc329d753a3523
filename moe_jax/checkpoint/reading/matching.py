"""Matching the model's weights to a checkpoint's tensors, so that every one on each side is accounted for.

`StoredWeights` reads tensors as weights in any format. `WeightFinder` finds the language model's among them, by its
family's table of names, and `match_tower` finds the vision tower's.
"""

import dataclasses
import logging
import math
import re
from collections.abc import Iterable

import numpy as np

from moe_jax.checkpoint.reading.source import Source
from moe_jax.checkpoint.reading.tensors import FLOATS, Tensor, digest_of, sampled_digest_of
from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.errors import MoEJaxError
from moe_jax.models.config import VisionConfig
from moe_jax.models.decoder import Origin
from moe_jax.models.families import Stored
from moe_jax.models.vision import Vision
from moe_jax.moe.runtime import Runtime
from moe_jax.quant.packed import FORMATS, Packed

logger = logging.getLogger(__name__)

# The scales of an FP8 cache, as ModelOpt, compressed-tensors and vLLM name them. Latent attention has the same names.
_KEY_SCALES = ("k_proj.k_scale", "k_scale", "attn.k_scale", "kv_scale")
_VALUE_SCALES = ("v_proj.v_scale", "v_scale", "attn.v_scale", "kv_scale")
_LARGEST_OVERALL_SCALE = np.finfo(np.float32).max / (6 * 448)  # The largest code and group scale then stay finite.


class StoredWeights:
    """A checkpoint's tensors, looked up as weights in any stored format, with their types and shapes checked.

    Attributes:
        used: The names of the tensors that have been found and checked, and of unneeded ones that may go with them.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors, self.used = tensors, set[str]()

    def has(self, name: str) -> bool:
        return any(name + ending in self._tensors for ending in ("", "_packed", "_blocks"))

    def packed_shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and unpacked shape of each weight that seems to be packed, for tensors that no config describes."""
        values_in_a_code = {"F8_E4M3": 1, "U8": 2, "I32": 8}
        return {
            name.removesuffix("_packed"): (*tensor.shape[:-1], tensor.shape[-1] * values_in_a_code[tensor.kind])
            for name, tensor in self._tensors.items()
            if tensor.kind in values_in_a_code and len(tensor.shape) > 1 and "_scale" not in name
        }

    def packed(self, name: str, shape: tuple[int, ...]) -> Packed | None:
        *rows, inputs = shape
        kind = self._tensors[name].kind if name in self._tensors else None
        if kind == "U8":
            return self._nvfp4(name, shape)
        if kind == "F8_E4M3":
            format, codes = "fp8", self.array(name, shape, ["F8_E4M3"])
            blocks = (*shape[:-2], math.ceil(shape[-2] / 128), math.ceil(inputs / 128))
            scales = self.array(name + "_scale_inv", blocks, [*FLOATS, "F8_E8M0"]).astype(np.float32)
        elif name + "_packed" in self._tensors:
            format, codes = "int4", self.array(name + "_packed", (*rows, inputs // 8), ["I32"])
            scales = self.array(name + "_scale", (*rows, inputs // 32), ["BF16", "F16", "F32"])
            if name + "_shape" in self._tensors:
                stated = tuple(self.array(name + "_shape", (len(shape),), ["I32", "I64"]).tolist())
                _check_shape(name, stated, shape)
        elif name + "_blocks" in self._tensors:
            format = "mxfp4"
            codes = self.array(name + "_blocks", (*rows, inputs // 32, 16), ["U8"]).reshape(*rows, -1)
            scales = self.array(name + "_scales", (*rows, inputs // 32), ["U8", "F8_E8M0"]).view(np.uint8)
        else:
            return None
        _check_groups(name, inputs, format)
        return Packed(codes.view(np.int32), scales, format, FORMATS[format].block)

    def _nvfp4(self, name: str, shape: tuple[int, ...]) -> Packed:
        if len(shape) != 2:
            raise MoEJaxError(f"Tensor {name} holds all the experts, but NVFP4 is read only with a tensor for each.")
        (outputs, inputs), module, block = shape, name.removesuffix(".weight"), FORMATS["nvfp4"].block
        if f"{module}.pre_quant_scale" in self._tensors:
            raise MoEJaxError(
                f"Tensor {module}.pre_quant_scale is AWQ's, which is not supported. Use a plain NVFP4 checkpoint."
            )
        _check_groups(name, inputs, "nvfp4")
        codes = self.array(name, (outputs, inputs // 2), ["U8"])
        scales = self.array(name + "_scale", (outputs, inputs // block[1]), ["F8_E4M3"])
        self.used.add(f"{module}.input_scale")  # Activations are not rounded to FP4.
        return Packed(codes.view(np.int32), scales.view(np.uint8), "nvfp4", block, self._overall_scale(name))

    def _overall_scale(self, weight_name: str) -> np.ndarray:
        name = weight_name + "_scale_2"
        is_vector = name in self._tensors and self._tensors[name].shape == (1,)
        scale = self.array(name, (1,) if is_vector else (), ["F32"]).reshape(1, 1)
        if not 0 <= scale.item() <= _LARGEST_OVERALL_SCALE:
            raise MoEJaxError(
                f"Tensor {name} is {scale.item():g}, and not from 0 to {_LARGEST_OVERALL_SCALE:.0e}, so the checkpoint "
                "is damaged. Download or quantise it again."
            )
        return scale

    def array(self, name: str, shape: tuple[int, ...], kinds: list[str]) -> np.ndarray:
        if (tensor := self._tensors.get(name)) is None:
            raise MoEJaxError(f"The checkpoint has no tensor {name}, which its config.json calls for.")
        if tensor.kind not in kinds:
            raise MoEJaxError(f"Tensor {name} has type {tensor.kind}, but must have one of {', '.join(kinds)}.")
        _check_shape(name, tensor.shape, shape)
        self.used.add(name)
        owner = name.rsplit(".", 2)[0]  # For a projection's weight, its attention.
        self.used.update(f"{owner}.{scale}" for scale in _KEY_SCALES + _VALUE_SCALES)
        return tensor.array()


def _check_groups(name: str, inputs: int, format: str) -> None:
    if inputs % FORMATS[format].group:
        raise MoEJaxError(f"Tensor {name} has {inputs} inputs, which do not fill whole {format} groups.")


def _check_shape(name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if stored != wanted:
        raise MoEJaxError(f"Tensor {name} has shape {stored}, but config.json calls for {wanted}.")


# A weight's stored values. They are memory-mapped, so nothing has been read yet.
type View = np.ndarray | Packed


class WeightFinder:
    """A lookup of a model's weights among a checkpoint's tensors, which tracks the tensors that are left over."""

    def __init__(self, source: Source, tensors: dict[str, Tensor]) -> None:
        self._source, self._tensors = source, tensors
        self._stored = StoredWeights(tensors)

    def has(self, path: str) -> bool:
        return self._exists(self.find(path))

    def view(self, path: str, shape: tuple[int, ...]) -> View:
        """The stored values of the weight at `path`."""
        place = self.find(path)
        return _half_of(self._whole(place, (), shape), place.part)

    def expert_views(self, path: str, shape: tuple[int, ...]) -> list[View]:
        """The stored values of a weight whose first axis is the experts, as one view for each expert."""
        place, (count, *each) = self.find(path), shape
        if "{expert}" in place.name:
            places = (place._replace(name=place.name.replace("{expert}", str(e))) for e in range(count))
            views = [self._whole(one, (), tuple(each)) for one in places]
        else:
            stack = self._whole(place, (count,), tuple(each))
            views = [stack[expert] for expert in range(count)]
        if len({view.format if isinstance(view, Packed) else None for view in views}) > 1:
            raise MoEJaxError(f"The tensors {place.name} are not all stored in one format.")
        return [_half_of(view, place.part) for view in views]

    def match(
        self, site: Site, shape: tuple[int, ...], slot_to_expert: np.ndarray, runtime: Runtime
    ) -> View | list[View]:
        """A weight's view, or one for each expert slot. A weight that is stored packed is made packed in the model."""
        view: View | list[View]
        if site.variable.dims[0] == "experts":
            each = self.expert_views(site.path, (self._source.config.moe.num_experts, *shape[1:]))
            view = [each[expert] for expert in slot_to_expert]  # No token goes to an empty slot, whatever it holds.
        else:
            view = self.view(site.path, shape)
        first = view[0] if isinstance(view, list) else view
        if isinstance(first, Packed) and site.variable.kind in ("experts", "dense"):
            site.pack(runtime, first.format, first.block, first.scales.dtype)
        return view

    def origin(self, paths: Iterable[str]) -> Origin:
        """The `Origin` of the tensors matched so far, with the places of the weights at `paths`."""
        used = {name: tensor for name, tensor in self._tensors.items() if name in self._stored.used}
        places = {path: self.find(path) for path in paths}
        return Origin(digest_of(used), sampled_digest_of(used), places, self._source.hub_id)

    def cache_scales(self, layer: int) -> tuple[float, float]:
        """The layer's FP8 key and value scales, or ones. Of per-head scales, the largest, which clips nothing."""
        attention = self.find(f"layers.{layer}.attention.out.weight").name.rsplit(".", 2)[0]

        def scale(endings: tuple[str, ...]) -> float:
            name = next((name for ending in endings if (name := f"{attention}.{ending}") in self._tensors), None)
            value = float(self._stored.array(name, self._tensors[name].shape, FLOATS).max(initial=0)) if name else 1.0
            return value if 0 < value < math.inf else 1.0  # vLLM marks one that was not calibrated with -1.

        return scale(_KEY_SCALES), scale(_VALUE_SCALES)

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
        return self._stored.has(place.name.replace("{expert}", "0"))

    def find(self, path: str) -> Stored:
        places = self._source.family.places(path, self._source.config)
        return next(filter(self._exists, places), places[0])

    def _whole(self, place: Stored, stack: tuple[int, ...], shape: tuple[int, ...]) -> View:
        """A tensor as `[*stack, out, ...]`, in whichever format it is stored."""
        name, shape = place.name, (*stack, shape[0] * (2 if place.part else 1), *shape[1:])
        if len(shape) == len(stack) + 2 and (packed := self._stored.packed(name, shape)) is not None:
            return packed
        if place.transposed:
            return self._stored.array(name, (*shape[:-2], shape[-1], shape[-2]), FLOATS).swapaxes(-1, -2)
        return self._stored.array(name, shape, FLOATS)


def rows_of_part(part: str, half: int) -> slice:
    return {"first_half": np.s_[:half], "second_half": np.s_[half:], "even": np.s_[::2], "odd": np.s_[1::2]}[part]


def _half_of(view: View, part: str | None) -> View:
    """Half of the outputs of one matrix or bias."""
    if part is None:
        return view
    half = len(view) // 2
    rows = rows_of_part(part, half)
    if not isinstance(view, Packed):
        return view[rows]
    height = 1 if rows.step else math.gcd(view.block[0], half)  # Blocks must not straddle the two parts.
    scales = view.scales if view.block[0] == 1 else view.scales[np.arange(2 * half) // view.block[0]]
    return dataclasses.replace(
        view, words=view.words[rows], scales=scales[rows][::height], block=(height, view.block[1])
    )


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
