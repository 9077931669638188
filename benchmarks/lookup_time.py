"""A warm `dispatch.lookup`, with few rows loaded and with many: `python benchmarks/lookup_time.py`."""

import random
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path

import dispatch
from tuning_tables import Table, WeightKey, find_table, write_table


def large_table(rows: int) -> Table:
    """Return a large table that repeats ten shipped rows, each time with another N."""
    shipped = find_table("llama_8b_fp8", "h100").table
    pattern = [row for row in shipped.rows if row.key == WeightKey("fp8_row", 4096, 4096)][:10]
    made = (replace(row, n=16 * weight) for weight in range(1, rows // 10 + 1) for row in pattern)
    return replace(shipped, name="large", rows=tuple(made))


def microseconds(rows: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        dispatch.configure(tables=write_table(large_table(rows), Path(folder)))
        problems = [(random.randint(1, 128), 16 * random.randint(1, rows // 10)) for _ in range(1000)]
        times = timeit.repeat(lambda: [dispatch.lookup(m, n, 4096, "fp8_row", "h100") for m, n in problems], number=10)
    return min(times) / 10 / len(problems) * 1e6


if __name__ == "__main__":
    for count in (100, 100_000):
        print(f"{count} rows: {microseconds(count):.2f} µs")
