"""Launching a LoRA call: the shrink kernel, the GEMM, and any kernel that expands after it."""

import ctypes
import threading
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from tuning_tables import DeviceLimits

from ....cuda import driver
from ....cuda.cache import Binary
from ....cuda.launcher import Launcher, launch_config
from ... import scratch
from ...call import Call
from ...families.lora import A_NAMES, B_NAMES, LoraArgs
from ..launch import Sm90Launch
from .params import ExpandParams
from .plan import plan_expand, plan_shrink
from .programs import WINDOW, LoraVariant, expand_shared_bytes, shrink_shared_bytes


def _expand_launch(kernel: Binary, rank: int, call: Call, index: int) -> tuple[ExpandParams, Callable[[int], None]]:
    params, blocks = plan_expand(call)
    shape = launch_config([blocks], WINDOW, expand_shared_bytes(rank), dependent=call.dependent)
    function = driver.load_function(kernel.image, kernel.entry, index)
    return params, Launcher(function, shape, [ctypes.addressof(params)], index).launch


class LoraLaunch:
    """A `Launch` that also takes the operands that `backends/families/lora.py` lists."""

    def __init__(
        self, gemm: Sm90Launch, binary: Binary, variant: LoraVariant, call: Call, index: int, limits: DeviceLimits
    ) -> None:
        args: LoraArgs = call.family_args
        self._gemm, widths = gemm, args.widths
        self._expand_params: Any = self._gemm.params
        self._expand = None
        if variant.expands_after:
            self._expand_params, self._expand = _expand_launch(binary.kernels[3], variant.rank, call, index)
        else:
            self._expand_params.slots_of_adapters = args.slots
        self._expand_params.wide_ids, self._expand_params.slices = args.wide_ids, len(widths)
        self._expand_params.slice_starts[1 : 1 + len(widths)] = list(accumulate(widths))
        self._expand_params.slot_rows[: len(widths)] = [call.n if args.packed else width for width in widths]
        self._params, blocks, row_groups = plan_shrink(variant, call, limits)
        kernel = binary.kernels[1 if row_groups == 1 else 2]
        function = driver.load_function(kernel.image, kernel.entry, index)
        if row_groups == 1:
            driver.prefer_shared_memory(function, index)
        shared_bytes = shrink_shared_bytes(row_groups)
        shape = launch_config([blocks], WINDOW, shared_bytes, cluster=self._params.splits, dependent=call.dependent)
        self._shrink = Launcher(function, shape, [ctypes.addressof(self._params)], index).launch
        self._slices = len(widths)
        self._scratch_bytes = 2 * call.m * len(widths) * variant.rank + 4 * args.slots  # and each late scale
        self._index, self._lock = index, threading.Lock()

    def __call__(
        self, stream: int, *, x: int, ids: int, lora_scales: int = 0, lora_ranks: int = 0, **addresses: int
    ) -> None:
        shrink, expand = self._params, self._expand_params
        shrunk = scratch.allocate(self._scratch_bytes, self._index, stream)
        try:
            with self._lock:
                for at in range(self._slices):
                    shrink.lora_a[at], expand.lora_b[at] = addresses.pop(A_NAMES[at]), addresses.pop(B_NAMES[at])
                shrink.x, shrink.lora_scales, shrink.lora_ranks = x, lora_scales, lora_ranks
                shrink.ids = expand.ids = ids
                shrink.shrunk = expand.shrunk = shrunk
                self._shrink(stream)
                self._gemm.run(stream, **addresses)
                if self._expand:
                    expand.d = addresses["d"]
                    self._expand(stream)
        finally:
            scratch.release(shrunk)
