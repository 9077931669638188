"""Launching a LoRA call: the shrink kernel, the GEMM, and any kernel that expands after it."""

import ctypes
import threading
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from tuning_tables import DeviceLimits

from ....cuda import driver
from ....cuda.cache import Binary
from ....cuda.launcher import Launcher, ceil_div, launch_config
from ... import scratch
from ...call import Call
from ...families.lora import A_NAMES, B_NAMES, LoraArgs
from ..launch import Sm90Launch
from .params import ExpandParams, ShrinkParams
from .programs import (
    EXPAND_COLUMNS,
    EXPAND_GROUP,
    GROUP,
    MAX_SPLITS,
    WINDOW,
    LoraVariant,
    expand_shared_bytes,
    shrink_shared_bytes,
)

_K_AT_ONCE = 1024
"""How much of K one block of the few-token shrink kernel loads at once."""


def plan_shrink(variant: LoraVariant, call: Call, limits: DeviceLimits) -> tuple[ShrinkParams, int, int]:
    """Return the shrink kernel's arguments for a call, its number of blocks, and the row groups of each block."""
    args, groups = call.family_args, _most_groups(call, GROUP)
    row_groups, slices = variant.row_groups if call.m > WINDOW else 1, len(args.widths)
    row_blocks = slices * variant.rank // (8 * row_groups)
    sizes = {"m": call.m, "k": call.k, "slots": args.slots, "slices": slices, "stride_x": args.stride_x}
    clusters = ceil_div(call.m, WINDOW) * groups * row_blocks
    splits = _splits(call.k, limits.sm_count // clusters) if row_groups == 1 else 1
    params = ShrinkParams(**sizes, wide_ids=args.wide_ids, groups=groups, row_blocks=row_blocks, splits=splits)
    return params, clusters * splits, row_groups


def _most_groups(call: Call, size: int) -> int:
    """Return the most groups of `size` tokens that any ids can make in one window. Spare blocks exit at once."""
    tokens = min(call.m, WINDOW)
    return (tokens + (size - 1) * min(call.family_args.slots, tokens)) // size


def _splits(k: int, sms: int) -> int:
    """Return the fewest splits of K that give each block the fewest loads. An SM holds one block beside the GEMM's."""
    loads = ceil_div(k, _K_AT_ONCE)
    return ceil_div(loads, ceil_div(loads, max(1, min(sms, MAX_SPLITS))))


def plan_expand(call: Call) -> tuple[ExpandParams, int]:
    """Return the arguments and the number of blocks of the kernel that expands after the GEMM."""
    args, groups = call.family_args, _most_groups(call, EXPAND_GROUP)
    all_groups = ceil_div(call.m, WINDOW) * groups
    params = ExpandParams(stride_d=call.stride_d, m=call.m, slots=args.slots, groups=groups, all_groups=all_groups)
    return params, all_groups * sum(ceil_div(width, EXPAND_COLUMNS) for width in args.widths)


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
