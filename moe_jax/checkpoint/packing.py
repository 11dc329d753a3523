"""Which of a model's weights are packed, and how, as far as that is known before any tensor is seen."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from moe_jax.models.families.family import Family, Stored
from moe_jax.quant.packed import Storage

_IN_A_LAYER = "layers.{layer}."

# Weights' paths, each with its storage. They may include weights that can never be packed, such as a norm's.
type Storages = frozenset[tuple[str, Storage]]


@dataclasses.dataclass(frozen=True)
class FormatMap:
    """A format for each weight of a checkpoint. A weight that it leaves out is not packed.

    Attributes:
        name: What reports and errors call it.
        layers: For each of the model's layers, and then for its draft layer, by paths inside the layer.
        others: The weights that are in no layer.
    """

    name: str
    layers: tuple[Storages, ...] = dataclasses.field(repr=False)
    others: Storages = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self.name


# A name stands for a format with the kinds of weight that it usually packs, or for a value of `quantize`.
type Packing = str | FormatMap


def format_map(
    name: str, storage_of: Callable[[list[str]], Storage | None], family: Family, num_layers: int, draft_layer: int
) -> FormatMap:
    """The map of a checkpoint's formats. A layer's experts are all stored alike, so the first stands for them.

    Args:
        storage_of: Is given every name that one weight's tensor may have, and returns None if it is not packed.
        draft_layer: The checkpoint's number for its MTP layer.
    """

    def found(table: Iterable[tuple[str, Sequence[Stored]]], number: int) -> Iterator[tuple[str, Storage]]:
        for path, places in table:
            tensors = (place.name.replace("{layer}", str(number)).replace("{expert}", "0") for place in places)
            if storage := storage_of([name for tensor in tensors for name in family.spellings(tensor)]):
                yield path.removeprefix(_IN_A_LAYER), storage

    table = family.tensors.items()
    inside, outside = ([row for row in table if row[0].startswith(_IN_A_LAYER) == is_in] for is_in in (True, False))
    layers = [frozenset(found(inside, number)) for number in range(num_layers)]
    draft = frozenset(found({**dict(inside), **family.draft_tensors}.items(), draft_layer))
    return FormatMap(name, (*layers, draft), frozenset(found(outside, 0)))


def storages_in(packing: Packing | None, layer: int) -> Storages:
    """How a map packs a layer. Empty for a packing that treats all layers alike."""
    return packing.layers[layer] if isinstance(packing, FormatMap) else frozenset()


def for_layers(packing: Packing | None, layers: Iterable[Storages]) -> Packing | None:
    """The packing of a model that is made of only some layers, each given by `storages_in`."""
    return dataclasses.replace(packing, layers=tuple(layers)) if isinstance(packing, FormatMap) else packing
