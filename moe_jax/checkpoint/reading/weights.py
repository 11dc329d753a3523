"""A checkpoint's tensors as weights, with their types and shapes checked."""

import functools
import math
import re

import numpy as np

from moe_jax.checkpoint.reading.formats import Settings
from moe_jax.checkpoint.reading.layouts import QuantisedWeight, unpacked_shape
from moe_jax.checkpoint.reading.shards import values_of_view
from moe_jax.checkpoint.reading.tensors import FLOATS, Tensor
from moe_jax.checkpoint.reading.views import View
from moe_jax.errors import MoEJaxError

# The scales of an FP8 cache, as ModelOpt, compressed-tensors and vLLM name them. Latent attention has the same names.
KEY_SCALES = ("k_proj.k_scale", "k_scale", "attn.k_scale", "kv_scale")
VALUE_SCALES = ("v_proj.v_scale", "v_scale", "attn.v_scale", "kv_scale")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


class StoredWeights:
    """A checkpoint's tensors, looked up as weights in any stored format.

    Attributes:
        used: The names of the tensors that have been found and checked, and of unneeded ones that may go with them.
    """

    def __init__(self, tensors: dict[str, Tensor], settings: Settings | None = None) -> None:
        self._tensors, self._settings, self.used = tensors, settings or Settings(), set[str]()
        self._scheme_of = functools.cache(lambda name: self._settings.scheme_of([name]))

    def has(self, name: str) -> bool:
        names = name, name + "_packed", name + "_blocks", name.removesuffix(".weight") + ".qweight"
        return any(one in self._tensors for one in names)

    def packed_shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and unpacked shape of each weight that seems to be packed, for tensors that no config describes."""
        names = (re.sub(r"\.(qweight|weight_packed)$", ".weight", name) for name in self._tensors)
        shapes = {name: unpacked_shape(name, self._tensors, self._settings) for name in names}
        return {name: shape for name, shape in shapes.items() if shape}

    def view(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> View:
        """One matrix or vector, in whichever format it is stored. `transposed` applies only to plain floats."""
        views = self._converted(name, shape) or (len(shape) == 2 and self._packed(name, shape))
        return views[0] if views else self._floats(name, shape, transposed)

    def views(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> list[View]:
        """Each matrix or vector of a stack."""
        views = self._converted(name, shape) or (len(shape) == 3 and self._packed(name, shape))
        return views or list(self._floats(name, shape, transposed))

    def vector(self, name: str, size: int) -> np.ndarray:
        """A vector that may be stored with further axes of 1, and with padding at its end."""
        shape = self._tensors[name].shape if name in self._tensors else ()
        fits = math.prod(shape) == max(shape, default=0) >= size
        return values_of_view(self.view(name, shape if fits else (size,))).ravel()[:size]

    def ids(self, name: str, shape: tuple[int, ...], count: int) -> np.ndarray:
        """Whole numbers, which must be below `count`."""
        values = self.array(name, shape, ["I32", "I64"])
        if not 0 <= values.min() <= int(values.max()) < count:
            raise MoEJaxError(f"Tensor {name} holds {values.min()} to {values.max()}, but must hold 0 to {count - 1}.")
        return values

    def _converted(self, name: str, shape: tuple[int, ...]) -> list[View] | None:
        if (tensor := self._tensors.get(name)) is None or tensor.views is None:
            return None
        _check_shape(name, tensor.shape, shape)
        self.used.add(name)
        return tensor.views()

    def _floats(self, name: str, shape: tuple[int, ...], transposed: bool) -> np.ndarray:
        if transposed:
            return self.array(name, (*shape[:-2], shape[-1], shape[-2]), FLOATS).swapaxes(-1, -2)
        return self.array(name, shape, FLOATS)

    def _packed(self, name: str, shape: tuple[int, ...]) -> list[View] | None:
        scheme = self._scheme_of(_EXPERT_NUMBER.sub("0", name))  # A projection's experts are all stored alike.
        weight = QuantisedWeight(name, shape, self._tensors, self.array, self._settings, scheme)
        if views := weight.views():
            self.used.update(weight.unneeded())
        return views

    def array(self, name: str, shape: tuple[int, ...], kinds: list[str]) -> np.ndarray:
        if (tensor := self._tensors.get(name)) is None:
            raise MoEJaxError(f"The checkpoint has no tensor {name}, which its config.json calls for.")
        if tensor.kind not in kinds:
            raise MoEJaxError(f"Tensor {name} has type {tensor.kind}, but must have one of {', '.join(kinds)}.")
        _check_shape(name, tensor.shape, shape)
        self.used.add(name)
        owner = name.rsplit(".", 2)[0]  # For a projection's weight, its attention.
        self.used.update(f"{owner}.{scale}" for scale in KEY_SCALES + VALUE_SCALES)
        return tensor.array()


def _check_shape(name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if stored != wanted:
        raise MoEJaxError(f"Tensor {name} has shape {stored}, but config.json calls for {wanted}.")
