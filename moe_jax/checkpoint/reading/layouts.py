"""Which tensors make up a quantised weight, in each library's layout.

The tensors tell whether a weight is packed, and in what kind of format. They must then agree with the config's scheme
for it, if that is of the same kind. Otherwise their shapes give the bits and the blocks.
"""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from moe_jax.checkpoint.reading.codes import (
    Integers,
    Rows,
    as_scales,
    awq_rows,
    damaged,
    fields_of,
    gptq_zero_points,
    order_of,
)
from moe_jax.checkpoint.reading.formats import BY_CHANNEL, BY_TENSOR, FP8, MXFP8, WHOLE, Scheme, Settings
from moe_jax.checkpoint.reading.tensors import FLOATS, Tensor
from moe_jax.checkpoint.reading.views import Converted, View
from moe_jax.errors import MoEJaxError
from moe_jax.quant.packed import FORMATS, Packed, Storage

_SCALES, _EXPONENTS = ["BF16", "F16", "F32"], ["U8", "F8_E8M0"]
_ACTIVATION_SCALES = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale")
_LARGEST_OVERALL_SCALE = np.finfo(np.float32).max / (6 * 448)  # The largest code and group scale then stay finite.


def unpacked_shape(name: str, tensors: Mapping[str, Tensor], settings: Settings) -> tuple[int, ...] | None:
    """The shape that a weight's codes stand for, or None if there are none."""
    module, scheme = name.removesuffix(".weight"), settings.scheme_of([name])
    bits = scheme.bits if scheme and scheme.kind == "int" else 4
    if (codes := tensors.get(f"{module}.qweight")) and len(codes.shape) == 2:
        rows, columns = codes.shape
        return (columns * 8, rows) if settings.method == "awq" else (columns, rows * 32 // bits)
    codes = tensors.get(name + "_packed") or tensors.get(name)
    if codes is None or len(codes.shape) < 2 or name.endswith(("scale", "_scale_inv", "_zero_point", ".qzeros")):
        return None
    bits_of = {"F8_E4M3": 8, "U8": 4, "I8": 4 if settings.method == "fp8" else 8, "I32": bits}
    if codes.kind not in bits_of:
        return None
    return *codes.shape[:-1], codes.shape[-1] * (32 if codes.kind == "I32" else 8) // bits_of[codes.kind]


class QuantisedWeight:
    """The tensors of one matrix, or of a stack of them. `array` checks a tensor's shape and type, and maps it."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        tensors: Mapping[str, Tensor],
        array: Callable[[str, tuple[int, ...], list[str]], np.ndarray],
        settings: Settings,
        scheme: Scheme | None,
    ) -> None:
        self._name, self._module, self._tensors, self._array = name, name.removesuffix(".weight"), tensors, array
        self._stack, self._outputs, self._inputs = shape[:-2], shape[-2], shape[-1]
        self._settings, self._scheme = settings, scheme

    def views(self) -> list[View] | None:
        """A view of each matrix, or None if the weight is not quantised."""
        name, method = self._name, self._settings.method
        if f"{self._module}.pre_quant_scale" in self._tensors:
            raise MoEJaxError(
                f"Tensor {self._module}.pre_quant_scale is AWQ's, which is not supported in ModelOpt's layout. Use a "
                "plain NVFP4 or FP8 checkpoint."
            )
        if f"{self._module}.qweight" in self._tensors:
            return self._gptq_or_awq()
        if name + "_blocks" in self._tensors:
            return self._mxfp4(name + "_blocks", (self._inputs // 32, 16), name + "_scales")
        codes = self._first(name + "_packed", name, default=name)
        scales = self._first(name + "_scale_inv", name + "_scale", f"{self._module}.scale", default=name + "_scale")
        kind = self._kind(codes)
        if kind == "F8_E4M3":
            return self._fp8(codes, name + "_scale_inv" if method == "fp8" and not self._kind(scales) else scales)
        if kind == "U8" and (method == "modelopt" or self._kind(scales) == "F8_E4M3"):
            return self._nvfp4(codes, scales)
        if kind == "U8" or (kind == "I8" and method in ("fp8", "mxfp8")):
            return self._mxfp4(codes, (self._inputs // 2,), scales)
        return self._integers(codes, scales) if kind in ("I8", "I32") or codes != name else None

    def unneeded(self) -> list[str]:
        """The tensors that may go with a quantised weight, and change nothing here. Activations are not rounded."""
        names = [f"{self._module}.{ending}" for ending in _ACTIVATION_SCALES]
        if self._module.endswith("embed_tokens"):  # transformers ties a head's codes to these, but not its scales.
            names += [name for name in self._tensors if name.endswith(("head.weight_scale", "head.weight_zero_point"))]
        # AutoGPTQ gave every module a bias, and compressed-tensors gave floats a zero point.
        zeros = (self._tensors.get(name) for name in (f"{self._module}.bias", self._name + "_zero_point"))
        return names + [tensor.name for tensor in zeros if tensor and not tensor.data.any()]

    def _kind(self, name: str) -> str | None:
        return self._tensors[name].kind if name in self._tensors else None

    def _first(self, *names: str, default: str) -> str:
        return next((name for name in names if name in self._tensors), default)

    def _own_shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape for one matrix. One that is missing is reported when it is read."""
        return self._tensors[name].shape[len(self._stack) :] if name in self._tensors else ()

    def _each(self, name: str, shape: tuple[int, ...], kinds: list[str]) -> np.ndarray:
        """A tensor, with a first axis of matrices even if there is only one."""
        return self._array(name, (*self._stack, *shape), kinds).reshape(math.prod(self._stack), *shape)

    def _declared(self, kind: str) -> Scheme | None:
        return self._scheme if self._scheme and self._scheme.kind == kind else None

    def _check_inputs(self, multiple: int, format: str) -> None:
        if self._inputs % multiple:
            raise MoEJaxError(
                f"Tensor {self._name} has {self._inputs} inputs, which do not fill whole {format} groups."
            )

    def _grid(self, block: tuple[int, int]) -> tuple[int, int]:
        return 1 if block[0] == WHOLE else -(-self._outputs // block[0]), -(-self._inputs // block[1])

    def _scales(self, name: str, blocks: list[tuple[int, int]], kinds: list[str]) -> tuple[np.ndarray, tuple[int, int]]:
        """Each matrix's scales, and the first of `blocks` that their shape fits."""
        shape = self._own_shape(name)
        grid = shape[::2] if len(shape) == 4 and shape[1::2] == (1, 1) else (*shape, 1, 1)[: max(2, len(shape))]
        if (block := next((block for block in blocks if self._grid(block) == grid), None)) is None:
            block, shape = blocks[0], self._grid(blocks[0])
        return self._each(name, shape, kinds).reshape(-1, *self._grid(block)), block

    def _even_groups(self, count: int) -> tuple[int, int]:
        return 1, self._inputs // count if count and self._inputs % count == 0 else 32

    def _storage(self, scheme: Scheme, scales: np.ndarray) -> Storage:
        storage = scheme.storage(scales.dtype.name)
        assert storage.block is not None
        self._check_inputs(FORMATS[storage.format].whole_words, storage.format)
        return storage._replace(block=(storage.block[0], self._inputs)) if storage.block[1] == WHOLE else storage

    def _fp8(self, codes: str, name: str) -> list[View]:
        words = self._each(codes, (self._outputs, self._inputs), ["F8_E4M3"])
        if declared := self._declared("fp8"):
            # DeepSeek's method names no block if there is one scale for a tensor.
            blocks = [declared.block, *([BY_TENSOR] if self._settings.method == "fp8" else [])]
        else:
            blocks = [FP8.block, BY_TENSOR, BY_CHANNEL, self._even_groups((0, *self._own_shape(name))[-1])]
        scales, block = self._scales(name, blocks, [*FLOATS, *_EXPONENTS])
        is_mxfp8 = block == MXFP8.block and (self._kind(name) in _EXPONENTS or declared == MXFP8)
        storage = self._storage(MXFP8 if is_mxfp8 else FP8._replace(block=block), scales)
        held = storage.block or block

        def view(words: np.ndarray, scales: np.ndarray) -> View:
            def packed(rows: np.ndarray | slice) -> Packed:
                return Packed(words[rows], as_scales(name, scales[rows], storage.scale_dtype), "fp8", held)

            if block == BY_TENSOR:
                scales = np.broadcast_to(scales, self._grid(held))
            is_small = held[0] > 1 or scales.shape[1] == 1
            return packed(slice(None)) if is_small else Converted((self._outputs, self._inputs), storage, packed)

        return list(map(view, words.view(np.int32), scales))

    def _mxfp4(self, codes: str, row: tuple[int, ...], scales: str) -> list[View]:
        self._check_inputs(32, "mxfp4")
        words = self._each(codes, (self._outputs, *row), ["U8", "I8"]).reshape(-1, self._outputs, self._inputs // 2)
        exponents = self._each(scales, (self._outputs, self._inputs // 32), _EXPONENTS).view(np.uint8)
        return [Packed(*pair, "mxfp4", (1, 32)) for pair in zip(words.view(np.int32), exponents, strict=True)]

    def _nvfp4(self, codes: str, scales: str) -> list[View]:
        if self._stack:
            raise MoEJaxError(f"Tensor {codes} holds all the experts, but NVFP4 is read only with a tensor for each.")
        self._check_inputs(16, "nvfp4")
        words = self._array(codes, (self._outputs, self._inputs // 2), ["U8"]).view(np.int32)
        of_groups = self._array(scales, (self._outputs, self._inputs // 16), ["F8_E4M3"]).view(np.uint8)
        is_reciprocal = codes != self._name  # As compressed-tensors has it.
        name = self._name + ("_global_scale" if is_reciprocal else "_scale_2")
        stored = self._array(name, (1,) if self._own_shape(name) == (1,) else (), ["F32"]).reshape(1, 1)
        with np.errstate(divide="ignore", over="ignore"):
            overall = 1 / stored if is_reciprocal else stored
        if not 0 <= overall.item() <= _LARGEST_OVERALL_SCALE:
            raise damaged(f"Tensor {name} is {stored.item():g}, which no matrix has for its scale")
        return [Packed(words, of_groups, "nvfp4", (1, 16), overall)]

    def _integers(self, codes: str, name: str) -> list[View]:
        """compressed-tensors' integers: unsigned in int32 words, or signed in a byte each."""
        outputs, inputs, in_bytes = self._outputs, self._inputs, self._kind(codes) == "I8"
        zero_points, groups, shape = (self._name + ending for ending in ("_zero_point", "_g_idx", "_shape"))
        if scheme := self._declared("int"):
            blocks = [scheme.block]
        else:
            bits = 8 if in_bytes else min(max(1, 32 * (0, *self._own_shape(codes))[-1] // inputs), 8)
            blocks = [self._even_groups((0, *self._own_shape(name))[-1]), BY_TENSOR]
            scheme = Scheme("int", bits, blocks[0], symmetric=zero_points not in self._tensors)
        bits, middle = scheme.bits, np.uint8(2 ** (scheme.bits - 1))
        words = self._each(codes, (outputs, inputs if in_bytes else -(-inputs * bits // 32)), ["I32", "I8"])
        scales, block = self._scales(name, blocks, _SCALES)
        if shape in self._tensors:
            stated = tuple(self._array(shape, (len(self._stack) + 2,), ["I32", "I64"]).tolist())
            if stated != (wanted := (*self._stack, outputs, inputs)):
                raise MoEJaxError(f"Tensor {self._name} has shape {stated}, but config.json calls for {wanted}.")
        zeros = None
        if self._kind(zero_points) == "I32":
            zeros = self._each(zero_points, (-(-outputs * bits // 32), scales.shape[2]), ["I32"])
        elif zero_points in self._tensors or not scheme.symmetric:
            zeros, _ = self._scales(zero_points, [block], ["I8"])
        each_groups = (
            self._each(groups, (inputs,), ["I32", "I64"]) if groups in self._tensors or scheme.reordered else None
        )

        def view(index: int) -> View:
            def of_blocks(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
                return values[index][np.minimum(rows // block[0], values.shape[1] - 1)]

            def zeros_of(rows: np.ndarray) -> np.ndarray:
                assert zeros is not None
                if zeros.dtype == np.int8:
                    return of_blocks(zeros, rows).view(np.uint8) + middle
                return fields_of(zeros[index].T, bits, rows).T

            order = None if each_groups is None else order_of(groups, each_groups[index], block[1])
            storage = self._storage(scheme._replace(block=block, reordered=order is not None), scales)
            is_as_held = bits in (4, 8) and not in_bytes and block[0] == 1 and scales.dtype == storage.scale_dtype
            if is_as_held and zeros is None and order is None:
                return Packed(words[index], scales[index], storage.format, storage.block or block)
            return Integers(
                self._module,
                (outputs, inputs),
                storage,
                bits,
                field_bits=8 if in_bytes else bits,
                words=lambda rows: words[index][rows].view(np.uint8) + middle if in_bytes else words[index][rows],
                scales=lambda rows: as_scales(name, of_blocks(scales, rows), storage.scale_dtype),
                zero_points=None if zeros is None else zeros_of,
                order=order,
            ).view()

        return [view(index) for index in range(len(words))]

    def _gptq_or_awq(self) -> list[View]:
        """Both have a column for each output. GPTQ packs its codes along the inputs, and AWQ along the outputs."""
        codes, name, zero_points, groups = (f"{self._module}.{end}" for end in ("qweight", "scales", "qzeros", "g_idx"))
        if self._settings.method not in ("gptq", "awq"):
            raise MoEJaxError(f"Tensor {codes} is GPTQ's or AWQ's, and config.json's quant_method is neither.")
        if self._stack:
            raise MoEJaxError(f"Tensor {codes} holds all the experts, but it is read only with a tensor for each.")
        outputs, inputs, is_awq = self._outputs, self._inputs, self._settings.method == "awq"
        if (scheme := self._declared("int")) is None:
            bits = 32 * (*self._own_shape(codes), 0)[0] // inputs
            block = self._even_groups((*self._own_shape(name), 0)[0])
            scheme = Scheme("int", bits if bits in (2, 3, 8) and not is_awq else 4, block, symmetric=False)
        bits, count = scheme.bits, self._grid(scheme.block)[1]
        across = -(-outputs * bits // 32)
        words = self._array(codes, (inputs, across) if is_awq else (-(-inputs * bits // 32), outputs), ["I32"])
        scales, zeros = self._array(name, (count, outputs), _SCALES), self._array(zero_points, (count, across), ["I32"])
        order = None
        if groups in self._tensors or scheme.reordered:
            order = order_of(groups, self._array(groups, (inputs,), ["I32", "I64"]), scheme.block[1])
        words_of: Rows = functools.partial(awq_rows, words) if is_awq else lambda rows: words.take(rows, axis=1).T
        zeros_of = functools.partial(gptq_zero_points, zeros, bits, self._settings.zero_points_less_one)
        matrix = Integers(
            self._module,
            (outputs, inputs),
            self._storage(scheme._replace(reordered=order is not None), scales),
            bits,
            field_bits=8 if is_awq else bits,
            words=words_of,
            scales=lambda rows: as_scales(name, scales.take(rows, axis=1).T, scales.dtype),
            zero_points=functools.partial(awq_rows, zeros) if is_awq else zeros_of,
            order=order,
        )
        return [matrix.view()]
