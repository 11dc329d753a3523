"""The optimisers of a run: optax's AdamW and Muon, each given the weights that suit it."""

from typing import Any

import jax
import optax
from jaxtyping import PyTree

_ADAMS_RMS = 0.2  # The typical size of AdamW's updates, to which Muon's are scaled (Liu et al., 2025).


def adamw(learning_rate: optax.ScalarOrSchedule, weight_decay: float = 0.0) -> optax.GradientTransformation:
    """AdamW, with no decay of norms and biases."""
    return optax.adamw(
        learning_rate, weight_decay=weight_decay, mask=lambda tree: jax.tree.map_with_path(_decays, tree)
    )


def muon(learning_rate: optax.ScalarOrSchedule, weight_decay: float = 0.0) -> optax.GradientTransformation:
    """optax's Muon for the hidden layers' matrices, and AdamW for the embeddings, the head, norms and biases.

    Each expert's matrix is orthogonalised alone, however the stack is sharded, and so is each factor of an adapter.
    Updates are scaled to the size of AdamW's, so the learning rates that suit AdamW suit this too.

    Args:
        learning_rate: A number, or an optax schedule.
        weight_decay: For all weights but norms and biases.
    """

    def last_two_axes(weights: PyTree) -> PyTree:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2), weights)

    def labels(weights: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, x: "muon" if _is_hidden_matrix(path, x) else "adamw", weights)

    for_matrices = optax.contrib.muon(
        learning_rate, weight_decay=weight_decay, muon_weight_dimension_numbers=last_two_axes, consistent_rms=_ADAMS_RMS
    )
    return optax.partition({"muon": for_matrices, "adamw": adamw(learning_rate, weight_decay)}, labels)


def _decays(path: Any, weight: jax.Array) -> bool:
    """True for all weights but norms and biases. Expert biases are 2-D, so this goes by name too."""
    return weight.ndim > 1 and "bias" not in jax.tree_util.keystr(path)


def _is_hidden_matrix(path: Any, weight: jax.Array) -> bool:
    """Whether a weight is a matrix or a stack of them. A convolution's taps and a gate's one row are not."""
    names = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    return _decays(path, weight) and min(weight.shape[-2:]) > 1 and {"embedding", "head"}.isdisjoint(names)
