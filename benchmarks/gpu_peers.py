"""Other libraries' expert layers, for `gpu.py` to time beside ours. Each takes plain weights and our routes."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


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
