"""Charts of speed-up against M, as coordinates for an inline SVG."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from tuning_tables import Row, Table
from tuning_tables.gains import plotted_speedups
from tuning_tables.keys import WeightKey

from .weight_labels import weight_text

WIDTH, HEIGHT = 380, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 36, 18, 8, 22
_MOST_LINES = 12


class Chart(NamedTuple):
    op: str
    baseline: str
    lines: list[tuple[str, str]]
    """Each weight's label and points."""
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]
    left_out: int


def charts(table: Table, rows: Iterable[Row], engine: str | None = None) -> list[Chart]:
    """Return a chart for each op that has measured rows among a table's `rows`. It is over an engine, if they raced."""
    by_op: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if row.speedup and not row.is_fallback:
            by_op[row.op].append(row)
    return [_chart(op, *plotted_speedups(group, table.limits.arch, engine)) for op, group in sorted(by_op.items())]


def _chart(op: str, baseline: str, measured: Iterable[tuple[Row, float]]) -> Chart:
    weights: dict[WeightKey, list[tuple[int, float]]] = defaultdict(list)
    for row, speedup in measured:
        weights[row.key].append((row.origin.m or row.m or row.m_min, speedup))
    shown = {
        weight: sorted(points)[:: 1 + len(points) // 200] for weight, points in sorted(weights.items())[:_MOST_LINES]
    }
    sizes, speedups = zip(*(point for points in shown.values() for point in points), strict=True)
    steps = (digit * 10.0**power for power in count(-1) for digit in (1, 2, 5))
    step = next(step for step in steps if max(*speedups, 1) - min(*speedups, 1) <= 5 * step)
    low, high = math.floor(min(*speedups, 1) / step), math.ceil(max(*speedups, 1.01) / step)
    first, last = math.floor(math.log2(min(sizes))), math.ceil(math.log2(max(sizes) + 0.5))

    def x(m: float) -> float:
        return round(_LEFT + (math.log2(m) - first) / (last - first) * (WIDTH - _LEFT - _RIGHT), 1)

    def y(speedup: float) -> float:
        return round(_TOP + (high - speedup / step) / (high - low) * (HEIGHT - _TOP - _BOTTOM), 1)

    # The first point is doubled, so that a line of one point still shows as a dot.
    lines = [
        (weight_text(key), " ".join(f"{x(m)},{y(s)}" for m, s in points[:1] + points)) for key, points in shown.items()
    ]
    x_ticks = [(x(2**power), 2**power) for power in range(first, last + 1, 1 + (last - first) // 7)]
    y_ticks = [(y(level * step), f"{level * step:.4g}") for level in range(low, high + 1)]
    return Chart(op, baseline, lines, x_ticks, y_ticks, len(weights) - len(shown))
