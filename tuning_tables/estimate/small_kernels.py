"""What fusion saves on the norm, activation and quantise kernels that an engine runs before a GEMM.

No row holds this, since both sides of a race run our kernels. The rates are from profiles of vLLM 0.26 on an H100, and
the overlap was chosen to match the live steps that `benchmarks/live_steps.csv` marks as fitted.
"""

from ..devices import Peaks
from ..ops import Op
from ..weight_formats import Scaling

_BYTES_PER_VALUE = 5
"""Bytes moved for each input value of the GEMM: 3 to quantise alone, 5 behind a gate, 7 behind a residual add."""
_OUR_SHARE, _VLLM_SHARES = 0.85, {Scaling.ROW: 0.61, Scaling.BLOCK: 0.23}
"""The share of the memory bandwidth that our kernels reach, and that vLLM's do."""
_OVERLAP_US, _OVERLAP_UP_TO = 1.0, 16
"""The µs by which a GEMM of this few tokens overlaps the small kernel. A race cannot show that."""


def saved_before_us(engine: str, op: Op, m: int, k: int, peaks: Peaks) -> float:
    """Return the µs that fusion saves before one call of a dense layer."""
    overlap_us = _OVERLAP_US * (m <= _OVERLAP_UP_TO)
    if engine != "vllm" or (share := _VLLM_SHARES.get(op.weight_format.scaling)) is None:
        return overlap_us
    floor_us = m * k * _BYTES_PER_VALUE / peaks.bytes_per_us
    return floor_us / share - floor_us / _OUR_SHARE + overlap_us
