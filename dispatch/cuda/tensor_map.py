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


class GeneralMapShape(NamedTuple):
    """A tensor of any rank and its box, with the contiguous axis first. `strides` are the other axes', in elements."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    element_bytes: int
    box: tuple[int, ...]
    swizzled: bool = False
    """Whether shared memory is swizzled over the width of the box, as it always is for a `MapShape`."""


def tensor_map(shape: MapShape | GeneralMapShape) -> Any:
    """Return a tensor map with no address yet. A CUDA context must be current."""
    if isinstance(shape, MapShape):
        rows, columns, stride, element_bytes, box_rows, box_columns = shape
        shape = GeneralMapShape((columns, rows), (stride,), element_bytes, (box_columns, box_rows), swizzled=True)
    sizes, strides, element_bytes, box, swizzled = shape
    swizzle = f"{box[0] * element_bytes}B" if swizzled else "NONE"
    cu = api()
    kind = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}")
    return checked(
        cu.cuTensorMapEncodeTiled(
            kind,
            len(sizes),
            _PLACEHOLDER_ADDRESS,
            [cu.cuuint64_t(size) for size in sizes],
            [cu.cuuint64_t(stride * element_bytes) for stride in strides],
            [cu.cuuint32_t(size) for size in box],
            [cu.cuuint32_t(1) for _ in box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
