"""What fusion saves on the norm, activation and quantising kernels that vLLM runs before an FP8 product.

No row holds this, since both sides of a race run ours. The rates are from profiles of vLLM 0.26 on an H100.
"""

from .devices import Peaks
from .ops import Op
from .weight_formats import Scaling

_BYTES_PER_VALUE = 5
"""For each value of the product's input. It is 3 for quantising alone, 5 behind a gate and 7 behind a residual add."""
_OUR_SHARE, _VLLM_SHARES = 0.85, {Scaling.ROW: 0.61, Scaling.BLOCK: 0.23}
"""Of the memory's rate."""
_OVERLAP_US, _OVERLAP_UP_TO = 1.0, 16
"""With row-wise scales and so few tokens, the product starts before the small kernel does. A race cannot show that."""


def saved_before_us(op: Op, m: int, k: int, peaks: Peaks) -> float:
    """For one call of a dense layer."""
    if (share := _VLLM_SHARES.get(op.weight_format.scaling)) is None:
        return 0.0
    floor_us = m * k * _BYTES_PER_VALUE / peaks.bytes_per_us
    overlaps = op.weight_format.scaling is Scaling.ROW and m <= _OVERLAP_UP_TO
    return floor_us / share - floor_us / _OUR_SHARE + _OVERLAP_US * overlaps
