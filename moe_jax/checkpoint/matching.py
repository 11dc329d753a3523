"""Matching the model's weights to a checkpoint's tensors, so that every one on each side is accounted for."""

import re
from collections.abc import Sequence

import numpy as np

from moe_jax.checkpoint.tensors import Tensor
from moe_jax.errors import MoEJaxError
from moe_jax.models.families import Family, Stored

# One array, or one for each expert.
type View = np.ndarray | list[np.ndarray]

_RECOMPUTED = re.compile(r".*rotary_emb\.inv_freq")


class Matcher:
    def __init__(self, family: Family, tensors: dict[str, Tensor]) -> None:
        self._family, self._tensors = family, tensors
        self._used: set[str] = set()

    def view(self, path: str, shape: tuple[int, ...]) -> View:
        """The stored values of the weight at `path`, checked but not yet read."""
        place = self._find(path)
        if "{expert}" in place.name:
            return [self._view(place._replace(name=place.name.format(expert=e)), shape[1:]) for e in range(shape[0])]
        return self._view(place, shape)

    def has(self, path: str) -> bool:
        return any(self._exists(place) for place in self._places(path))

    def check_all_used(self) -> None:
        if left := sorted(name for name in self._tensors.keys() - self._used if not _RECOMPUTED.fullmatch(name)):
            raise MoEJaxError(
                f"The checkpoint has {len(left)} tensor(s) that its config.json does not explain: {_some(left)}."
            )

    def _places(self, path: str) -> list[Stored]:
        layer = re.match(r"layers\.(\d+)\.", path)
        key = path.replace(layer[0], "layers.{layer}.", 1) if layer else path
        if key not in self._family.tensors:
            raise MoEJaxError(f"The model family's table of tensors has no entry for {key!r}.")
        number = layer[1] if layer else ""
        return [place._replace(name=place.name.replace("{layer}", number)) for place in self._family.tensors[key]]

    def _exists(self, place: Stored) -> bool:
        return place.name.format(expert=0) in self._tensors

    def _find(self, path: str) -> Stored:
        places = self._places(path)
        return next(filter(self._exists, places), places[0])

    def _view(self, place: Stored, shape: tuple[int, ...]) -> np.ndarray:
        if place.name not in self._tensors:
            raise MoEJaxError(f"The checkpoint has no tensor {place.name}, which its config.json calls for.")
        self._used.add(place.name)
        array = self._tensors[place.name].array()
        expected = (*shape[:-2], 2 * shape[-2], shape[-1]) if place.part else shape
        if array.shape != expected:
            raise MoEJaxError(f"Tensor {place.name} has shape {array.shape}, but config.json calls for {expected}.")
        return np.split(array, 2, axis=-2)[place.part == "second_half"] if place.part else array


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
