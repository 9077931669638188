"""Speed-ups by shape, from the times that rows were stored with."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tuning_tables import Row, TorchConfig
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.keys import Dims
from tuning_tables.rivals import engine_in


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None


def speedups_over_engines(rows: Iterable[Row]) -> dict[str, list[float]]:
    """Return, for each engine's kernel by name, its time over that of each row that raced it."""
    speedups: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for rival, time_us in row.origin.rivals_us.items():
            if engine_in(rival) and row.time_us:
                speedups[rival].append(time_us / row.time_us)
    return dict(sorted(speedups.items()))


def by_shape(rows: Iterable[Row]) -> list[dict[str, Any]]:
    """Return a record for each weight: its number of rows, and its mean speed-ups in decode and in prefill."""
    groups: dict[tuple[int, int, str, Dims], list[Row]] = defaultdict(list)
    for row in rows:
        if not row.is_fallback:
            groups[row.n, row.k, row.op, row.dims].append(row)
    return [
        {
            "op": op,
            "n": n,
            "k": k,
            **dict(dims),
            "rows": len(group),
            "torch_rows": sum(isinstance(row.config, TorchConfig) for row in group),
            "decode_speedup": geometric_mean(row.speedup for row in group if row.m_min <= DECODE_UP_TO),
            "prefill_speedup": geometric_mean(row.speedup for row in group if row.m_min > DECODE_UP_TO),
        }
        for (n, k, op, dims), group in sorted(groups.items())
    ]
