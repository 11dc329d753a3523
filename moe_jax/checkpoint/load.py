"""`load`: from a checkpoint to a sharded model, a slice at a time."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from moe_jax.checkpoint.matching import Matcher, View
from moe_jax.checkpoint.source import Source, SourceName, open_source
from moe_jax.checkpoint.tensors import open_tensors
from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig, check_layout
from moe_jax.models.decoder import Model
from moe_jax.moe.runtime import DEFAULT_MAX_NUM_TOKENS, Runtime, as_dtype
from moe_jax.progress import track
from moe_jax.sharding import Layout
from moe_jax.sharding.layout import as_layout


def load(
    source: SourceName,
    *,
    layout: Layout | str | None = None,
    dtype: DTypeLike = "auto",
    param_dtype: DTypeLike | None = None,
    kernels: str = "auto",
    exchange: str = "auto",
    moe_max_num_tokens: int = DEFAULT_MAX_NUM_TOKENS,
    progress: bool = False,
) -> Model:
    """Read a safetensors checkpoint into a differentiable model. Each host reads only its own shards.

    Args:
        source: A folder, or a model's id on the Hugging Face hub.
        dtype: The compute type. `auto` is the checkpoint's.
        param_dtype: The weights' type. By default, `dtype`.
        progress: Show a bar on stderr.

    The other arguments are those of `MoE`.
    """
    layout = as_layout(layout)
    opened = open_source(source)
    check_layout(opened.config, layout)
    if isinstance(dtype, str) and dtype == "auto":
        dtype = opened.fields.get("dtype") or opened.fields.get("torch_dtype") or "bfloat16"
    compute = as_dtype("dtype", dtype)
    stored = compute if param_dtype is None else as_dtype("param_dtype", param_dtype)
    model = abstract_model(opened.config, Runtime(layout, compute, stored, kernels, exchange, moe_max_num_tokens))
    model.folder = opened.folder
    for variable, view in track(_match(model, opened), "Loading weights", progress):
        variable.set_value(_read(view, variable.get_value()))
    return model


def abstract_model(config: ModelConfig, runtime: Runtime) -> Model:
    """A model whose weights are shapes and shardings."""
    model = nnx.eval_shape(lambda: Model(config, runtime, nnx.Rngs(0)))
    for _, variable in variables(model):
        shape, sharding = variable.get_value(), runtime.partition.sharding(*variable.dims)
        variable.set_value(jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding))
    return model


def variables(model: Model) -> Iterator[tuple[str, nnx.Variable]]:
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable):
            yield ".".join(map(str, path)), node


def _match(model: Model, source: Source) -> list[tuple[nnx.Variable, View]]:
    """Every fault of the checkpoint's shows here, before any weight is read."""
    if quantization := source.fields.section("quantization_config"):
        raise MoEJaxError(f"Quantisation {quantization.get('quant_method')!r} is not supported. Use bf16 weights.")
    config, matcher = model.config, Matcher(source.family, open_tensors(source))
    table = (config.vocab_size, config.hidden_size)  # Without the model's padding.
    views = {
        path: (variable, matcher.view(path, table if path in ("embedding.weight", "head.weight") else variable.shape))
        for path, variable in variables(model)
    }
    spare_head = config.tie_embeddings and matcher.has("head.weight")
    if spare_head and not np.array_equal(matcher.view("head.weight", table), views["embedding.weight"][1]):
        raise MoEJaxError(
            "config.json ties the output head to the embeddings, but the checkpoint holds a different head. Set "
            "tie_word_embeddings to false to use it."
        )
    matcher.check_all_used()
    return list(views.values())


def _read(view: View, like: jax.ShapeDtypeStruct) -> jax.Array:
    shard = functools.partial(_read_shard, view, like)
    if like.sharding is None:
        array = jax.device_put(shard((slice(None),) * like.ndim))  # Not committed, like any new array.
    else:
        array = jax.make_array_from_callback(like.shape, like.sharding, shard)
    return array.block_until_ready()  # Or host copies would pile up ahead of the transfers.


def _read_shard(view: View, like: jax.ShapeDtypeStruct, index: tuple[slice, ...]) -> np.ndarray:
    """Always a copy: a CPU device could otherwise keep using the file's own memory. Rows past the end are zero."""
    out = np.zeros([len(range(size)[part]) for size, part in zip(like.shape, index, strict=True)], like.dtype)
    if isinstance(view, list):
        for row, expert in zip(out, view[index[0]], strict=True):
            row[...] = expert[index[1:]]
    else:
        part = view[index]
        out[: len(part)] = part
    return out
