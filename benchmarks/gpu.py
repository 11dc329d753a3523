"""Check, tune and time the kernels on one GPU, beside peers. It needs no network and no weights.

    python benchmarks/gpu.py [--dry-run]

It checks every kernel against float32, tunes, times the experts beside `lax.ragged_dot`, torch's grouped matmul and,
where they import, tokamax and vLLM, and then times whole-model decode with random weights. Work that has not started
after --minutes is left out. --dry-run takes the same path on a CPU, at toy sizes, and its times mean nothing.
"""

import argparse
import functools
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs room too.
sys.path.insert(0, str(Path(__file__).parents[1]))  # It runs from a checkout that is not installed.

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

import moe_jax
from moe_jax.bench.measure import measure_ceiling
from moe_jax.kernels import grouped_matmul, paged_attention, router, split, trust
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.table import REFERENCE
from moe_jax.tune.timing import seconds_for

SHAPES = {"qwen3-30b-a3b": (2048, 768, 128, 8), "kimi-k2, one rank of 16": (7168, 2048, 24, 8)}
TOY_SHAPES = {"toy": (64, 32, 4, 2)}


def check_kernels(dry_run: bool) -> bool:
    """The reference is `xla` in float32, on inputs from the same seed."""
    device, passed = jax.devices()[0], True
    cases = [(router.TRIAL, "float32"), (split.TRIAL, "float32")]
    if not dry_run:
        cases += [(trial, "bfloat16") for trial in (*grouped_matmul.TRIALS.values(), *paged_attention.TRIALS.values())]
        cases += [(grouped_matmul.TRIALS[None], "float32"), (paged_attention.TRIALS["grouped"], "float32")]
    for trial, dtype in cases:
        backend = Kernels("interpret" if dry_run else "pallas", device).choice
        run = functools.partial(trial.results, backend, dtype, device)
        fault = trust.departure(run, trial.results(REFERENCE, "float32", device), jnp.dtype(dtype))
        print(f"{trial.name}, {backend}, {dtype}: {fault or 'ok'}", flush=True)
        passed &= not fault
    return passed


def sorted_mlp(
    dot: Callable[..., jax.Array], x: jax.Array, ids: jax.Array, weights: jax.Array, first: jax.Array, second: jax.Array
) -> jax.Array:
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(first))
    gate, up = jnp.split(dot(x[order // ids.shape[1]], first, sizes), 2, 1)
    rows = dot(jax.nn.silu(gate) * up, second, sizes)[jnp.argsort(order)].reshape(*ids.shape, -1)
    return (rows * weights[..., None]).sum(1).astype(x.dtype)


def jax_peer(
    module: str, x: jax.Array, ids: jax.Array, weights: jax.Array, first: jax.Array, second: jax.Array
) -> Callable[[], Any]:
    dot = lax.ragged_dot if module == "jax" else importlib.import_module(module).ragged_dot
    return functools.partial(
        jax.jit(functools.partial(sorted_mlp, dot)), x, ids, weights, first.swapaxes(1, 2), second.swapaxes(1, 2)
    )


def torch_peer(module: str, *arrays: jax.Array) -> Callable[[], Any]:
    import torch

    x, ids, weights, first, second = map(torch.from_dlpack, arrays)

    def grouped() -> torch.Tensor:
        experts, order = ids.ravel().sort()
        ends = torch.searchsorted(experts, torch.arange(len(first), device=x.device), right=True).int()
        gate, up = torch.nn.functional.grouped_mm(x[order // ids.shape[1]], first.mT, offs=ends).chunk(2, 1)
        rows = torch.nn.functional.grouped_mm(torch.nn.functional.silu(gate) * up, second.mT, offs=ends)
        return (rows[order.argsort()].view(*ids.shape, -1) * weights[..., None]).sum(1).to(x.dtype)

    if module == "vllm":
        from vllm.model_executor.layers.fused_moe import fused_experts

        return lambda: _Pending(fused_experts(x, first, second, weights, ids))
    return lambda: _Pending(grouped())


class _Pending:
    """A torch result that `jax.block_until_ready` can wait for."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def block_until_ready(self) -> "_Pending":
        self.tensor.ravel()[0].item()
        return self

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.tensor.float().cpu().numpy().astype(dtype)


PEERS = {
    "lax.ragged_dot": ("jax", jax_peer),
    "tokamax": ("tokamax", jax_peer),
    "torch": ("torch", torch_peer),
    "vLLM": ("vllm", torch_peer),
}


def time_layer(name: str, config: moe_jax.MoEConfig, tokens: int) -> None:
    """Ours includes its router. The peers are given its routes."""
    layer = moe_jax.MoE(config, dtype="bfloat16", rngs=nnx.Rngs(0))
    (tuned,) = moe_jax.tune.autotune(layer, [tokens])
    x = jax.random.normal(jax.random.key(0), (tokens, config.hidden_size), jnp.bfloat16)
    (y, aux), experts = layer(x, return_aux=True), layer.experts
    inputs = x, aux.ids, aux.weights, jnp.concatenate([experts.gate[...], experts.up[...]], 1), experts.down[...]
    leaves, structure = jax.tree.flatten(layer)
    forward, size = (
        jax.jit(lambda leaves, x: jax.tree.unflatten(structure, leaves)(x)),
        3 * config.hidden_size * config.intermediate_size,
    )
    print(f"\n{name}, {tokens:,} tokens: {tuned.choice}")
    makers = {"moe_jax": lambda: functools.partial(forward, leaves, x)}
    makers |= {
        peer: functools.partial(make, module, *inputs)
        for peer, (module, make) in PEERS.items()
        if importlib.util.find_spec(module)
    }
    for peer, make in makers.items():
        try:
            seconds = seconds_for(call := make(), 3)
            error = np.abs(np.asarray(call(), np.float32) - np.float32(y)).max() / np.abs(np.float32(y)).max()
            rates = 2 * size * aux.ids.size / seconds / 1e12, 2 * size * int((aux.counts > 0).sum()) / seconds / 1e9
            print(
                f"  {peer:15}{seconds * 1e3:9.3f} ms{rates[0]:8.1f} TFLOP/s{rates[1]:7.0f} GB/s  error {error:.0e}",
                flush=True,
            )
        except Exception as error:
            if peer == "moe_jax":
                raise
            print(f"  {peer:15}failed: {type(error).__name__}: {str(error)[:100]}")


def time_decode(model: str, batch: int, **options: Any) -> None:
    llm = moe_jax.LLM(model, random_weights=True, max_batch_size=batch, max_num_tokens=32, **options)
    for new in (2, 32):  # The first compiles.
        llm.stats(reset=True)
        llm.generate([[i + 1] for i in range(batch)], moe_jax.SamplingParams(max_tokens=new, ignore_eos=True))
    print(f"\n{model}, decode, batch {batch}: {llm.stats().tokens_per_second:,.0f} tokens/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--minutes", type=float, default=6.5)
    args = parser.parse_args()
    if jax.default_backend() != "gpu" and not args.dry_run:
        raise SystemExit("JAX finds no GPU. Use --dry-run on a CPU.")
    deadline, passed, ceiling = time.monotonic() + 60 * args.minutes, check_kernels(args.dry_run), measure_ceiling()
    print(f"{jax.devices()[0].device_kind}: {ceiling.flops / 1e12:.1f} TFLOP/s, {ceiling.bandwidth / 1e9:.0f} GB/s")
    layers = [
        functools.partial(time_layer, name, moe_jax.MoEConfig(*sizes), tokens)
        for tokens in ([4] if args.dry_run else [8192, 1, 64])
        for name, sizes in (TOY_SHAPES if args.dry_run else SHAPES).items()
    ]
    toy = str(Path(__file__).parents[1] / "tests/fixtures/gpt_oss_mxfp4")
    decodes = [
        functools.partial(time_decode, *case)
        for case in ([(toy, 1)] if args.dry_run else [("gpt-oss-20b", 1), ("gpt-oss-20b", 32)])
    ]
    for work in [*layers[:3], *decodes[:1], *layers[3:], *decodes[1:]]:
        if time.monotonic() < deadline:
            work()
        else:
            print(f"Out of time, so left out: {work.args}")
    raise SystemExit(0 if passed else "A kernel failed its check.")


if __name__ == "__main__":
    main()
