"""The benchmark of one MoE layer: its cases, their routing, timing them, and writing the results."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import PyTree

from moe_jax import balance, plots
from moe_jax.balance.statistics import busiest_over_mean, replay
from moe_jax.checkpoint.memory import total_bytes
from moe_jax.checkpoint.skeleton import fill_randomly, pack_all, place
from moe_jax.engine.cache.pages import free_bytes
from moe_jax.errors import MoEJaxError, check_count, printable, suggest
from moe_jax.files import write_atomically
from moe_jax.kernels.dense import compiler_options, project
from moe_jax.kernels.timing import seconds_for
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.layer import MoE
from moe_jax.moe.replicas import split_rule
from moe_jax.moe.routing import Routing
from moe_jax.moe.weights import ShapesOnly
from moe_jax.progress import track
from moe_jax.quant.packed import FORMATS
from moe_jax.tune import autotune

SKEWS = ("router", "balanced", "power_law", "hot_rank")
_FORMAT_VERSION = 1  # Of the JSON file.
_ROWS_AT_ONCE = 4096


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


# A case's fields, its `status` and any `reason` for it, and its rates if it ran.
type CaseResult = dict[str, Any]


def sweep(
    config: MoEConfig, cases: Sequence[Case], repeats: int = 10, *, tune: bool = False, progress: bool = False
) -> Iterator[CaseResult]:
    """Check the cases now, and time each as its result is asked for. One that cannot run is skipped, with a reason."""
    check_count("repeats", repeats)
    for case in cases:
        check_count("tokens", case.tokens)
        if case.num_slots is not None:
            check_count("num_slots", case.num_slots)
    files = {case.routing for case in cases}.difference(SKEWS)
    traces = {name: read_trace(name, config.num_experts, config.top_k) for name in sorted(files)}

    def outcome(case: Case) -> CaseResult:
        skew = traces.get(case.routing, case.routing)
        try:
            return {"status": "success", "reason": None, **measure(config, case, skew, repeats, tune=tune)}
        except MoEJaxError as error:
            return {"status": "skipped", "reason": str(error)}
        except Exception as error:  # One crash must not cost the rest of a long sweep.
            return {"status": "failed", "reason": f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"}

    return (case._asdict() | outcome(case) for case in track(cases, "Timing", progress))


def shrink(config: MoEConfig, **sizes: int | None) -> MoEConfig:
    """`config` with other sizes. The number of shared experts stays the same."""
    given: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
    shared_experts = config.shared_intermediate_size // config.intermediate_size
    width = given.get("intermediate_size", config.intermediate_size)
    return dataclasses.replace(config, **given, shared_intermediate_size=shared_experts * width)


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
    try:
        found = np.load(path, mmap_mode="r", allow_pickle=False)
        ids = np.asarray(found if isinstance(found, np.ndarray) else found[found.files[0]])
    except Exception:  # NumPy passes on whatever its parser, the archive or a decompressor raises.
        raise MoEJaxError(f"{path} is not a .npy or .npz file of expert ids.") from None
    ids = ids[:, ids.shape[1] // 2] if ids.ndim == 3 and ids.size else ids
    has_ids = ids.shape[1:] == (top_k,) and ids.size and ids.dtype.kind in "iu"
    if not has_ids or ids.min() < 0 or ids.max() >= experts:
        raise MoEJaxError(
            f"{path} must hold integers below {experts}, of shape [tokens, {top_k}] or [tokens, layers, {top_k}]."
        )
    if (np.diff(np.sort(ids, 1), axis=1) == 0).any():
        raise MoEJaxError(f"{path} has a token that names one expert twice.")
    return ids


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
        # Neighbours in this order are on different ranks.
        by_rank = np.argsort(np.arange(experts) % -(-experts // ep), kind="stable")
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


class Ceiling(NamedTuple):
    """One device's measured roofline: FLOP/s in a large dense matmul, and bytes a second in a large sum."""

    flops: float
    bandwidth: float


@functools.cache
def measure_ceiling() -> Ceiling:
    device = jax.local_devices()[0]
    side, dtype, words = (1024, jnp.float32, 2**25) if device.platform == "cpu" else (8192, jnp.bfloat16, 2**29)
    square = jax.random.normal(jax.random.key(0), (side, side), dtype)
    array = jnp.ones((words // 1024, 1024), jnp.float32)
    multiply = jax.jit(lambda x: project(x, x).astype(dtype))
    read = jax.jit(lambda x: x.sum(1), compiler_options=compiler_options(device))
    return Ceiling(2 * side**3 / seconds_for(lambda: multiply(square)), array.nbytes / seconds_for(lambda: read(array)))


class _Steered(nnx.Module):
    """A router that runs the real one, so that its cost is counted, and then returns the given ids."""

    def __init__(self, router: Callable[..., Routing], ids: jax.Array) -> None:
        self.router, self.ids = router, nnx.Variable(ids, dims=(None, None))

    def __call__(self, x: jax.Array, *, mask: jax.Array) -> Routing:
        return self.router(x, mask=mask)._replace(ids=self.ids[...])


def _backward(layer: MoE, x: jax.Array) -> PyTree:
    graph, params, rest = nnx.split(layer, nnx.Param, ...)  # type: ignore[misc]

    def loss(params: nnx.State, x: jax.Array) -> jax.Array:
        return (nnx.merge(graph, params, rest)(x).astype(jnp.float32) ** 2).sum()

    return jax.grad(loss, (0, 1))(params, x)


def _check_memory(needed: int, layer: MoE) -> None:
    if needed > (free := free_bytes(layer.runtime.partition)):
        raise MoEJaxError(f"It needs {needed / 1e9:,.1f} GB on each device, and {free / 1e9:,.1f} GB are free.")


def measure(config: MoEConfig, case: Case, skew: str | np.ndarray, repeats: int, *, tune: bool) -> dict[str, float]:
    """Time a case and return its rates. It raises `MoEJaxError` if the case cannot run, or would not fit."""
    dtype = "bfloat16" if case.format in FORMATS else case.format
    options = {"layout": case.layout, "exchange": case.exchange, "kernels": case.kernels, "num_slots": case.num_slots}
    layer = MoE(config, rngs=ShapesOnly(), dtype=dtype, activations=case.activations, **options)  # type: ignore[arg-type]
    pack_all(layer, case.format if case.format in FORMATS else None)
    layer.runtime.check_devices()
    partition, layout, row = layer.runtime.partition, layer.layout, config.routed_size * jnp.dtype(dtype).itemsize
    weights = total_bytes(layer) // (partition.size("replica") * layout.fsdp)
    token_bytes = 4 * row + 4 * config.num_experts  # Its activations, and its scores in the router.
    # Making the weights takes as much room again.
    _check_memory(2 * weights + case.tokens * token_bytes // partition.size("tokens"), layer)
    if tune:
        autotune(layer, [-(-case.tokens // partition.size("tokens"))])
    fill_randomly(place(layer))

    sharding = partition.sharding("tokens" if case.tokens % partition.size("tokens") == 0 else None)
    shape = case.tokens, config.hidden_size
    x = jax.jit(lambda: jax.random.normal(jax.random.key(0), shape, dtype), out_shardings=sharding)()
    if isinstance(skew, np.ndarray) or skew != "router":
        ids = skewed_ids(skew, case.tokens, config.num_experts, config.top_k, layout.ep)
        layer.router = _Steered(layer.router, jax.device_put(ids, sharding))
    else:
        ids = np.asarray(layer.router(x, mask=jnp.ones(len(x), bool)).ids)
    counts = np.bincount(ids.ravel(), minlength=config.num_experts)
    if case.num_slots:
        balance.apply(layer, balance.plan(counts, case.num_slots, layout.ep))

    run = jax.jit(_backward if case.gradients else MoE.__call__, compiler_options=compiler_options(partition.device))
    program = run.lower(layer, x).compile()
    if memory := program.memory_analysis():
        _check_memory(memory.temp_size_in_bytes + memory.output_size_in_bytes, layer)
    seconds = seconds_for(lambda: program(layer, x), repeats)
    if not all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(program(layer, x))):
        raise FloatingPointError("The result is not finite.")
    rank_counts = jax.jit(lambda layer, x: layer(x, return_aux=True)[1].rank_counts)(layer, x)
    imbalance = float(busiest_over_mean(np.asarray(rank_counts)))
    return _rates(config, case, layer, counts, seconds, row) | {"rank_imbalance": imbalance}


def _rates(config: MoEConfig, case: Case, layer: MoE, counts: np.ndarray, seconds: float, row: int) -> dict[str, float]:
    """A case's rates: the work that no implementation could avoid, over its time. Backward counts as two forwards."""
    layout, passes = layer.layout, 3 if case.gradients else 1
    placement, tokens_per_rank = balance.placement_of(layer), -(-case.tokens // layer.runtime.partition.size("tokens"))
    rule = split_rule(layer.runtime, tokens_per_rank, config.top_k, placement.num_slots)
    slots = replay(counts[None, None], placement, [rule])[0, 0]
    experts, others = total_bytes(layer.experts), total_bytes((layer.shared_experts, layer.router))
    routed = config.top_k * config.intermediate_size * config.routed_size // config.hidden_size
    width = len(config.projections) * (routed + config.shared_intermediate_size) + config.num_experts
    width += 2 * (config.latent_size or 0)
    flops = passes * 2 * case.tokens * config.hidden_size * width
    moved = passes * (layout.dp * layout.fsdp * (experts * (slots > 0).mean() + others) + 2 * case.tokens * row)
    ceiling = measure_ceiling()
    devices = 1 if layer.runtime.kernels.on_cpu else layout.num_devices  # Simulated devices share one CPU.
    return {
        "latency_ms": seconds * 1e3,
        "tflops": flops / seconds / 1e12,
        "gb_per_second": float(moved / seconds / 1e9),
        "share_of_ceiling": float(max(flops / ceiling.flops, moved / ceiling.bandwidth) / seconds / devices),
    }


def label(row: CaseResult, rows: list[CaseResult]) -> str:
    """A case's name: its layout, and the options besides the tokens that the sweep `rows` varies."""
    words = {
        "num_slots": f"{row['num_slots'] or 'no spare'} slots",
        "gradients": "gradients" if row["gradients"] else "forward",
        "activations": f"{row['activations'] or 'unrounded'} activations",
    }
    varied = (name for name in Case._fields[2:] if any(other[name] != row[name] for other in rows))
    return ", ".join([row["layout"], *(printable(words.get(name, row[name])) for name in varied)])


def write_json(path: Path, model: str | None, config: MoEConfig, rows: list[CaseResult]) -> None:
    ceiling = measure_ceiling()
    content = {
        "format_version": _FORMAT_VERSION,
        "model": model,
        "config": dataclasses.asdict(config),
        "environment": {"jax": jax.__version__, "device": jax.devices()[0].device_kind, "devices": jax.device_count()},
        "ceiling": {"tflops": ceiling.flops / 1e12, "gb_per_second": ceiling.bandwidth / 1e9},
        "results": rows,
    }
    write_atomically(path, json.dumps(content, indent=1).encode())


def write_plot(path: Path, model: str | None, rows: list[CaseResult]) -> None:
    title = f"{model or 'One layer'} on {jax.devices()[0].device_kind}"
    figure, axes = plots.canvas(8, 4.5, title=title, xlabel="tokens", ylabel="ms")
    lines: dict[str, list[tuple[int, float]]] = {}
    for row in (row for row in rows if row["status"] == "success"):
        lines.setdefault(label(row, rows), []).append((row["tokens"], row["latency_ms"]))
    drawn = {name: axes.loglog(*zip(*sorted(points), strict=True), marker="o")[0] for name, points in lines.items()}
    if drawn:
        counts = sorted({tokens for points in lines.values() for tokens, _ in points})
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.set_xticks([], minor=True)
        plots.add_legend(figure, drawn, loc="outside right upper", fontsize=8)
    plots.save(figure, path)
