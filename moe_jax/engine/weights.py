"""The model's weights as the flat list that programs take, and noticing when their owner has changed them."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from moe_jax.models.decoder import Model


class Weights:
    """A model's arrays, as `leaves`. If their `signature` changes, programs must be compiled again."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.leaves: list[Any] = []
        self._values: list[Any] = []
        self._read()

    def refresh(self, *, thorough: bool) -> bool:
        """Take the model's present weights, and say whether any is new.

        Walking the model takes milliseconds. Unless `thorough`, only the variables that it had last time are looked
        at, which finds a training step but not a new module.
        """
        if not thorough and all(map(operator.is_, self._values, map(nnx.Variable.get_raw_value, self._variables))):
            return False
        leaves, signature = self.leaves, self.signature
        self._read()
        return signature != self.signature or any(map(operator.is_not, leaves, self.leaves))

    @property
    def are_consumed(self) -> bool:
        return any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in self.leaves)

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Let the engine change weights in this block. The old arrays are let go, so each is freed when replaced."""
        self.leaves, self._values = [], []
        try:
            yield
        finally:
            self._read()

    def _read(self) -> None:
        nodes, structure = jax.tree.flatten(self._model, is_leaf=lambda node: isinstance(node, nnx.Variable))
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self._values = [variable.get_raw_value() for variable in self._variables]
        self.leaves, inner = jax.tree.flatten(nodes)
        self.signature = structure, inner, [(leaf.shape, leaf.dtype, leaf.sharding) for leaf in self.leaves]
