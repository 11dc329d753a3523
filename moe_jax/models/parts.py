"""Parts that can be added to any family: residual streams, an indexer, linear attention, n-grams, experts' options.

A model that has some is saved with `model_type: moe_jax`, so that transformers refuses it and does not misread it.
"""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.config import AttentionResiduals, GatedStreams, ModelConfig, NgramConfig, SinkhornStreams
from moe_jax.models.families.family import Family, Fields
from moe_jax.models.mixers.config import (
    AttentionConfig,
    GatedDeltaConfig,
    IndexerConfig,
    KDAConfig,
    LatentAttentionConfig,
    Mamba2Config,
    MixerConfig,
)

MODEL_TYPE, BASE_TYPE, PARTS = "moe_jax", "base_model_type", "parts"
_RESIDUALS = {"gated": GatedStreams, "sinkhorn": SinkhornStreams, "attention": AttentionResiduals}
_LINEAR = {"gated_delta": GatedDeltaConfig, "kda": KDAConfig, "mamba2": Mamba2Config}
_OF_EXPERTS = ("selection_bias", "scoring", "renormalize", "latent_size", "latent_norm_eps", "expert_scales")


def with_parts(config: Mapping[str, Any], parts: Mapping[str, Any]) -> dict[str, Any]:
    """A `config.json` with these parts too."""
    if not isinstance(parts, Mapping):
        raise MoEJaxError(f"parts must be a dict, such as {{'experts': {{'selection_bias': True}}}}, not {parts!r}.")
    base = config.get(BASE_TYPE, config.get("model_type"))
    return {**config, "model_type": MODEL_TYPE, BASE_TYPE: base, PARTS: {**config.get(PARTS, {}), **parts}}


def extended(family: Family, parts: Fields) -> Family:
    def read_config(fields: Fields) -> ModelConfig:
        return _added(family.read_config(fields), parts)

    return dataclasses.replace(family, read_config=read_config, names_by_path=True, stand_in=None)


def _added(config: ModelConfig, parts: Fields) -> ModelConfig:
    for name in parts:
        check_choice("part", name, ["residual", "indexer", "linear_attention", "ngrams", "experts"])
    changes, mixers = dict[str, Any](), dict(config.mixers)
    if part := parts.section("residual"):
        changes["residual"] = _build(_kind(part, _RESIDUALS), part)
    if part := parts.section("indexer"):
        layers = _layers(part, config, [i for i in range(config.num_layers) if _takes_an_indexer(config, i)])
        indexer = _build(IndexerConfig, Fields({"pooling": "mean"} | part))
        if other := [i for i in layers if not _takes_an_indexer(config, i)]:
            raise MoEJaxError(f"Layer {other[0]} cannot take an indexer: that needs GQA or MLA with no window.")
        mixers |= {i: _with_indexer(config.mixer_of(i), indexer) for i in layers}
    if part := parts.section("linear_attention"):
        part.set_defaults({"num_key_heads": part.get("num_heads")})
        layers = _layers(part, config, None)
        mixers |= dict.fromkeys(layers, _build(_kind(part, _LINEAR), part))
        changes["windowed_layers"] = tuple(i for i in config.windowed_layers if i not in layers)
    if part := parts.section("ngrams"):
        layers = _layers(part, config, None)
        changes["ngrams"] = tuple((dict(config.ngrams) | dict.fromkeys(layers, _build(NgramConfig, part))).items())
    if part := parts.section("experts"):
        for name in part:
            check_choice("option of experts", name, _OF_EXPERTS)
        changes["moe"] = dataclasses.replace(config.moe, **part)
    return dataclasses.replace(config, mixers=tuple(mixers.items()), **changes)


def _takes_an_indexer(config: ModelConfig, layer: int) -> bool:
    mixer = config.mixer_of(layer)
    is_dense = isinstance(mixer, AttentionConfig | LatentAttentionConfig) and mixer.most_seen is None
    return is_dense and config.window_of(layer) is None


def _with_indexer(mixer: Any, indexer: IndexerConfig) -> MixerConfig:
    return dataclasses.replace(mixer, indexer=indexer)


def _kind(part: Fields, kinds: Mapping[str, type]) -> type:
    """Takes `kind` out of the part."""
    check_choice("kind", kind := part.pop("kind", None), kinds)
    return kinds[kind]


def _layers(part: Fields, config: ModelConfig, usual: list[int] | None) -> list[int]:
    """Takes `layers` out of the part."""
    if (given := part.pop("layers", None)) is not None:
        return Fields(layers=given, num_hidden_layers=config.num_layers).layers_in("layers")
    if not usual:
        raise MoEJaxError("This part needs layers, a list of the layers that get it, counted from 0.")
    return usual


def _build(kind: Any, part: Fields) -> Any:
    """A part's config, from JSON values for those of its fields that are numbers, flags or names."""
    values, known = (
        dict[str, Any](),
        {field.name: field for field in dataclasses.fields(kind) if field.name not in ("rope", "shared")},
    )
    for name in part:
        check_choice(f"field of {kind.__name__}", name, known)
    for name, field in known.items():
        if part.get(name) is None and field.default is not dataclasses.MISSING:
            continue
        types = field.type, *typing.get_args(field.type)
        if int in types:
            values[name] = part.count(name, minimum=0 if name in ("separator_id", "skipped", "local_pools") else 1)
        elif float in types:
            values[name] = part.number(name, above=0)
        else:
            values[name] = part.flag(name) if bool in types else part[name]
    return kind(**values)


def cut(config: dict[str, Any], layers: int) -> None:
    """Change a `config.json`'s parts for a model that keeps only so many layers."""
    for part in config.get(PARTS, {}).values():
        if "layers" in part:
            part["layers"] = [layer for layer in part["layers"] if layer < layers]
