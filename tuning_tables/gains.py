"""A row's gain in the terms of whoever runs it: over each serving engine's kernel first, and then over its baseline."""

from collections.abc import Iterable

from .keys import ENGINES, engine_of
from .rivals import TORCH_OPS, baseline_name, baseline_names, engine_calls, rival_us, speedup_over
from .rows import Row


def engine_speedups(row: Row, arch: int) -> dict[str, float]:
    """Return a row's speed-up over the stock kernel of each engine that calls its op and that it raced."""
    if row.op.family.fuses and row.op in TORCH_OPS:  # it raced our own separate steps, and not an engine's
        return {}
    callers = (engine for engine in ENGINES if engine_calls(engine, row.weight, arch))
    return {engine: speedup for engine in callers if (speedup := speedup_over(row, engine, arch))}


def gain_text(row: Row, arch: int, engine: str | None = None) -> str:
    """Return a row's speed-ups in words, such as "1.15 times vllm, 1.20 times sglang, 1.40 times torch".

    `engine` comes first. The text is empty for a row that was never measured.
    """
    speedups = {} if engine_of(row.dims) else engine_speedups(row, arch)
    parts = [
        f"{speedups[name]:.2f} times {name}" + "'s stand-in" * (rival_us(row, name, arch) is None)
        for name in sorted(speedups, key=lambda name: name != engine)
    ]
    return ", ".join(parts + ([f"{row.speedup:.2f} times {baseline_name(row.key)}"] if row.speedup else []))


def plotted_speedups(rows: Iterable[Row], arch: int, engine: str | None = None) -> tuple[str, list[tuple[Row, float]]]:
    """Return what one plot of these rows compares with, and the speed-up of each row that raced that.

    It is `engine`, or by default vLLM, unless twice as many rows raced SGLang. It is the rows' baseline if none
    raced the engine, and by default for the ops in which the engines call torch.
    """
    measured = [(row, engine_speedups(row, arch)) for row in rows]
    raced = {name: [(row, gains[name]) for row, gains in measured if name in gains] for name in ENGINES}
    most = max(map(len, raced.values()))
    name = engine or next(name for name in ENGINES if 2 * len(raced[name]) >= most)
    if raced[name] and (engine or any(row.op not in TORCH_OPS for row, _ in measured)):
        return name + "'s own config" * all(engine_of(row.dims) for row, _ in raced[name]), raced[name]
    timed = [(row, row.speedup) for row, _ in measured if row.speedup]
    return baseline_names(row.key for row, _ in timed), timed
