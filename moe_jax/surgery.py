"""New models from old ones: keeping only some experts, giving a dense model experts, and adding parts."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from moe_jax.checkpoint.copying import copy_cache_scales, first_rows, rows_of, take_rows
from moe_jax.checkpoint.creating import as_json, describe, first_value
from moe_jax.checkpoint.memory import check_gpu_room, check_room
from moe_jax.checkpoint.reading.source import Source, config_of, source_of_fields
from moe_jax.checkpoint.skeleton import (
    Site,
    check_seed,
    draw_ngram_tables,
    pack_chosen,
    place,
    sites,
    skeleton,
    storages_of,
)
from moe_jax.checkpoint.writing.export import check_ordinary
from moe_jax.errors import MoEJaxError, check_count
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Model
from moe_jax.models.lora import attach_lora, is_added, lora_settings, without_adapters
from moe_jax.models.parts import with_parts
from moe_jax.moe.config import MoEConfig, routing_rule
from moe_jax.moe.layer import disabled_experts, moe_layers
from moe_jax.moe.routing import Router
from moe_jax.quant.packed import Matrix, Packed

__all__ = ["extend", "prune", "upcycle"]

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def prune(model: Model, keep: ArrayLike) -> Model:
    """A new model with only some of each layer's experts, which keep their packed format and their adapters.

    Args:
        keep: `[moe_layers, n]` expert ids. An expert's place in its row is its new id, unless the router has groups:
            then they are sorted, and each group must keep as many as the others, or none.
    """
    fields, moe = _fields_of(model, "pruned"), model.config.moe
    kept = _checked_keep(model, keep)
    known, section = source_of_fields(fields).fields, fields.get("text_config") or fields
    section |= {name: kept.shape[1] for name in _EXPERT_COUNTS if name in known}
    group_counts = ["n_group", *known.keys() & {"num_expert_group"}]
    if routing_rule(moe).grouped:
        kept = np.sort(kept)
        section |= dict.fromkeys(group_counts, _groups_left(moe, kept, model.moe_layer_ids))
    elif moe.num_groups > 1:  # Every group was allowed, so the groups decided nothing.
        section |= dict.fromkeys([*group_counts, "topk_group"], 1)
    new, source = _skeleton(model, fields)
    if new.config.moe.num_experts != kept.shape[1]:
        raise MoEJaxError(f"The family {model.model_type!r} counts experts by none of {', '.join(_EXPERT_COUNTS)}.")
    old, rows = {site.path: site for site in sites(model)}, dict(zip(model.moe_layer_ids, kept, strict=True))

    def value(site: Site) -> Matrix:
        whole, like = old[site.path].variable.get_value(), site.variable.get_value()
        by_expert = ".moe.experts." in site.path or (".moe.router." in site.path and not site.path.endswith(".lora.a"))
        if not by_expert:
            return jax.tree.map(jnp.copy, whole)
        index, slots, new_slots = rows[int(site.path.split(".")[1])], rows_of(model, old[site.path]), rows_of(new, site)
        if slots is not None:  # The router's rows are experts, but the stacks' rows are slots.
            index = first_rows(slots)[index[new_slots]]
        return _taken(whole, index, like)

    _fill(new, source, fields, value, f"pruned to {kept.tolist()}", model)
    for layer, ids in rows.items():
        before: Any = model.layers[layer].moe
        after: Any = new.layers[layer].moe
        if disabled := disabled_experts(before):
            after.router.disable_experts(np.flatnonzero(np.isin(ids, disabled)))
    return new


def upcycle(model: Model, num_experts: int = 8, top_k: int = 2, *, seed: int = 0) -> Model:
    """A new MoE that computes what a dense model does. Each expert is a copy of its block's MLP, under a random router.

    Llama becomes Mixtral, or Granite MoE if its attention has biases. Qwen3 becomes Qwen3-MoE. Qwen2 becomes Qwen2-MoE,
    with a shared expert that adds nothing at first.
    """
    fields = _fields_of(model, "upcycled")
    check_count("num_experts", num_experts)
    check_count("top_k", top_k)
    check_seed(seed)
    fields = _upcycled_fields(model, fields, int(num_experts), int(top_k))
    old = {site.path: site.variable.get_value() for site in sites(model)}
    if model.lora is not None or any(isinstance(weight, Packed) for weight in old.values()):
        raise MoEJaxError(
            "upcycle takes plain weights. Load the model with no quantize or adapter, or export it first."
        )
    new, source = _skeleton(model, fields)
    if _attention_of(new.config) != _attention_of(model.config):
        raise MoEJaxError(f"{fields['model_type']} cannot have this model's windows.")

    def value(site: Site) -> Matrix:
        if site.path in old:
            return jnp.copy(old[site.path])
        like, (_, layer, _, module, *_) = site.variable.get_value(), site.path.split(".")
        if module in ("router", "shared_gate"):
            key = jax.random.fold_in(jax.random.key(seed), 2 * int(layer) + (module == "router"))
            return first_value(new, site, source, key)
        weight = old[f"layers.{layer}.mlp.{site.name}"]
        weight = jnp.zeros_like(weight) if (module, site.name) == ("shared_experts", "down") else jnp.copy(weight)
        return jax.jit(jnp.broadcast_to, static_argnums=1, out_shardings=like.sharding)(weight, like.shape)

    _fill(new, source, fields, value, f"upcycled with seed {seed}", model)
    return new


def extend(model: Model, parts: Mapping[str, Any], *, seed: int = 0) -> Model:
    """A new model with `parts` added, as `create` takes them. It keeps each weight that has the same path and shape.

    The other weights start as in `create`. A selection bias starts at zero, so it leaves the model's results unchanged.
    """
    check_seed(seed)
    fields = json.loads(as_json(with_parts(_fields_of(model, "extended"), parts)))
    new, source = _skeleton(model, fields)
    old, numbers = {site.path: site for site in sites(model)}, {site.path: i for i, site in enumerate(sites(new))}

    def value(site: Site) -> Matrix:
        like, before = site.variable.get_value(), old.get(site.path)
        if before is not None and type(before.module) is type(site.module):
            whole = before.variable.get_value()
            if (slots := rows_of(model, before)) is not None and whole.shape[1:] == like.shape[1:]:
                return _taken(whole, first_rows(slots)[rows_of(new, site)], like)
            if whole.shape == like.shape:
                return jax.tree.map(jnp.copy, whole)
        if isinstance(like, Packed) or is_added(site.path):
            raise MoEJaxError(f"These parts change {site.path}. Load the model with no quantize or adapter.")
        return first_value(new, site, source, jax.random.fold_in(jax.random.key(seed), numbers[site.path]))

    _fill(new, source, fields, value, f"extended with seed {seed}", model)
    draw_ngram_tables(new, seed, source.fields.number("initializer_range", default=0.02))
    for (_, before), (_, after) in zip(moe_layers(model), moe_layers(new), strict=True) if new.moe_layer_ids else ():
        cast(Router, after.router).disable_experts(disabled_experts(before))
    return new


def _taken(whole: Matrix, rows: np.ndarray, like: Matrix) -> Matrix:
    return jax.tree.map(lambda x, to: take_rows(x, rows, to.sharding or x.sharding), whole, like)


def _fields_of(model: Model, action: str) -> dict[str, Any]:
    if not isinstance(model, Model):
        raise MoEJaxError(f"Only a model from moe_jax.load or create can be {action}, not a {type(model).__name__}.")
    check_ordinary(model, action)
    return config_of(model)


def _checked_keep(model: Model, keep: ArrayLike) -> np.ndarray:
    moe, layers = model.config.moe, model.moe_layer_ids
    if not layers:
        raise MoEJaxError("There is no MoE layer in this model, so there is nothing to prune.")
    if by_token := [layer for layer in layers if layer in model.config.token_routed_layers]:
        raise MoEJaxError(f"Layer {by_token[0]} gives each token id fixed experts, so none of them can be pruned.")
    try:
        kept = np.asarray(keep)
    except ValueError:
        raise MoEJaxError("keep must have as many experts for each layer as for the others.") from None
    if kept.ndim != 2 or len(kept) != len(layers) or not np.issubdtype(kept.dtype, np.integer):
        raise MoEJaxError(f"keep must be expert ids of shape [{len(layers)}, n], not {kept.dtype} of {kept.shape}.")
    if kept.shape[1] < moe.top_k:
        raise MoEJaxError(f"keep has {kept.shape[1]} experts for each layer, and a token needs top_k = {moe.top_k}.")
    for layer, ids in zip(layers, kept.tolist(), strict=True):
        if len(set(ids)) < len(ids) or not 0 <= min(ids) <= max(ids) < moe.num_experts:
            raise MoEJaxError(f"keep needs distinct ids from 0 to {moe.num_experts - 1}, but layer {layer} has {ids}.")
    return kept.astype(np.int32)


def _groups_left(moe: MoEConfig, kept: np.ndarray, layers: tuple[int, ...]) -> int:
    """The number of groups left after pruning. A config can only describe equal groups, the same in every layer."""
    members = moe.num_experts // moe.num_groups
    counts = np.stack([np.bincount(ids // members, minlength=moe.num_groups) for ids in kept])
    size = int(counts[0].max())
    for layer, own in zip(layers, counts, strict=True):
        if not np.isin(own, [0, size]).all():
            raise MoEJaxError(
                f"The router chooses among {moe.num_groups} groups of {members} experts, so each group must keep as "
                f"many as the others, or none. Layer {layer}'s would keep {own.tolist()}."
            )
    groups = kept.shape[1] // size
    if groups < moe.top_k_groups or size * moe.top_k_groups < moe.top_k:
        raise MoEJaxError(
            f"A token takes {moe.top_k} experts from {moe.top_k_groups} groups, and keep leaves {groups} of {size}."
        )
    if size == 1 and routing_rule(moe).sums_two(members):
        raise MoEJaxError("A group is scored by its two best experts, so each that stays must keep at least two.")
    return groups


def _upcycled_fields(model: Model, fields: dict[str, Any], num_experts: int, top_k: int) -> dict[str, Any]:
    """The MoE model's config. The dense family's defaults are written out, since the new family has others."""
    if model.model_type not in ("llama", "qwen2", "qwen3"):
        raise MoEJaxError(f"upcycle takes a dense model of type llama, qwen2 or qwen3, not one of {model.model_type}.")
    config: Any = model.config
    attention, width = config.attention, config.dense_width
    fields = {name: value for name, value in source_of_fields(fields).fields.items() if name != "architectures"}
    fields.update(num_key_value_heads=attention.num_kv_heads, head_dim=attention.head_dim, num_experts_per_tok=top_k)
    if model.model_type == "llama":
        fields |= {"num_local_experts": num_experts, "sliding_window": None}
        if attention.bias:
            return fields | {"model_type": "granitemoe", "attention_multiplier": attention.scale}
        return fields | {"model_type": "mixtral"}
    windowed = (config.window_of(layer) for layer in range(fields["num_hidden_layers"]))
    kinds = ["sliding_attention" if window else "full_attention" for window in windowed]
    fields |= {"num_experts": num_experts, "moe_intermediate_size": width, "norm_topk_prob": True, "layer_types": kinds}
    if model.model_type == "qwen2":
        return fields | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": width}
    return fields | {"model_type": "qwen3_moe", "use_sliding_window": bool(config.windowed_layers)}


def _attention_of(config: ModelConfig) -> tuple[object, ...]:
    return config.attention, [config.window_of(layer) for layer in range(config.num_layers)]


def _skeleton(like: Model, fields: dict[str, Any]) -> tuple[Model, Source]:
    """A skeleton and a source for `fields`, with the layer count, packing, adapters and devices of `like`."""
    source = source_of_fields(fields, like.folder, like.config.num_layers)
    model = skeleton(dataclasses.replace(source.config, vision=like.config.vision), like.runtime)
    pack_chosen(model, like.runtime, storages_of(without_adapters(like)))
    if settings := lora_settings(like):
        attach_lora(model, **settings)
    check_room(model)
    check_gpu_room(place(model))
    return model, source


def _fill(
    model: Model, source: Source, fields: dict[str, Any], value: Callable[[Site], Matrix], history: str, parent: Model
) -> None:
    """Set each weight to `value(site)`, which must be a copy, since a training step consumes its model's arrays."""
    for site in sites(model):
        site.variable.set_value(jax.block_until_ready(value(site)))
    for old, new in zip(parent.layers, model.layers, strict=True):
        if old.ngrams is not None and new.ngrams is not None and old.ngrams.config == new.ngrams.config:
            new.ngrams.table = old.ngrams.table
    describe(model, source, json.dumps(fields), history, parent)
    copy_cache_scales(parent, model)
