"""Trying each candidate for each of a model's problems."""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.balance.moving import moe_layers
from moe_jax.errors import MoEJaxError, check_choice, check_count
from moe_jax.kernels import tuned
from moe_jax.kernels.backend import Backend, Kernels
from moe_jax.kernels.dense import compiler_options
from moe_jax.kernels.grouped_matmul import (
    Choice,
    Mode,
    Problem,
    Projection,
    backend_for,
    gated_mlp,
    problem_of,
    trial_for,
    tuning_key,
)
from moe_jax.kernels.grouped_matmul.choice import candidates, default_choice, mosaic_obstacle
from moe_jax.kernels.trust import departure
from moe_jax.moe.chunking import received_rows
from moe_jax.moe.layer import MoE
from moe_jax.progress import track
from moe_jax.quant.packed import Packed, random_packed
from moe_jax.sharding import hosts
from moe_jax.tune.routing import KINDS, dummy_ids
from moe_jax.tune.timing import seconds_for

logger = logging.getLogger(__name__)

_MARGIN = 0.97  # A candidate has to beat the default by more than noise would.


class Tuned(NamedTuple):
    """The choice for a rank that receives `rows` rows. The times are None if it was already in the table."""

    rows: int
    choice: Choice
    seconds: float | None
    default_seconds: float | None


def autotune(
    model: nnx.Module, tokens: Iterable[int], *, routing: str = "random", progress: bool = False
) -> list[Tuned]:
    """Tune a model's or a layer's experts for these numbers of tokens on each rank, and keep the results on disk.

    Call it before compiling, and on every host. Only the weights' shapes are used, and only one device.
    """
    check_choice("routing", routing, KINDS)
    for count in (counts := list(tokens)):
        check_count("A token count", count)
    work = {}
    for _, layer in moe_layers(model):
        kernels = Kernels(layer.runtime.kernels_choice, jax.local_devices()[0])
        for problem in (_problem(layer, count) for count in counts):
            key = tuning_key(problem, kernels, str(layer.layout))
            work[repr(key)] = key, problem, kernels, layer
    results = []
    for key, problem, kernels, layer in track(list(work.values()), "Tuning", progress):
        if found := tuned.find(key):
            results.append(Tuned(problem.tokens, Choice(**found), None, None))
            continue
        with ThreadPoolExecutor(1) as worker:  # A new thread is outside the caller's mesh.
            results.append(result := worker.submit(_search, problem, kernels, layer, routing).result())
        tuned.store(key, result.choice._asdict())
    if any(result.seconds for result in results):
        jax.clear_caches()  # Earlier traces hold the earlier choices.
    return results


def _local_shape(layer: MoE, name: str) -> tuple[int, ...]:
    variable, partition = getattr(layer.experts, name), layer.runtime.partition
    sizes = zip(variable.get_value().shape, variable.dims, strict=True)
    return tuple(size if dim == "stored" else size // partition.size(dim) for size, dim in sizes)


def _draw(layer: MoE, name: str) -> Any:
    like, shape, key = getattr(layer.experts, name).get_value(), _local_shape(layer, name), jax.random.key(len(name))
    if isinstance(like, Packed):
        return random_packed(key, shape, like.format, like.block)
    return jax.random.uniform(key, shape, like.dtype, -(shape[-1] ** -0.5), shape[-1] ** -0.5)


def _problem(layer: MoE, tokens: int) -> Problem:
    runtime, gate = layer.runtime, jax.eval_shape(lambda: _draw(layer, "gate"))
    dtype = runtime.param_dtype if runtime.dtype is None else runtime.dtype
    return problem_of(gate, received_rows(tokens, runtime), layer.config.top_k, len(gate) * runtime.layout.ep, dtype)


def _search(problem: Problem, kernels: Kernels, layer: MoE, routing: str) -> Tuned:
    backends: list[Backend] = [backend_for(problem, kernels)]
    if (
        kernels.choice == "auto"
        and not mosaic_obstacle(problem)
        and not kernels.fault("mosaic", trial_for(problem), problem.dtype)
    ):
        backends.append("mosaic")
    choices = [choice for backend in backends for choice in candidates(problem, backend, kernels)]

    # Every row that is used has as many local choices as it can, so fewer are used, to give the rank its usual load.
    ids = dummy_ids(problem.tokens, problem.top_k, problem.slots, range(problem.held), routing)
    used = math.ceil(problem.rows_per_slot * problem.held / min(problem.top_k, problem.held))
    ids = np.where((ids < problem.held) & (np.arange(len(ids)) < used)[:, None], ids, -1)
    x = jax.random.normal(jax.random.key(0), (problem.tokens, problem.inputs), problem.dtype)
    mlp = [Projection(jax.jit(functools.partial(_draw, layer, name))()) for name in ("gate", "up", "down")]
    args = x, jnp.asarray(ids), jnp.ones(ids.shape, jnp.float32), mlp

    def program(choice: Choice) -> Callable[[], Any]:
        mode = Mode(choice, kernels.on_cpu, True, layer.config.activation)
        return functools.partial(
            jax.jit(functools.partial(gated_mlp, mode), compiler_options=compiler_options(kernels.device)), *args
        )

    expected = program(default_choice(problem, "xla", kernels))()
    best, seconds = pick_fastest([program(choice) for choice in choices], expected)
    return Tuned(problem.tokens, choices[best], seconds[best], seconds[0])


def pick_fastest(
    programs: Sequence[Callable[[], Any]], expected: Any, timer: Callable[[Callable[[], Any]], float] = seconds_for
) -> tuple[int, list[float]]:
    """Which program to use, and each one's time on the slowest host. One that is wrong on any host is never timed."""

    def measure(program: Callable[[], Any]) -> float:
        if fault := departure(program, expected, expected.dtype):
            logger.info("A candidate is left out (%s).", fault)
            return math.inf
        return timer(program)

    seconds = np.max(hosts.gather([measure(program) for program in programs]), 0)
    if not np.isfinite(seconds).any():
        raise MoEJaxError("No way of running the experts matched the reference, so none was chosen. Use kernels='xla'.")
    best = int(seconds.argmin())
    return best if seconds[best] < _MARGIN * seconds[0] else 0, seconds.tolist()
