"""A model whose weights are only shapes, to be measured, compiled for, or filled in."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.checkpoint.packing import FormatMap, Packing, Storages
from moe_jax.errors import check_at_most
from moe_jax.models.block import TokenRoutes
from moe_jax.models.config import ModelConfig, check_layout
from moe_jax.models.decoder import Model
from moe_jax.models.draft import DraftLayer
from moe_jax.models.layers import MLP
from moe_jax.models.ngrams import NgramTable
from moe_jax.moe.layer import MoE, slots_of
from moe_jax.moe.replicas import Table
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import Kind, ShapesOnly, for_each_expert, packed_shapes, sharding_metadata, variables_in
from moe_jax.progress import track
from moe_jax.quant.packed import Matrix, Packed, Storage, expand, random_packed
from moe_jax.quant.quantize import QUANTIZERS, block_for
from moe_jax.sharding import hosts

_PACKED_KINDS = QUANTIZERS | {"nvfp4": {"experts": "nvfp4", "dense": "nvfp4"}}


class Site(NamedTuple):
    """Where one weight lives: its dotted `path` in the model, and the `module` and attribute `name` that hold it."""

    path: str
    module: nnx.Module
    name: str

    @property
    def variable(self) -> nnx.Variable:
        return getattr(self.module, self.name)

    @property
    def kind(self) -> Kind | None:
        """None for a weight that is only used expanded, such as a norm's or a router's."""
        return self.variable.get_metadata().get("kind")

    def pack(self, runtime: Runtime, storage: Storage) -> None:
        """Make the weight packed as `storage` says, if the kernels can take it so."""
        if storage.block is None or self.kind is None:
            return
        inputs = self.variable.dims[-1]
        if storage.reordered and inputs not in (None, "stored") and runtime.partition.size(inputs) > 1:
            return  # A rank's inputs would be scattered over all the groups.
        setattr(self.module, self.name, packed_shapes(self.path, self.variable, runtime.partition, storage))

    def expand(self, runtime: Runtime) -> None:
        """Make a packed matrix a trainable one with the same values."""
        dims, partition = self.variable.dims, runtime.partition
        values = partition.automatic(lambda weight: expand(weight, runtime.param_dtype), partition.spec(*dims))
        held = nnx.Param(
            jax.jit(values)(self.variable.get_value()), kind=self.kind, **sharding_metadata(partition, dims)
        )
        setattr(self.module, self.name, held)


def sites(model: nnx.Module) -> Iterator[Site]:
    for path, module in nnx.iter_modules(model):
        if isinstance(module, MoE):
            module.check_resident()
        for name, value in list(vars(module).items()):
            if isinstance(value, nnx.Variable) and not isinstance(value, Table):
                yield Site(".".join(map(str, (*path, name))), module, name)


def skeleton(
    config: ModelConfig, runtime: Runtime, format: Packing | None = None, num_slots: int | None = None
) -> Model:
    """A model whose weights are only shapes, packed as `format` says. It needs no devices."""
    check_layout(config, runtime.layout)
    model = Model(config, runtime, ShapesOnly(), num_slots)
    if not isinstance(format, FormatMap):
        return pack_all(model, format)
    for block, storages in zip(model.layers, format.layers, strict=False):  # The draft layer may be left over.
        pack_chosen(block, runtime, storages)
    pack_chosen(model, runtime, format.others)
    return model


def pack_chosen(module: nnx.Module, runtime: Runtime, storages: Iterable[tuple[str, Storage]]) -> None:
    """Make packed the weights at these paths."""
    by_path = dict(storages)
    for site in sites(module):
        if site.path in by_path:
            site.pack(runtime, by_path[site.path])


def storages_of(module: nnx.Module) -> Storages:
    """The storage of each packed weight, with its path."""
    weights = {site.path: site.variable.get_value() for site in sites(module)}
    return frozenset((path, Storage.of(weight)) for path, weight in weights.items() if isinstance(weight, Packed))


def pack_all[M: (Model, MoE, DraftLayer)](model: M, format: str | None) -> M:
    """Make packed the weights that `format` usually quantises. It is a checkpoint's, or a value of `quantize`."""
    formats = {} if format is None else _PACKED_KINDS.get(format, {"experts": format})
    # With no experts, the MLPs are most of the weights.
    mlps_as_experts = format == "int4-all" and isinstance(model, Model) and not model.moe_layer_ids
    for site in sites(model):
        if own := formats.get("experts" if mlps_as_experts and isinstance(site.module, MLP) else site.kind or ""):
            site.pack(model.runtime, Storage(own, block_for(own, site.kind, site.variable.shape[-1])))
    return model


def place[M: (Model, MoE, DraftLayer)](model: M) -> M:
    """Give a skeleton's shapes their shardings. Its tables go to the devices, unless those are absent."""
    partition = model.runtime.partition
    for variable in variables_in(model):
        value = variable.get_value()
        sharding: Any = partition.sharding(*variable.dims)
        if isinstance(variable, Table) and partition.device in jax.local_devices():
            variable.set_value(hosts.put(value, sharding))
        else:
            variable.set_value(
                jax.tree.map(lambda x, s=sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), value)
            )
    return model


def check_seed(seed: int) -> None:
    check_at_most("seed", seed, 2**31 - 1, minimum=0)


def draw_ngram_tables(model: Model, seed: int, spread: float) -> None:
    """Give a random table to each layer that needs one and has none."""
    for index, block in enumerate(model.layers):
        if (ngrams := block.ngrams) is not None and ngrams.table is None:
            own_seed = seed * len(model.layers) + index
            ngrams.table = NgramTable.random(ngrams.config, model.config.vocab_size, own_seed, spread)


def random_routes(site: Site, key: jax.Array) -> jax.Array:
    """The value of a block's `TokenRoutes`: distinct experts for each token id."""
    like, block = site.variable.get_value(), cast(Any, site.module)
    (tokens, k), experts = like.shape, block.moe.config.num_experts

    def draw(key: jax.Array) -> jax.Array:
        return jax.lax.top_k(jax.random.uniform(key, (tokens, experts)), k)[1].astype(like.dtype)

    return jax.jit(draw, out_shardings=like.sharding)(key)


def fill_randomly(model: nnx.Module, progress: bool = False, seed: int = 0, skipped: Collection[str] = ()) -> None:
    """Fill a placed skeleton with random weights, each made directly in its sharding and its packed format."""
    slots = {id(layer.experts): slots_of(layer) for _, layer in nnx.iter_modules(model) if isinstance(layer, MoE)}
    for number, site in track(list(enumerate(sites(model))), "Making weights", progress):
        if site.path not in skipped:
            like = site.variable.get_value()
            site.variable.set_value(random_weight(site, number, seed, like, slots.get(id(site.module))))


def random_weight(site: Site, number: int, seed: int, like: Any, experts: np.ndarray | None) -> Matrix:
    """The value of a model's weight of this `number`. For a stack, that of only these `experts`, as `like` has it."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    key = jax.random.fold_in(jax.random.key(number), seed) if seed else jax.random.key(number)
    if isinstance(site.variable, TokenRoutes):
        return random_routes(site, key)
    make = jax.jit(_random, static_argnums=(1, 2), out_shardings=jax.tree.leaves(like)[0].sharding)
    return jax.block_until_ready(make(key, shapes, site.variable.get_metadata().get("fill"), experts))


def _random(
    key: jax.Array, like: jax.ShapeDtypeStruct | Packed, fill: float | None, experts: jax.Array | None
) -> Matrix:
    def matrix(key: jax.Array) -> Matrix:
        if isinstance(like, Packed):
            return random_packed(key, like.shape[-2:], Storage.of(like)).sharded_like(like)
        bound = (3 / like.shape[-1]) ** 0.5
        return jax.random.uniform(key, like.shape[-2:], jnp.float32, -bound, bound).astype(like.dtype)

    if fill is None or isinstance(like, Packed):
        return for_each_expert(matrix, key, experts)
    return jnp.full(like.shape, fill, like.dtype)
