"""Calibration: how much an error counts in the weights of each input of each matrix, judged on sample text.

A weight's error reaches the output times its input. So an input's importance grows with its mean square, as in
llama.cpp's importance matrix. For an expert, each token counts by the square of its routing weight. The samples go
through the unquantised model a block at a time, so only one block is ever in memory.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.corpus.samples import Samples
from moe_jax.kernels import grouped_matmul
from moe_jax.kernels.dense import ACTIVATIONS, einsum
from moe_jax.kernels.grouped_matmul import mlp
from moe_jax.kernels.linear import linears
from moe_jax.models.block import Block, Residual
from moe_jax.models.decoder import Model, embed
from moe_jax.models.layers import Linear
from moe_jax.models.mixers.context import Sequences
from moe_jax.moe.experts import GatedMLP, projections
from moe_jax.moe.layer import MoE, MoEAux
from moe_jax.moe.weights import values_of
from moe_jax.progress import track

WINDOW, MOST_TOKENS = 512, 2**17
_ROWS_AT_ONCE = 4
# Every input is also given the mean importance of so many tokens, so an expert that saw few is quantised evenly.
_PRIOR_TOKENS, _LEAST_SHARE = 4, 0.01

# For a weight's path: the sum of squares of each input, and the number of tokens. An expert has its own of both.
type Sums = dict[str, tuple[Float[Array, "*experts in"], Float[Array, "*experts"]]]


def measure_importance(
    model: Model, loaded: Callable[[list[Site]], AbstractContextManager[None]], samples: Samples, progress: bool
) -> dict[str, np.ndarray]:
    """For each matrix that can be packed, by its path, `quantize`'s `importance`. A stack has a row for each expert.

    Args:
        model: The unquantised model on one device, whose weights are shapes.
        loaded: Holds some of its weights on the device, for the time of a `with` block.
    """
    batches, found = samples.batches(min(_ROWS_AT_ONCE, len(samples.input_ids))), dict[str, np.ndarray]()
    contexts = [Sequences(one.positions.ravel(), one.segment_ids.ravel() >= 0, one.segment_ids) for one in batches]

    def under(prefix: str) -> list[Site]:
        return [site for site in sites(model) if site.path.startswith(prefix)]

    def note(prefix: str, each_batch: list[Sums]) -> None:
        totals = jax.tree.map(lambda *parts: np.sum(parts, 0, np.float64), *each_batch)
        found.update({prefix + path: _importance(*total) for path, total in totals.items()})

    with loaded(under("embedding.")):
        streams = [embed(model, one.input_ids.ravel(), own.real) for one, own in zip(batches, contexts, strict=True)]
    residuals = [Residual(stream) for stream in jax.device_get(streams)]
    for index, block in track(list(enumerate(model.layers)), "Calibrating", progress):
        with loaded(under(f"layers.{index}.")):
            each_batch = []
            for number, context in enumerate(contexts):
                residuals[number], sums = jax.device_get(_observe(block, residuals[number], context))
                each_batch.append(sums)
        note(f"layers.{index}.", each_batch)
    with loaded(under("norm.")):
        last = [_squares(model.norm(one.stream), own.real) for one, own in zip(residuals, contexts, strict=True)]
    note("embedding." if model.head is None else "head.", [{"weight": sums} for sums in last])
    return found


def _importance(squares: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """From each input's sum of squares. Inputs that overflowed are all treated alike.

    The square root goes halfway back to even weights, since a few tokens make the largest sums. On other text than the
    samples, that leaves less error in `down`.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = squares / squares.mean(-1, keepdims=True)
    shares = np.where(np.isfinite(shares).all(-1, keepdims=True), shares, 1)
    floor = np.maximum(_LEAST_SHARE, _PRIOR_TOKENS / np.maximum(tokens, 1))
    return np.sqrt(shares + floor[..., None]).astype(np.float32)


class _Tap:
    """Stands in for a module during one trace, and keeps its input."""

    def __init__(self, module: Any) -> None:
        self.module, self.input = module, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, x: Array, *args: Any, **options: Any) -> Any:
        self.input = x
        return self.module(x, *args, **options)

    def finish(self, x: Array, product: Array) -> Array:
        """A `Linear` that is applied together with others is not called, but gets its input here."""
        self.input = x
        return self.module.finish(x, product)


@jax.jit
def _observe(block: Block, residual: Residual, context: Sequences) -> tuple[Residual, Sums]:
    """The block's output, and the sums of its matrices' inputs. `jit` hands over a copy, which gets the taps."""
    linear_paths = [site.path.split(".")[:-1] for site in sites(block) if isinstance(site.module, Linear) and site.kind]
    taps = dict[str, _Tap]()
    for *parents, name in [*linear_paths, ["mlp" if block.moe is None else "moe"]]:
        owner = functools.reduce(getattr, parents, block)
        setattr(owner, name, taps.setdefault(".".join([*parents, name]), _Tap(getattr(owner, name))))
    residual, _, aux = block.step(residual, context, None)
    _, last = taps.popitem()
    sums = {f"{path}.weight": _squares(tap.input, context.real) for path, tap in taps.items()}
    if aux is None:
        sums |= _of_mlp("mlp", last.module, last.module.activation, block, last.input, context.real)
    else:
        sums |= _of_experts(last.module, last.input, aux)
        if (shared := last.module.shared_experts) is not None:
            sums |= _of_mlp("moe.shared_experts", shared, last.config.activation, block, last.input, context.real)
    return Residual(residual.total(block.residual_scale), chosen=residual.chosen), sums


def _squares(x: Float[Array, "tokens in"], real: Bool[Array, " tokens"]) -> tuple[Array, Array]:
    return jnp.square(jnp.where(real[:, None], x, 0).astype(jnp.float32)).sum(0), real.sum()


def _of_mlp(path: str, module: GatedMLP, activation: str, block: Block, x: Array, real: Array) -> Sums:
    gate, up, _ = values_of(projections(module))
    outer, inner = _squares(x, real), ACTIVATIONS[activation](*linears(x, [gate, up], block.runtime.kernels))
    return {f"{path}.gate": outer, f"{path}.up": outer, f"{path}.down": _squares(inner, real)}


def _of_experts(layer: MoE, x: Float[Array, "tokens hidden"], aux: MoEAux) -> Sums:
    config, (gate, up, _) = layer.config, values_of(projections(layer.experts))
    count, activation = config.num_experts, config.activation
    problem = grouped_matmul.problem_of(
        gate.weight, len(x), config.top_k, count, x.dtype, None, config.expert_bias, activation
    )
    chosen = grouped_matmul.choose(problem, layer.runtime.kernels, str(layer.layout))
    tiles = chosen.steps().sort(aux.ids, count, chosen.forward.rows)
    inner = mlp.matmul(chosen, x, [gate, up], tiles, gather=True, activation=activation)
    pair, owner = tiles.pairing.pair, jax.nn.one_hot(tiles.expert, count)

    def by_expert(rows: Float[Array, "rows in"]) -> tuple[Array, Array]:
        weighted = jnp.where(pair[:, None] >= 0, rows.astype(jnp.float32) * aux.weights.ravel()[pair, None], 0)
        return einsum("te,ti->ei", owner, jnp.square(weighted).reshape(len(owner), tiles.rows, -1).sum(1)), aux.counts

    outer = by_expert(x[tiles.pairing.token])
    return {"moe.experts.gate": outer, "moe.experts.up": outer, "moe.experts.down": by_expert(inner)}
