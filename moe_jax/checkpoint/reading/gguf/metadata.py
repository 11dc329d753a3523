"""A header's metadata and tensors, with the checked getters that a config is rebuilt from."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from moe_jax.checkpoint.reading.gguf.header import Header
from moe_jax.errors import MoEJaxError, check_at_most

type Config = dict[str, Any]


class Metadata:
    """A header's metadata by keys that leave out the architecture, and its tensors by names inside a block.

    Attributes:
        rope_factors: The values of the tensor rope_freqs, if there is one.
    """

    def __init__(self, header: Header, rope_factors: np.ndarray | None = None) -> None:
        self.rope_factors = rope_factors
        self.whole, self.tensors = header
        self.architecture = self.whole["general.architecture"]
        self._prefix = f"{self.architecture}."
        check_at_most(f"{self._prefix}block_count", blocks := self.count("block_count"), 512)
        self.layers = range(blocks - self.count("nextn_predict_layers", 0, minimum=0))
        stored = {int(found[1]) for name in self.tensors if (found := re.match(r"blk\.(\d{1,9})\.", name))}
        if not self.layers or not stored.issuperset(self.layers) or max(stored) >= blocks:
            raise MoEJaxError(
                f"The metadata calls for {len(self.layers)} layers, but there are tensors for {len(stored)}."
            )
        self.draft_layers = len(stored) - len(self.layers)

    def get(self, key: str, default: Any = None) -> Any:
        return self.whole.get(self._prefix + key, default)

    def count(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        return self.whole.count(self._prefix + key, default=default, minimum=minimum)

    def number(self, key: str, default: float | None = None) -> float:
        return self.whole.number(self._prefix + key, default=default)

    def require(self, key: str, value: Any) -> None:
        self.whole.require(self._prefix + key, value)

    def by_layer(self, key: str) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) < len(self.layers):
            raise MoEJaxError(f"{self._prefix}{key} must have a value for each of the {len(self.layers)} layers.")
        return values[: len(self.layers)]

    def shared(self, key: str, layers: Iterable[int] | None = None) -> Any:
        """The one value that some layers, by default all, have for a key. A layer with no use for it has 0."""
        if not isinstance(self.get(key), list):
            return self.get(key)
        values = self.by_layer(key)
        used = list(dict.fromkeys(filter(None, values if layers is None else (values[layer] for layer in layers))))
        if len(used) > 1:
            raise MoEJaxError(f"{self._prefix}{key} differs from layer to layer, which is not supported.")
        return used[0] if used else None

    def whole_numbers(self, key: str) -> list[int]:
        values = self.get(key)
        if not (values and isinstance(values, list) and all(type(one) is int and 0 <= one < 2**63 for one in values)):
            raise MoEJaxError(f"{self._prefix}{key} must be a list of whole numbers.")
        return values

    def layers_with(self, name: str) -> list[int]:
        return [layer for layer in self.layers if f"blk.{layer}.{name}" in self.tensors]

    def kinds(self, name: str, having: str, lacking: str) -> list[str]:
        """For each layer, one of two words, by whether it has this tensor."""
        return [having if f"blk.{layer}.{name}" in self.tensors else lacking for layer in self.layers]

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a tensor in the first layer that has it."""
        if not (layers := self.layers_with(name)):
            raise MoEJaxError(f"The architecture {self.architecture} calls for a tensor {name}, and no layer has one.")
        return self.tensors[f"blk.{layers[0]}.{name}"].shape

    def width(self, key: str, tensor: str) -> int:
        """The value of a key that older converters left out, or else the inputs of a tensor."""
        return self.count(key, self.shape(tensor)[-1] if self.layers_with(tensor) else None)
