"""Timing the candidate grouped-matmul kernels on each shape that a model's experts run."""

import functools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.checkpoint.memory import device_memory
from moe_jax.errors import MoEJaxError, check_at_most, check_choice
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
from moe_jax.moe.layer import MoE, moe_layers
from moe_jax.moe.runtime import received_rows
from moe_jax.progress import track
from moe_jax.quant.activations import quantize_rows
from moe_jax.quant.packed import Packed, random_packed
from moe_jax.tune.exchanges import TimedExchange, tune_exchanges
from moe_jax.tune.timing import KINDS, dummy_ids, pick_fastest

MAX_TOKENS = 2**20


class Tuned(NamedTuple):
    """The tuned kernel for a rank that receives `rows` rows. The times are None if it was tuned before."""

    rows: int
    choice: GroupedMatmul
    seconds: float | None
    default_seconds: float | None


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
        check_at_most("A token count", count, MAX_TOKENS)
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
            results.append(result := worker.submit(_search, problem, kernels, layer, routing).result())
        store_tuned(problem, kernels, str(layer.layout), result.choice)
    exchanges = tune_exchanges(model, counts)
    if any(result.seconds for result in results) or any(result.seconds for result in exchanges):
        jax.clear_caches()  # Earlier traces hold the earlier choices.
    return results, exchanges


def _check_room(problem: GroupedProblem, layer: MoE) -> None:
    """Refuse a problem if one device cannot hold a rank's experts, and an input and an output row for each token."""
    weights = jax.eval_shape(lambda: [_draw(layer, name) for name in ("gate", "up", "down")])
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(weights))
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


def _draw(layer: MoE, name: str) -> Any:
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


def _search(problem: GroupedProblem, kernels: Kernels, layer: MoE, routing: str) -> Tuned:
    # Dummy rows choose as many local experts as they can, so only some rows are routed, to give the usual load.
    ids = dummy_ids(problem.tokens, problem.top_k, problem.slots, range(problem.held), routing)
    used = math.ceil(problem.rows_per_slot * problem.held / min(problem.top_k, problem.held))
    ids = np.where((ids < problem.held) & (np.arange(len(ids)) < used)[:, None], ids, -1)
    x = jax.random.normal(jax.random.key(0), (problem.tokens, problem.inputs), problem.dtype)
    mlp = [Projection(jax.jit(functools.partial(_draw, layer, name))()) for name in ("gate", "up", "down")]
    args = quantize_rows(x) if problem.fp8_activations else x, jnp.asarray(ids), jnp.ones(ids.shape, jnp.float32), mlp

    def program(kernel: GroupedMatmul) -> Callable[[], Any]:
        run = functools.partial(expert_mlp, ExpertKernels(kernel, problem, kernels))
        return functools.partial(jax.jit(run, compiler_options=compiler_options(kernels.device)), *args)

    choices = _candidates(problem, kernels)
    expected = program(kernel_class(OPERATION, REFERENCE).default(problem, kernels.target))()
    programs = [program(choice) for choice in choices]
    best, seconds = pick_fastest(programs, expected, spans_hosts=kernels.spans_hosts, fp8=problem.fp8_activations)
    return Tuned(problem.tokens, choices[best], seconds[best], seconds[0])
