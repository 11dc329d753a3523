"""Reading a LoRA adapter in PEFT's format.

A model's adapters all have one rank and one scale. So the file's are padded with zeros to the largest of its ranks, and
any other scale goes into `b`. Adapters that the file lacks start as new ones, and change nothing.
"""

import collections
import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_jax.checkpoint import peft_names as names
from moe_jax.checkpoint.peft_settings import PeftSettings
from moe_jax.checkpoint.shards import read_weight
from moe_jax.checkpoint.tensors import FLOATS, Tensor, digest_of, read_file
from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json
from moe_jax.models.decoder import Model
from moe_jax.models.families.family import Fields
from moe_jax.models.linear import Linear
from moe_jax.models.lora import add_lora
from moe_jax.moe.finding import slots_of

_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")


class _Factors(NamedTuple):
    """A LoRA's factors, `a` of `[..., rank, in]` and `b` of `[..., out, rank]`. It adds `scale * b @ a`."""

    a: np.ndarray
    b: np.ndarray
    scale: float


class PeftAdapter:
    """A memory-mapped adapter in PEFT's format, with the `lora`, `digest` and `restore` of `Checkpoints`."""

    def __init__(self, folder: Path) -> None:
        self._folder, fields = folder, Fields(read_json(folder / names.CONFIG))
        if not (folder / names.WEIGHTS).exists():
            raise MoEJaxError(f"{folder} has no {names.WEIGHTS}. Pickle files are never read: convert it to that.")
        self._tensors = {tensor.name: tensor for tensor in read_file(folder / names.WEIGHTS)}
        try:
            self._settings = PeftSettings(fields)
            self._rank, self._scale = self._settings.rank_and_scale()
            self._modules = dict(self._read_modules())
        except MoEJaxError as error:
            raise MoEJaxError(f"The adapter in {folder} cannot be used. {error}") from None

    def lora(self) -> dict[str, Any]:
        """`add_lora`'s arguments."""
        rank = max(
            self._rank if self._is_two_adapters(name) else own.a.shape[-2] for name, own in self._modules.items()
        )
        targets = {"experts" if ".experts." in name else "attention" for name in self._modules}
        return {"rank": rank, "alpha": rank * self._scale, "targets": sorted(targets)}

    def digest(self, of_tensors: Callable[[dict[str, Tensor]], str] = digest_of) -> str:
        scales = sorted((name, own.scale) for name, own in self._modules.items())
        tensors = of_tensors(self._tensors)
        return hashlib.sha256(repr((tensors, scales)).encode()).hexdigest()[: len(tensors)]

    def check(self, model: Model, stored_layers: int) -> None:
        """Refuse an adapter that does not fit. The model may be shapes, and may be cut short of `stored_layers`."""
        if (last := max(int(name.partition(".")[0]) for name in self._modules)) >= stored_layers:
            raise MoEJaxError(
                f"The adapter in {self._folder} has layer {last}, and the checkpoint only {stored_layers} layers."
            )
        self._match(model)

    def restore(self, model: Model) -> None:
        settings, found = self.lora(), self._match(model)
        add_lora(model, **settings)
        for (index, target, name), (a, b, scale) in found.items():
            block: Any = model.layers[index]
            if target == "experts":
                adapter, a, b = block.moe.experts.lora[name], a[slots_of(block.moe)], b[slots_of(block.moe)]
            else:
                adapter = getattr(block.attention, name).lora
            spare, whole = (0, settings["rank"] - a.shape[-2]), [(0, 0)] * (a.ndim - 2)
            a = np.pad(a.astype(np.float32), [*whole, spare, (0, 0)])
            b = np.pad(b.astype(np.float32) * (scale / self._scale), [*whole, (0, 0), spare])
            for variable, values in ((adapter.a, a), (adapter.b, b)):
                variable.set_value(read_weight(values, variable.get_value()))

    def _read_modules(self) -> Iterator[tuple[str, _Factors]]:
        """Each module's name, such as `3.self_attn.q_proj`, and its factors. Fused experts' get an expert axis."""
        found = collections.defaultdict[str, dict[str, np.ndarray]](dict)
        for name, tensor in self._tensors.items():
            if not (parts := _FACTOR.fullmatch(name)) or not names.from_layer_on(name) or tensor.kind not in FLOATS:
                raise MoEJaxError(_no_place(name))
            found[parts[1].removeprefix(names.PREFIX)][parts[2]] = tensor.array()
        if not found:
            raise MoEJaxError(f"{names.WEIGHTS} is empty.")
        for module, own in found.items():
            if is_fused := module.endswith((".experts", ".experts.base_layer")):
                module = self._settings.wrapped_parameter(module, has_inner=f"{module}.base_layer" in found)
            rank, scale = self._settings.rank_and_scale(module)
            a, b = own.get("A", np.empty(0)), own.get("B", np.empty(0))
            count, rest = divmod(len(a) if a.ndim else 0, rank)
            if a.ndim != 2 or b.shape[1:] != a.shape[:1] or rest or not count or (count > 1 and not is_fused):
                raise MoEJaxError(f"{module} needs a lora_A and a lora_B of rank {rank}, not {a.shape} and {b.shape}.")
            yield names.from_layer_on(module), _Factors(*(names.unstacked(a, b, count) if is_fused else (a, b)), scale)

    def _is_two_adapters(self, name: str) -> bool:
        """Whether a `gate_up_proj` has one adapter for each of the two, side by side, as `export_adapter` writes it."""
        b, rank = self._modules[name].b, self._rank
        if not name.endswith(names.GATE_UP) or b.shape[2] != 2 * rank:
            return False
        layouts = (names.gate_and_up_rows(b.shape[1] // 2, interleaved) for interleaved in (False, True))
        return any(not b[:, gate, rank:].any() and not b[:, up, :rank].any() for gate, up in layouts)

    def _match(self, model: Model) -> dict[tuple[int, str, str], _Factors]:
        """The factors by (block number, target, projection). Layers past the model's last are left out."""
        left = {name: own for name, own in self._modules.items() if int(name.partition(".")[0]) < len(model.layers)}
        found = {}
        try:
            for index, block in enumerate(model.layers):
                for name, linear in vars(block.attention).items():
                    path = f"layers.{index}.attention.{name}.weight"
                    if isinstance(linear, Linear) and (module := names.module_at(model, path)) in left:
                        found[index, "attention", name] = _take(left, module, linear.weight.get_value().shape)
                if block.moe is not None:
                    found |= {(index, "experts", name): own for name, own in self._of_experts(model, index, left)}
            if left:
                raise MoEJaxError(_no_place(f"layers.{min(left)}"))
        except MoEJaxError as error:
            raise MoEJaxError(f"The adapter in {self._folder} does not fit this model. {error}") from None
        return found

    def _of_experts(self, model: Model, index: int, left: dict[str, _Factors]) -> Iterator[tuple[str, _Factors]]:
        moe, (fused, interleaved) = model.config.moe, names.fused_experts(model, index)
        experts, hidden, width = moe.num_experts, moe.hidden_size, moe.intermediate_size
        if (module := f"{fused}.{names.GATE_UP}") in left:
            a, b, scale = _take(left, module, (experts, 2 * width, hidden))
            shares = (np.s_[: self._rank], np.s_[self._rank :]) if self._is_two_adapters(module) else (np.s_[:],) * 2
            for name, rows, share in zip(
                ("gate", "up"), names.gate_and_up_rows(width, interleaved), shares, strict=True
            ):
                yield name, _Factors(a[:, share], b[:, rows, share], scale)
        if (module := f"{fused}.{names.DOWN}") in left:
            yield "down", _take(left, module, (experts, hidden, width))
        # Before transformers 5, each expert had modules of its own.
        for name, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
            pattern = names.module_at(model, f"layers.{index}.moe.experts.{name}")
            modules = [pattern.replace("{expert}", str(expert)) for expert in range(experts)]
            if "{expert}" in pattern and left.keys() >= set(modules):
                each = [_take(left, module, shape) for module in modules]
                if len({(own.a.shape, own.scale) for own in each}) > 1:
                    raise MoEJaxError(f"The adapters of layers.{pattern} must all have one rank and one alpha.")
                yield (
                    name,
                    _Factors(np.stack([own.a for own in each]), np.stack([own.b for own in each]), each[0].scale),
                )


def _take(left: dict[str, _Factors], module: str, shape: tuple[int, ...]) -> _Factors:
    factors = left.pop(module)
    if (found := (*factors.b.shape[:-1], factors.a.shape[-1])) != shape:
        raise MoEJaxError(f"The factors of layers.{module} make a weight of shape {found}, and the model's is {shape}.")
    return factors


def _no_place(name: str) -> str:
    return f"It has {name}, but only attention's projections and the routed experts take adapters here."
