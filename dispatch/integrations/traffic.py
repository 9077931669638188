"""Counting a worker's calls as its traffic runs them, for the table server and for the engine's own /metrics."""

import torch

import dispatch
from tuning_tables.catalog import is_url
from tuning_tables.errors import printable

from .. import runtime
from ..telemetry.engine_metrics import MetricsWriter, metrics_folder
from ..telemetry.graph_replays import count_replays
from .worker import WORKER


def start_counting(engine: str, model: str) -> None:
    """Count each replay of the CUDA graphs that are captured from now on. A second model counts as the first."""
    count_replays(torch.cuda.CUDAGraph, lambda: runtime.current().records)
    if not (settings := runtime.current().settings).model:
        settings = dispatch.configure(model=str(model), rival=engine)
    if not (WORKER.metrics or settings.disable) and (folder := metrics_folder()):
        labels = {"model": printable(settings.model or ""), "engine": engine, "channel": _channel(settings.tables)}
        WORKER.metrics = MetricsWriter(folder, labels, lambda: runtime.current().records.totals())


def _channel(sources: tuple[str, ...]) -> str:
    """Return the channel of the server that this host reports to, or nothing if it has none."""
    from tuning_tables.remote import Address

    return next((Address.parse(source).channel for source in sources if is_url(source)), "")
