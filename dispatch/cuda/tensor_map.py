"""Tensor maps: what TMA needs to know of a matrix."""

from typing import Any, NamedTuple

from .driver import api, checked

_STAND_IN = 1 << 20


class MapShape(NamedTuple):
    rows: int
    columns: int
    stride: int
    element_bytes: int
    box_rows: int
    box_columns: int


def tensor_map(shape: MapShape) -> Any:
    """A map with no address yet, swizzled over the whole width of its box. A context must be current."""
    rows, columns, stride, element_bytes, box_rows, box_columns = shape
    cu = api()
    kind = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}")
    return checked(
        cu.cuTensorMapEncodeTiled(
            kind,
            2,
            _STAND_IN,
            [cu.cuuint64_t(columns), cu.cuuint64_t(rows)],
            [cu.cuuint64_t(stride * element_bytes)],
            [cu.cuuint32_t(box_columns), cu.cuuint32_t(box_rows)],
            [cu.cuuint32_t(1), cu.cuuint32_t(1)],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box_columns * element_bytes}B"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
