"""Planning the LoRA shrink and expand kernels, with no GPU: their arguments and their grids."""

from tuning_tables import DeviceLimits

from ....cuda.launcher import ceil_div
from ...call import Call
from .params import ExpandParams, ShrinkParams
from .programs import EXPAND_COLUMNS, EXPAND_GROUP, GROUP, MAX_SPLITS, WINDOW, LoraVariant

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
