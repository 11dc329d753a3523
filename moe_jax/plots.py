"""Pictures of routing and balancing. Each function returns a matplotlib figure, which a notebook shows."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from moe_jax.balance.placement import Placement, as_loads, as_placement
from moe_jax.errors import MoEJaxError
from moe_jax.files import write_atomically

__all__ = ["expert_load", "placement", "rank_load", "tokens"]


class _Figure(Figure):
    """A notebook shows it without pyplot, whose figures would pile up."""

    def _repr_png_(self) -> bytes:
        return _png(self)


def _png(figure: Figure) -> bytes:
    figure.savefig(data := io.BytesIO(), format="png", dpi=110)
    return data.getvalue()


def save(figure: Figure, path: Path) -> None:
    write_atomically(path, _png(figure))


def canvas(width: float, height: float, **labels: str) -> tuple[Figure, Any]:
    figure = _Figure((width, height), layout="constrained")
    axes = figure.add_subplot(**labels)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return figure, axes


def expert_load(counts: ArrayLike, layer_ids: Sequence[int] | None = None) -> Figure:
    """A heat map of `[layers, experts]` counts, each over its layer's mean."""
    loads = as_loads("counts", counts)
    figure, axes = canvas(9, min(8, 1.8 + 0.13 * len(loads)), title="Expert load", xlabel="expert", ylabel="layer")
    image = axes.imshow(
        loads / np.maximum(loads.mean(1, keepdims=True), 1e-30),
        "magma_r",
        aspect="auto",
        vmin=0,
        interpolation="nearest",
    )
    names = range(len(loads)) if layer_ids is None else layer_ids
    rows = range(0, len(loads), -(-len(loads) // 12))
    axes.set_yticks(rows, [names[row] for row in rows])
    figure.colorbar(image, label="tokens / the layer's mean")
    return figure


def rank_load(loads: Mapping[str, ArrayLike]) -> Figure:
    """Bars for each rank's tokens, such as `{"before": aux.rank_counts, "after": ...}` for one layer."""
    figure, axes = canvas(7, 3.2, title="Rank load", xlabel="rank", ylabel="tokens")
    for i, (name, values) in enumerate(loads.items()):
        if len(rows := as_loads(name, values)) != 1:
            raise MoEJaxError(f"{name} must have one count for each rank. Choose one of its {len(rows)} layers.")
        (row,), width = rows, 0.8 / len(loads)
        label = f"{name}: busiest / mean = {row.max() / max(row.mean(), 1e-30):.2f}"
        axes.bar(np.arange(len(row)) - 0.4 + (i + 0.5) * width, row, width, label=label)
    axes.margins(y=0.3)
    axes.legend(frameon=False, ncols=2, loc="upper center")
    return figure


def placement(placement: Placement, layer: int = 0) -> Figure:
    """One layer's slots, with a column for each rank. Replicas of one expert share a colour."""
    if not 0 <= layer < as_placement(placement).num_layers:
        raise MoEJaxError(f"layer must be from 0 to {placement.num_layers - 1}, not {layer}.")
    grid = placement.slot_to_expert[layer].reshape(placement.ep, -1).T
    replicated = np.flatnonzero(np.bincount(grid[grid >= 0]) > 1).tolist()
    figure, axes = canvas(
        2 + 0.5 * placement.ep, 1.3 + 0.3 * len(grid), title=f"Layer {layer}", xlabel="rank", ylabel="slot"
    )
    colours = np.full((*grid.shape, 4), 0.95)
    for place, expert in np.ndenumerate(grid):
        if expert in replicated:
            colours[place] = _colour(replicated.index(expert))
        axes.text(*place[::-1], "" if expert < 0 else expert, ha="center", va="center", fontsize=9)
    axes.imshow(colours, aspect="auto", interpolation="nearest")
    return figure


def tokens(pieces: Sequence[str], experts: ArrayLike) -> Figure:
    """Text with each token coloured by an expert, such as its first choice in one layer, whose id is beneath it."""
    ids = np.asarray(experts)
    if ids.shape != (len(pieces),) or not len(pieces):
        raise MoEJaxError(f"experts has shape {ids.shape}, but must have one id for each of the {len(pieces)} tokens.")
    places, column, line, width = [], 0, 0, 90
    for text in (piece.replace("\n", "¶") for piece in pieces):
        if column + (size := max(len(text), 2)) > width:
            column, line = 0, line + 1
        places.append((text, column, size, line))
        column += size
    figure, axes = canvas(9, 0.5 * (line + 1))
    for (text, column, size, row), expert in zip(places, ids, strict=True):
        axes.barh(row, size, 0.5, column, color=_colour(expert) if expert >= 0 else "0.95", edgecolor="white")
        axes.text(
            column + size / 2, row, text, ha="center", va="center", family="monospace", fontsize=11, parse_math=False
        )
        axes.text(column + size / 2, row + 0.42, expert, ha="center", va="center", fontsize=7, color="0.3")
    axes.set(xlim=(0, width), ylim=(line + 0.6, -0.3))
    axes.set_axis_off()
    return figure


def _colour(index: int) -> np.ndarray:
    """Pale, so that black text reads on it. The golden ratio keeps neighbours apart."""
    return 0.5 + 0.5 * np.array(colormaps["hsv"](index * 0.618034 % 1))
