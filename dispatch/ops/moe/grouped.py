"""`grouped_mm`: one GEMM whose rows are cut into groups, each with its own weight. A miss goes to torch."""

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import grouped_mm as torch_grouped_mm

from tuning_tables import Op, Problem, WeightKey
from tuning_tables.ops import dims_fault

from ...backends.families.moe import MoeArgs
from ...runtime.launch import UNCOUNTED, Handler
from ...runtime.selection import Request, Selector, add_selector
from ...runtime.state import SELECTORS
from ...runtime.target import Target, target_of
from ...tensors import autocast
from ...tensors.layouts import UNREADABLE, dtype_name, signature, weight_flaw
from ...tensors.observers import PLAIN_TYPES, needs_grad
from ..library import TORCH_OPS, define


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute `torch.nn.functional.grouped_mm`, which leaves the rows past the last offset unwritten.

    It can hit for bf16 `mat_a` [M, K], where `mat_b` is the transpose of contiguous weights [groups, N, K].
    """
    if not is_dynamo_compiling():
        outputs = _select(mat_a, mat_b, offs, bias, out_dtype).run(mat_a, mat_b, offs)
        result = outputs[0] if outputs else None
    else:
        result = _traced(mat_a, mat_b, offs) if bias is None and out_dtype in (None, torch.bfloat16) else None
    return torch_grouped_mm(mat_a, mat_b, offs=offs, bias=bias, out_dtype=out_dtype) if result is None else result


def _select(a: Tensor, b: Tensor, offs: Tensor | None, bias: Tensor | None, dtype: torch.dtype | None) -> Handler:
    """Return the handler of a call, which runs on `a`, `b` and `offs`."""
    try:
        key = (Op.GROUPED_BF16, a.shape, a.dtype, a.device, b.shape, b.stride(), offs is None)
        selector: Selector | None = SELECTORS.get(key)
        of_offs = None if offs is None else signature(offs)
        layout = (type(a), a.stride(), type(b), b.dtype, b.device, of_offs, bias is None, dtype)
    except UNREADABLE:
        return UNCOUNTED
    selector = selector or add_selector(key, _request(a, b, offs))
    if selector.fallback:
        return selector.fallback
    assert offs is not None
    if _is_any_autocast_enabled() and not autocast.agrees(a):
        return selector.missed(autocast.OTHER_DTYPE)
    return selector.handlers.get(layout) or selector.add(layout, _target(selector.problem, a, b, offs, bias, dtype))


def _request(a: Tensor, b: Tensor, offs: Tensor | None) -> Request | None:
    """Return the lookup request for a call, or None if its shapes do not make a GEMM."""
    if a.dim() not in (2, 3) or b.dim() not in (2, 3) or a.shape[-1] != b.shape[-2] or not b.numel():
        return None
    op = Op.GROUPED_BF16 if a.dtype == torch.bfloat16 else dtype_name(a.dtype)
    m, (k, n) = a.shape[:-1].numel(), b.shape[-2:]
    if (a.dim(), b.dim()) != (2, 3) or offs is None:
        return Request(WeightKey(op, n, k), m, a.device, "it is not a matrix by a stack of weights, with offsets")
    dims, weights = (("experts", len(b)),), b.detach().mT
    flaw = weight_flaw(weights[0]) if weights.is_contiguous() else "the weights are not stored [groups, N, K]"
    return Request(WeightKey(op, n, k, dims=dims), m, a.device, flaw or dims_fault(Op.GROUPED_BF16, dims))


def _target(
    problem: Problem, a: Tensor, b: Tensor, offs: Tensor, bias: Tensor | None, dtype: torch.dtype | None
) -> Target | str:
    if b.dtype != a.dtype or dtype not in (None, a.dtype) or bias is not None:
        return "the weights or the output are not bf16, or there is a bias"
    if offs.dtype != torch.int32 or offs.shape != (len(b),) or not offs.is_contiguous():
        return "the offsets are not contiguous int32, one for each group"
    target = target_of(problem, {"a": a, "w": b, "offsets": offs}, stride_w=problem.k, dtype=a.dtype)
    return target if isinstance(target, str) else target._replace(call=target.call._replace(family_args=MoeArgs()))


def _traced(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor | None:
    """Put our custom op in a compiled graph. None means that torch's own op belongs there."""
    fits = offs is not None and (a.dim(), b.dim()) == (2, 3) and a.dtype == b.dtype == torch.bfloat16
    if not fits or needs_grad(a, b) or type(b) not in PLAIN_TYPES or not autocast.agrees(b):
        return None
    result: Tensor = TORCH_OPS.grouped_mm.default(a, b, offs)
    return result


define(
    "grouped_mm(Tensor a, Tensor b, Tensor offs) -> Tensor",
    lambda a, b, offs: grouped_mm(a, b, offs=offs).contiguous(),
    lambda a, b, offs: a.new_empty((a.shape[0], b.shape[2])),
)
