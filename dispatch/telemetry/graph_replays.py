"""Counting the replays of CUDA graphs, so that the calls which a graph holds count each time that it runs.

An engine keeps graphs for each size of step, and a replay runs no Python of ours. So each graph notes which calls
were made while it was captured, and a replay adds one to a number. The multiplying is left to whoever reads the counts.
"""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

from ..logs import warn_once
from .records import GraphCalls, Records


def count_replays(graph_class: Any, records: Callable[[], Records]) -> None:
    """Make `torch.cuda.CUDAGraph` count its replays from now on. `records` returns the records that are in force."""
    if hasattr(graph_class, "gemm_dispatch_calls"):
        return
    begin, end, replay = graph_class.capture_begin, graph_class.capture_end, graph_class.replay
    if len(signature(replay).parameters) != 1:  # passing any on would triple what a replay pays for its count
        raise TypeError("CUDAGraph.replay now takes arguments")

    def note(graph: Any, step: Callable[[], GraphCalls | None]) -> None:
        try:
            graph.gemm_dispatch_calls = step() or graph.gemm_dispatch_calls
        except Exception as error:  # counting must never cost the engine its graph
            warn_once(f"the calls in a CUDA graph are counted only once: {error!r}")

    @wraps(begin)
    def note_and_begin(graph: Any, *arguments: Any, **options: Any) -> Any:
        note(graph, lambda: records().begin_capture(graph))
        return begin(graph, *arguments, **options)

    @wraps(end)
    def end_and_note(graph: Any, *arguments: Any, **options: Any) -> Any:
        result = end(graph, *arguments, **options)
        note(graph, lambda: records().end_capture(graph.gemm_dispatch_calls))
        return result

    @wraps(replay)
    def count_and_replay(graph: Any) -> Any:
        graph.gemm_dispatch_calls.replays += 1
        return replay(graph)

    graph_class.gemm_dispatch_calls = GraphCalls()  # for a graph that was captured before now
    graph_class.capture_begin, graph_class.capture_end = note_and_begin, end_and_note
    graph_class.replay = count_and_replay
