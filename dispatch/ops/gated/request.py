"""The lookup request of a gated call, in any weight format."""

from tuning_tables import Op
from tuning_tables.ops import gated_op, shape_fault

from ...runtime.selection import Request
from ..dense.base_gemm import fused_request


def gated_request(gemm: Request | None) -> Request | None:
    """Return the request of a gated call, given that of its GEMM. None means that only the GEMM is counted."""
    if not (request := fused_request(gemm, gated_op)):
        return None
    return request._replace(flaw=request.flaw or shape_fault(Op(request.weight.op), *request.weight.shape))
