"""A launch of the Hopper kernel with everything but the addresses and the stream made ready."""

import ctypes
import struct
import threading
from functools import cache
from typing import Any

from tuning_tables import DeviceLimits, Sm90Config
from tuning_tables.configs.sm90_layout import SLICE_BYTES, STORE_BOX

from ...cuda import driver
from ...cuda.cache import Binary
from ...cuda.launcher import Launcher, launch_config
from ...cuda.tensor_map import tensor_map
from ...errors import UnsupportedCallError
from ..base import Call
from .plan import plan

_write_addresses = struct.Struct("5Q").pack_into


class Sm90Launch:
    """A `Launch`. Its tensor maps and parameters are patched in place, under a lock."""

    __slots__ = ("_index", "_launcher", "_lock", "_maps", "_params", "_replace")

    def __init__(self, binary: Binary, config: Sm90Config, call: Call, index: int, limits: DeviceLimits) -> None:
        layout = config.layout(call.op)
        shared_bytes, cluster = layout.offsets(limits.shared_bytes).end, config.cluster_blocks
        function = driver.load_function(binary.image, binary.entry, index)
        ready = plan(config, call, limits, _resident_clusters(function, layout.threads, shared_bytes, cluster, index))
        size, size_w = call.op.element_bytes, max(1, call.op.weight_bytes(1))
        columns_w, stride_w = (call.op.weight_bytes(count) // size_w for count in (call.k, call.stride_w))
        with driver.on_card(index):
            self._maps = (
                tensor_map(call.m, call.k, call.stride_a, size, ready.box_rows_a, SLICE_BYTES // size),
                tensor_map(call.n, columns_w, stride_w, size_w, ready.box_rows_w, SLICE_BYTES // size_w),
                tensor_map(call.m, call.n, call.stride_d, 2, STORE_BOX, STORE_BOX),
            )
        self._params = ready.params
        self._launcher = Launcher(
            function,
            launch_config([ready.blocks], layout.threads, shared_bytes, cluster=cluster, dependent=call.dependent),
            [*(each.getPtr() for each in self._maps), ctypes.addressof(self._params)],
            index,
        )
        self._replace = driver.api().cuTensorMapReplaceAddress
        self._index = index
        self._lock = threading.Lock()

    def __call__(self, a: int, w: int, d: int, scale_a: int, scale_w: int, bias: int, stream: int) -> None:
        with self._lock:
            (map_a, map_w, map_d), replace = self._maps, self._replace
            if replace(map_a, a)[0] or replace(map_w, w)[0] or replace(map_d, d)[0]:
                with driver.on_card(self._index):  # a thread that has not used CUDA yet has no context
                    for each, address in zip(self._maps, (a, w, d), strict=True):
                        driver.checked(replace(each, address))
            _write_addresses(self._params, 0, d, scale_a, scale_w, bias, w)
            self._launcher(stream)


@cache
def _resident_clusters(function: Any, threads: int, shared_bytes: int, cluster: int, index: int) -> int:
    cu = driver.api()
    with driver.on_card(index):
        if cluster > 1:
            shape = launch_config([cluster], threads, shared_bytes, cluster=cluster)
            count = driver.checked(cu.cuOccupancyMaxActiveClusters(function, shape))
        else:
            each = driver.checked(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes))
            count = each * driver.card(index).limits.sm_count
    if not count:
        raise UnsupportedCallError(f"this card cannot hold a cluster of {cluster} such blocks")
    return int(count)
