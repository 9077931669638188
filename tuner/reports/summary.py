"""Speed-ups by shape, from the times that rows were stored with."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tuning_tables import Row, TorchConfig
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.gains import engine_speedups
from tuning_tables.keys import ENGINES, Dims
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


def by_shape(rows: Iterable[Row], arch: int) -> list[dict[str, Any]]:
    """Return a record for each weight: its number of rows, and its mean speed-ups in decode and in prefill.

    Those are over the baseline, and under `engines` over each engine that raced.
    """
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
            **_by_phase([(row, row.speedup) for row in group]),
            "engines": _by_engine(group, arch),
        }
        for (n, k, op, dims), group in sorted(groups.items())
    ]


def _by_engine(rows: Sequence[Row], arch: int) -> dict[str, dict[str, float | None]]:
    gains = [(row, engine_speedups(row, arch)) for row in rows]
    timed = {engine_in(name) for row in rows for name in row.origin.rivals_us}
    raced = (engine for engine in ENGINES if engine in timed and any(engine in each for _, each in gains))
    return {engine: _by_phase([(row, each.get(engine)) for row, each in gains]) for engine in raced}


def _by_phase(speedups: Sequence[tuple[Row, float | None]]) -> dict[str, float | None]:
    return {
        "decode_speedup": geometric_mean(speedup for row, speedup in speedups if row.m_min <= DECODE_UP_TO),
        "prefill_speedup": geometric_mean(speedup for row, speedup in speedups if row.m_min > DECODE_UP_TO),
    }
