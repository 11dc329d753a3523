"""How a grouped matmul is run: the choice for a problem when none is tuned, and the ones worth timing."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from moe_jax.kernels.backend import PROGRAMS_TO_FILL_A_GPU, Backend, Kernels, cpu_multiplies_bfloat16


class Problem(NamedTuple):
    """One rank's matmuls. It holds `held` of the `slots`, and receives `tokens` rows of `top_k` choices each."""

    tokens: int
    top_k: int
    held: int
    slots: int
    inputs: int
    outputs: int
    dtype: str
    storage: str  # A float type, or a packed format with its block.

    @property
    def rows_per_slot(self) -> float:
        return self.tokens * self.top_k / self.slots

    @property
    def packed(self) -> bool:
        return "float" not in self.storage


class Choice(NamedTuple):
    """Attributes:
    rows: The height of a tile. A short one reads an expert's weights once more; a tall one multiplies padding.
    outputs: The outputs that one GPU program makes.
    inputs: The inputs that it takes in each step of its pipeline, which has `stages`.
    split: The most programs that share one output's inputs, to keep a GPU full when tiles are few.
    run: The most tiles of one expert that `xla` multiplies at once. 0 fuses all tiles, which must have one row.
    widen: Whether `xla` converts an expert's weights to float32 first, which is faster on some CPUs.
    """

    backend: Backend
    rows: int
    outputs: int = 64
    inputs: int = 64
    stages: int = 3
    split: int = 1
    run: int = 1
    widen: bool = False


def mosaic_obstacle(problem: Problem) -> str | None:
    if problem.storage != problem.dtype or problem.dtype == "float32":
        return (
            f"its matmul takes unpacked 16-bit weights of the compute type, not {problem.storage} with {problem.dtype}"
        )
    if problem.inputs % 64 or problem.outputs % 64:
        return f"its matmul needs sizes that are multiples of 64, not {problem.outputs} x {problem.inputs} on a rank"
    return None


def default_choice(problem: Problem, backend: Backend, kernels: Kernels) -> Choice:
    wanted = 2 ** math.ceil(math.log2(max(1, min(problem.tokens, 2 * problem.rows_per_slot))))
    if backend == "xla" and not kernels.on_cpu:
        return Choice(backend, min(wanted, 512))
    if backend == "xla":
        if problem.tokens == 1 and problem.held == problem.slots and not problem.packed:  # Every tile is occupied.
            return Choice(backend, 1, run=0)
        widen = wanted > 1 and not (problem.dtype == "bfloat16" and cpu_multiplies_bfloat16())
        return Choice(backend, min(wanted, 32), run=8 if problem.rows_per_slot > 32 else 1, widen=widen)
    # Only Hopper's tensor cores read shared memory. Elsewhere both operands take registers, so blocks are smaller.
    tallest = 32 if problem.dtype == "float32" else 64 if problem.packed and not kernels.on_hopper else 128
    choice = with_rows(problem, backend, max(16, min(wanted, tallest)))
    return choice if kernels.on_hopper else choice._replace(inputs=min(choice.inputs, 64))


def with_rows(problem: Problem, backend: Backend, rows: int) -> Choice:
    """Blocks whose accumulators stay in registers."""
    if backend == "mosaic":
        return Choice(backend, max(rows, 64), 128, 64, 4)
    if problem.dtype == "float32":  # Exact float32 gets no tensor cores, so the operands take registers too.
        return Choice(backend, rows, 32, 16)
    if problem.packed:
        outputs, inputs = 128 if rows > 64 else 64, 64
    else:
        outputs, inputs = (64, 128 if jnp.dtype(problem.storage).itemsize == 2 else 64) if rows < 64 else (128, 64)
    pairs = problem.rows_per_slot * problem.held
    programs = max(1, min(pairs, problem.held), pairs / rows) * -(-min(problem.inputs, problem.outputs) // outputs)
    split = 2 ** int(math.log2(max(1, min(8, PROGRAMS_TO_FILL_A_GPU / programs))))
    return Choice(backend, rows, outputs, inputs, 3, split)


def candidates(problem: Problem, backend: Backend, kernels: Kernels) -> list[Choice]:
    """The default first, then its neighbours."""
    base = default_choice(problem, backend, kernels)
    heights = [
        rows for rows in (base.rows // 2, base.rows * 2, base.rows * 4) if 1 <= rows < 2 * max(32, problem.tokens)
    ]
    if backend == "xla":
        looped = base._replace(run=max(1, base.run))
        near = [looped._replace(rows=rows) for rows in heights if rows < 2 * problem.tokens]
        return list(dict.fromkeys([base, base._replace(run=1), *near]))
    near = [with_rows(problem, backend, rows) for rows in heights if 16 <= rows <= 128]
    near += [base._replace(stages=base.stages + step) for step in (-1, 1)]
    if backend != "mosaic":
        near += [base._replace(inputs=192 - base.inputs), base._replace(outputs=192 - base.outputs)] * (
            base.inputs > 16
        )
        near += [base._replace(split=split) for split in (1, 2 * base.split) if base.rows == 16]
    return list(dict.fromkeys([base, *near]))
