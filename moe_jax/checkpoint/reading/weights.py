"""A checkpoint's tensors as weights: which tensors make up a quantised one, in each library's layout."""

import math

import numpy as np

from moe_jax.checkpoint.reading.tensors import FLOATS, Tensor
from moe_jax.checkpoint.reading.views import View
from moe_jax.errors import MoEJaxError
from moe_jax.quant.packed import FORMATS, Packed

# The scales of an FP8 cache, as ModelOpt, compressed-tensors and vLLM name them. Latent attention has the same names.
KEY_SCALES = ("k_proj.k_scale", "k_scale", "attn.k_scale", "kv_scale")
VALUE_SCALES = ("v_proj.v_scale", "v_scale", "attn.v_scale", "kv_scale")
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

    def view(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> View:
        """One matrix or vector, in whichever format it is stored. `transposed` applies only to plain floats."""
        if (converted := self._converted(name, shape)) is not None:
            return converted[0]
        if len(shape) == 2 and (packed := self.packed(name, shape)) is not None:
            return packed
        return self._floats(name, shape, transposed)

    def views(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> list[View]:
        """Each matrix or vector of a stack."""
        if (converted := self._converted(name, shape)) is not None:
            return converted
        packed = self.packed(name, shape) if len(shape) == 3 else None
        stack = self._floats(name, shape, transposed) if packed is None else packed
        return [stack[index] for index in range(shape[0])]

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
        self.used.update(f"{owner}.{scale}" for scale in KEY_SCALES + VALUE_SCALES)
        return tensor.array()


def _check_groups(name: str, inputs: int, format: str) -> None:
    if inputs % math.gcd(FORMATS[format].block[1], 4 if format == "fp8" else 32):
        raise MoEJaxError(f"Tensor {name} has {inputs} inputs, which do not fill whole {format} groups.")


def _check_shape(name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if stored != wanted:
        raise MoEJaxError(f"Tensor {name} has shape {stored}, but config.json calls for {wanted}.")
