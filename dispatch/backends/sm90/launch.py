"""A prepared launch of the Hopper GEMM, which needs only the addresses and the stream."""

import ctypes
import threading
from functools import cache
from typing import Any

from tuning_tables import DeviceLimits, Sm90Config

from ...cuda import driver
from ...cuda.cache import Binary
from ...cuda.launcher import Launcher, launch_config
from ...cuda.tensor_map import tensor_map
from ...errors import UnsupportedCallError
from ..call import Call
from .params import ParamsType, write_addresses
from .plan import plan

_UNKNOWN = (-1, -1, -1)


class Sm90Launch:
    """A prepared Hopper GEMM. Each launch updates its tensor maps and `Params` in place, under a lock."""

    __slots__ = (
        "_addresses",
        "_group_maps",
        "_index",
        "_launch",
        "_lock",
        "_maps",
        "_replace",
        "_stages_output",
        "params",
    )

    def __init__(
        self, binary: Binary, config: Sm90Config, call: Call, index: int, limits: DeviceLimits, params_type: ParamsType
    ) -> None:
        layout, cluster = config.layout(call.op), config.cluster_blocks
        function = driver.load_function(binary.image, binary.entry, index)
        resident = _resident_clusters(function, layout.threads, layout.offsets(limits.shared_bytes).end, cluster, index)
        self.params, blocks, shared_bytes, shapes = plan(config, call, limits, resident, params_type)
        with driver.on_gpu(index):
            maps = tuple(map(tensor_map, shapes))
        self._maps, self._group_maps = maps[:3], maps[3:]
        shape = launch_config([blocks], layout.threads, shared_bytes, cluster=cluster, dependent=call.dependent)
        arguments = [*(each.getPtr() for each in maps), ctypes.addressof(self.params)]
        self._launch = Launcher(function, shape, arguments, index).launch
        self._stages_output = layout.store_buffers(limits.shared_bytes) > 0
        self._replace = driver.api().cuTensorMapReplaceAddress
        self._addresses, self._index = _UNKNOWN, index
        self._lock = threading.Lock()

    def run(
        self,
        stream: int,
        *,
        a: int,
        w: int,
        d: int,
        scale_a: int = 0,
        scale_w: int = 0,
        offset_w: int = 0,
        bias: int = 0,
    ) -> None:
        """Launch the GEMM. This method is a `Launch`."""
        with self._lock:
            (map_a, map_w, map_d), point = self._maps, self._replace
            known_a, known_w, known_d = self._addresses  # an engine's layers often reuse the same places
            if (
                (a != known_a and point(map_a, a)[0])
                or (w != known_w and point(map_w, w)[0])
                or (d != known_d and self._stages_output and point(map_d, d)[0])
            ):
                self._addresses = _UNKNOWN
                self._point_in_context(self._maps, (a, w, d))
            self._addresses = a, w, d
            if of_groups := self._group_maps:
                if point(of_groups[0], scale_w)[0] or (offset_w and point(of_groups[1], offset_w)[0]):
                    self._point_in_context(of_groups, (scale_w, offset_w or scale_w))
                self.params.offset_w = offset_w
            write_addresses(self.params, 0, d, scale_a, scale_w, bias, w)
            self._launch(stream)

    def _point_in_context(self, maps: tuple[Any, ...], addresses: tuple[int, ...]) -> None:
        """Give tensor maps their addresses after a failure: a thread that has not used CUDA yet has no context."""
        with driver.on_gpu(self._index):
            for each, address in zip(maps, addresses, strict=True):
                driver.checked(self._replace(each, address))


@cache
def _resident_clusters(function: Any, threads: int, shared_bytes: int, cluster: int, index: int) -> int:
    """Return how many clusters of a kernel the GPU runs at once."""
    cu = driver.api()
    with driver.on_gpu(index):
        if cluster > 1:
            shape = launch_config([cluster], threads, shared_bytes, cluster=cluster)
            count = driver.checked(cu.cuOccupancyMaxActiveClusters(function, shape))
        else:
            each = driver.checked(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes))
            count = each * driver.gpu(index).limits.sm_count
    if not count:
        raise UnsupportedCallError(f"this GPU cannot hold a cluster of {cluster} such blocks")
    return int(count)
