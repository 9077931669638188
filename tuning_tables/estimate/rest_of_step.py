"""The time of a decode step outside its GEMMs, which turns a saving in µs into a gain in tokens a second.

The constants were chosen to match live steps on an H100, those that `benchmarks/live_steps.csv` marks as fitted.
"""

from collections.abc import Iterator

from ..devices import Peaks
from ..workload import Shape, Workload

DEFAULT_CONTEXT = 700
"""The tokens that each request has in the KV cache, as under the default load of `tuner bench --engine`."""

_STEP_US, _REQUEST_US = 100.0, 1.0
"""The embedding, sampling and the gap between two steps; and what each request adds to them."""
_LAYER_US = 21.0
"""A layer's launches outside its GEMMs: attention's, the rotary embedding, the KV cache write and the norms."""
_ROUTING_US = 4.0
"""The choice of a layer's top-k experts."""
_KV_BYTES, _KV_SHARE = 2, 0.85
"""The size of a value in the KV cache, and the share of the memory bandwidth at which attention reads it."""
ALL_REDUCES_PER_LAYER = 2
ALL_REDUCE_START_US, LINK_BYTES_PER_US = 8.0, 2e5
"""The start of an all-reduce, and its rate. Both are assumed, since no step has been timed on several GPUs."""
_HOST_US, _HOST_REQUEST_US = 1600.0, 20.0
"""The CPU's time to schedule a step and to take its output; and what each request adds. The GPU works meanwhile."""

_LAYER_OUTPUTS = ("o", "mamba out", "conv out")
"""The labels of the GEMM that ends a layer's attention, or what stands in its place."""


def rest_of_step_us(workload: Workload, m: int, context: int, peaks: Peaks) -> float | None:
    """Return the µs of a decode step of `m` requests outside its GEMMs, or None if the shapes show no attention."""
    shapes = [each for each in (*workload.shapes, *(other.shape for other in workload.other_formats)) if not each.m]
    if not (outputs := list(_labelled(shapes, *_LAYER_OUTPUTS))):
        return None
    layers, hidden = sum(count for _, count in outputs), outputs[0][0].n
    routers = sum(count for _, count in _labelled(shapes, "router"))
    attention_us = m * context * _kv_values(shapes) * _KV_BYTES / (peaks.bytes_per_us * _KV_SHARE)
    all_reduces = ALL_REDUCES_PER_LAYER * layers * (workload.tp > 1 or workload.data_parallel)
    communication_us = all_reduces * all_reduce_us(m, hidden)
    return _STEP_US + m * _REQUEST_US + layers * _LAYER_US + routers * _ROUTING_US + attention_us + communication_us


def all_reduce_us(m: int, hidden: int, start_us: float = ALL_REDUCE_START_US) -> float:
    """Return the assumed time of one all-reduce of `m` tokens that are `hidden` 16-bit values wide."""
    return start_us + 2 * m * hidden / LINK_BYTES_PER_US


def whole_step_us(gpu_us: float, m: int) -> float:
    """Return the time of a decode step of `m` requests that takes the GPU this long. The CPU may take longer."""
    return max(gpu_us, _HOST_US + m * _HOST_REQUEST_US)


def _labelled(shapes: list[Shape], *labels: str) -> Iterator[tuple[Shape, float]]:
    """Yield the shapes that have one of these labels, and their layers. A shape with several shares its count."""
    for shape in shapes:
        own = shape.label.split(", ")
        if matching := sum(label in own for label in labels):
            yield shape, shape.count * matching / len(own)


def _kv_values(shapes: list[Shape]) -> float:
    """Return how many values one token has in this rank's KV cache, over all layers.

    They are the outputs of a layer's first GEMM that are not queries, nor their gates.
    """
    values = 0.0
    query_widths = [shape.k for shape, _ in _labelled(shapes, "o")]
    for shape, layers in _labelled(shapes, "qkv"):
        queries = max((width for width in query_widths if width < shape.n), default=0)
        rest = shape.n - queries
        # Keys and values are twice as wide as the queries, or at most as wide. Anything between holds a gate.
        values += layers * (rest - queries if queries < rest < 2 * queries else rest)
    latent_queries = next((shape.k for shape, _ in _labelled(shapes, "q_b")), 0)
    values += sum(layers * (shape.n - latent_queries) for shape, layers in _labelled(shapes, "qkv_a"))
    return values + sum(layers * shape.n for shape, layers in _labelled(shapes, "kv_a", "k", "v"))
