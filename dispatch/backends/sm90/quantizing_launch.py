"""Launches of a gated product whose result is e4m3. They also take `scale_d`: its scales, or its one fixed scale."""

import threading
from collections.abc import Callable

from .. import scratch
from ..base import Call
from ..elementwise.launch import ElementwiseLaunch, RowLayout
from ..elementwise.program import ElementwiseSpec
from .launch import Sm90Launch


def in_tile(product: Sm90Launch) -> Callable[..., None]:
    """For a kernel whose epilogue quantises."""
    lock = threading.Lock()

    def launch(stream: int, *, scale_d: int, **addresses: int) -> None:
        with lock:
            product.params.scale_d = scale_d
            product.run(stream, **addresses)

    return launch


def in_two_steps(product: Sm90Launch, call: Call, index: int) -> Callable[..., None]:
    """Where a scale spans several tiles, the product leaves 16 bits in scratch memory for a small kernel."""
    rows = RowLayout(call.m, call.n // 2, call.stride_d, releases_early=True)  # only it reads the scratch memory
    quantize = ElementwiseLaunch(ElementwiseSpec(call.half_out, quantizing=call.quantizing), rows, index)

    def launch(stream: int, *, d: int, scale_d: int, **addresses: int) -> None:
        between = scratch.allocate(2 * call.m * call.stride_d, index, stream)
        try:
            product.run(stream, d=between, **addresses)
            quantize(stream, x=between, out=d, scales=scale_d)
        finally:
            scratch.release(between)

    return launch
