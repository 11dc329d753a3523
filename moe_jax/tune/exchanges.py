"""Timing all-gather and all-to-all dispatch on a layer's own devices, for `exchange="auto"` to choose by."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from moe_jax.kernels.dense import compiler_options
from moe_jax.moe import exchange_choice
from moe_jax.moe.exchange import RoutedTokens
from moe_jax.moe.exchange_choice import Load
from moe_jax.moe.layer import moe_layers
from moe_jax.moe.runtime import Runtime, plan_chunks
from moe_jax.quant.packed import Matrix, expand
from moe_jax.tune.timing import pick_fastest, seconds_for


class TimedExchange(NamedTuple):
    """The tuned exchange for chunks of `tokens` tokens on each rank. `seconds` is empty if it was tuned before."""

    tokens: int
    choice: str
    seconds: dict[str, float]


def tune_exchanges(model: nnx.Module, tokens: Sequence[int]) -> list[TimedExchange]:
    """Time and store the best exchange for each token count. Layers with absent devices or no choice are skipped."""
    work = {}
    for _, layer in moe_layers(model):
        runtime, config = layer.runtime, layer.config
        if runtime.layout.num_devices > jax.device_count() or len(exchange_choice.candidates(runtime)) == 1:
            continue
        dtype = runtime.param_dtype if runtime.dtype is None else runtime.dtype
        for count in tokens:
            slots = layer.experts.gate.get_value().shape[0]
            load = Load.of(config, plan_chunks(count, runtime).tokens, slots, dtype, runtime.activations)
            work[repr(exchange_choice.tuning_key(runtime, load))] = runtime, load, dtype
    results = []
    for runtime, load, dtype in work.values():
        if found := exchange_choice.find_tuned(runtime, load):
            results.append(TimedExchange(load.tokens, found, {}))
            continue
        with ThreadPoolExecutor(1) as worker:  # A new thread is outside the caller's mesh.
            results.append(result := worker.submit(_search, runtime, load, dtype).result())
        exchange_choice.store_tuned(runtime, load, result.choice)
    return results


def _search(runtime: Runtime, load: Load, dtype: jnp.dtype) -> TimedExchange:
    partition, spec = runtime.partition, runtime.partition.spec("tokens")

    def draw() -> RoutedTokens:
        x_key, ids_key = jax.random.split(jax.random.fold_in(jax.random.key(0), partition.rank("tokens")))
        _, ids = jax.lax.top_k(jax.random.uniform(ids_key, (load.tokens, load.slots)), load.top_k)
        # Powers of two pass through FP8 unchanged.
        x = 0.5 ** jax.random.randint(x_key, (load.tokens, load.row_bytes // dtype.itemsize), 0, 8).astype(dtype)
        return RoutedTokens(x, ids, jnp.full(ids.shape, 1 / load.top_k / runtime.layout.tp))

    def program(name: str) -> Callable[[], Array]:
        def locally(tokens: RoutedTokens) -> Array:
            y = exchange_choice.build(name, runtime, load).run(weigh, tokens, in_two=False)
            # Only this comparison leaves the devices. The smallest and the largest ratio should both be 1.
            ratios = (1 + y.astype(jnp.float32)) / (1 + tokens.x.astype(jnp.float32))
            return jax.lax.pmax(jnp.stack([-ratios.min(), ratios.max()]), partition.axes("tokens")).astype(dtype)

        return functools.partial(on_ranks(locally, (spec,), partition.spec()), tokens)

    def weigh(x: Matrix, ids: Array, weights: Array) -> Array:
        """Experts that do nothing, so every token should come back as it went."""
        own = (ids >= 0) & (ids // (load.slots // runtime.layout.ep) == partition.rank("experts"))
        weighed = expand(x, dtype) * (weights * own).sum(1, keepdims=True)
        return jnp.where(own.any(1, keepdims=True), weighed, 0).astype(dtype)

    def on_ranks(fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        run = partition.automatic(lambda *args: partition.per_rank(fn, in_specs, out_specs)(*args), out_specs)
        return jax.jit(run, compiler_options=compiler_options(partition.device))

    tokens, default = on_ranks(draw, (), spec)(), exchange_choice.cheapest(runtime, load)
    names = sorted(exchange_choice.candidates(runtime), key=lambda name: name != default)
    expected = jnp.array([-1, 1], dtype)
    timer = functools.partial(seconds_for, run=20)
    best, seconds = pick_fastest(list(map(program, names)), expected, timer, spans_hosts=partition.spans_hosts)
    return TimedExchange(load.tokens, names[best], dict(zip(names, seconds, strict=True)))
