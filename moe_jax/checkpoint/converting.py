"""A model's weights as the tensors of the checkpoint that it came from: unpacked, merged and rearranged."""

from collections.abc import Callable, Iterable

import jax
import numpy as np
from flax import nnx

from moe_jax.checkpoint.copying import first_rows, rows_of
from moe_jax.checkpoint.matching import Matcher, rows_of_part
from moe_jax.checkpoint.skeleton import Site
from moe_jax.checkpoint.source import Source
from moe_jax.checkpoint.tensors import open_tensors
from moe_jax.checkpoint.vision import as_published
from moe_jax.models.decoder import Model
from moe_jax.models.families import Stored
from moe_jax.moe.routing import SelectionBias
from moe_jax.moe.weights import Adapter
from moe_jax.quant.packed import Packed, expand
from moe_jax.sharding import hosts


def expanded(weight: Packed) -> np.ndarray:
    """A packed weight's values in float32, dequantised a matrix at a time."""
    each = [weight[i] for i in range(len(weight))] if len(weight.shape) == 3 else [weight]
    return np.stack([jax.jit(expand, static_argnums=1)(one, np.float32) for one in each]).reshape(weight.shape)


def _adapter_of(site: Site) -> Adapter | None:
    adapter = getattr(site.module, "lora", None)
    if site.name == "weight":
        return adapter
    return adapter[site.name] if isinstance(adapter, nnx.Dict) and site.name in adapter else None


def _merged(site: Site) -> tuple[np.ndarray, np.ndarray | None]:
    """A weight on the host with its LoRA merged in, and the change that made or None. Every host must call this."""
    value, adapter = site.variable.get_value(), _adapter_of(site)
    value, factors = jax.device_get(hosts.start_fetch((value, adapter and (adapter.b[...], adapter.a[...]))))
    value = expanded(value) if isinstance(value, Packed) else value
    if adapter and (change := adapter.scale * (factors[0] @ factors[1])).any():
        return value.astype(np.float32) + change, change
    return value, None


def rounding_loss(weights: Iterable[Site], dtype: np.dtype) -> float:
    """The norm of what rounding would do to the merged weights, over the norm of what their adapters add to them."""
    lost = added = 0.0
    for value, change in map(_merged, filter(_adapter_of, weights)):
        if change is not None:
            added += float(np.square(change).sum())
            lost += float(np.square(value.astype(dtype).astype(np.float32) - value).sum())
    return (lost / added) ** 0.5 if added else 0.0


class Converter:
    """Turns a model's weights back into the named tensors of its checkpoint's format, in `dtype`."""

    def __init__(self, model: Model, source: Source, dtype: np.dtype) -> None:
        self._model, self._dtype = model, dtype
        # Random weights have no origin.
        self._find: Callable[[str], Stored] = (
            model.origin.places.__getitem__ if model.origin else Matcher(source, open_tensors(source)).find
        )

    def as_stored(self, group: Iterable[Site]) -> dict[str, np.ndarray]:
        """The checkpoint's tensors for a group of weights, by name. Every host must call this."""
        tensors, transposed = dict[str, np.ndarray](), set[str]()
        for site in group:
            if (tower := self._model.config.vision) and site.path.startswith("vision."):
                tensors.update([as_published(tower, site.path.removeprefix("vision."), self._values(site))])
                continue
            place, values = self._find(site.path), self._values(site)
            if "{expert}" in place.name:
                tensors |= {place.name.replace("{expert}", str(expert)): matrix for expert, matrix in enumerate(values)}
                continue
            if place.part:
                shape = (len(values), 2 * values.shape[1], *values.shape[2:])
                whole = tensors.setdefault(place.name, np.empty(shape, self._dtype))
                whole[:, rows_of_part(place.part, values.shape[1])] = values
            else:
                tensors[place.name] = values
            if place.transposed:
                transposed.add(place.name)
        return {
            name: np.ascontiguousarray(x.swapaxes(-1, -2) if name in transposed else x) for name, x in tensors.items()
        }

    def _values(self, site: Site) -> np.ndarray:
        value, _ = _merged(site)
        if not isinstance(site.variable, SelectionBias) and site.name != "log_rate":  # These are always float32.
            value = value.astype(self._dtype)
        return value if (rows := rows_of(self._model, site)) is None else value[first_rows(rows)]
