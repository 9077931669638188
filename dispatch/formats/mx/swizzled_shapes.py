"""The sizes of one swizzled MXFP4 expert, whose layout `swizzle.py` describes. Planning a launch needs no torch."""

SCALE_ROWS, SCALE_LINES = 256, 8
"""A block of scales covers this many rows of the weight, and has this many lines."""
_SCALE_K = 128


def values_shape(rows: int, k: int, *, padded: bool = False) -> tuple[int, int]:
    """Return the shape in bytes of the swizzled elements of a weight [rows, k].

    From release 3.8 on, triton_kernels keeps them `padded` to whole blocks of scales.
    """
    return (rows + -rows % SCALE_ROWS * padded) // 4, 2 * (k + -k % _SCALE_K * padded)


def scales_shape(rows: int, k: int) -> tuple[int, int]:
    """Return the shape in bytes of the swizzled scales of a weight [rows, k]."""
    return -(-rows // SCALE_ROWS) * SCALE_LINES, k + -k % _SCALE_K
