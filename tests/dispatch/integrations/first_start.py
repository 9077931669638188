"""Tuning at an engine's start with no GPU. The plugin and the tuner's process are real, and the times are made up."""

from pathlib import Path

import dispatch
from dispatch.integrations.startup import process, tuning
from dispatch.integrations.worker import WORKER
from tuning_tables.keys import is_chained

ROOT = Path(__file__).parents[3]
TOKENS = 8
"""The largest step of the engines in these tests, which gives each weight one bucket."""


def install(monkeypatch, folder):
    """Return a function that lists the ids of the tuner's processes so far. The stand-in GPU must be installed too."""
    monkeypatch.setattr(process, "MODULE", "tests.tuner.startup_on_cpu")
    monkeypatch.setattr(process, "free_bytes", lambda _: 0)
    monkeypatch.setattr(tuning, "resolve_device", lambda _: 0)
    monkeypatch.setattr(WORKER, "tuning_seconds", 0.0)
    monkeypatch.setenv("DISPATCH_TUNE_SECONDS", "400")  # so that a slow machine finishes too
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("TEST_STARTS", str(starts := folder / "starts"))
    starts.touch()
    return lambda: list(map(int, starts.read_text().split()))


def check_every_call_hits(run, starts, *, fused):
    """`run` takes a number of tokens. The rows that the start made must be all that the engine's own calls look up."""
    for m in (1, 2, TOKENS):
        run(m)
    stats = dispatch.stats()
    assert (len(starts()), [miss for miss in stats.by_miss if miss.curable], stats.torch_hits) == (1, [], 0)
    assert {use.table for use in stats.by_row} == {"startup"}
    assert {is_chained(use.row.dims) for use in stats.by_row if use.row.op.family.takes("chained")} <= {fused}
    assert any(use.row.op.is_gated for use in stats.by_row) == fused
    return {use.row.op for use in stats.by_row}
