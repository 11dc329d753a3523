"""A sweep's rows as a table, a picture and a file."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax

from moe_jax import plots
from moe_jax.bench.measure import Case, measure_ceiling
from moe_jax.commands import cli, reporting
from moe_jax.errors import printable
from moe_jax.files import write_atomically
from moe_jax.moe.config import MoEConfig

FORMAT_VERSION = 1

type Row = dict[str, Any]


def _varied(rows: list[Row]) -> list[str]:
    """List the options that the sweep varies, besides the tokens and the layout."""
    return [name for name in Case._fields[2:] if len({row[name] for row in rows}) > 1]


def _label(row: Row, varied: list[str]) -> str:
    words = {
        "num_slots": f"{row['num_slots'] or 'no spare'} slots",
        "gradients": "gradients" if row["gradients"] else "forward",
        "activations": f"{row['activations'] or 'unrounded'} activations",
    }
    return ", ".join([row["layout"], *(printable(words.get(name, row[name])) for name in varied)])


def print_table(rows: list[Row]) -> None:
    ceiling, console = measure_ceiling(), reporting.console()
    varied = _varied(rows)
    title = f"Measured ceiling: {ceiling.flops / 1e12:.3g} TFLOP/s, {ceiling.bandwidth / 1e9:,.0f} GB/s"
    table = cli.table(title, "Case, fastest first", "tokens", "ms", "TFLOP/s", "GB/s", "of ceiling", "imbalance")
    formats = {
        "tokens": ",",
        "latency_ms": ".3f",
        "tflops": ".3g",
        "gb_per_second": ",.1f",
        "share_of_ceiling": ".0%",
        "rank_imbalance": ".2f",
    }
    for row in sorted(
        (row for row in rows if row["status"] == "success"), key=lambda row: (row["tokens"], row["latency_ms"])
    ):
        table.add_row(_label(row, varied), *(format(row[name], spec) for name, spec in formats.items()))
    console.print(table)
    for row in rows:
        if row["status"] != "success":
            console.print(
                f"{row['status']}: {_label(row, varied)}, {row['tokens']:,} tokens. {row['reason']}", soft_wrap=True
            )


def write_json(path: Path, model: str | None, config: MoEConfig, rows: list[Row]) -> None:
    ceiling = measure_ceiling()
    content = {
        "format_version": FORMAT_VERSION,
        "model": model,
        "config": dataclasses.asdict(config),
        "environment": {"jax": jax.__version__, "device": jax.devices()[0].device_kind, "devices": jax.device_count()},
        "ceiling": {"tflops": ceiling.flops / 1e12, "gb_per_second": ceiling.bandwidth / 1e9},
        "results": rows,
    }
    write_atomically(path, json.dumps(content, indent=1).encode())


def write_plot(path: Path, model: str | None, rows: list[Row]) -> None:
    figure, axes = plots.canvas(
        8, 4.5, title=f"{model or 'One layer'} on {jax.devices()[0].device_kind}", xlabel="tokens", ylabel="ms"
    )
    lines: dict[str, list[tuple[int, float]]] = {}
    varied = _varied(rows)
    for row in (row for row in rows if row["status"] == "success"):
        lines.setdefault(_label(row, varied), []).append((row["tokens"], row["latency_ms"]))
    drawn = {label: axes.loglog(*zip(*sorted(points), strict=True), marker="o")[0] for label, points in lines.items()}
    if drawn:
        counts = sorted({tokens for points in lines.values() for tokens, _ in points})
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.set_xticks([], minor=True)
        plots.add_legend(figure, drawn, loc="outside right upper", fontsize=8)
    plots.save(figure, path)
