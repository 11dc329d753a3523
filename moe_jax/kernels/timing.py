"""Timing an operation's kernels beside each other, at a model's real widths, once their results are checked."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from moe_jax.kernels import trust
from moe_jax.kernels.dense import compiler_options
from moe_jax.kernels.table import REFERENCE, Kernel, kernel_class

# Steps are put in classes by their tokens. For each class: the most tokens in it, and those with which it is timed.
_CLASSES = (16, 8), (128, 64), (1024, 512), (math.inf, 4096)
CLASS_SIZES = tuple(timed for _, timed in _CLASSES)
BEYOND_THE_CACHE = 2**28  # Bytes: twice the largest L2 cache, a B200's.
MOST_TIMED_HEADS = 2**17  # Tokens times heads. Attention with more is timed with fewer tokens, to bound its memory.
_MOST_CALLS, _MOST_COPIES = 8, 64
_SPARE_SCRATCH = 2**29  # Bytes. Memory is planned for the first kernel, so others may need only this many more.
_COMPARED = 2**20  # Of a result with more elements, every seventh row is compared, which is some of every tile.


def size_class(tokens: int) -> int:
    """The tokens with which a step of this size is timed."""
    return next(timed for most, timed in _CLASSES if tokens <= most)


class Workload(NamedTuple):
    """An operation at its real widths, on a class of steps: `run(kernel, weights(seed), inputs(seed))`.

    Attributes:
        case: What sets it apart from the operation's other workloads, besides `tokens` and `dtype`.
        problem: What its kernels' settings are picked by.
        weights: Draws what a model would read from memory: weights or cached pages.
        precision: The type whose tolerance its results have, if that is not `dtype`.
    """

    operation: str
    case: str
    tokens: int
    dtype: DTypeLike
    problem: Any
    run: Callable[[Any, Any, Any], Any]
    inputs: Callable[[Array], Any]
    weights: Callable[[Array], Any] = lambda seed: ()
    precision: DTypeLike | None = None

    @property
    def name(self) -> str:
        """Such as `linear/int4-in-1x32-4096x2048/bfloat16/8`."""
        return f"{self.operation}/{self.case}/{np.dtype(self.dtype).name}/{self.tokens}"


def normal(seed: Array | int, dtype: DTypeLike, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def small_numbers(seed: Array | int, dtype: DTypeLike, *shape: int) -> Array:
    """FP8 holds these exactly, so no two kernels can round one differently."""
    return (jax.random.randint(jax.random.key(seed), shape, -7, 8) / 4).astype(dtype)


class Timing(NamedTuple):
    """A kernel's seconds for one call, or why it is left out."""

    seconds: float = math.inf
    fault: str | None = None


def timings(call: Callable[[], PyTree], repeats: int = 5, *, run: int | None = None) -> list[float]:
    """A call's seconds in each repeat, after a warm-up. On a GPU, calls are queued in runs, so that no wait is counted.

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
    return [timed(run) for _ in range(repeats)]


def seconds_for(call: Callable[[], PyTree], repeats: int = 5, *, run: int | None = None) -> float:
    """The median of `timings`."""
    return statistics.median(timings(call, repeats, run=run))


def time_kernels(workload: Workload, kernels: Sequence[Kernel]) -> list[Timing]:
    """Check each kernel against the reference on this host, and time it. Call it outside any trace.

    Python takes as long to launch a program as a small kernel takes to run, so one program makes many calls. They take
    turns at copies of the weights, which so come from memory and not from the L2 cache.
    """
    device = kernels[0].target.device
    reference = kernel_class(workload.operation, REFERENCE).default(workload.problem, kernels[0].target)
    with jax.default_device(device), ThreadPoolExecutor() as pool:
        weights, inputs = _draw(workload, reference)
        programs: dict[Kernel, Future[jax.stages.Compiled]] = {
            kernel: pool.submit(_compile, workload, kernel, weights, inputs) for kernel in {reference, *kernels}
        }
        expected = jax.device_get(_some_rows(programs[reference].result()(weights, inputs)[0]))
        pool.shutdown()  # Compiling can run kernels too, so it ends before any timing starts.
        results, scratch = [], math.inf
        for kernel in kernels:
            if error := programs[kernel].exception():
                results.append(Timing(fault=trust.summary(error)))
                continue
            program = programs[kernel].result()
            needed = getattr(program.memory_analysis(), "temp_size_in_bytes", 0)
            scratch = needed + _SPARE_SCRATCH if scratch == math.inf else scratch
            if needed > scratch:
                results.append(Timing(fault=f"it needs {needed / 1e9:.1f} GB of temporaries"))
            else:
                calls = functools.partial(program, weights, inputs)
                results.append(_check_and_time(workload, kernel, calls, len(inputs), expected))
    return results


def _draw(workload: Workload, reference: Kernel) -> tuple[list[Any], list[Any]]:
    """The copies of the weights, and each call's inputs. Inputs and results take no more memory than the weights."""

    def size(tree: PyTree) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    weights, inputs = jax.eval_shape(workload.weights, 0), jax.eval_shape(workload.inputs, 0)
    results = jax.eval_shape(functools.partial(workload.run, reference), weights, inputs)
    affordable = max(2, BEYOND_THE_CACHE // size((inputs, results)))
    copies = min(math.ceil(BEYOND_THE_CACHE / size(weights)), _MOST_COPIES, affordable) if size(weights) else 1
    calls = max(copies, min(affordable, _MOST_CALLS))
    return list(map(jax.jit(workload.weights), range(copies))), list(map(jax.jit(workload.inputs), range(calls)))


def _compile(workload: Workload, kernel: Kernel, weights: list[Any], inputs: list[Any]) -> jax.stages.Compiled:
    call, device = jax.jit(functools.partial(workload.run, kernel)), kernel.target.device

    def calls(weights: list[Any], inputs: list[Any]) -> list[Any]:
        return [call(weights[i % len(weights)], own) for i, own in enumerate(inputs)]

    with jax.default_device(device):
        return jax.jit(calls, compiler_options=compiler_options(device)).lower(weights, inputs).compile()


def _some_rows(results: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[::7] if x.size > _COMPARED else x, results)


def _check_and_time(
    workload: Workload, kernel: Kernel, calls: Callable[[], list[Any]], count: int, expected: Any
) -> Timing:
    def check() -> str | None:
        return trust.departure(lambda: _some_rows(calls()[0]), expected, np.dtype(workload.precision or workload.dtype))

    # Each GPU has its own record, so that the processes of one machine need not take turns.
    if fault := trust.guarded(f"{workload.name}-on-{kernel.target.device.id}", kernel, lambda: check, keep_pass=False):
        return Timing(fault=fault)
    # Other work, such as loading the weights, can only add to a time.
    return Timing(min(timings(calls)) / count)
