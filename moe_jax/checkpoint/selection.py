"""Which of a model's weights are packed, when its config lists the modules that are not."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from moe_jax.models.families.family import Family

_IN_A_LAYER = "layers.{layer}."


class SelectiveFormat(str):
    """A quantisation format's name, together with the weights that it applies to.

    Attributes:
        layers: For each of the model's layers, and then for its draft layer, the paths inside it of the weights that
            are not excluded. These include weights that can never be packed, such as a norm's.
    """

    layers: tuple[frozenset[str], ...]

    def __new__(cls, name: str, layers: Iterable[frozenset[str]] = ()) -> Self:
        format = super().__new__(cls, name)
        format.layers = tuple(layers)
        return format


def select(name: str, excluded: Sequence[str], family: Family, num_layers: int, draft_layer: int) -> SelectiveFormat:
    """Format `name`, for all but the `excluded` modules. `draft_layer` is the checkpoint's number for its MTP layer."""
    is_excluded = _matcher(excluded)
    table = {**family.tensors, **family.draft_tensors}

    def in_layer(number: int) -> Iterable[str]:
        for path, places in table.items():
            # A layer's experts are all stored alike, so the first stands for them.
            tensors = (place.name.replace("{layer}", str(number)).replace("{expert}", "0") for place in places)
            names = (name for tensor in tensors for name in family.spellings(tensor))
            if path.startswith(_IN_A_LAYER) and not any(map(is_excluded, names)):
                yield path.removeprefix(_IN_A_LAYER)

    return SelectiveFormat(name, (frozenset(in_layer(number)) for number in (*range(num_layers), draft_layer)))


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A test of whether any pattern, with shell wildcards, matches a run of whole parts of a tensor's dotted name.

    So a module's name covers all that is inside it, with or without a prefix, but `mlp.gate` is not `mlp.gate_proj`.
    """
    exact = {pattern for pattern in patterns if not set(pattern) & set("*?[")}
    wild = re.compile("|".join(map(fnmatch.translate, set(patterns) - exact)))

    def matches(tensor: str) -> bool:
        parts = tensor.split(".")
        runs = (".".join(parts[start:end]) for start, end in itertools.combinations(range(len(parts) + 1), 2))
        return any(run in exact or wild.fullmatch(run) for run in runs)

    return matches


def selected_in(format: str | None, layer: int) -> frozenset[str]:
    """The paths that a selective format packs in a layer. Empty for a format that treats all layers alike."""
    return format.layers[layer] if isinstance(format, SelectiveFormat) else frozenset()


def for_layers(format: str | None, layers: Iterable[frozenset[str]]) -> str | None:
    """The format of a model that is made of only some layers, each given by `selected_in`."""
    return SelectiveFormat(format, layers) if isinstance(format, SelectiveFormat) else format
