"""Launching the kernels of an MoE layer or a grouped GEMM."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tuning_tables import Op

from ...cuda import driver
from ...cuda.cache import Binary
from ...cuda.launcher import Launcher, launch_config
from ...cuda.tensor_map import tensor_map
from .. import scratch
from .params import write_addresses
from .plan import MoePlan


class Sm90MoeLaunch:
    """The prepared launches of one plan. Each call patches their tensor maps and `MoeParams`, under a lock."""

    def __init__(self, binaries: Sequence[Binary], plan: MoePlan, op: Op, index: int, dependent: bool) -> None:
        self._plan, self._index, self._lock = plan, index, threading.Lock()
        self._gated_rows_at = plan.moe_params.h8_at if op.is_fp8 else plan.moe_params.h_at
        self._maps_scales = op.is_weight_only
        self._replace = driver.api().cuTensorMapReplaceAddress
        self._maps: list[Any] = []
        self._launches = []
        for at, (binary, planned) in enumerate(zip(binaries, plan.launches, strict=True)):
            with driver.on_gpu(index):
                self._maps += (maps := [tensor_map(shape) for shape in planned.maps])
            structures = [plan.moe_params] if planned.params is None else [plan.moe_params, planned.params]
            arguments = [*(each.getPtr() for each in maps), *map(ctypes.addressof, structures)]
            shape = launch_config(
                [planned.blocks], planned.threads, planned.shared_bytes, dependent=dependent or at > 0
            )
            function = driver.load_function(binary.image, binary.entry, index)
            self._launches.append(Launcher(function, shape, arguments, index).launch)
        # With a fixed scale, the gate-up GEMM quantizes its own output.
        launches = zip(self._launches, (planned.kernel.name for planned in plan.launches), strict=True)
        self._launches_with_fixed_scale = [each for each, name in launches if op.is_blockwise or name != "quantize"]
        if op.is_moe:
            self._unused_map = self._maps.pop(0)  # the gate-up GEMM gathers its tokens without TMA

    def moe(
        self,
        stream: int,
        *,
        a: int,
        w: int,
        w2: int,
        d: int,
        topk_ids: int,
        topk_weights: int,
        expert_map: int = 0,
        scale_w: int = 0,
        scale_w2: int = 0,
        scale_a: int = 0,
        scale_a2: int = 0,
        bias_w: int = 0,
        bias_w2: int = 0,
        zero_points_w: int = 0,
        zero_points_w2: int = 0,
    ) -> None:
        """Launch an MoE layer on the operands at these addresses. This is the backend's `MoeLaunch`."""
        memory = scratch.allocate(self._plan.scratch_bytes, self._index, stream)
        gated_rows = memory + self._gated_rows_at
        mapped: tuple[int, ...]
        if zero_points_w:
            mapped, factors = (w, scale_w, zero_points_w, gated_rows, w2, scale_w2, zero_points_w2), (0, 0)
        elif self._maps_scales:
            mapped, factors = (w, scale_w, gated_rows, w2, scale_w2), (bias_w, bias_w2)
        else:
            mapped, factors = (w, gated_rows, w2), (scale_w, scale_w2)
        operands = (a, d, topk_ids, topk_weights, expert_map, *factors, scale_a, scale_a2)
        launches = self._launches_with_fixed_scale if scale_a2 else self._launches
        self._run(launches, stream, memory, mapped, operands)

    def grouped(self, stream: int, *, a: int, w: int, d: int, offsets: int) -> None:
        """Launch a grouped GEMM on the operands at these addresses. This is the backend's `GroupedLaunch`."""
        memory = scratch.allocate(self._plan.scratch_bytes, self._index, stream)
        self._run(self._launches, stream, memory, (a, w), (a, d, offsets, 0, 0, 0, 0, 0, 0))

    def _run(
        self,
        launches: Sequence[Callable[[int], None]],
        stream: int,
        memory: int,
        mapped: Sequence[int],
        operands: Sequence[int],
    ) -> None:
        """Write the addresses in `mapped` to the tensor maps and `operands` to `MoeParams`, and launch each kernel."""
        try:
            with self._lock:
                if any(self._replace(each, address)[0] for each, address in zip(self._maps, mapped, strict=True)):
                    with driver.on_gpu(self._index):  # a thread that has not used CUDA yet has no context
                        for each, address in zip(self._maps, mapped, strict=True):
                            driver.checked(self._replace(each, address))
                write_addresses(self._plan.moe_params, 0, *operands, memory)
                for launch in launches:
                    launch(stream)
        finally:
            scratch.release(memory)
