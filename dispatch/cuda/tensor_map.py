"""Tensor maps, which describe a matrix and its tiles to TMA."""

from typing import Any, NamedTuple

from .driver import api, checked

_PLACEHOLDER_ADDRESS = 1 << 20


class MapShape(NamedTuple):
    """A matrix, and the box that TMA moves at once. `stride` counts elements."""

    rows: int
    columns: int
    stride: int
    element_bytes: int
    box_rows: int
    box_columns: int


def tensor_map(shape: MapShape) -> Any:
    """Return a tensor map with no address yet, swizzled over the width of its box. A CUDA context must be current."""
    rows, columns, stride, element_bytes, box_rows, box_columns = shape
    cu = api()
    kind = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}")
    return checked(
        cu.cuTensorMapEncodeTiled(
            kind,
            2,
            _PLACEHOLDER_ADDRESS,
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
