"""Running a model's layers, which are blocks or a user's own modules: one by one, or under remat for a gradient."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Int

from moe_jax.errors import MoEJaxError
from moe_jax.models.block import Block, BlockContext, NextRouter
from moe_jax.models.looping import Loop, kind_of, loops_at_start, scan_with_remat
from moe_jax.models.mixers.context import Context
from moe_jax.models.mixers.state import State
from moe_jax.models.residual import Residual
from moe_jax.moe.layer import MoEAux
from moe_jax.moe.weights import apply_changes, is_callers, variables_in, with_changes


class Layer(NamedTuple):
    """A block, or a user's module in its place, with its context and any expert ids to replay."""

    module: Any
    context: Context
    routes: Int[Array, "tokens k"] | None


def run_layer(
    layer: Layer, residual: Residual, state: State, residual_scale: float, following: NextRouter | None
) -> tuple[Residual, State, MoEAux | None]:
    """The new residual, the layer's part of the cache, and its routing."""
    module, context, routes = layer
    if type(module) is Block:
        result, changes = _run_block(module, residual, context, state, routes, following)
    else:
        result, changes = _run_callers_module(module, residual.summed(residual_scale), context, state, routes)
    apply_changes(module, changes)
    return result


def rerun_layers(layers: Sequence[Layer], residual: Residual, *, unroll: bool) -> tuple[Residual, list[MoEAux | None]]:
    """The last residual, and each layer's routing. The gradient keeps only each layer's input.

    Unless `unroll`, blocks that repeat, singly or in a pattern, run as one loop.
    """
    kinds, auxes = [None if unroll else _kind(layer) for layer in layers], list[MoEAux | None]()
    while (done := len(auxes)) < len(layers):
        loops = (loop for loop in loops_at_start(kinds[done:]) if _can_repeat(layers[done:][: loop.period], residual))
        if loop := next(loops, None):
            residual, found = _run_loop(loop, layers[done:], residual)
            auxes += found
            continue
        module, context, routes = layers[done]
        run = _rerun_block if type(module) is Block else _rerun_callers_module
        (residual, _, aux), changes = run(module, residual, context, {}, routes)
        apply_changes(module, changes)
        auxes.append(aux)
    return residual, auxes


def _kind(layer: Layer) -> Hashable:
    """None if the layer has a user's module or variables, whose state may pass from one layer to the next."""
    is_ours = type(layer.module) is Block and not any(map(is_callers, variables_in(layer.module)))
    return kind_of(layer) if is_ours else None


def _can_repeat(pattern: Sequence[Layer], residual: Residual) -> bool:
    """Whether the layers hand on a residual of the kind that they were given."""
    last = residual
    for layer in pattern:
        last = jax.eval_shape(_in_a_loop, last, layer)[0]
    return kind_of(last) == kind_of(residual)


def _run_loop(loop: Loop, layers: Sequence[Layer], residual: Residual) -> tuple[Residual, list[MoEAux | None]]:
    """The earlier streams are not carried, or every trip would save them. A loop's blocks only read them."""

    def run(carried: Residual, layer: Layer) -> tuple[Residual, MoEAux | None]:
        carried, aux = _in_a_loop(carried._replace(earlier=residual.earlier), layer)
        return carried._replace(earlier=()), aux

    last, auxes = scan_with_remat(run, residual._replace(earlier=()), layers[: loop.period * loop.trips], loop.period)
    return last._replace(earlier=residual.earlier), auxes


def _in_a_loop(residual: Residual, layer: Layer) -> tuple[Residual, MoEAux | None]:
    (residual, _, aux), _ = _run_for_remat(layer.module, residual, layer.context, {}, layer.routes)
    return residual, aux


@jax.jit  # Blocks of one kind have one tree structure, so they are traced once.
@with_changes
def _run_block(block: Block, residual: Residual, *args: Any) -> tuple[Residual, Any, MoEAux | None]:
    return block.step(residual, *args)


def _run_for_remat(block: Block, residual: Residual, *args: Any) -> tuple[tuple[Residual, Any, MoEAux | None], Any]:
    """The block's last update is added here, so that one array is saved for each block, not two."""
    block, residual = _finish_gradients_together((block, residual))
    (residual, state, aux), changes = _run_block(block, residual, *args)
    return (residual.summed(block.residual_scale), state, aux), changes


@jax.custom_jvp
def _finish_gradients_together(inputs: Any) -> Any:
    """The identity. In the backward pass, no gradient of `inputs` is used until all of them have been computed.

    Otherwise XLA puts off the weights' gradients to the end of the step, and holds every block's activations for them.
    """
    return inputs


@functools.partial(_finish_gradients_together.defjvp, symbolic_zeros=True)
def _barrier_on_tangents(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    """A frozen weight's tangent stays a symbolic zero, so that its gradient is never computed."""
    leaves, structure = jax.tree.flatten(tangents[0])
    held = iter(lax.optimization_barrier([leaf for leaf in leaves if not isinstance(leaf, SymbolicZero)]))
    leaves = [leaf if isinstance(leaf, SymbolicZero) else next(held) for leaf in leaves]
    return primals[0], jax.tree.unflatten(structure, leaves)


@with_changes
def _run_callers_module(
    module: Any, residual: Residual, context: Context, state: State, routes: Array | None
) -> tuple[Residual, Any, MoEAux | None]:
    """Run a user's module in a block's place. `residual` must have no pending update."""
    given = BlockContext(context, state, routes, residual.chosen, residual.earlier)
    x = module(residual.stream, given)
    if getattr(x, "shape", None) != residual.stream.shape:
        raise MoEJaxError(f"A {type(module).__name__} in a block's place must return an array of its input's shape.")
    return Residual(x.astype(residual.stream.dtype), None, given.chosen, given.earlier), given.state, given.aux


_rerun_block, _rerun_callers_module = jax.checkpoint(_run_for_remat), jax.checkpoint(_run_callers_module)
