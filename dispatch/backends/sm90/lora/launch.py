"""The launch of the shrink kernel and, beside it, the product."""

import ctypes
import threading
from itertools import accumulate
from typing import NamedTuple

from tuning_tables import DeviceLimits, Sm90Config

from ....cuda import driver
from ....cuda.cache import Binary
from ....cuda.launcher import Launcher, launch_config
from ... import scratch
from ...adapters import A_NAMES, B_NAMES
from ...base import Call
from ..launch import Sm90Launch
from ..schedule import ceil_div
from .params import ShrinkParams
from .programs import GROUP, MAX_SPLITS, WINDOW, LoraVariant, shrink_shared_bytes

_K_AT_ONCE = 1024
"""What a block of the shrink kernel for few tokens loads in one go."""


class ShrinkPlan(NamedTuple):
    params: ShrinkParams
    blocks: int
    row_groups: int


def plan_shrink(variant: LoraVariant, call: Call, limits: DeviceLimits) -> ShrinkPlan:
    """It has blocks for the assignment that makes the most groups. Those that find none end at once."""
    stack, tokens = call.stack, min(call.m, WINDOW)
    row_groups, slices = variant.row_groups if call.m > WINDOW else 1, len(stack.widths)
    groups = (tokens + (GROUP - 1) * min(stack.slots, tokens)) // GROUP
    row_blocks = slices * variant.rank // (8 * row_groups)
    sizes = {"m": call.m, "k": call.k, "slots": stack.slots, "slices": slices, "stride_x": stack.stride_x}
    clusters = ceil_div(call.m, WINDOW) * groups * row_blocks
    splits = _splits(call.k, limits.sm_count // clusters) if row_groups == 1 else 1
    params = ShrinkParams(**sizes, wide_ids=call.wide_ids, groups=groups, row_blocks=row_blocks, splits=splits)
    return ShrinkPlan(params, clusters * splits, row_groups)


def _splits(k: int, sms: int) -> int:
    """The fewest that take the fewest loads in turn. An SM has room for one block beside the product's."""
    loads = ceil_div(k, _K_AT_ONCE)
    return ceil_div(loads, ceil_div(loads, max(1, min(sms, MAX_SPLITS))))


class LoraLaunch:
    """A `Launch` that also takes the operands in `backends/adapters.py`."""

    def __init__(self, binary: Binary, config: Sm90Config, call: Call, index: int, limits: DeviceLimits) -> None:
        variant, widths = LoraVariant.for_call(config, call, limits), call.stack.widths
        self._product = Sm90Launch(binary, config, call._replace(dependent=True), index, limits)
        own = self._product.params
        own.wide_ids, own.slots_of_adapters, own.slices = call.wide_ids, call.stack.slots, len(widths)
        own.slice_starts[1 : 1 + len(widths)] = list(accumulate(widths))
        own.slot_rows[: len(widths)] = [call.n if call.stack.packed else width for width in widths]
        self._params, blocks, row_groups = plan_shrink(variant, call, limits)
        kernel = binary.kernels[1 if row_groups == 1 else 2]
        function = driver.load_function(kernel.image, kernel.entry, index)
        if row_groups == 1:
            driver.prefer_shared_memory(function, index)
        shared_bytes = shrink_shared_bytes(row_groups)
        shape = launch_config([blocks], WINDOW, shared_bytes, cluster=self._params.splits, dependent=call.dependent)
        self._shrink = Launcher(function, shape, [ctypes.addressof(self._params)], index).launch
        self._slices, self._scratch_bytes = len(widths), 2 * call.m * len(widths) * variant.rank
        self._index, self._lock = index, threading.Lock()

    def __call__(
        self, stream: int, *, x: int, ids: int, lora_scales: int = 0, lora_ranks: int = 0, **addresses: int
    ) -> None:
        first, second = self._params, self._product.params
        shrunk = scratch.allocate(self._scratch_bytes, self._index, stream)
        try:
            with self._lock:
                for at in range(self._slices):
                    first.lora_a[at], second.lora_b[at] = addresses.pop(A_NAMES[at]), addresses.pop(B_NAMES[at])
                first.x, first.lora_scales, first.lora_ranks = x, lora_scales, lora_ranks
                first.ids = second.ids = ids
                first.shrunk = second.shrunk = shrunk
                self._shrink(stream)
                self._product.run(stream, **addresses)
        finally:
            scratch.release(shrunk)
