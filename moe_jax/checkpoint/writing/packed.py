"""Packed weights as a checkpoint's tensors, and the quantisation config that describes them.

The layout is compressed-tensors', with two exceptions for experts that transformers cannot read in it: FP8 in blocks is
written as DeepSeek's is, and MXFP4 in fused tensors as gpt-oss's is.
"""

import collections
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from moe_jax.checkpoint.copying import first_rows, rows_of
from moe_jax.checkpoint.reading.formats import BY_CHANNEL, FP8, MXFP4, MXFP8, NVFP4, Scheme
from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.checkpoint.writing.codes import (
    Tensors,
    fused,
    integer_parts,
    with_exact_products,
    without_padding,
)
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.models.families import Family, Stored
from moe_jax.models.lora import is_added
from moe_jax.quant.packed import FORMATS, Packed, Storage, reblocked

_LAYER = re.compile(r"(?<=layers\.)\d+")


class PackedWriter:
    """Names and lays out a model's packed weights. It refuses, from their shapes alone, any that it cannot write.

    Args:
        find: Gives the place that a weight came from.
    """

    def __init__(self, model: Model, packed: list[Site], family: Family, find: Callable[[str], Stored]) -> None:
        self._model, self._family, self._find = model, family, find
        self._sites = {site.path: site for site in packed}
        self._storages = {site.path: Storage.of(site.variable.get_value()) for site in packed}
        self._places = {site.path: self._place(site.path) for site in packed}
        self._experts = [site.path for site in sites(model) if site.kind == "experts" and not is_added(site.path)]
        self._is_fused = any(
            "{expert}" not in self._places[path].name for path in self._experts if path in self._places
        )
        self._written: dict[str, tuple[Scheme, str]] = {}  # By path, with the name of compressed-tensors' format.
        for path in self._sites:
            self._check(path)
        alike = collections.defaultdict[tuple[str, str | None], list[str]](list)
        for path, site in self._sites.items():
            alike[self._storages[path].format, site.kind].append(path)
        self._uncut_blocks = {key: self._uncut_block(paths) for key, paths in alike.items()}
        self._method = self._choose_method()
        self._fp8_block = self._common_block() if self._method == "fp8" else None

    def _place(self, path: str) -> Stored:
        """A weight's own place, or one with a tensor for each expert, since transformers unpacks only those.

        A dense weight that shared its tensor gets one of its own.
        """
        own = self._find(path)
        start = own.name.partition("layers.")[0] + "layers."
        places = [one for one in self._family.places(path, self._model.config) if one.name.startswith(start)]
        if self._sites[path].kind == "experts":
            return next((one for one in places if "{expert}" in one.name), own)
        return next(one for one in places if not one.part) if own.part else own

    def _check(self, path: str) -> None:
        storage, fault = self._storages[path], None
        if storage.format == "iq4" or storage.offsets not in (None, "uint8"):
            fault = "has no table of levels" if storage.format == "iq4" else "has zero points, but no float offsets"
        elif self._places[path].part:
            other = path.rpartition(".")[0] + (".up" if path.endswith(".gate") else ".gate")
            if storage != self._storages.get(other) or storage.reordered or storage.format == "nvfp4":
                fault = f"cannot hold it in one tensor with {other}"
        if fault:
            raise MoEJaxError(
                f"{path} is in {storage}, and compressed-tensors {fault}. Export without packed=True, and then "
                "quantise that folder."
            )

    def _choose_method(self) -> str:
        formats, kinds = {one.format for one in self._storages.values()}, {site.kind for site in self._sites.values()}
        if self._is_fused:
            return "mxfp4" if (formats, kinds) == ({"mxfp4"}, {"experts"}) else "compressed-tensors"
        in_blocks = all(one.format == "fp8" and one.block and one.block[0] > 1 for one in self._storages.values())
        return "fp8" if in_blocks and kinds - {"dense"} == {"experts"} else "compressed-tensors"

    def _sides(self, paths: list[str], axis: int) -> Iterator[tuple[int, int, int]]:
        """For the outputs (-2) or inputs (-1) of each weight: their number, the side of a block, and the ranks."""
        for path in paths:
            variable = self._sites[path].variable
            weight, dim = variable.get_value(), variable.dims[axis]
            yield weight.shape[axis], weight.block[axis], self._model.runtime.partition.size(dim) if dim else 1

    def _common_block(self) -> tuple[int, int]:
        """One block for all the FP8 weights. It divides every larger matrix, since transformers misreads a part."""

        def common_side(axis: int) -> int:
            sides = sorted(self._sides(list(self._sites), axis), reverse=True)
            widest = max(side for _, side, _ in sides)
            dividing = math.gcd(widest, *(side for _, side, ranks in sides if ranks == 1))
            for size, _, _ in sides:
                dividing = math.gcd(dividing, size) if size > dividing else dividing
            return dividing

        return common_side(-2), common_side(-1)

    def _uncut_block(self, alike: list[str]) -> tuple[int, int]:
        """The block that weights of one kind and format probably had before the layout cut some: the largest."""
        height, widths = max(side for _, side, _ in self._sides(alike, -2)), list(self._sides(alike, -1))
        if height == 1 and all(side * ranks >= size for size, side, ranks in widths):
            return BY_CHANNEL
        return height, max(side for _, side, _ in widths)

    def tensors(self, weights: dict[str, Packed]) -> Tensors:
        """The tensors for some weights on the host, by their paths. A fused tensor's halves must come together."""
        tensors: Tensors = {}
        for path, weight in weights.items():
            place, rows = self._places[path], rows_of(self._model, self._sites[path])
            if place.part in ("second_half", "odd"):
                continue
            if place.part:
                other = next(one for one in weights if one != path and self._places[one].name == place.name)
                weight = fused({place.part: weight, self._places[other].part or "": weights[other]})
            if rows is not None and len(weight.shape) == 2:
                weight = without_padding(weight, len(first_rows(rows)))
            weight = self._in_blocks_to_write(path, weight)
            scheme = _scheme_of(weight)
            in_bytes = path == "embedding.weight"  # transformers needs an embedding to have a `weight`.
            self._written[path] = scheme, _format_name(scheme, in_bytes)
            if "{expert}" in place.name:
                assert rows is not None
                for expert, slot in enumerate(first_rows(rows)):
                    matrix = with_exact_products(weight[slot], is_first=expert == 0)
                    tensors |= self._named(place.name.replace("{expert}", str(expert)), matrix, scheme, False)
            elif rows is not None and len(weight.shape) == 3:
                tensors |= self._named(place.name, weight[first_rows(rows)], scheme, False)
            else:
                tensors |= self._named(place.name, weight, scheme, in_bytes)
            if in_bytes and self._model.config.tie_embeddings:  # transformers ties the codes, and not the rest.
                head, endings = self._head(), (end for end in ("_scale", "_zero_point") if place.name + end in tensors)
                tensors |= {head + ending: tensors[place.name + ending] for ending in endings}
        return tensors

    def _head(self) -> str:
        return self._family.places("head.weight", self._model.config)[0].name

    def _in_blocks_to_write(self, path: str, weight: Packed) -> Packed:
        if FORMATS[weight.format].decode_scale:
            return weight
        if self._fp8_block:
            if (whole := reblocked(weight, self._fp8_block)) is None:
                raise MoEJaxError(f"The layout cuts {path}'s blocks unevenly. Export a model with layout='single'.")
            return whole
        (height, width), inputs = weight.block, weight.shape[-1]
        uncut = self._uncut_blocks[weight.format, self._sites[path].kind]
        # compressed-tensors' groups must divide the inputs.
        if (uncut[0] > 1 or uncut == BY_CHANNEL or inputs % uncut[1] == 0) and (whole := reblocked(weight, uncut)):
            return whole
        dividing = reblocked(weight, (height, width if height > 1 else math.gcd(width, inputs)))
        assert dividing is not None
        return dividing

    def _named(self, name: str, weight: Packed, scheme: Scheme, in_bytes: bool) -> Tensors:
        words, scales, is_stack = weight.words, weight.scales, len(weight.shape) == 3
        if self._method == "mxfp4":
            return {name + "_blocks": words.view(np.uint8).reshape(*scales.shape, 16), name + "_scales": scales}
        if self._method == "fp8":
            return {name: words.view(jnp.float8_e4m3fn), name + "_scale_inv": scales}
        if scheme.kind == "fp8":
            is_mx = _format_name(scheme, in_bytes).startswith("mx")
            parts = {"": words.view(jnp.float8_e4m3fn), "_scale": _exponents(scales) if is_mx else scales}
        elif scheme == MXFP4:
            parts = {"_packed": words.view(np.uint8), "_scale": scales}
        elif scheme == NVFP4:
            with np.errstate(divide="ignore"):
                parts = {"_packed": words.view(np.uint8), "_global_scale": 1 / weight.overall_scale[0, :1]}
            parts["_scale"] = scales.view(jnp.float8_e4m3fn)
        elif is_stack:
            each = [integer_parts(weight[index], in_bytes) for index in range(len(weight))]
            parts = {ending: np.stack([one[ending] for one in each]) for ending in each[0] if ending != "_shape"}
        else:
            parts = integer_parts(weight, in_bytes)
        if is_stack and "_packed" in parts:
            # Under its own name the wrong shape stops transformers, which would make up a weight that it did not find.
            parts[""] = parts.pop("_packed")
        return {name + ending: values for ending, values in parts.items()}

    def settings(self) -> dict[str, Any]:
        """The `quantization_config`, once all the weights have been written."""
        plain = self._plain_matrices()
        if self._method != "compressed-tensors":
            skipped = [prefix.removesuffix(".") for prefix in self._family.skipped]
            settings = {"quant_method": self._method, "modules_to_not_convert": [*map(_module, plain), *skipped]}
            blocks = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": self._fp8_block}
            return settings | blocks if self._fp8_block else settings
        names = collections.defaultdict[tuple[Scheme, str, bool], list[str]](list)
        # transformers gives the experts the first scheme that has the word in a target, as `shared_experts` does.
        for path in sorted(self._written, key=lambda path: path not in self._experts):
            is_tied = path == "embedding.weight" and self._model.config.tie_embeddings
            names[*self._written[path], path in self._experts] += [self._places[path].name, *[self._head()] * is_tied]
        groups = [_group(scheme, format, own) for (scheme, format, _), own in names.items()]
        return {
            "quant_method": self._method,
            "format": groups[0]["format"] if len({group["format"] for group in groups}) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [*_targets(plain), *(f"re:{re.escape(prefix)}" for prefix in self._family.skipped)],
        }

    def _plain_matrices(self) -> list[str]:
        """The names of the language model's matrices that are not packed."""
        model, names = self._model, []
        for site in sites(model):
            is_matrix = site.kind or (
                site.name in ("weight", "kv_up", "out_down", "query") and len(site.variable.shape) == 2
            )
            is_the_decoders = not site.path.startswith("vision.") and not is_added(site.path)
            if is_matrix and is_the_decoders and site.path not in self._sites:
                names.append(self._find(site.path).name)
        if model.config.tie_embeddings and "embedding.weight" not in self._sites:
            names.append(self._head())
        return list(dict.fromkeys(names))

    def obstacle_to_transformers(self) -> str | None:
        """What transformers cannot read among the weights that were written, if anything."""
        if self._method in self._family.unread_methods:
            return f"this family with the quant_method {self._method!r}"
        if self._method != "compressed-tensors":
            return None
        of_experts = {self._written[path][0] if path in self._written else None for path in self._experts}
        of_others = {scheme for path, (scheme, _) in self._written.items() if path not in self._experts}
        schemes = [scheme for scheme in of_experts if scheme]
        obstacles = {
            "packed experts in fused tensors": self._is_fused,
            "reordered groups": any(scheme.reordered for scheme in (*schemes, *of_others)),
            "NVFP4": NVFP4 in (*schemes, *of_others),
            "MXFP4 in any type but bfloat16": MXFP4 in (*schemes, *of_others),
            "experts with zero points": not all(scheme.symmetric for scheme in schemes),
            "experts in FP8 groups or blocks": any(one.kind == "fp8" and one.block != BY_CHANNEL for one in schemes),
            "experts that are not all packed alike": len(of_experts) > 1 or of_experts == {None},
        }
        return next((name for name, is_there in obstacles.items() if is_there), None)


def _module(tensor: str, expert: str = "*") -> str:
    return tensor.removesuffix(".weight").replace("{expert}", expert)


def _targets(tensors: list[str]) -> list[str]:
    """Regular expressions for these tensors' modules, under any prefix, since transformers may change that."""
    layers = collections.defaultdict[str, list[str]](list)
    for tensor in tensors:
        module = _module(tensor, "#")
        start = module.index("layers.") if "layers." in module else module.rfind(".") + 1
        layers[_LAYER.sub("@", module[start:], 1)] += _LAYER.findall(module)[:1]
    return [
        r"re:(.*\.)?" + module.replace(".", r"\.").replace("#", r"\d+").replace("@", f"({'|'.join(numbers)})") + "$"
        for module, numbers in layers.items()
    ]


def _group(scheme: Scheme, format: str, tensors: list[str]) -> dict[str, Any]:
    """One of compressed-tensors' `config_groups`."""
    weights: dict[str, Any] = {"type": "int" if scheme.kind == "int" else "float", "num_bits": scheme.bits}
    if scheme.block[0] > 1:
        weights |= {"strategy": "block", "block_structure": scheme.block}
    elif scheme.block == BY_CHANNEL:
        weights |= {"strategy": "channel"}
    else:
        weights |= {"strategy": "tensor_group" if scheme == NVFP4 else "group", "group_size": scheme.block[1]}
    scales = "uint8" if format.startswith("mx") else "float8_e4m3fn" if scheme == NVFP4 else scheme.scales
    weights |= {"symmetric": scheme.symmetric, "dynamic": False, "actorder": "group" if scheme.reordered else None}
    return {"targets": _targets(tensors), "format": format, "weights": weights | {"scale_dtype": f"torch.{scales}"}}


def _scheme_of(weight: Packed) -> Scheme:
    """An FP8 weight's `scales` are `uint8` if they are all powers of two, in MXFP8's groups."""
    if weight.format in ("mxfp4", "nvfp4"):
        return MXFP4 if weight.format == "mxfp4" else NVFP4
    scales = weight.scales.dtype.name
    if weight.format == "fp8":
        is_mx = Storage.of(weight) == MXFP8.storage(scales) and (np.frexp(np.float32(weight.scales))[0] == 0.5).all()
        return FP8._replace(block=weight.block, scales="uint8" if is_mx else scales)
    bits = FORMATS[weight.format].bits
    return Scheme("int", bits, weight.block, scales, weight.offsets is None, weight.order is not None)


def _format_name(scheme: Scheme, in_bytes: bool) -> str:
    if scheme.kind == "fp8":
        return "mxfp8-quantized" if scheme.scales == "uint8" else "float-quantized"
    return (
        ("int-quantized" if in_bytes else "pack-quantized") if scheme.kind == "int" else f"{scheme.kind}-pack-quantized"
    )


def _exponents(powers_of_two: np.ndarray) -> np.ndarray:
    return (powers_of_two.view(np.uint16) >> 7).astype(np.uint8)
