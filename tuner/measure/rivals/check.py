"""Admitting rivals to a race. Each must run, and pass the case's check, as a candidate must."""

from dispatch.logs import warn_once
from tuning_tables import Problem
from tuning_tables.rivals import MACHETE, SGLANG_MARLIN, STAND_IN

from ..cases.base import Capture, Case, Gemm

_ERROR_OVER_TORCH = 2.0
"""A rival may be less precise than our kernels must be, since displacing it then loses no precision."""
_ROUNDED_OFFSETS_ERROR = 5.0
"""The limit for Machete with zero points. It rounds scale * zero point to 16 bits, and that term is larger than most
weights. So its error is two to three times torch's, while a wrong layout's is hundreds of times."""
_ATOMIC_ADDITIONS_ERROR = 3.0
"""The limit for SGLang's Marlin on int4 experts. With few tokens it splits K, and adds the parts in 16 bits. Simulated
with 6 to 16 parts, that gives 1.9 to 2.4 times the fallback's error."""


def checked_rivals(case: Case, capture: Capture) -> dict[str, Gemm]:
    """Return the rivals that run the case and give the right result, by name. Each has already run once."""
    found: dict[str, Gemm] = {}
    for name, make in case.rival_makers().items():
        try:
            if not (gemm := make()):
                continue
            gemm(case.first_step)
            # The stand-in has other scales, and so computes something else.
            fault = None if name == STAND_IN else _fault(name, case, gemm, capture)
        except Exception as error:  # another project's kernel may fail in any way
            fault = (str(error).splitlines() or [repr(error)])[0]
        if fault:
            warn_once(f"{name} does not race, so no row will displace it: {fault}")
        elif gemm:
            found[name] = gemm
    return found


def _fault(name: str, case: Case, gemm: Gemm, capture: Capture) -> str | None:
    error, fault = case.check_returned(gemm, capture)
    return None if error <= _error_limit(name, case.problem) * case.torch_error else fault


def _error_limit(name: str, problem: Problem) -> float:
    """Return the largest error that a rival may have, as a multiple of torch's."""
    if name == MACHETE and "zero_points" in dict(problem.dims):
        return _ROUNDED_OFFSETS_ERROR
    adds_atomically = name == SGLANG_MARLIN and problem.op.is_int4 and problem.op.has_tiled_experts
    return _ATOMIC_ADDITIONS_ERROR if adds_atomically else _ERROR_OVER_TORCH
