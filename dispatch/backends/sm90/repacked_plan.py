"""The part of a launch's plan that differs for a repacked weight. `kernel/repacked_loader.cuh` uses it."""

from typing import Any

from tuning_tables.configs.sm90_layout import REPACKED_SLICE, SLICE_BYTES, Layout
from tuning_tables.weight_formats import ATOM_K, ATOM_ROWS, MARLIN_K, MARLIN_ROWS

from ...cuda.launcher import ceil_div
from ...cuda.structs import Divisor
from ...cuda.tensor_map import GeneralMapShape
from ...errors import UnsupportedCallError
from ..call import Call

_WORD_BYTES, _HALF_BYTES, _DESCRIPTOR_UNIT = 4, 2, 16


def plan_loads(
    layout: Layout, call: Call, box_rows_a: int, *, is_partitioned: bool
) -> tuple[dict[str, Any], int, tuple[GeneralMapShape, ...]]:
    """Return the loader's fields of `Params`, the weight's bytes in a slice, and maps: A, codes, scales, offsets.

    Each box covers a whole stage, with two exceptions. A block's share of the tokens in a partitioned multicast covers
    one part of K. A group that spans several slices is loaded for each of them.

    A box is dense in shared memory, so with fewer tokens than the tile has, its parts lie closer together. A wgmma's
    spare rows then read the next part, and their results are never stored. The swizzle depends only on the address.
    """
    op, groups = call.op, call.problem.weight_format.groups
    assert groups
    size, parts = call.group_size, layout.slices * layout.widening
    is_long = groups.size == REPACKED_SLICE and (size == call.k or size % REPACKED_SLICE == 0)
    if size <= 0 or call.k % size or not (size == groups.size or is_long):
        raise UnsupportedCallError(f"a kernel for groups of {groups.size} cannot run groups of {size} with K={call.k}")
    repeats, slice_groups = ceil_div(size, groups.size), REPACKED_SLICE // groups.size
    box_groups = layout.slices * slice_groups if repeats == 1 else 1
    token_parts, part_rows = (1, layout.tile_q) if is_partitioned else (parts, box_rows_a)
    atom_rows, atom_k = (MARLIN_ROWS, MARLIN_K) if layout.marlin else (ATOM_ROWS, ATOM_K)
    fields: dict[str, Any] = {
        "stride_w_bytes": op.weight_bytes(call.n * atom_k),
        "q_offset": layout.slices * layout.q_offset,
        "group_repeats": Divisor.of(repeats),
        "box_groups": box_groups,
        "box_token_parts": token_parts,
        "token_part_step": part_rows * SLICE_BYTES // _DESCRIPTOR_UNIT,
    }
    slice_bytes = op.weight_bytes(layout.tile_p * REPACKED_SLICE) + layout.padded_p * slice_groups * groups.bits // 8

    words, along_n = op.weight_bytes(atom_rows * atom_k) // _WORD_BYTES, call.n // atom_rows
    box_a, box_rows = (ATOM_K, box_rows_a, token_parts), layout.padded_p >> layout.gated
    box_w = (words, layout.tile_p // atom_rows >> layout.gated, parts * ATOM_K // atom_k)
    sizes_a = (ATOM_K, call.m, call.k // ATOM_K)
    tokens = GeneralMapShape(sizes_a, (call.stride_a, ATOM_K), _HALF_BYTES, box_a, swizzled=True)
    codes = GeneralMapShape((words, along_n, call.k // atom_k), (words, words * along_n), _WORD_BYTES, box_w)
    scales = offsets = GeneralMapShape((call.n, call.k // size), (call.n,), _HALF_BYTES, (box_rows, box_groups))
    if layout.marlin:
        width, box_width = (op.weight_bytes(rows) // _WORD_BYTES for rows in (call.n, box_rows))
        offsets = GeneralMapShape((width, call.k // size), (width,), _WORD_BYTES, (box_width, box_groups))
        # Within one box the groups' zero points are dense. A box for each group starts where its scales' would.
        step = box_width * _WORD_BYTES if repeats == 1 else box_rows * _HALF_BYTES
        fields |= {"whole_channels": size == call.k, "zero_point_step": step, **call.orders._asdict()}
    return fields, slice_bytes, (tokens, codes, scales, offsets)
