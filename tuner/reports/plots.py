"""Figures of a table and of the search behind it."""

import html
import io
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from tuning_tables import InputError, Problem, Row, Table, WeightKey
from tuning_tables.devices import KNOWN_PEAKS
from tuning_tables.gains import plotted_speedups
from tuning_tables.keys import dims_text

from ..measure.trials import dimension_columns

KINDS = ("speedup", "roofline", "search")
_MOST_LABELS = 10


def draw(table: Table, kinds: Sequence[str], trials: pd.DataFrame, engine: str | None = None) -> Figure:
    """Return a figure: a speed-up panel for each op, the roofline and the search's progress, where there is data."""
    rows = [row for row in table.rows if row.speedup and not (row.is_wildcard or row.is_fallback)]
    ops = sorted({row.op for row in rows}) if "speedup" in kinds else []
    searched = trials[(trials["phase"] == "search") & (trials["status"] == "ok")]
    roofline, search = bool(rows) and "roofline" in kinds, not searched.empty and "search" in kinds
    if not (count := len(ops) + roofline + search):
        raise InputError(f"{table.name} has no measured rows or recorded trials to draw")
    across = min(count, 2)
    figure = Figure(figsize=(5.5 * across, 3.6 * -(-count // across)), layout="constrained")
    figure.suptitle(f"{table.name} on {table.device}", parse_math=False)
    panels = (figure.add_subplot(-(-count // across), across, at + 1) for at in range(count))
    for op in ops:
        _speedups(next(panels), [row for row in rows if row.op is op], table.limits.arch, engine)
    if roofline:
        _roofline(next(panels), rows, table.device)
    if search:
        _progress(next(panels), searched)
    for panel in figure.axes:
        panel.grid(alpha=0.25)
    return figure


def render(figure: Figure, suffix: str) -> bytes:
    """Return the figure as the content of a ".png", ".svg" or self-contained ".html" file."""
    content = io.BytesIO()
    figure.savefig(content, format="png" if suffix == ".png" else "svg", dpi=110)
    if suffix != ".html":
        return content.getvalue()
    picture = content.getvalue()[content.getvalue().index(b"<svg") :]
    head = f"<!doctype html><meta charset=utf-8><title>{html.escape(figure.get_suptitle())}</title>"
    return f"{head}<style>svg {{ max-width: 100%; height: auto }}</style>\n".encode() + picture


def _measured_m(row: Row) -> int:
    return row.origin.m or row.m or row.m_min


def _speedups(panel: Axes, rows: Sequence[Row], arch: int, engine: str | None) -> None:
    lines: dict[WeightKey, list[tuple[int, float]]] = defaultdict(list)
    over, speedups = plotted_speedups(sorted(rows, key=_measured_m), arch, engine)
    for row, speedup in speedups:
        lines[row.key].append((_measured_m(row), speedup))
    for key, points in sorted(lines.items()):
        panel.plot(
            *zip(*points, strict=True), marker=".", linewidth=1, label=f"N={key.n} K={key.k}{dims_text(key.dims)}"
        )
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter(ScalarFormatter())
    panel.set(title=rows[0].op, xlabel="M", ylabel=f"speed-up over {over}")
    if len(lines) <= _MOST_LABELS:
        panel.legend(fontsize=7)


def _roofline(panel: Axes, rows: Sequence[Row], device: str) -> None:
    for op in sorted({row.op for row in rows}):
        cases = [(Problem.of(row.key, _measured_m(row)), row.time_us or 1) for row in rows if row.op is op]
        points = [(problem.flops / problem.traffic_bytes, problem.flops / time / 1e6) for problem, time in cases]
        panel.scatter([x for x, _ in points], [y for _, y in points], s=6, label=op)
    if peaks := KNOWN_PEAKS.get(device):
        intensity = np.geomspace(1, 20_000, 200)
        for width in {2 // row.op.element_bytes for row in rows}:
            ceiling = np.minimum(intensity * peaks.bytes_per_us, width * peaks.half_flops_per_us) / 1e6
            panel.plot(intensity, ceiling, color="black", linewidth=0.8)
    panel.set(title="roofline", xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="TFLOP/s")
    panel.legend(fontsize=7)


def _progress(panel: Axes, trials: pd.DataFrame) -> None:
    trials = trials.assign(ratio=trials["time_us"] / trials["baseline_us"]).sort_values("number")
    problems = trials.groupby(["op", "m", "n", "k", *dimension_columns(trials)], dropna=False)["ratio"]
    behind = 100 * (problems.cummin() / problems.transform("min") - 1)
    by_trial = behind.groupby(trials["number"] + 1)
    panel.plot(by_trial.mean(), label="mean")
    panel.plot(by_trial.quantile(0.9), label="9 problems in 10")
    panel.set(title="search", xlabel="trials", ylabel="% behind the search's final best")
    panel.legend(fontsize=7)
