"""`load`: from a checkpoint to a sharded model, a slice at a time."""

import inspect

import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoint.matching import Matcher, View
from moe_jax.checkpoint.shards import read_weight
from moe_jax.checkpoint.skeleton import Slot, place, random_weight, skeleton, slots
from moe_jax.checkpoint.source import Source, SourceName, open_source
from moe_jax.checkpoint.tensors import open_tensors
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.decoder import Model
from moe_jax.moe.runtime import DEFAULT_MAX_NUM_TOKENS, Runtime, as_dtype
from moe_jax.progress import track
from moe_jax.quant.packed import Packed
from moe_jax.quant.quantize import QUANTIZERS
from moe_jax.sharding import Layout
from moe_jax.sharding.layout import as_layout


def load(
    source: SourceName,
    *,
    layout: Layout | str | None = None,
    dtype: DTypeLike = "auto",
    param_dtype: DTypeLike | None = None,
    quantize: str | None = None,
    kernels: str = "auto",
    exchange: str = "auto",
    moe_max_num_tokens: int = DEFAULT_MAX_NUM_TOKENS,
    random_weights: bool = False,
    num_layers: int | None = None,
    progress: bool = False,
) -> Model:
    """Read a safetensors checkpoint into a differentiable model. Each host reads only its own shards.

    Args:
        source: A folder, or a model's id on the Hugging Face hub. With `random_weights`, also a preset's name or a
            `config.json`.
        dtype: The compute type. `auto` is the checkpoint's.
        param_dtype: The type of the weights that are not packed. By default, `dtype`.
        quantize: `fp8` or `int4`, to pack an unquantised checkpoint as it is read.
        random_weights: Make up weights of the right shapes and formats, the same each time.
        num_layers: Keep only this many of the first layers.
        progress: Show a bar on stderr.

    The other arguments are those of `MoE`.
    """
    opened = open_source(source, num_layers)
    if not isinstance(random_weights, bool):
        raise MoEJaxError(f"random_weights must be True or False, not {random_weights!r}.")
    runtime = make_runtime(opened, layout, dtype, param_dtype, kernels, exchange, moe_max_num_tokens)
    model = skeleton(opened.config, runtime, storage_format(opened, quantize, from_shapes=random_weights))
    runtime.check_devices()
    if random_weights:
        for seed, slot in track(list(enumerate(slots(place(model)))), "Making weights", progress):
            slot.variable.set_value(random_weight(slot.variable, seed))
    else:
        # The tensors say which weights are packed, not the config.
        model = model if quantize else skeleton(opened.config, runtime)
        views = _match(model, opened)
        place(model)
        for slot, view in track(views, "Loading weights", progress):
            slot.variable.set_value(read_weight(view, slot.variable.get_value()))
    model.folder = opened.folder
    return model


def make_runtime(
    source: Source,
    layout: Layout | str | None = None,
    dtype: DTypeLike = "auto",
    param_dtype: DTypeLike | None = None,
    kernels: str = "auto",
    exchange: str = "auto",
    moe_max_num_tokens: int = DEFAULT_MAX_NUM_TOKENS,
) -> Runtime:
    if isinstance(dtype, str) and dtype == "auto":
        dtype = source.fields.get("dtype") or source.fields.get("torch_dtype") or "bfloat16"
    compute = as_dtype("dtype", dtype)
    stored = compute if param_dtype is None else as_dtype("param_dtype", param_dtype)
    return Runtime(as_layout(layout), compute, stored, kernels, exchange, moe_max_num_tokens)


RUNTIME_OPTIONS = tuple(inspect.signature(make_runtime).parameters)[1:]


def storage_format(source: Source, quantize: str | None, *, from_shapes: bool) -> str | None:
    if quantize is None:
        return source.format
    check_choice("quantize", quantize, QUANTIZERS)
    if source.format and not from_shapes:
        raise MoEJaxError(f"This checkpoint is already quantised, as {source.format}. Leave out quantize={quantize!r}.")
    return quantize


def _match(model: Model, source: Source) -> list[tuple[Slot, View | list[View]]]:
    """Every fault of the checkpoint's shows here, before any weight is read. Weights that are stored packed stay so."""
    config, matcher = model.config, Matcher(source, open_tensors(source))
    table = (config.vocab_size, config.hidden_size)  # Without the model's padding.
    views: list[tuple[Slot, View | list[View]]] = []
    for slot in slots(model):
        variable = slot.variable
        shape = table if slot.path in ("embedding.weight", "head.weight") else variable.get_value().shape
        view = (matcher.expert_views if variable.dims[0] == "experts" else matcher.view)(slot.path, shape)
        first = view[0] if isinstance(view, list) else view
        if isinstance(first, Packed) and variable.kind:
            slot.pack(model.runtime, first.format, first.block, first.scales.dtype)
        views.append((slot, view))
    if config.tie_embeddings and matcher.has("head.weight"):
        head, embedding = (matcher.view(path, table) for path in ("head.weight", "embedding.weight"))
        if isinstance(head, Packed) or isinstance(embedding, Packed) or not np.array_equal(head, embedding):
            raise MoEJaxError(
                "config.json ties the output head to the embeddings, but the checkpoint holds a different head. Set "
                "tie_word_embeddings to false to use it."
            )
    matcher.check_all_used()
    return views
