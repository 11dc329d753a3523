"""Tuning a model: timing the grouped-matmul kernels on each shape that its experts run, and then the exchanges."""

import functools
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PyTree

from moe_jax.checkpoint.memory import device_memory, total_bytes
from moe_jax.errors import MoEJaxError, check_choice, check_count
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import compiler_options
from moe_jax.kernels.grouped_matmul import (
    OPERATION,
    ExpertKernels,
    GroupedMatmul,
    GroupedProblem,
    Projection,
    expert_mlp,
    find_tuned,
    problem_of,
    store_tuned,
    trial_for,
    tuning_key,
)
from moe_jax.kernels.table import REFERENCE, kernel_class
from moe_jax.kernels.trust import departure
from moe_jax.moe import exchange_choice
from moe_jax.moe.exchange import RoutedTokens
from moe_jax.moe.exchange_choice import Load
from moe_jax.moe.layer import MoE, moe_layers
from moe_jax.moe.runtime import Runtime, plan_chunks, received_rows
from moe_jax.progress import track
from moe_jax.quant.packed import Matrix, Packed, expand, random_packed
from moe_jax.quant.quantize import quantize_rows
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

KINDS = ("random", "balanced")  # Of routing.
_MARGIN = 0.97  # A candidate has to beat the default by more than noise would.


def seconds_for(call: Callable[[], PyTree], repeats: int = 5, *, run: int | None = None) -> float:
    """A call's median seconds, after a warm-up. On a GPU, calls are queued in runs, so that no wait is counted.

    A run's length follows the clock unless it is given, as it must be where hosts have to make the same calls.
    """

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / count

    timed(1)
    run = 1 if jax.default_backend() == "cpu" else run or max(1, min(50, int(0.01 / timed(1))))
    return statistics.median(timed(run) for _ in range(repeats))


def pick_fastest(
    programs: Sequence[Callable[[], PyTree]],
    expected: jax.Array,
    timer: Callable[[Callable[[], PyTree]], float] = seconds_for,
    *,
    spans_hosts: bool = False,
    fp8: bool = False,
) -> tuple[int, list[float]]:
    """Which program to use, and each one's time on the slowest host. One that is wrong on any host is never timed.

    With `fp8`, the programs round values to FP8 on their way, and so may differ by more.
    """

    def measure(program: Callable[[], PyTree]) -> float:
        if fault := departure(program, expected, np.dtype("float8_e4m3fn") if fp8 else expected.dtype):
            logger.info("A candidate is left out (%s).", fault)
            return math.inf
        return timer(program)

    own = [measure(program) for program in programs]
    seconds = np.max(hosts.gather(own) if spans_hosts else [own], 0)
    if not np.isfinite(seconds).any():
        raise MoEJaxError("No way of running the experts matched the reference, so none was chosen. Use kernels='xla'.")
    best = int(seconds.argmin())
    return best if seconds[best] < _MARGIN * seconds[0] else 0, seconds.tolist()


def dummy_ids(tokens: int, top_k: int, slots: int, local: range, kind: str = "random") -> np.ndarray:
    """Slot ids that a rank might receive: `top_k` distinct ones in each row, as many as possible of them `local`."""
    rng, inside = np.random.default_rng(0), min(top_k, len(local))

    def pick(options: np.ndarray, count: int) -> np.ndarray:
        if kind == "random":
            return options[rng.random((tokens, len(options))).argsort(1)[:, :count]]
        return options[np.arange(tokens * count).reshape(tokens, count) % max(1, len(options))]

    others = np.setdiff1d(np.arange(slots), local)
    return np.concatenate([pick(np.array(local), inside), pick(others, top_k - inside)], 1).astype(np.int32)


class Tuned(NamedTuple):
    """The tuned kernel for a rank that receives `rows` rows. The times are None if it was tuned before."""

    rows: int
    choice: GroupedMatmul
    seconds: float | None
    default_seconds: float | None


class TimedExchange(NamedTuple):
    """The tuned exchange for chunks of `tokens` tokens on each rank. `seconds` is empty if it was tuned before."""

    tokens: int
    choice: str
    seconds: dict[str, float]


def autotune(
    model: nnx.Module, tokens: Iterable[int], *, routing: str = "random", progress: bool = False
) -> list[Tuned]:
    """Tune a model's or a layer's experts for these numbers of tokens on each rank, and keep the results on disk.

    Call it before compiling, on every host that the model spans. It uses only the weights' shapes, and one device.
    If the layout's devices are present, the exchanges are timed on them too, for `exchange="auto"`.
    """
    return tune_model(model, tokens, routing, progress)[0]


def tune_model(
    model: nnx.Module, tokens: Iterable[int], routing: str, progress: bool
) -> tuple[list[Tuned], list[TimedExchange]]:
    check_choice("routing", routing, KINDS)
    for count in (counts := list(tokens)):
        check_count("A token count", count)
    work = {}
    for _, layer in moe_layers(model):
        kernels = Kernels(layer.runtime.kernels_choice, jax.local_devices()[0], _spans_hosts(layer))
        for problem in (_problem(layer, count) for count in counts):
            work[repr(tuning_key(problem, kernels, str(layer.layout)))] = problem, kernels, layer
    for problem, _, layer in work.values():
        _check_room(problem, layer)
    results = []
    for problem, kernels, layer in track(list(work.values()), "Tuning", progress):
        if found := find_tuned(problem, kernels, str(layer.layout)):
            results.append(Tuned(problem.tokens, found, None, None))
            continue
        with ThreadPoolExecutor(1) as worker:  # A new thread is outside the caller's mesh.
            results.append(result := worker.submit(_time_kernels, problem, kernels, layer, routing).result())
        store_tuned(problem, kernels, str(layer.layout), result.choice)
    exchanges = tune_exchanges(model, counts)
    if any(result.seconds for result in results) or any(result.seconds for result in exchanges):
        jax.clear_caches()  # Earlier traces hold the earlier choices.
    return results, exchanges


def _check_room(problem: GroupedProblem, layer: MoE) -> None:
    """Refuse a problem if one device cannot hold a rank's experts, and an input and an output row for each token."""
    needed = total_bytes(jax.eval_shape(lambda: [_draw(layer, name) for name in ("gate", "up", "down")]))
    needed += 2 * problem.tokens * problem.inputs * jnp.dtype(problem.dtype).itemsize
    if needed > (memory := device_memory()):
        raise MoEJaxError(
            f"Tuning needs {needed / 1e9:,.1f} GB for one rank's experts and {problem.tokens:,} rows, and the device "
            f"has {memory / 1e9:,.1f} GB. Use a layout with more ranks, or fewer tokens."
        )


def _spans_hosts(layer: MoE) -> bool:
    """Whether the layer runs on several hosts. False if its devices are absent, and so it has no mesh."""
    return layer.layout.num_devices <= jax.device_count() and layer.runtime.partition.spans_hosts


def _local_shape(layer: MoE, name: str) -> tuple[int, ...]:
    variable, partition = getattr(layer.experts, name), layer.runtime.partition
    sizes = zip(variable.get_value().shape, variable.dims, strict=True)
    return tuple(size if dim == "stored" else size // partition.size(dim) for size, dim in sizes)


def _draw(layer: MoE, name: str) -> Matrix:
    like, shape, key = getattr(layer.experts, name).get_value(), _local_shape(layer, name), jax.random.key(len(name))
    if isinstance(like, Packed):
        return random_packed(key, shape, like.format, like.block)
    return jax.random.uniform(key, shape, like.dtype, -(shape[-1] ** -0.5), shape[-1] ** -0.5)


def _problem(layer: MoE, tokens: int) -> GroupedProblem:
    runtime, gate = layer.runtime, jax.eval_shape(lambda: _draw(layer, "gate"))
    dtype = runtime.param_dtype if runtime.dtype is None else runtime.dtype
    rows, slots, config = received_rows(tokens, runtime), len(gate) * runtime.layout.ep, layer.config
    return problem_of(
        gate, rows, config.top_k, slots, dtype, runtime.activations, config.expert_bias, config.activation
    )


def _candidates(problem: GroupedProblem, kernels: Kernels) -> list[GroupedMatmul]:
    """The kernels to time: the default, then each setting of every rival backend."""
    trial = trial_for(problem)
    choices = [kernels.pick(trial, problem.dtype, problem)]
    for name in kernels.rivals(trial, problem.dtype, problem):
        choices += kernel_class(OPERATION, name).candidates(problem, kernels.target)
    return list(dict.fromkeys(choices))


def _time_kernels(problem: GroupedProblem, kernels: Kernels, layer: MoE, routing: str) -> Tuned:
    # Dummy rows choose as many local experts as they can, so only some rows are routed, to give the usual load.
    ids = dummy_ids(problem.tokens, problem.top_k, problem.slots, range(problem.held), routing)
    used = math.ceil(problem.rows_per_slot * problem.held / min(problem.top_k, problem.held))
    ids = np.where((ids < problem.held) & (np.arange(len(ids)) < used)[:, None], ids, -1)
    x = jax.random.normal(jax.random.key(0), (problem.tokens, problem.inputs), problem.dtype)
    mlp = [Projection(jax.jit(functools.partial(_draw, layer, name))()) for name in ("gate", "up", "down")]
    args = quantize_rows(x) if problem.fp8_activations else x, jnp.asarray(ids), jnp.ones(ids.shape, jnp.float32), mlp

    def program(kernel: GroupedMatmul) -> Callable[[], Array]:
        run = functools.partial(expert_mlp, ExpertKernels(kernel, problem, kernels))
        return functools.partial(jax.jit(run, compiler_options=compiler_options(kernels.device)), *args)

    choices = _candidates(problem, kernels)
    expected = program(kernel_class(OPERATION, REFERENCE).default(problem, kernels.target))()
    programs = [program(choice) for choice in choices]
    best, seconds = pick_fastest(programs, expected, spans_hosts=kernels.spans_hosts, fp8=problem.fp8_activations)
    return Tuned(problem.tokens, choices[best], seconds[best], seconds[0])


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
            results.append(result := worker.submit(_time_exchanges, runtime, load, dtype).result())
        exchange_choice.store_tuned(runtime, load, result.choice)
    return results


def _time_exchanges(runtime: Runtime, load: Load, dtype: jnp.dtype) -> TimedExchange:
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

    def on_ranks(fn: Callable[..., Any], in_specs: PyTree, out_specs: PyTree) -> Callable[..., Any]:
        run = partition.automatic(lambda *args: partition.per_rank(fn, in_specs, out_specs)(*args), out_specs)
        return jax.jit(run, compiler_options=compiler_options(partition.device))

    tokens, default = on_ranks(draw, (), spec)(), exchange_choice.cheapest(runtime, load)
    names = sorted(exchange_choice.candidates(runtime), key=lambda name: name != default)
    expected = jnp.array([-1, 1], dtype)
    timer = functools.partial(seconds_for, run=20)
    best, seconds = pick_fastest(list(map(program, names)), expected, timer, spans_hosts=partition.spans_hosts)
    return TimedExchange(load.tokens, names[best], dict(zip(names, seconds, strict=True)))
