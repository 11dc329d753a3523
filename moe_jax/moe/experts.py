"""The experts' weights, and what one rank computes with its share of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels import grouped_matmul
from moe_jax.kernels.activation import activation_named
from moe_jax.kernels.add_norm import rms_norm
from moe_jax.kernels.dense import project
from moe_jax.kernels.grouped_matmul import LowRank, Projection, every_expert_mlp, expert_mlp, problem_of, unfused_mlp
from moe_jax.kernels.grouped_matmul.mlp import ExpertKernels
from moe_jax.moe.adapted import add_change, base_of, product, products, with_adapter
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.routing import zero_padding_for_gradients
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import WeightMaker, adapter_of
from moe_jax.quant.packed import Packed, Storage, expand


class Gated(NamedTuple):
    """The three projections of `down(activation(gate(x), up(x)))`, as variables, arrays or specs.

    `gate` is None if the activation is not gated.
    """

    gate: Any
    up: Any
    down: Any


class Experts(nnx.Module):
    """The routed experts. Matrices are `[slots, out, in]`; with no placement, slot `e` is expert `e`."""

    def __init__(self, config: MoEConfig, slot_to_expert: np.ndarray, maker: WeightMaker) -> None:
        experts, hidden, width = len(slot_to_expert), config.routed_size, config.intermediate_size
        gated = "gate" in config.projections
        self.gate = maker.stack(slot_to_expert, (width, hidden), ("expert_width", "stored")) if gated else None
        self.up = maker.stack(slot_to_expert, (width, hidden), ("expert_width", "stored"))
        self.down = maker.stack(slot_to_expert, (hidden, width), ("stored", "expert_width"))
        biased = config.expert_bias
        self.gate_bias = maker.vector((experts, width), ("experts", "expert_width")) if biased and gated else None
        self.up_bias = maker.vector((experts, width), ("experts", "expert_width")) if biased else None
        self.down_bias = maker.vector((experts, hidden), ("experts", None)) if biased else None
        self.lora: nnx.Dict | None = None

    def adapters(self) -> list[LowRank | None]:
        lora = [] if self.lora is None else [adapter_of(self, name) for name in Gated._fields]
        return [None if adapter is None else LowRank(adapter.a, adapter.b, adapter.scale) for adapter in lora]


class GatedMLP(nnx.Module):
    """The weights of one dense gated MLP, such as SwiGLU. Several shared experts are stored as one wide MLP."""

    def __init__(self, hidden: int, width: int, activation: str, maker: WeightMaker) -> None:
        gated = activation_named(activation).is_gated
        self.gate = maker.matrix((width, hidden), ("dense", "stored"), "dense") if gated else None
        self.up = maker.matrix((width, hidden), ("dense", "stored"), "dense")
        self.down = maker.matrix((hidden, width), ("stored", "dense"), "dense")


class LatentSpace(nnx.Module):
    """The maps `down` to the space that the routed experts work in, and `up` from it, after any `norm`."""

    def __init__(self, config: MoEConfig, maker: WeightMaker) -> None:
        hidden, size = config.hidden_size, config.routed_size
        self.down = maker.matrix((size, hidden), (None, "stored"), "dense")
        self.norm = maker.vector((size,), (None,), fill=1) if config.latent_norm_eps else None
        self.up = maker.matrix((hidden, size), ("stored", "dense"), "dense")

    def parts(self) -> tuple[Any, Any, Any]:
        """The last fields of `DenseParts`."""
        return with_adapter(self, "down"), self.norm, with_adapter(self, "up")


class DenseParts(NamedTuple):
    """A layer's weights that every token meets, other than the router's, as variables, arrays or specs.

    A matrix that has an adapter is `Adapted`.
    """

    shared: Gated | None
    shared_gate: Any
    latent_down: Any = None
    latent_norm: Any = None
    latent_up: Any = None


def projections(module: Experts | GatedMLP) -> Gated:
    if isinstance(module, GatedMLP):
        return Gated._make(with_adapter(module, name) for name in Gated._fields)
    each = (Projection(getattr(module, name), getattr(module, f"{name}_bias")) for name in Gated._fields)
    return Gated._make(None if one.weight is None else one for one in each)


@jax.named_scope("experts")
def run_experts(
    experts: Gated,
    adapters: list[LowRank | None],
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
    ids, mlp = own_ids(ids, held := len(experts.up.weight), runtime), with_bias_once(experts, runtime)
    if runtime.any_derivative:
        return every_expert_mlp(config.activation, expand(x, dtype), ids, weights, mlp, adapters)
    chosen = choose_kernels(mlp, held, config, runtime, ids, dtype, is_unfused=bool(adapters) or is_reordered(mlp))
    if is_reordered(mlp):
        return unfused_mlp(chosen, expand(x, dtype), ids, weights, mlp, adapters)
    x = x if chosen.problem.fp8_activations else expand(x, dtype)
    return expert_mlp(chosen, x, ids, weights, mlp, adapters, skip_unrouted=skip_unrouted)


def with_bias_once(experts: Gated, runtime: Runtime) -> Gated:
    """This rank's slice of the experts' width. The slices are summed later, so only the first keeps `down`'s bias."""
    if (down := experts.down).bias is None or runtime.layout.tp == 1:
        return experts
    return experts._replace(
        down=down._replace(bias=jnp.where(runtime.partition.rank("expert_width") == 0, down.bias, 0))
    )


def own_ids(ids: Int[Array, "..."], held: int, runtime: Runtime) -> Int[Array, "..."]:
    """The ids, counted from the first of the `held` that this rank has, with -1 for those of other ranks."""
    if runtime.layout.ep == 1:
        return ids
    ids -= runtime.partition.rank("experts") * held
    return jnp.where((ids >= 0) & (ids < held), ids, -1)


def is_reordered(mlp: Gated) -> bool:
    return any(Storage.of(projection.weight).reordered for projection in mlp if projection)


def choose_kernels(
    mlp: Gated, held: int, config: MoEConfig, runtime: Runtime, ids: Array, dtype: jnp.dtype, *, is_unfused: bool
) -> ExpertKernels:
    """The kernels for a rank that has `held` experts, which are stored as those of `mlp` are."""
    (gate, up, down), rounded = mlp, None if is_unfused else runtime.activations
    sizes = len(ids), ids.shape[1], held * runtime.layout.ep
    first, others = (gate or up).weight, (up.weight, down.weight)
    problem = problem_of(first, *sizes, dtype, rounded, config.expert_bias, config.activation, others)
    return grouped_matmul.choose(problem._replace(held=held), runtime.kernels, str(runtime.layout))


@jax.named_scope("shared_experts")
def run_shared_experts(
    mlp: Gated, gate: Any, activation: str, runtime: Runtime, x: Array, real: Bool[Array, " tokens"]
) -> Float[Array, "tokens hidden"]:
    """This rank's part of the shared experts' output, weighted by any `gate`. Padding gets zeros."""
    x = zero_padding_for_gradients(x, real)
    y = run_mlp(mlp, activation, runtime, x)
    if gate is not None:
        logit = add_change(project(x, base_of(gate), matvec=True), x, gate)
        y = (y * jax.nn.sigmoid(logit)).astype(y.dtype)
    return jnp.where(real[:, None], y, 0)


def routed_input(x: Float[Array, "tokens hidden"], real: Array, parts: DenseParts, runtime: Runtime) -> Array:
    """What is sent to the routed experts."""
    if parts.latent_down is None:
        return x
    with jax.named_scope("to_latent"):
        x = zero_padding_for_gradients(x, real)
        return product(x, parts.latent_down, runtime.kernels, x.dtype, runtime.activations)


def normed_latent(y: Float[Array, "tokens latent"], parts: DenseParts, config: MoEConfig) -> Array:
    """The input of the latent space's `up`, from the routed experts' sum."""
    return rms_norm(y, parts.latent_norm, config.latent_norm_eps) if config.latent_norm_eps else y


def add_other_parts(
    y: Array, x: Array, real: Array, parts: DenseParts, config: MoEConfig, runtime: Runtime
) -> Float[Array, "tokens hidden"]:
    """The layer's output, from this rank's part `y` of the routed experts' and any shared experts."""
    partition = runtime.partition
    if parts.latent_up is not None:
        with jax.named_scope("from_latent"):
            y, share = lax.psum(y, partition.axes("dense")), base_of(parts.latent_up).shape[1]
            y = lax.dynamic_slice_in_dim(normed_latent(y, parts, config), partition.rank("dense") * share, share, 1)
            y = product(y, parts.latent_up, runtime.kernels, y.dtype, runtime.activations)
    if parts.shared is not None:
        y += run_shared_experts(parts.shared, parts.shared_gate, config.activation, runtime, x, real)
    with jax.named_scope("sum_parts"):
        return lax.psum(y, partition.axes("dense"))  # Ranks that share tokens each hold a part.


def run_mlp(
    mlp: Gated, activation: str, runtime: Runtime, x: Float[Array, "tokens hidden"]
) -> Float[Array, "tokens hidden"]:
    """This rank's part of a dense MLP's output."""
    inner = inner_values(mlp, activation, runtime, x)
    return product(inner.astype(x.dtype), mlp.down, runtime.kernels, x.dtype, runtime.activations)


def inner_values(mlp: Gated, activation: str, runtime: Runtime, x: Array) -> Float[Array, "tokens width"]:
    """The input of a dense MLP's `down`."""
    weights = [mlp.up] if mlp.gate is None else [mlp.gate, mlp.up]
    results = products(x, weights, runtime.kernels, activations=runtime.activations)
    return activation_named(activation)(results[0], results[-1])
