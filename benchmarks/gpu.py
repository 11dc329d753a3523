"""Check and time the kernels on one GPU, beside peers. It needs no network and no weights.

    python benchmarks/gpu.py [--output results.jsonl] [--tune] [--dry-run]

It repeats the rows of `expert_bounds.py`, whose peers were timed on an H100, and prints our ratio to the best. It runs
every kernel's first-use trial. It times a plain layer beside `lax.ragged_dot` and, where they import, torch, tokamax
and vLLM. Last, it times whole-model decode with random weights. Each result is added to --output as soon as it is
known. Work that has not started after --minutes is left out. --dry-run takes the same path on a CPU, at toy sizes, and
its times mean nothing.
"""

import argparse
import functools
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs room too.
sys.path.insert(0, str(Path(__file__).parents[1]))  # It runs from a checkout that is not installed.

import jax
import jax.numpy as jnp
import numpy as np
from expert_bounds import Row, published_rows
from flax import nnx
from gpu_peers import PEERS

import moe_jax
from moe_jax.bench.measure import measure_ceiling
from moe_jax.kernels import grouped_matmul, router, trust
from moe_jax.kernels.backend import Kernels, kernels_on_trial
from moe_jax.kernels.dense import ACTIVATIONS
from moe_jax.kernels.grouped_matmul.trial import random_matrix
from moe_jax.kernels.table import Kernel, kernel_class
from moe_jax.quant.activations import quantize_rows
from moe_jax.tune.timing import pick_fastest, seconds_for

type Results = Iterator[dict[str, Any]]

TOY = moe_jax.MoEConfig(128, 128, 4, 2)
LAYERS_IN_A_PROGRAM = 8  # Launching a program from Python takes as long as a small layer does.


def check(trial: trust.Trial, kernel: Kernel) -> Results:
    fault = trust.compare(trial, kernel, jnp.dtype(trial.dtype), jax.devices()[0])
    yield {"check": trial.name, "backend": kernel.backend, "fault": fault}


def time_row(row: Row, tune: bool) -> Results:
    """From router logits to the first rank's sums. The result must match the reference before it is timed."""
    config, kernels = row.config, Kernels("auto", jax.devices()[0])
    shapes = [(row.held, config.intermediate_size, config.hidden_size)] * 2
    shapes += [(row.held, config.hidden_size, config.intermediate_size)]
    mlp = [
        grouped_matmul.Projection(
            jax.jit(random_matrix, static_argnums=(0, 1, 2))(seed, shape, row.storage),
            jnp.zeros(shape[:2], jnp.bfloat16) if config.expert_bias else None,
        )
        for seed, shape in enumerate(shapes)
    ]
    problem = grouped_matmul.problem_of(mlp[0].weight, row.tokens, config.top_k, config.num_experts, "bfloat16", "fp8")
    logits = jax.nn.one_hot(row.routes(), config.num_experts).sum(1)
    tokens = jax.random.normal(jax.random.key(0), (LAYERS_IN_A_PROGRAM, row.tokens, config.hidden_size), jnp.bfloat16)
    inputs = [(x, logits + 0) for x in tokens]  # Arrays of their own, or XLA would run one layer for all.

    @functools.partial(jax.jit, static_argnums=0)
    def layer(kernel: Kernel, mlp: Any, x: jax.Array, logits: jax.Array) -> jax.Array:
        ids, weights = router.route(logits, None, router.Rule(config.top_k), kernels)
        x, ids = quantize_rows(x) if problem.fp8_activations else x, jnp.where(ids < row.held, ids, -1)
        return grouped_matmul.expert_mlp(kernel, ACTIVATIONS[config.activation], x, ids, weights, mlp, dtype="bfloat16")

    def program(kernel: Kernel) -> Callable[[], Any]:
        run = jax.jit(lambda mlp, inputs: [layer(kernel, mlp, *one) for one in inputs])
        return lambda: run(mlp, inputs)[0]

    default = kernels.pick(grouped_matmul.trial_for(problem), "bfloat16", problem)
    choices = default.candidates(problem, kernels.device) if tune else [default]
    expected = layer(kernel_class("grouped_matmul", "xla").default(problem, kernels.device), mlp, *inputs[0])
    best, seconds = pick_fastest(list(map(program, choices)), expected)
    ours = 1e6 * seconds[best] / LAYERS_IN_A_PROGRAM
    yield {name: getattr(row, name) for name in ("model", "format", "ep", "tokens")} | {
        "kernel": repr(choices[best]),
        "microseconds": round(ours, 1),
        "bound": round(row.bound_microseconds(), 1),
        "best_peer_on_an_h100": row.peer_microseconds,
        "ours_over_best_peer": round(ours / row.peer_microseconds, 2),
    }


def time_beside_peers(config: moe_jax.MoEConfig, tokens: int) -> Results:
    """Ours includes its router. The peers are given its routes."""
    layer = moe_jax.MoE(config, dtype="bfloat16", rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (tokens, config.hidden_size), jnp.bfloat16)
    (y, aux), experts = layer(x, return_aux=True), layer.experts
    inputs = x, aux.ids, aux.weights, jnp.concatenate([experts.gate[...], experts.up[...]], 1), experts.down[...]
    leaves, structure = jax.tree.flatten(layer)
    forward = jax.jit(lambda leaves, x: jax.tree.unflatten(structure, leaves)(x))
    makers = {"moe_jax": lambda: functools.partial(forward, leaves, x)} | {
        peer: functools.partial(make, module, *inputs)
        for peer, (module, make) in PEERS.items()
        if importlib.util.find_spec(module)
    }
    for peer, make in makers.items():
        try:
            seconds = seconds_for(call := make(), 3)
            error = np.abs(np.asarray(call(), np.float32) - np.float32(y)).max() / np.abs(np.float32(y)).max()
            yield {"layer": peer, "tokens": tokens, "microseconds": round(seconds * 1e6, 1), "error": float(error)}
        except Exception as error:
            if peer == "moe_jax":
                raise
            yield {"layer": peer, "tokens": tokens, "left_out": f"{type(error).__name__}: {str(error)[:100]}"}


def time_decode(model: str, batch: int) -> Results:
    llm = moe_jax.LLM(model, random_weights=True, max_batch_size=batch, max_num_tokens=32)
    for new in (2, 32):  # The first compiles.
        llm.stats(reset=True)
        llm.generate([[i + 1] for i in range(batch)], moe_jax.SamplingParams(max_tokens=new, ignore_eos=True))
    yield {"decode": model, "batch": batch, "tokens_per_second": round(llm.stats().tokens_per_second)}


def describe_device() -> Results:
    ceiling = measure_ceiling()
    rates = {"tflops": round(ceiling.flops / 1e12, 1), "gigabytes_per_second": round(ceiling.bandwidth / 1e9)}
    yield {"device": jax.devices()[0].device_kind, "jax": jax.__version__, **rates}


def plan(dry_run: bool, tune: bool) -> list[tuple[Any, ...]]:
    """Each piece of work and its arguments. What tells most comes first: each format, in decode and in prefill."""
    if dry_run:
        trial, model = router.TRIALS["softmax"], str(Path(__file__).parents[1] / "tests/fixtures/gpt_oss_mxfp4")
        return [
            (describe_device,),
            (time_row, Row("toy", TOY, "fp8", 2, 4, peer_microseconds=1), tune),
            (check, trial, trial.kernel("interpret", jax.devices()[0])),
            (time_beside_peers, TOY, 4),
            (time_decode, model, 1),
        ]
    rows = published_rows()
    one_of_each_format = [row for row in rows[:16] if row.tokens in (64, 8192)]
    return [
        (describe_device,),
        *((time_row, row, tune) for row in one_of_each_format),
        *((check, *case) for case in kernels_on_trial(jax.devices()[0])),
        *((time_row, row, tune) for row in rows if row not in one_of_each_format),
        *((time_beside_peers, rows[0].config, tokens) for tokens in (8192, 1, 64)),
        *((time_decode, "gpt-oss-20b", batch) for batch in (1, 32)),
    ]


def attempt(work: Callable[..., Results], *args: Any) -> Results:
    """One failure does not cost the other results."""
    try:
        yield from work(*args)
    except Exception as error:
        yield {"work": f"{work.__name__}{args}"[:200], "fault": f"{type(error).__name__}: {str(error)[:500]}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--output", type=Path, default=Path("gpu-results.jsonl"))
    parser.add_argument("--tune", action="store_true", help="time each row's other settings too")
    args = parser.parse_args()
    if jax.default_backend() != "gpu" and not args.dry_run:
        raise SystemExit("JAX finds no GPU. Use --dry-run on a CPU.")
    deadline, faults, work = time.monotonic() + 60 * args.minutes, 0, plan(args.dry_run, args.tune)
    with args.output.open("a", buffering=1) as output:
        while work and time.monotonic() < deadline:
            for result in attempt(*work.pop(0)):
                print(", ".join(f"{name} {value}" for name, value in result.items()), flush=True)
                print(json.dumps(result), file=output)
                faults += bool(result.get("fault"))
    if work:
        print(f"Out of time, with {len(work)} pieces of work left.")
    raise SystemExit(f"{faults} failed." if faults else 0)


if __name__ == "__main__":
    main()
