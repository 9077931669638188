"""The sizes of one swizzled MXFP4 expert, whose layout `swizzle.py` describes. Planning a launch needs no torch."""

SCALE_ROWS, SCALE_LINES = 256, 8
"""A block of scales covers this many rows of the weight, and has this many lines."""


def values_shape(rows: int, k: int) -> tuple[int, int]:
    """Return the shape in bytes of the swizzled elements of a weight [rows, k]."""
    return rows // 4, 2 * k


def scales_shape(rows: int, k: int) -> tuple[int, int]:
    """Return the shape in bytes of the swizzled scales of a weight [rows, k]."""
    return -(-rows // SCALE_ROWS) * SCALE_LINES, k + -k % 128
