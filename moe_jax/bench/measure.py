"""Building and timing one case."""

import dataclasses
import functools
import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax import balance
from moe_jax.balance.statistics import busiest_over_mean, replay
from moe_jax.checkpoint.skeleton import fill_randomly, pack_all, place
from moe_jax.engine.cache.pages import free_bytes
from moe_jax.errors import MoEJaxError, suggest
from moe_jax.kernels.dense import compiler_options, project
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.layer import MoE
from moe_jax.moe.replicas import split_rule
from moe_jax.moe.routing import Routing
from moe_jax.moe.weights import ShapesOnly
from moe_jax.quant.packed import FORMATS
from moe_jax.tune import autotune
from moe_jax.tune.timing import seconds_for

SKEWS = ("router", "balanced", "power_law", "hot_rank")
MAX_TRACE_BYTES = 2**30
_ROWS_AT_ONCE = 4096


def read_trace(name: str, experts: int, top_k: int) -> np.ndarray:
    """`[tokens, k]` from a file of ids, `[tokens, (layers,) k]`, or `[experts]` counts from a statistics folder.

    From an `.npz` file the first array is taken, and of several layers the middle one.
    """
    if not os.path.exists(path := Path(os.path.expanduser(name))):
        raise MoEJaxError(f"Unknown routing {name!r}, which is not a file either. {suggest(name, SKEWS)}")
    if path.is_dir():
        counts = balance.read_statistics(path).counts.sum(0)
        if counts.shape[1] != experts:
            raise MoEJaxError(f"{path} has counts for {counts.shape[1]} experts, but the layer has {experts}.")
        return counts[len(counts) // 2]
    ids = _first_array(path)
    ids = ids[:, ids.shape[1] // 2] if ids.ndim == 3 and ids.size else ids
    if (
        ids.shape[1:] != (top_k,)
        or not ids.size
        or ids.dtype.kind not in "iu"
        or not 0 <= ids.min() <= ids.max() < experts
    ):
        raise MoEJaxError(
            f"{path} must hold integers below {experts}, of shape [tokens, {top_k}] or [tokens, layers, {top_k}]."
        )
    if (np.diff(np.sort(ids, 1), axis=1) == 0).any():
        raise MoEJaxError(f"{path} has a token that names one expert twice.")
    return ids


def _first_array(path: Path) -> np.ndarray:
    not_a_trace = MoEJaxError(f"{path} is not a .npy or .npz file of expert ids.")
    if not path.is_file():
        raise not_a_trace
    try:
        size = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = archive.infolist()[0].file_size  # Once it is unpacked.
        if size <= MAX_TRACE_BYTES:
            found = np.load(path, mmap_mode="r", allow_pickle=False)
            return np.asarray(found if isinstance(found, np.ndarray) else found[found.files[0]])
    except Exception:  # NumPy passes on whatever its parser, the archive or a decompressor raises.
        raise not_a_trace from None
    raise MoEJaxError(f"{path} holds more than {MAX_TRACE_BYTES:,} bytes of ids. Keep fewer tokens or layers.")


def skewed_ids(skew: str | np.ndarray, tokens: int, experts: int, top_k: int, ep: int) -> np.ndarray:
    """`[tokens, top_k]` expert ids that follow a named skew, a trace or counts.

    `power_law` weighs the `i`th expert of a shuffled order by `i ** -0.8`. `hot_rank` gives the first rank half.
    """
    rng = np.random.default_rng(0)
    if isinstance(skew, np.ndarray):
        if skew.ndim == 2:
            return np.resize(skew, (tokens, top_k)).astype(np.int32)
        weights = skew + 1e-9
    elif skew == "balanced":
        by_rank = np.argsort(
            np.arange(experts) % -(-experts // ep), kind="stable"
        )  # Neighbours are on different ranks.
        return np.resize(by_rank, (tokens, top_k)).astype(np.int32)
    elif skew == "power_law":
        weights = rng.permutation(np.arange(1, experts + 1) ** -0.8)
    else:
        weights = np.where(np.arange(experts) < experts / ep, max(1, ep - 1), 1)
    ids = np.empty((tokens, top_k), np.int32)
    for start in range(0, tokens, _ROWS_AT_ONCE):
        rows = ids[start : start + _ROWS_AT_ONCE]
        keys = np.log(weights) + rng.gumbel(size=(len(rows), experts))  # The best k are a draw without replacement.
        rows[:] = np.argpartition(-keys, top_k - 1, 1)[:, :top_k]
    return ids


class Case(NamedTuple):
    """The settings of one benchmark run. `tokens` are those of all ranks together."""

    tokens: int
    layout: str
    exchange: str
    kernels: str
    format: str
    num_slots: int | None
    routing: str
    gradients: bool
    activations: str | None = None


class Ceiling(NamedTuple):
    """One device's measured roofline: FLOP/s in a large dense matmul, and bytes a second in a large sum."""

    flops: float
    bandwidth: float


@functools.cache
def measure_ceiling() -> Ceiling:
    device = jax.local_devices()[0]
    side, dtype, words = (1024, jnp.float32, 2**25) if device.platform == "cpu" else (8192, jnp.bfloat16, 2**29)
    square, array = (
        jax.random.normal(jax.random.key(0), (side, side), dtype),
        jnp.ones((words // 1024, 1024), jnp.float32),
    )
    multiply = jax.jit(lambda x: project(x, x).astype(dtype))
    read = jax.jit(lambda x: x.sum(1), compiler_options=compiler_options(device))
    return Ceiling(2 * side**3 / seconds_for(lambda: multiply(square)), array.nbytes / seconds_for(lambda: read(array)))


class _Steered(nnx.Module):
    """A router that runs the real one, so that its cost is counted, and then returns the given ids."""

    def __init__(self, router: Any, ids: Any) -> None:
        self.router, self.ids = router, nnx.Variable(ids, dims=(None, None))

    def __call__(self, x: jax.Array, *, mask: jax.Array) -> Routing:
        return self.router(x, mask=mask)._replace(ids=self.ids[...])


def _forward(layer: MoE, x: jax.Array) -> jax.Array:
    return layer(x)


def _backward(layer: MoE, x: jax.Array) -> Any:
    graph, params, rest = nnx.split(layer, nnx.Param, ...)  # type: ignore[misc]
    return jax.grad(lambda params, x: (nnx.merge(graph, params, rest)(x).astype(jnp.float32) ** 2).sum(), (0, 1))(
        params, x
    )


def _check_memory(needed: int, layer: MoE) -> None:
    if needed > (free := free_bytes(layer.runtime.partition)):
        raise MoEJaxError(f"It needs {needed / 1e9:,.1f} GB on each device, and {free / 1e9:,.1f} GB are free.")


def measure(config: MoEConfig, case: Case, skew: str | np.ndarray, repeats: int, *, tune: bool) -> dict[str, Any]:
    """Time a case and return its rates. It raises `MoEJaxError` if the case cannot run, or would not fit."""
    dtype = "bfloat16" if case.format in FORMATS else case.format
    options = {"layout": case.layout, "exchange": case.exchange, "kernels": case.kernels, "num_slots": case.num_slots}
    layer = MoE(config, rngs=ShapesOnly(), dtype=dtype, activations=case.activations, **options)  # type: ignore[arg-type]
    pack_all(layer, case.format if case.format in FORMATS else None)
    layer.runtime.check_devices()
    partition, layout, row = layer.runtime.partition, layer.layout, config.hidden_size * jnp.dtype(dtype).itemsize
    whole = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(layer))
    weights = whole // (partition.size("replica") * layout.fsdp)
    token_bytes = 4 * row + 4 * config.num_experts  # Its activations, and its scores in the router.
    _check_memory(
        2 * weights + case.tokens * token_bytes // partition.size("tokens"), layer
    )  # Making weights takes room.
    if tune:
        autotune(layer, [-(-case.tokens // partition.size("tokens"))])
    fill_randomly(place(layer))

    sharding = partition.sharding("tokens" if case.tokens % partition.size("tokens") == 0 else None)
    x = jax.jit(
        lambda: jax.random.normal(jax.random.key(0), (case.tokens, config.hidden_size), dtype), out_shardings=sharding
    )()
    if isinstance(skew, np.ndarray) or skew != "router":
        ids = skewed_ids(skew, case.tokens, config.num_experts, config.top_k, layout.ep)
        layer.router = _Steered(layer.router, jax.device_put(ids, sharding))
    else:
        ids = np.asarray(layer.router(x, mask=jnp.ones(len(x), bool)).ids)
    counts = np.bincount(ids.ravel(), minlength=config.num_experts)
    if case.num_slots:
        balance.apply(layer, balance.plan(counts, case.num_slots, layout.ep))

    run = jax.jit(_backward if case.gradients else _forward, compiler_options=compiler_options(partition.device))
    program = run.lower(layer, x).compile()
    if memory := program.memory_analysis():
        _check_memory(memory.temp_size_in_bytes + memory.output_size_in_bytes, layer)
    seconds = seconds_for(lambda: program(layer, x), repeats)
    if not all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(program(layer, x))):
        raise FloatingPointError("The result is not finite.")
    return _rates(config, case, layer, counts, seconds, row)


def _rates(config: MoEConfig, case: Case, layer: MoE, counts: np.ndarray, seconds: float, row: int) -> dict[str, Any]:
    """A case's rates: the work that no implementation could avoid, over its time. Backward counts as two forwards."""
    layout, passes = layer.layout, 3 if case.gradients else 1
    placement, tokens_per_rank = balance.placement_of(layer), -(-case.tokens // layer.runtime.partition.size("tokens"))
    rule = split_rule(layer.runtime, tokens_per_rank, config.top_k, placement.num_slots)
    slots = replay(counts[None, None], placement, [rule])[0, 0]
    experts, others = (
        sum(x.nbytes for x in jax.tree.leaves(part)) for part in (layer.experts, (layer.shared_experts, layer.router))
    )
    width = 3 * (config.top_k * config.intermediate_size + config.shared_intermediate_size) + config.num_experts
    flops = passes * 2 * case.tokens * config.hidden_size * width
    moved = passes * (layout.dp * layout.fsdp * (experts * (slots > 0).mean() + others) + 2 * case.tokens * row)
    ceiling, devices = (
        measure_ceiling(),
        1 if layer.runtime.kernels.on_cpu else layout.num_devices,
    )  # Simulated devices share one CPU.
    return {
        "latency_ms": seconds * 1e3,
        "tflops": flops / seconds / 1e12,
        "gb_per_second": float(moved / seconds / 1e9),
        "share_of_ceiling": float(max(flops / ceiling.flops, moved / ceiling.bandwidth) / seconds / devices),
        "rank_imbalance": float(busiest_over_mean(slots.sum(1))),
    }


def shrink(config: MoEConfig, **sizes: int | None) -> MoEConfig:
    """`config` with other sizes. The number of shared experts stays the same."""
    given: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
    shared = (
        config.shared_intermediate_size
        // config.intermediate_size
        * given.get("intermediate_size", config.intermediate_size)
    )
    return dataclasses.replace(config, **given, shared_intermediate_size=shared)
