"""Calibration: how much an error counts in the weights of each input of each matrix, judged on sample text.

A weight's error reaches the output times its input. So an input's importance grows with its mean square, as in
llama.cpp's importance matrix. For an expert, each token counts by the square of its routing weight. The gate and up
projections get more: the covariance of their inputs, which all of a layer's experts share, and by which one weight can
make up for another's error. The samples go through the unquantised model a block at a time, so only one block is ever
in memory.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.corpus.samples import Samples
from moe_jax.kernels import grouped_matmul
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.grouped_matmul import mlp
from moe_jax.kernels.pairing import repeats
from moe_jax.models.block import Block
from moe_jax.models.decoder import Model, as_residual, embed, final_norm, for_head
from moe_jax.models.layers import Linear
from moe_jax.models.mixers.context import Sequences
from moe_jax.models.residual import Residual
from moe_jax.moe.experts import GatedMLP, inner_values, normed_latent, projections, routed_input, run_experts
from moe_jax.moe.layer import MoE, MoEAux
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import values_of
from moe_jax.progress import track
from moe_jax.quant.quantize import Importance

WINDOW, MOST_TOKENS = 512, 2**17
_ROWS_AT_ONCE = 4
# Every input is also given the mean importance of so many tokens, so an expert that saw few is quantised evenly.
_PRIOR_TOKENS, _LEAST_SHARE = 4, 0.01

# Correlations are made smaller by at least this share, and variances larger by this share of their mean. Other text
# than the samples then loses least.
_LEAST_SHRINKAGE, _DAMPING = 0.2, 0.05


class Squares(NamedTuple):
    """Each input's sum of squares over so many tokens. Each expert has its own of both."""

    sums: Float[Array, "*experts in"]
    tokens: Float[Array, "*experts"]


class Products(NamedTuple):
    """The sum of the products of each two inputs."""

    sums: Float[Array, "in in"]
    tokens: Float[Array, ""]


# By the paths of the weights that have that input.
type Sums = dict[tuple[str, ...], Squares | Products]


def measure_importance(
    model: Model, loaded: Callable[[list[Site]], AbstractContextManager[None]], samples: Samples, progress: bool
) -> dict[str, Importance]:
    """The importance of each matrix that can be packed, by its path. Experts may each have a row of `weights`.

    Args:
        model: The unquantised model on one device, whose weights are shapes.
        loaded: Holds some of its weights on the device, for the time of a `with` block.
    """
    batches = jax.device_put(samples.batches(min(_ROWS_AT_ONCE, len(samples.input_ids))))
    found = dict[str, Importance]()
    contexts = [Sequences(one.positions.ravel(), one.segment_ids.ravel() >= 0, one.segment_ids) for one in batches]
    contexts = [own._replace(token_ids=one.input_ids.ravel()) for one, own in zip(batches, contexts, strict=True)]

    def under(prefix: str) -> list[Site]:
        return [site for site in sites(model) if site.path.startswith(prefix)]

    def note(prefix: str, totals: Sums) -> None:
        present = {site.path for site in under(prefix)}  # An MLP may have no gate.
        for paths, total in jax.device_get(totals).items():
            importance = (_of_products if isinstance(total, Products) else _of_squares)(*total)
            found.update({prefix + path: importance for path in paths if prefix + path in present})

    with loaded(under("embedding.")):
        streams = [embed(model, one.input_ids.ravel(), own.real) for one, own in zip(batches, contexts, strict=True)]
    residuals = [jax.device_get(as_residual(model.config, stream)) for stream in streams]
    for index, block in track(list(enumerate(model.layers)), "Calibrating", progress):
        with loaded(under(f"layers.{index}.")):
            totals: Sums = {}
            for number, context in enumerate(contexts):
                residual, sums = _observe(block, residuals[number], context)
                residuals[number], totals = jax.device_get(residual), _add(totals, sums) if number else sums
        note(f"layers.{index}.", totals)
    with loaded(under("norm.") + under("head_connection.")):
        normed = (final_norm(model, for_head(model, residual)) for residual in residuals)
        last = [_squares(x, own.real) for x, own in zip(normed, contexts, strict=True)]
        if model.head_connection is not None:
            each = map(functools.partial(_observe_read, model.head_connection), residuals, contexts)
            note("head_connection.", functools.reduce(_add, each))
    note("embedding." if model.head is None else "head.", {("weight",): functools.reduce(_add, last)})
    return found


@jax.jit
def _add[T](first: T, second: T) -> T:
    return jax.tree.map(jnp.add, first, second)


def _of_squares(squares: np.ndarray, tokens: np.ndarray) -> Importance:
    """Inputs that overflowed are all treated alike.

    The square root goes halfway back to even weights, since a few tokens make the largest sums. On other text than the
    samples, that leaves less error in `down`.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = squares / squares.mean(-1, keepdims=True)
    shares = np.where(np.isfinite(shares).all(-1, keepdims=True), shares, 1)
    floor = np.maximum(_LEAST_SHARE, _PRIOR_TOKENS / np.maximum(tokens, 1))
    return Importance(np.sqrt(shares + floor[..., None]).astype(np.float32))


def _of_products(products: np.ndarray, tokens: np.ndarray) -> Importance:
    """GPTQ's feedback (Frantar and others, 2022), from the Cholesky factor of the covariance's inverse."""
    squares, inputs = np.diag(products), len(products)
    if not np.isfinite(products).all() or not squares.any():
        return _of_squares(squares, tokens)
    trust = (1 - _LEAST_SHRINKAGE) * tokens / (tokens + inputs)  # Few tokens show correlations that are not there.
    covariance = trust * products.astype(np.float64) / squares.mean()
    np.fill_diagonal(covariance, squares / squares.mean() + max(_DAMPING, _PRIOR_TOKENS / tokens))
    factor = np.linalg.cholesky(np.linalg.inv(covariance), upper=True)
    pivots = np.diag(factor)
    return Importance((pivots**-2).astype(np.float32), np.triu(factor / pivots[:, None], 1).astype(np.float32))


class _Tap:
    """Stands in for a module during one trace, and keeps its input."""

    input: Array

    def __init__(self, module: Any) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, x: Array, *args: Any, **options: Any) -> Any:
        self.input = x
        return self.module(x, *args, **options)

    def finish(self, x: Array, product: Array) -> Array:
        """A `Linear` that is applied together with others is not called, but gets its input here."""
        self.input = x
        return self.module.finish(x, product)


def _tapped(module: Any, *also: str) -> dict[str, _Tap]:
    """Put a tap on each of a module's `Linear`s that can be packed, and on any children that are named. By path."""
    linear_paths = [
        site.path.split(".")[:-1] for site in sites(module) if isinstance(site.module, Linear) and site.kind
    ]
    taps = dict[str, _Tap]()
    for *parents, name in [*linear_paths, *([name] for name in also if getattr(module, name) is not None)]:
        owner = functools.reduce(getattr, parents, module)
        setattr(owner, name, taps.setdefault(".".join([*parents, name]), _Tap(getattr(owner, name))))
    return taps


def _squares_at(taps: dict[str, _Tap], real: Bool[Array, " tokens"]) -> Sums:
    return {(f"{path}.weight",): _squares(tap.input, real) for path, tap in taps.items()}


@jax.jit
def _observe_read(connection: Any, residual: Residual, context: Sequences) -> Sums:
    """The sums of the inputs of the matrices by which the head reads several residual streams."""
    taps = _tapped(connection)
    connection.read(residual)
    return _squares_at(taps, context.real)


@jax.jit
def _observe(block: Block, residual: Residual, context: Sequences) -> tuple[Residual, Sums]:
    """The block's output, and the sums of its matrices' inputs. `jit` hands over a copy, which gets the taps."""
    taps = _tapped(block, "mlp", "moe")
    residual, _, aux = block.step(residual, context, {})
    dense, moe, real = taps.pop("mlp", None), taps.pop("moe", None), context.real
    sums = _squares_at(taps, real)
    if dense is not None:
        sums["mlp.gate", "mlp.up"] = _products(dense.input, real)
        sums["mlp.down",] = _squares(_inner(dense.module, dense.activation, block.runtime, dense.input), real)
    if moe is not None and aux is not None:
        x = routed_input(moe.input, real, values_of(moe.dense_parts()), block.runtime)
        sums["moe.experts.gate", "moe.experts.up"] = _products(x, real)
        sums["moe.experts.down",] = _inner_squares_by_expert(moe.module, x, aux)
        if moe.latent is not None:
            sums["moe.latent.down",] = _squares(moe.input, real)
            sums["moe.latent.up",] = _squares(_latent_output(moe.module, x, aux), real)
        if (shared := moe.shared_experts) is not None:
            sums["moe.shared_experts.gate", "moe.shared_experts.up"] = _squares(moe.input, real)
            inner = _inner(shared, moe.config.activation, block.runtime, moe.input)
            sums["moe.shared_experts.down",] = _squares(inner, real)
    return residual.summed(block.residual_scale), sums


def _squares(x: Float[Array, "tokens in"], real: Bool[Array, " tokens"]) -> Squares:
    return Squares(jnp.square(jnp.where(real[:, None], x, 0).astype(jnp.float32)).sum(0), real.sum())


def _products(x: Float[Array, "tokens in"], real: Bool[Array, " tokens"]) -> Products:
    x = jnp.where(real[:, None], x, 0).astype(jnp.float32)
    return Products(einsum("ti,tj->ij", x, x), real.sum())


def _inner(module: GatedMLP, activation: str, runtime: Runtime, x: Array) -> Array:
    return inner_values(values_of(projections(module)), activation, runtime, x)


def _latent_output(layer: MoE, x: Float[Array, "tokens latent"], aux: MoEAux) -> Array:
    experts, config = values_of(projections(layer.experts)), layer.config
    y = run_experts(experts, [], config, layer.runtime, x, aux.ids, aux.weights, dtype=x.dtype, skip_unrouted=False)
    return normed_latent(y, values_of(layer.dense_parts()), config)


def _inner_squares_by_expert(layer: MoE, x: Float[Array, "tokens hidden"], aux: MoEAux) -> Squares:
    config, first = layer.config, [one for one in values_of(projections(layer.experts))[:2] if one is not None]
    count, activation = config.num_experts, config.activation
    problem = grouped_matmul.problem_of(
        first[0].weight, len(x), config.top_k, count, x.dtype, None, config.expert_bias, activation
    )
    chosen = grouped_matmul.choose(problem, layer.runtime.kernels, str(layer.layout))
    tiles = chosen.steps().sort(jnp.where(repeats(aux.ids), -1, aux.ids), count, chosen.forward.rows)
    inner, pair = mlp.matmul(chosen, x, first, tiles, gather=True, activation=activation), tiles.pairing.pair
    weighted = jnp.where(pair[:, None] >= 0, inner.astype(jnp.float32) * aux.weights.ravel()[pair, None], 0)
    by_tile = jnp.square(weighted).reshape(len(tiles.expert), tiles.rows, -1).sum(1)
    return Squares(einsum("te,ti->ei", jax.nn.one_hot(tiles.expert, count), by_tile), aux.counts)
