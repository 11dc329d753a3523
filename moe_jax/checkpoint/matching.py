"""Matching the model's weights to a checkpoint's tensors, so that every one on each side is accounted for."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from moe_jax.checkpoint.skeleton import Site
from moe_jax.checkpoint.source import Source
from moe_jax.checkpoint.stored import StoredWeights
from moe_jax.checkpoint.tensors import FLOATS, Tensor, digest_of, sampled_digest_of
from moe_jax.errors import MoEJaxError
from moe_jax.models.families import Stored
from moe_jax.models.origin import Origin
from moe_jax.moe.runtime import Runtime
from moe_jax.quant.packed import Packed

# A weight's stored values. They are memory-mapped, so nothing has been read yet.
type View = np.ndarray | Packed


class Matcher:
    """Finds each weight of a model among a checkpoint's tensors, and tracks which tensors are left over."""

    def __init__(self, source: Source, tensors: dict[str, Tensor]) -> None:
        self._source, self._tensors = source, tensors
        self._stored = StoredWeights(tensors)

    def has(self, path: str) -> bool:
        return any(self._exists(place) for place in self._places(path))

    def view(self, path: str, shape: tuple[int, ...]) -> View:
        """The stored values of the weight at `path`."""
        place = self.find(path)
        return _part(self._whole(place, (), shape), place.part)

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
        return [_part(view, place.part) for view in views]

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
        used, places = (
            {name: self._tensors[name] for name in self._stored.used},
            {path: self.find(path) for path in paths},
        )
        return Origin(digest_of(used), sampled_digest_of(used), places, self._source.hub_id)

    def cache_scales(self, layer: int) -> tuple[float, float]:
        """The layer's key and value scales, if the checkpoint was calibrated for an FP8 cache. Otherwise ones."""
        return self._stored.cache_scales(self.find(f"layers.{layer}.attention.out.weight").name.rsplit(".", 2)[0])

    def check_all_used(self) -> None:
        source = self._source
        # Draft layers for speculative decoding are stored after the last one.
        stored = source.fields.count("num_hidden_layers", default=source.config.num_layers)
        drafts = source.fields.count("num_nextn_predict_layers", default=0, minimum=0)
        skipped = (
            *source.family.skipped,
            *source.family.layer_prefixes(range(source.config.num_layers, stored + drafts)),
        )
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

    def _places(self, path: str) -> list[Stored]:
        return self._source.family.places(path, self._source.config)

    def _exists(self, place: Stored) -> bool:
        return self._stored.has(place.name.replace("{expert}", "0"))

    def find(self, path: str) -> Stored:
        places = self._places(path)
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


def _part(view: View, part: str | None) -> View:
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
