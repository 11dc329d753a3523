"""Pictures of routing and balancing. Each function returns a matplotlib figure, which a notebook shows.

matplotlib is imported only when something is drawn.
"""

from __future__ import annotations

import colorsys
import functools
import io
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from moe_jax.balance.placement import Placement, as_loads, as_placement
from moe_jax.balance.statistics import busiest_over_mean
from moe_jax.errors import MoEJaxError, printable
from moe_jax.files import PathName, as_path, write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

__all__ = ["expert_load", "placement", "rank_load", "tokens"]

FORMATS = ("png", "pdf", "svg", "eps", "ps", "jpg", "jpeg", "tif", "tiff", "webp")
_SOFTWARE = "moe_jax"  # In each PNG's metadata, so that our pictures can be told from a user's.
_LONGEST_LABEL = 80
# Common fonts with the Chinese, Japanese and Korean characters that matplotlib's own lacks.
_FALLBACK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "Droid Sans Fallback")


def _render(figure: Figure, format: str) -> bytes:
    metadata = {"Software": _SOFTWARE} if format == "png" else None
    figure.savefig(data := io.BytesIO(), format=format, dpi=110, metadata=metadata)
    return data.getvalue()


def format_of(path: Path) -> str:
    """A picture's format, by its suffix. With no suffix, as a pipe has, it is PNG."""
    if (format := path.suffix[1:].lower() or "png") not in FORMATS:
        raise MoEJaxError(f"Cannot draw {path}: the name of a picture must end in one of .{', .'.join(FORMATS)}.")
    return format


def save(figure: Figure, path: PathName) -> None:
    target = as_path(path)
    write_atomically(target, _render(figure, format_of(target)))


def is_our_png(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            start = file.read(256)
    except OSError:
        return False
    return start.startswith(b"\x89PNG") and f"tEXtSoftware\0{_SOFTWARE}".encode() in start


def canvas(width: float, height: float, title: str = "", **labels: str) -> tuple[Figure, Axes]:
    """A figure with one pair of axes. It is made without pyplot, whose figures would pile up."""
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    figure._repr_png_ = functools.partial(_render, figure, "png")  # type: ignore[attr-defined]  # For notebooks.
    axes = figure.add_subplot(**labels)
    _set_literal(axes.title, _shortened(title))
    axes.locator_params(integer=True)
    return figure, axes


def add_legend(parent: Figure | Axes, handles: Mapping[str, Any], **options: Any) -> None:
    """Add a legend. Its labels are set afterwards, since matplotlib may drop one that starts with an underscore."""
    legend = parent.legend(list(handles.values()), ["label"] * len(handles), frameon=False, **options)
    for text, label in zip(legend.get_texts(), handles, strict=True):
        _set_literal(text, _shortened(label))


def _shortened(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}…{label[-half:]}"


def _set_literal(artist: Text, text: str) -> None:
    """Show a user's text as it is written: never as mathematics, and in whichever fonts have its characters."""
    from matplotlib import font_manager, rcParams

    installed = [name for name in _FALLBACK_FONTS if name in font_manager.get_font_names()]
    families = [*artist.get_fontfamily(), *rcParams["font.family"], *installed]
    artist.set(text=printable(text), parse_math=False, usetex=False, fontfamily=families)


def expert_load(counts: ArrayLike, layer_ids: Sequence[int] | None = None) -> Figure:
    """A heat map of `[layers, experts]` counts, each over its layer's mean.

    With a leading axis of steps it shows their sum, and beneath that each layer's busiest expert at each step.
    """
    by_step = None
    if isinstance(counts, np.ndarray | jax.Array) and counts.ndim == 3:
        by_step = np.asarray(counts)
        counts = by_step.sum(0)
    loads = as_loads("counts", counts)
    if layer_ids is not None and len(layer_ids) != len(loads):
        raise MoEJaxError(f"layer_ids has {len(layer_ids)} numbers, but the counts have {len(loads)} layers.")
    names = range(len(loads)) if layer_ids is None else layer_ids
    height = min(8, 1.8 + 0.13 * len(loads))
    figure, axes = canvas(9, height, title="Expert load", xlabel="expert", ylabel="layer")
    relative = loads / np.maximum(loads.mean(1, keepdims=True), 1e-30)
    if by_step is not None and len(by_step) > 1:
        figure.set_figheight(2 * height)
        grid = figure.add_gridspec(2)
        axes.set_subplotspec(grid[0])
        over_time = figure.add_subplot(grid[1], title="Over time", xlabel="recorded step", ylabel="layer")
        over_time.locator_params(integer=True)
        _heat_map(over_time, busiest_over_mean(by_step).T, names, "busiest expert / mean", lowest=1)
    _heat_map(axes, relative, names, "tokens / the layer's mean", lowest=0)
    return figure


def _heat_map(axes: Axes, values: np.ndarray, layer_ids: Sequence[int], label: str, lowest: float) -> None:
    image = axes.imshow(values, "magma_r", aspect="auto", vmin=lowest, interpolation="nearest")
    rows = range(0, len(values), -(-len(values) // 12))
    axes.set_yticks(rows, [str(layer_ids[row]) for row in rows], parse_math=False)
    axes.figure.colorbar(image, label=label)


def rank_load(loads: Mapping[str, ArrayLike]) -> Figure:
    """Bars for each rank's tokens, such as `{"before": aux.rank_counts, "after": ...}` for one layer."""
    figure, axes = canvas(7, 3.2, title="Rank load", xlabel="rank", ylabel="tokens")
    bars = {}
    for i, (name, values) in enumerate(loads.items()):
        if len(rows := as_loads(name, values)) != 1:
            raise MoEJaxError(f"{name} must have one count for each rank. Choose one of its {len(rows)} layers.")
        (row,), width = rows, 0.8 / len(loads)
        label = f"{name}: busiest / mean = {row.max() / max(row.mean(), 1e-30):.2f}"
        bars[label] = axes.bar(np.arange(len(row)) - 0.4 + (i + 0.5) * width, row, width)
    axes.margins(y=0.3)
    add_legend(axes, bars, ncols=2, loc="upper center")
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
    for (slot, rank), expert in np.ndenumerate(grid):
        if expert in replicated:
            colours[slot, rank] = _colour(replicated.index(expert))
        axes.text(rank, slot, "" if expert < 0 else str(expert), ha="center", va="center", fontsize=9)
    axes.imshow(colours, aspect="auto", interpolation="nearest")
    return figure


def tokens(pieces: Sequence[str], experts: ArrayLike) -> Figure:
    """Text with each token coloured by an expert, such as its first choice in one layer, whose id is beneath it."""
    ids = np.asarray(experts)
    if ids.shape != (len(pieces),) or not len(pieces):
        raise MoEJaxError(f"experts has shape {ids.shape}, but must have one id for each of the {len(pieces)} tokens.")
    places, column, line, width = [], 0, 0, 90
    for text in (printable(piece.replace("\n", "¶")) for piece in pieces):
        cells = sum(2 if unicodedata.east_asian_width(one) in "WF" else 1 for one in text)
        if column + (size := max(cells, 2)) > width:
            column, line = 0, line + 1
        places.append((text, column, size, line))
        column += size
    figure, axes = canvas(9, 0.5 * (line + 1))
    for (text, column, size, row), expert in zip(places, ids, strict=True):
        axes.barh(row, size, 0.5, column, color=_colour(expert) if expert >= 0 else "0.95", edgecolor="white")
        _set_literal(axes.text(column + size / 2, row, "", ha="center", va="center", family="monospace", size=11), text)
        axes.text(column + size / 2, row + 0.42, expert, ha="center", va="center", fontsize=7, color="0.3")
    axes.set(xlim=(0, width), ylim=(line + 0.6, -0.3))
    axes.set_axis_off()
    return figure


def _colour(index: int) -> np.ndarray:
    """The colour for an id: pale, so that black text reads on it. The golden ratio keeps neighbours apart."""
    return np.array([*colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.5, 1), 1])
