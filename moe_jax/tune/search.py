"""Tuning a model: timing the grouped-matmul kernels on each shape that its experts run, and then the exchanges."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PyTree

from moe_jax.checkpoint.memory import device_memory, total_bytes
from moe_jax.checkpoint.skeleton import fill_randomly, pack_chosen, place, storages_of
from moe_jax.errors import MoEJaxError, check_choice, check_count
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import compiler_options
from moe_jax.kernels.grouped_matmul import (
    OPERATION,
    GroupedMatmul,
    GroupedProblem,
    find_tuned,
    problem_of,
    store_tuned,
    trial_for,
    tuning_key,
    workload_for,
)
from moe_jax.kernels.grouped_matmul.trial import random_matrix
from moe_jax.kernels.grouped_matmul.workload import ROUTINGS
from moe_jax.kernels.ranking import MARGIN
from moe_jax.kernels.table import kernel_class
from moe_jax.kernels.timing import seconds_for, time_kernels
from moe_jax.kernels.trust import departure
from moe_jax.moe import exchange_choice, lending_choice
from moe_jax.moe.exchange import RoutedTokens
from moe_jax.moe.exchange_choice import Load
from moe_jax.moe.layer import MoE, moe_layers, step_of
from moe_jax.moe.lending import pool_problem
from moe_jax.moe.lending_choice import BALANCED, Step
from moe_jax.moe.runtime import Runtime, plan_chunks, received_rows
from moe_jax.moe.weights import ShapesOnly
from moe_jax.progress import track
from moe_jax.quant.packed import Matrix, Storage, expand
from moe_jax.sharding import Dim, hosts

logger = logging.getLogger(__name__)


def pick_fastest(
    programs: Sequence[Callable[[], PyTree]],
    expected: jax.Array,
    timer: Callable[[Callable[[], PyTree]], float] = seconds_for,
    *,
    spans_hosts: bool = False,
) -> tuple[int, list[float]]:
    """Which program to use, and each one's time on the slowest host. One that is wrong on any host is never timed."""

    def measure(program: Callable[[], PyTree]) -> float:
        if fault := departure(program, expected, expected.dtype):
            logger.info("A candidate is left out (%s).", fault)
            return math.inf
        return timer(program)

    return _fastest([measure(program) for program in programs], spans_hosts)


def _fastest(own: list[float], spans_hosts: bool) -> tuple[int, list[float]]:
    """Of candidates whose times on this host are `own`. The first is the default."""
    seconds = np.max(hosts.gather(own) if spans_hosts else [own], 0)
    if not np.isfinite(seconds).any():
        raise MoEJaxError("No way of running the experts matched the reference, so none was chosen. Use kernels='xla'.")
    best = int(seconds.argmin())
    return best if seconds[best] < MARGIN * seconds[0] else 0, seconds.tolist()


class Tuned(NamedTuple):
    """The tuned kernel for a rank that receives `rows` rows. The times are None if it was tuned before."""

    rows: int
    choice: GroupedMatmul
    seconds: float | None
    default_seconds: float | None


class TimedExchange(NamedTuple):
    """The tuned exchange for `tokens` tokens on each rank. `seconds` is empty if it was tuned before."""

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
) -> tuple[list[Tuned], list[TimedExchange], list[TimedExchange]]:
    """The results for the kernels, for the exchanges, and for lending."""
    check_choice("routing", routing, ROUTINGS)
    for count in (counts := list(tokens)):
        check_count("A token count", count)
    work = {}
    for _, layer in moe_layers(model):
        kernels = Kernels(layer.runtime.kernels_choice, jax.local_devices()[0], _spans_hosts(layer))
        for problem in (problem for count in counts for problem in _problems(layer, count)):
            work[repr(tuning_key(problem, kernels, str(layer.layout)))] = problem, kernels, layer
    for problem, kernels, _ in work.values():
        _check_room(problem, kernels)
    results = []
    for problem, kernels, layer in track(list(work.values()), "Tuning", progress):
        if found := find_tuned(problem, kernels, str(layer.layout)):
            results.append(Tuned(problem.tokens, found, None, None))
            continue
        results.append(result := hosts.in_a_new_thread(functools.partial(_time_kernels, problem, kernels, routing)))
        store_tuned(problem, kernels, str(layer.layout), result.choice)
    exchanges = tune_exchanges(model, counts)
    lending = tune_lending(model, counts)
    if any(result.seconds for result in results) or any(result.seconds for result in exchanges + lending):
        jax.clear_caches()  # Earlier traces hold the earlier choices.
    return results, exchanges, lending


def _check_room(problem: GroupedProblem, kernels: Kernels) -> None:
    """Refuse a problem if one device cannot hold the experts that are timed, and two calls' inputs and results."""
    needed = total_bytes(jax.eval_shape(workload_for(problem, kernels).weights, 0))
    needed += 4 * problem.tokens * problem.inputs * jnp.dtype(problem.dtype).itemsize
    if needed > (memory := device_memory()):
        raise MoEJaxError(
            f"Tuning needs {needed / 1e9:,.1f} GB for one rank's experts and {problem.tokens:,} rows, and the device "
            f"has {memory / 1e9:,.1f} GB. Use fewer tokens."
        )


def _spans_hosts(layer: MoE) -> bool:
    """Whether the layer runs on several hosts. False if its devices are absent, and so it has no mesh."""
    return layer.layout.num_devices <= jax.device_count() and layer.runtime.partition.spans_hosts


def _local_gate(layer: MoE) -> Matrix:
    """The shapes of one rank's share of the first projection."""
    variable, partition = getattr(layer.experts, layer.config.projections[0]), layer.runtime.partition
    sizes = zip(variable.get_value().shape, variable.dims, strict=True)
    shape = tuple(size if dim == "stored" else size // partition.size(dim) for size, dim in sizes)
    return jax.eval_shape(lambda: random_matrix(0, shape, Storage.of(variable.get_value())))


def _problems(layer: MoE, tokens: int) -> list[GroupedProblem]:
    """The matmuls that a step of so many tokens on each rank may run: without lending, with it, or both."""
    runtime, step = lending_choice.with_known_machines(layer.runtime), step_of(layer, tokens)
    plain = _problem(layer, received_rows(tokens, runtime))
    is_open = lending_choice.is_a_candidate(runtime, step)
    if not is_open and not lending_choice.is_estimated_to_lend(runtime, step):
        return [plain]
    peers, chunks = (
        exchange_choice.count_peers(runtime.partition),
        lending_choice.plan_lending_chunks(runtime, step.load),
    )
    pooled = pool_problem(plain._replace(tokens=chunks.tokens * runtime.partition.size("senders") // peers), peers)
    if not plain.packed and plain.storage.bits > step.bits:  # A pool holds such weights in the compute type.
        pooled = pooled._replace(storage=Storage(plain.dtype))
    return [plain, pooled] if is_open else [pooled]


def _problem(layer: MoE, rows: int) -> GroupedProblem:
    runtime, gate = layer.runtime, _local_gate(layer)
    dtype = runtime.param_dtype if runtime.dtype is None else runtime.dtype
    slots, config = len(gate) * runtime.layout.ep, layer.config
    others = layer.experts.up.get_value(), layer.experts.down.get_value()
    sizes = rows, config.top_k, slots
    return problem_of(gate, *sizes, dtype, runtime.activations, config.expert_bias, config.activation, others)


def _candidates(problem: GroupedProblem, kernels: Kernels) -> list[GroupedMatmul]:
    """The kernels to time: the default, then each setting of every rival backend."""
    trial = trial_for(problem)
    choices = [kernels.pick(trial, problem.dtype, problem)]
    for name in kernels.rivals(trial, problem.dtype, problem):
        choices += kernel_class(OPERATION, name).candidates(problem, kernels.target)
    return list(dict.fromkeys(choices))


def _time_kernels(problem: GroupedProblem, kernels: Kernels, routing: str) -> Tuned:
    choices = _candidates(problem, kernels)
    timed = time_kernels(workload_for(problem, kernels, routing), choices)
    for fault in filter(None, (timing.fault for timing in timed)):
        logger.info("A candidate is left out (%s).", fault)
    best, seconds = _fastest([timing.seconds for timing in timed], kernels.spans_hosts)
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
            slots = layer.experts.up.get_value().shape[0]
            load = Load.of(config, plan_chunks(count, runtime).tokens, slots, dtype, runtime.activations)
            work[repr(exchange_choice.tuning_key(runtime, load))] = runtime, load, dtype
    results = []
    for runtime, load, dtype in work.values():
        if found := exchange_choice.find_tuned(runtime, load):
            results.append(TimedExchange(load.tokens, found, {}))
            continue
        results.append(result := hosts.in_a_new_thread(functools.partial(_time_exchanges, runtime, load, dtype)))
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


def tune_lending(model: nnx.Module, tokens: Sequence[int]) -> list[TimedExchange]:
    """Time whole layers with and without lending, and store which is faster, for the steps in which `auto` may lend."""
    work = {}
    for _, layer in moe_layers(model):
        for step in (step_of(layer, count) for count in tokens):
            if layer.layout.num_devices <= jax.device_count() and lending_choice.is_a_candidate(layer.runtime, step):
                work[repr(lending_choice.tuning_key(layer.runtime, step))] = layer, step
    results = []
    for layer, step in work.values():
        runtime = layer.runtime
        load = step.load._replace(tokens=plan_chunks(step.load.tokens, runtime).tokens)
        plain = exchange_choice.find_tuned(runtime, load) or exchange_choice.cheapest(runtime, load)
        if (lends := lending_choice.find_tuned(runtime, step)) is not None:
            results.append(TimedExchange(step.load.tokens, BALANCED if lends else plain, {}))
            continue
        names = [BALANCED, plain] if lending_choice.is_estimated_to_lend(runtime, step) else [plain, BALANCED]
        results.append(result := hosts.in_a_new_thread(functools.partial(_time_layers, layer, step, names)))
        lending_choice.store_tuned(runtime, step, result.choice == BALANCED)
    return results


def _time_layers(like: MoE, step: Step, names: list[str]) -> TimedExchange:
    """Time a layer of random weights with each of these exchanges, under typically skewed routing."""
    config, partition, tokens = like.config, like.runtime.partition, step.load.tokens
    layers = [
        MoE(config, rngs=ShapesOnly(), runtime=dataclasses.replace(like.runtime, exchange=name)) for name in names
    ]
    for layer in layers:
        pack_chosen(layer, layer.runtime, storages_of(like))
    fill_randomly(place(layers[0]))
    nnx.update(layers[1], nnx.state(layers[0]))
    rates = -np.log1p(-_typical_chances(config.num_experts, config.top_k, like.layout.ep))

    def draw() -> tuple[Array, Array]:
        x_key, ids_key = jax.random.split(jax.random.key(0))
        rows, dtype = tokens * partition.size("tokens"), like.runtime.dtype or like.runtime.param_dtype
        times = jax.random.exponential(ids_key, (rows, config.num_experts)) / rates  # The first to arrive are chosen.
        return jax.random.normal(x_key, (rows, config.hidden_size), dtype), jax.lax.top_k(-times, config.top_k)[1]

    def run(layer: MoE, x: Array, ids: Array) -> Array:
        return layer(x, routed_experts=ids).reshape(-1, tokens, config.hidden_size)[:, 0]  # A token of each rank.

    def compiled(fn: Callable[..., Any], *dims: Dim) -> Callable[..., Any]:
        fn, options = partition.automatic(fn, partition.spec(*dims)), compiler_options(partition.device)
        return jax.jit(fn, out_shardings=partition.sharding(*dims), compiler_options=options)

    inputs = compiled(draw, "tokens")()
    programs = [functools.partial(compiled(run), layer, *inputs) for layer in layers]
    expected = programs[1 - names.index(BALANCED)]()
    timer = functools.partial(seconds_for, run=5)
    best, seconds = pick_fastest(programs, expected, timer, spans_hosts=partition.spans_hosts)
    return TimedExchange(tokens, names[best], dict(zip(names, seconds, strict=True)))


def _typical_chances(experts: int, top_k: int, ep: int) -> np.ndarray:
    """Each expert's chance of being chosen. It is the median, by imbalance, of many draws with `TYPICAL_SKEW`."""
    mean, weight = min(top_k / experts, 0.99), 1 / lending_choice.TYPICAL_SKEW - 1
    draws = np.random.default_rng(0).beta(mean * weight, (1 - mean) * weight, (101, experts)).clip(1e-6, 1 - 1e-6)
    loads = np.stack([part.sum(1) for part in np.array_split(draws, ep, 1)], 1)
    return draws[np.argsort(loads.max(1) / loads.mean(1))[len(draws) // 2]]
