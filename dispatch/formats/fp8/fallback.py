"""The FP8 fallback: `torch._scaled_mm`, adapted to every form of scales that we accept."""

import torch
from torch import Tensor
from torch.nn import functional

from tuning_tables import Op
from tuning_tables.weight_formats import SCALE_BLOCK, SCALE_PADDING

from .scales import read_scales, spread_blocks, spread_groups

ScaledOperands = tuple[Tensor, Tensor, Tensor, Tensor]
"""The input A, the transposed weight, and the scales of each."""


def needs_adapting(op: Op, operands: ScaledOperands) -> bool:
    """Return whether `torch._scaled_mm` may refuse these operands as they are."""
    a, b, scale_a, scale_b = operands
    if op.is_blockwise or not a.shape[0]:
        return True
    as_torch = scale_a.shape == (a.shape[0], 1) and scale_b.shape == (1, b.shape[1])
    return op.is_rowwise and not (as_torch and a.is_cuda)


def check_out(out: Tensor | None, dtype: torch.dtype | None) -> None:
    """Raise as torch does if `out` has another dtype, since copying into it would convert silently."""
    if out is not None and dtype is not None and out.dtype != dtype:
        raise RuntimeError(f"out_dtype is {dtype}, and must match that of `out`, {out.dtype}")


def adapted_scaled_mm(
    op: Op,
    operands: ScaledOperands,
    bias: Tensor | None,
    scale_result: Tensor | None,
    dtype: torch.dtype | None,
    fast: bool,
    out: Tensor | None,
) -> Tensor:
    """Run `torch._scaled_mm` after reshaping or padding the operands for it, or use fp32 where it has no kernel."""
    a, b, scale_a, scale_b = operands
    m, n = a.shape[0], b.shape[1]
    check_out(out, dtype)
    if bias is not None:
        if bias.numel() != n:
            raise RuntimeError(f"the bias must have {n} elements, not {bias.numel()}")
        bias = bias.reshape(n)
    lacking = not a.is_cuda or (op.is_blockwise and not torch_has_block_gemm(a.device))
    if b.dtype == a.dtype and (lacking or not m) and dtype in (torch.bfloat16, torch.float16, torch.float32):
        result = reference_scaled_mm(op, a, b, scale_a, scale_b, bias).to(dtype)
    elif op.is_blockwise:
        result = _block_gemm(a, b, scale_a, scale_b, dtype, out)
        result = result if bias is None else (result + bias).to(result.dtype)
    else:
        result = torch._scaled_mm(
            a, b, _expanded(scale_a, m, 1), _expanded(scale_b, 1, n), bias, scale_result, dtype, fast
        )
    return result if out is None or result is out else out.resize_(result.shape).copy_(result)


def _expanded(scale: Tensor, *shape: int) -> Tensor:
    return (scale.view(1, 1).expand(shape) if scale.numel() == 1 else scale.reshape(shape)).contiguous()


def torch_has_block_gemm(device: torch.device) -> bool:
    """Return whether torch has a block-scaled GEMM: only on Hopper, in a build for CUDA 12.9 or later."""
    built_for = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return device.type == "cuda" and built_for >= (12, 9) and torch.cuda.get_device_capability(device)[0] == 9


def _block_gemm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype | None, out: Tensor | None
) -> Tensor:
    """Run torch's block-scaled GEMM, which takes one layout of scales and only some sizes, copying only if need be."""
    m, k = a.shape
    rows, blocks = -m % SCALE_PADDING, -scale_a.shape[1] % SCALE_PADDING
    columns = (scale_a.shape[1] + blocks) * SCALE_BLOCK - k if blocks else 0
    if rows or blocks:
        a = functional.pad(a.view(torch.uint8), (0, columns, 0, rows)).view(a.dtype)
        scale_a = functional.pad(scale_a, (0, blocks, 0, rows))
    if blocks:
        b = functional.pad(b.t().view(torch.uint8), (0, columns)).view(b.dtype).t()
        scale_b = functional.pad(scale_b, (0, 0, 0, blocks))
    scales = (scale_a.t().contiguous().t(), scale_b.t().contiguous().t())
    if out is None or rows:
        return torch._scaled_mm(a, b, *scales, out_dtype=dtype)[:m]
    return torch._scaled_mm(a, b, *scales, out_dtype=dtype, out=out)


def reference_scaled_mm(
    op: Op | str, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Return an FP8 GEMM's result, computed in fp32 on any device."""
    scale_a, scale_b = read_scales(scale_a, "scale_a"), read_scales(scale_b, "scale_b")
    with torch.autocast(a.device.type, enabled=False):
        if Op(op).is_blockwise:
            result = (a.float() * spread_groups(scale_a, a)) @ (b.float() * spread_blocks(scale_b, b))
        else:
            result = (a.float() @ b.float()) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return result if bias is None else result + bias
