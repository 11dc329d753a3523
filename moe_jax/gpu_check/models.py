"""Whole models through a choice of kernels, compared with the same models through the reference.

The small models are the smallest that every default kernel takes, on Hopper too. All are in bfloat16, with random
weights.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.checkpoint.reading.source import source_of_fields
from moe_jax.checkpoint.skeleton import fill_randomly, place, skeleton
from moe_jax.engine.cache.pages import cache_shapes
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig, KVCacheConfig
from moe_jax.engine.runner.step import Bucket, lower_step, page_table_shape
from moe_jax.engine.runner.tables import joined
from moe_jax.gpu_check.processes import Findings
from moe_jax.kernels.table import REFERENCE
from moe_jax.kernels.trust import row_errors
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Model
from moe_jax.moe.runtime import DEFAULT_RUNTIME

_COMMON = {
    "vocab_size": 128,
    "hidden_size": 1024,
    "num_hidden_layers": 1,
    "max_position_embeddings": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 2,
}
# Each one's part of a `config.json`, and how its weights are packed.
SMALL_MODELS: dict[str, tuple[dict[str, Any], str | None]] = {
    "grouped": ({"model_type": "qwen3_moe", "num_experts": 3, "norm_topk_prob": True}, "fp8"),
    "latent": (
        {"model_type": "kimi_k2", "n_routed_experts": 3, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
        | {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
        | {"num_key_value_heads": 8},
        "int4",
    ),
    "linear": (
        {"model_type": "qwen3_next", "num_hidden_layers": 2, "full_attention_interval": 2, "mlp_only_layers": [0]}
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "linear_key_head_dim": 64}
        | {"linear_value_head_dim": 64, "num_experts": 3, "shared_expert_intermediate_size": 128},
        None,
    ),
    "windowed": (
        {"model_type": "gpt_oss", "num_local_experts": 3, "sliding_window": 80, "layer_types": ["sliding_attention"]},
        "mxfp4",
    ),
}
# The new tokens of a mixed step's sequences, and those already cached: a prompt that starts, one that goes on, and a
# decoding sequence that is long enough to be split among programs.
_NEW, _CACHED = np.array([[11, 9, 1, 0], [0, 12, 520, 0]], np.int32)
_ENGINE = EngineConfig(max_batch_size=4, max_num_tokens=24, max_seq_len=544, kv_cache=KVCacheConfig(max_tokens=4096))
_TOLERANCE = 0.03  # Rounding alone gives the small models errors of 0.3% to 1.7%.
_MOST_REROUTED = 0.25  # Rounding swaps a token's nearly tied experts, and such a token is not compared.
_FEWEST_VALUES = 64  # Of a gradient that is compared. A few sums can all nearly cancel, and leave mostly rounding.


def _finding(stage: str, worst: str, error: float) -> dict[str, Any]:
    """The relative error of the worst token of a step, or of the worst weight's gradient."""
    fault = None if error <= _TOLERANCE else f"{stage}: {worst} is off by {error:.3g}"
    return {"stage": stage, "worst": worst, "error": error, "fault": fault}


def small_model(name: str, kernels: str) -> Model:
    fields, format = SMALL_MODELS[name]
    return random_model(source_of_fields(_COMMON | fields).config, format, kernels)


def random_model(config: ModelConfig, format: str | None, kernels: str) -> Model:
    """Its embeddings are as large as its layers' results, so that a norm cannot undo a wrong factor in those."""
    bfloat16, config = jnp.dtype(jnp.bfloat16), dataclasses.replace(config, embedding_scale=config.hidden_size**0.5 / 4)
    runtime = dataclasses.replace(DEFAULT_RUNTIME, dtype=bfloat16, param_dtype=bfloat16, kernels_choice=kernels)
    fill_randomly(model := place(skeleton(config, runtime, format)))
    return model


def compare_small(name: str, kernels: str) -> Findings:
    model, reference = small_model(name, kernels), small_model(name, REFERENCE)
    yield from compare_steps(model, reference)
    yield compare_gradients(model, reference)


def compare_steps(model: Model, reference: Model) -> Findings:
    """The last layer's results in the engine's mixed step, and in the decode step after it."""
    stages = zip(("prefill", "decode"), _steps(model), _steps(reference), strict=True)
    for stage, (hidden, ids), (wanted_hidden, wanted_ids) in stages:
        same_routes = (np.sort(ids) == np.sort(wanted_ids)).all((1, 2))
        if (rerouted := (~same_routes).sum()) > max(1, _MOST_REROUTED * len(same_routes)):
            yield _finding(stage, "the choice of experts", float(rerouted / len(same_routes)))
            continue
        errors = np.where(same_routes, row_errors(hidden, wanted_hidden), 0)
        yield _finding(stage, f"token {errors.argmax()}", float(errors.max()))


def _steps(model: Model) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each token's last hidden state and expert ids. The cache starts with random values, for the earlier tokens."""
    rng, slots = np.random.default_rng(0), np.where(_NEW > 0, np.arange(len(_NEW), dtype=np.int32), -1)
    shapes = cache_shapes(model, plan_cache(model.config, _ENGINE))
    cache = jax.tree.map(lambda like: jnp.asarray(rng.normal(0, 2, like.shape), like.dtype), shapes)
    kv_lens = _CACHED
    for query_lens, size in ((_NEW, _ENGINE.max_num_tokens), (np.minimum(_NEW, 1), len(_NEW))):
        bucket, kv_lens = Bucket(size, len(_NEW), decode_only=size == len(_NEW)), kv_lens + query_lens
        like = page_table_shape(model, _ENGINE)
        table = np.arange(like.size, dtype=np.int32).reshape(like.shape)
        tokens, lasts = rng.integers(model.config.vocab_size, size=size, dtype=np.int32), query_lens.cumsum() - 1
        for_the_sampler = np.zeros(3 * len(lasts), np.int32)
        inputs = joined([tokens, slots, query_lens, kv_lens, lasts.astype(np.int32), for_the_sampler], ranks=1)
        out = lower_step(model, _ENGINE, bucket).compile()(jax.tree.leaves(model), cache, slots, table, inputs, None)
        cache, real = out.cache, query_lens.sum()
        yield np.asarray(out.hidden)[:real], np.asarray(out.routes.ids)[:real]


def compare_gradients(model: Model, reference: Model, length: int = 48, wrt: Any = nnx.Param) -> dict[str, Any]:
    """Of a sequence's log-probability. The reference replays the model's choice of experts."""
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, length))
    ours, routes = gradient(model, tokens, None, wrt)
    wanted, _ = gradient(reference, tokens, routes, wrt)
    pairs = zip(nnx.to_flat_state(ours), nnx.to_flat_state(wanted), strict=True)
    errors = {
        ".".join(map(str, path)): row_errors(found[...].ravel(), expected[...].ravel())[0]
        for (path, found), (_, expected) in pairs
        if found.size >= _FEWEST_VALUES
    }
    worst = list(errors)[np.argmax(list(errors.values()))]
    return _finding("gradient", worst, float(errors[worst]))


@nnx.jit(static_argnums=3)
def gradient(model: Model, tokens: Any, routes: Any, wrt: Any) -> tuple[Any, jax.Array]:
    def loss(model: Model) -> tuple[jax.Array, jax.Array]:
        log_probs, aux = model.log_probs(tokens, routed_experts=routes, return_aux=True)
        return log_probs.sum(), aux.ids

    return nnx.grad(loss, argnums=nnx.DiffState(0, wrt), has_aux=True)(model)
