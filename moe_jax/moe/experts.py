"""The experts' weights, and what one rank computes with its share of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels import grouped_matmul
from moe_jax.kernels.dense import ACTIVATIONS, project
from moe_jax.kernels.grouped_matmul import LowRank, Projection, every_expert_mlp, expert_mlp, problem_of, unfused_mlp
from moe_jax.kernels.grouped_matmul.mlp import ExpertKernels
from moe_jax.kernels.linear import linear, linears
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.routing import zero_padding_for_gradients
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import WeightMaker
from moe_jax.quant.packed import Packed, Storage, expand


class Gated(NamedTuple):
    """The three projections of `down(activation(gate(x), up(x)))`, as variables, arrays or specs."""

    gate: Any
    up: Any
    down: Any


class Experts(nnx.Module):
    """The routed experts. Matrices are `[slots, out, in]`; with no placement, slot `e` is expert `e`."""

    def __init__(self, config: MoEConfig, slot_to_expert: np.ndarray, maker: WeightMaker) -> None:
        experts, hidden, width = len(slot_to_expert), config.hidden_size, config.intermediate_size
        self.gate = maker.stack(slot_to_expert, (width, hidden), ("expert_width", "stored"))
        self.up = maker.stack(slot_to_expert, (width, hidden), ("expert_width", "stored"))
        self.down = maker.stack(slot_to_expert, (hidden, width), ("stored", "expert_width"))
        biased = config.expert_bias
        self.gate_bias = maker.vector((experts, width), ("experts", "expert_width")) if biased else None
        self.up_bias = maker.vector((experts, width), ("experts", "expert_width")) if biased else None
        self.down_bias = maker.vector((experts, hidden), ("experts", None)) if biased else None
        self.lora: nnx.Dict | None = None

    def adapters(self) -> list[LowRank]:
        lora = [] if self.lora is None else [self.lora[name] for name in Gated._fields]
        return [LowRank(adapter.a, adapter.b, adapter.scale) for adapter in lora]


class GatedMLP(nnx.Module):
    """The weights of one dense gated MLP, such as SwiGLU. Several shared experts are stored as one wide MLP."""

    def __init__(self, hidden: int, width: int, maker: WeightMaker) -> None:
        self.gate = maker.matrix((width, hidden), ("dense", "stored"), "dense")
        self.up = maker.matrix((width, hidden), ("dense", "stored"), "dense")
        self.down = maker.matrix((hidden, width), ("stored", "dense"), "dense")


def projections(module: Experts | GatedMLP) -> Gated:
    if isinstance(module, GatedMLP):
        return Gated(module.gate, module.up, module.down)
    return Gated(*(Projection(getattr(module, name), getattr(module, f"{name}_bias")) for name in Gated._fields))


@jax.named_scope("experts")
def run_experts(
    experts: Gated,
    adapters: list[LowRank],
    config: MoEConfig,
    runtime: Runtime,
    x: Float[Array, "rows hidden"] | Packed,
    ids: Int[Array, "rows k"],
    weights: Float[Array, "rows k"],
    *,
    dtype: jnp.dtype,
    skip_unrouted: bool,
) -> Float[Array, "rows hidden"]:
    """This rank's part of each row's weighted sum: its own slots, and its own slice of their width.

    With `skip_unrouted`, a row that has no expert here may get garbage.
    """
    partition, (gate, up, down) = runtime.partition, experts
    ids = own_ids(ids, held := len(gate.weight), runtime)
    if down.bias is not None and runtime.layout.tp > 1:  # The slices are summed later, so only one may add the bias.
        down = down._replace(bias=jnp.where(partition.rank("expert_width") == 0, down.bias, 0))

    mlp = Gated(gate, up, down)
    if runtime.any_derivative:
        return every_expert_mlp(config.activation, expand(x, dtype), ids, weights, mlp, adapters)
    is_unfused = bool(adapters) or is_reordered(mlp)
    chosen = choose_kernels(mlp, held, config, runtime, ids, dtype, is_unfused=is_unfused)
    if is_unfused:
        return unfused_mlp(chosen, expand(x, dtype), ids, weights, mlp, adapters)
    x = x if chosen.problem.fp8_activations else expand(x, dtype)
    return expert_mlp(chosen, x, ids, weights, mlp, skip_unrouted=skip_unrouted)


def own_ids(ids: Int[Array, "..."], held: int, runtime: Runtime) -> Int[Array, "..."]:
    """The ids, counted from the first of the `held` that this rank has, with -1 for those of other ranks."""
    if runtime.layout.ep == 1:
        return ids
    ids -= runtime.partition.rank("experts") * held
    return jnp.where((ids >= 0) & (ids < held), ids, -1)


def is_reordered(mlp: Gated) -> bool:
    return any(Storage.of(projection.weight).reordered for projection in mlp)


def choose_kernels(
    mlp: Gated, held: int, config: MoEConfig, runtime: Runtime, ids: Array, dtype: jnp.dtype, *, is_unfused: bool
) -> ExpertKernels:
    """The kernels for a rank that has `held` experts, which are stored as those of `mlp` are."""
    (gate, up, down), rounded = mlp, None if is_unfused else runtime.activations
    sizes = len(ids), ids.shape[1], held * runtime.layout.ep
    problem = problem_of(
        gate.weight, *sizes, dtype, rounded, config.expert_bias, config.activation, (up.weight, down.weight)
    )
    return grouped_matmul.choose(problem._replace(held=held), runtime.kernels, str(runtime.layout))


@jax.named_scope("shared_experts")
def run_shared_experts(
    mlp: Gated, gate: Array | None, activation: str, runtime: Runtime, x: Array, real: Bool[Array, " tokens"]
) -> Float[Array, "tokens hidden"]:
    """This rank's part of the shared experts' output, weighted by any `gate`. Padding gets zeros."""
    x = zero_padding_for_gradients(x, real)
    y = run_mlp(mlp, activation, runtime, x)
    if gate is not None:
        y = (y * jax.nn.sigmoid(project(x, gate, matvec=True))).astype(y.dtype)
    return jnp.where(real[:, None], y, 0)


def add_other_parts(
    y: Array, x: Array, real: Array, shared: Gated | None, gate: Array | None, config: MoEConfig, runtime: Runtime
) -> Float[Array, "tokens hidden"]:
    """The layer's output, from this rank's part `y` of the routed experts' and any shared experts."""
    if shared is not None:
        y += run_shared_experts(shared, gate, config.activation, runtime, x, real)
    with jax.named_scope("sum_parts"):
        return lax.psum(y, runtime.partition.axes("dense"))  # Ranks that share tokens each hold a part.


def run_mlp(
    mlp: Gated, activation: str, runtime: Runtime, x: Float[Array, "tokens hidden"]
) -> Float[Array, "tokens hidden"]:
    """This rank's part of a dense MLP's output."""
    inner = ACTIVATIONS[activation](*linears(x, [mlp.gate, mlp.up], runtime.kernels, activations=runtime.activations))
    return linear(inner.astype(x.dtype), mlp.down, runtime.kernels, x.dtype, runtime.activations)
