"""Like layers as one loop, so that XLA compiles them once, while each keeps arrays of its own.

`lax.scan` wants the layers' weights stacked, which would copy them all. Here each trip copies only its own layer's,
and only the gradients are stacked.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree


class Loop(NamedTuple):
    """A pattern of `period` layers that comes `trips` times in a row."""

    period: int
    trips: int


def kind_of(tree: PyTree) -> Hashable:
    """Trees of one kind can take each other's place in a compiled program."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)


def loops_at_start(kinds: Sequence[Hashable]) -> list[Loop]:
    """The loops that can start at the first layer, from the one that saves most. A kind of None joins no loop."""
    usable, loops = list(kinds[: [*kinds, None].index(None)]), []
    for period in range(1, len(usable) // 2 + 1):
        trips = 1
        while usable[trips * period : (trips + 1) * period] == usable[:period]:
            trips += 1
        loops += [Loop(period, trips)] if trips > 1 else []
    return sorted(loops, key=lambda loop: -loop.period * (loop.trips - 1))


def scan_with_remat[C](
    run: Callable[[C, Any], tuple[C, Any]], carry: C, layers: Sequence[PyTree], period: int
) -> tuple[C, list[Any]]:
    """`carry, result = run(carry, layer)` for each layer in turn. Returns the last carry, and the results.

    The gradient keeps only each layer's carry, and computes the rest again.
    """
    places = [_Alternatives(layers[first::period]) for first in range(period)]
    trips = len(layers) // period

    def one_trip(carry: C, given: tuple[Array, list[list[Array]]]) -> tuple[C, list[Any]]:
        results = []
        for place, stand_ins in zip(places, given[1], strict=True):
            # A barrier would keep the stand-ins from being dropped as dead code.
            rerun = jax.checkpoint(functools.partial(_run_one_of, place, run), prevent_cse=(True, True, False))
            carry, result = rerun(carry, given[0], stand_ins)
            results.append(result)
        return carry, results

    carry, stacked = lax.scan(one_trip, carry, (jnp.arange(trips), [place.stand_ins() for place in places]))
    leaves, structure = jax.tree.flatten(stacked)
    unstacked = list(map(jnp.unstack, leaves))
    by_trip = (jax.tree.unflatten(structure, [leaf[trip] for leaf in unstacked]) for trip in range(trips))
    return carry, [result for results in by_trip for result in results]


class _Alternatives:
    """The layers that take one place in a loop's body, one on each trip. Arrays that they all share are not copied."""

    def __init__(self, layers: Sequence[PyTree]) -> None:
        self.first, self.structure = jax.tree.flatten(layers[0])
        columns = enumerate(zip(*map(jax.tree.leaves, layers), strict=True))
        self.differing = {leaf: column for leaf, column in columns if any(x is not column[0] for x in column)}
        # Outside the loop, so that its gradient has nothing to add to these.
        self.values = lax.stop_gradient(
            [[column[trip] for column in self.differing.values()] for trip in range(len(layers))]
        )

    def stand_ins(self) -> list[Array]:
        """The stacked arrays. Only their gradients are ever computed.

        Each layer's gradient is then read from its stack. With a constant index, XLA would compile a kernel for every
        layer wherever that read is fused, as in an optimiser. With indices that it cannot see, the layers share one.
        """
        trips = lax.optimization_barrier([np.int32(trip) for trip in range(len(self.values))])
        return [_stacked(column, trips) for column in self.differing.values()]

    def on_trip(self, trip: Array, stand_ins: list[Array]) -> PyTree:
        values = lax.switch(trip, [functools.partial(list, own) for own in self.values])
        found = dict(zip(self.differing, _with_derivatives_of(values, stand_ins), strict=True))
        return jax.tree.unflatten(self.structure, [found.get(leaf, shared) for leaf, shared in enumerate(self.first)])


@jax.jit
def _stacked(arrays: Sequence[Array], indices: Sequence[Array]) -> Array:
    stack = jnp.zeros_like(arrays[0], shape=(len(arrays), *arrays[0].shape))
    for index, array in zip(indices, arrays, strict=True):
        stack = stack.at[index].add(array, mode="promise_in_bounds", wrap_negative_indices=False)
    return stack


def _run_one_of(place: _Alternatives, run: Callable[..., Any], carry: Any, trip: Array, stand_ins: list[Array]) -> Any:
    return run(carry, place.on_trip(trip, stand_ins))


@jax.custom_jvp
def _with_derivatives_of(values: list[Array], stand_ins: list[Array]) -> list[Array]:
    """`values`, which equal `stand_ins`."""
    return values


@functools.partial(_with_derivatives_of.defjvp, symbolic_zeros=True)
def _tangents_of_stand_ins(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    """A frozen weight's tangent stays a symbolic zero, so that its gradient is never computed."""
    return _with_derivatives_of(*primals), tangents[1]
