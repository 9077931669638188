"""Intercepting the FP8 GEMM deep inside an SGLang layer's method, so that a LoRA layer can add its adapters."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...ops.dense.base_gemm import GemmOperands
from ..gemm_ops import ScaledGemm

Interceptor = Callable[[GemmOperands], Tensor | None]
"""A function that computes the result in place of a GEMM, or returns None to let the GEMM run."""


class _ThreadState(threading.local):
    interceptor: Interceptor | None = None
    replaced: bool | None = None


_state = _ThreadState()


def run_intercepted(interceptor: Interceptor, method: Callable[..., Tensor], *arguments: Any) -> Any:
    """Return the result of `method`, and whether `interceptor` replaced its GEMM. That is None if no op of ours ran."""
    _state.interceptor, _state.replaced = interceptor, None
    try:
        return method(*arguments), _state.replaced
    finally:
        _state.interceptor = None


def interceptable(gemm: ScaledGemm) -> Callable[..., Tensor]:
    """Return `gemm` with the argument names of SGLang's `fp8_scaled_mm`, and open to `run_intercepted`."""

    def fp8_scaled_mm(
        mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype, bias: Any = None
    ) -> Tensor:
        out = None
        if not is_dynamo_compiling() and (interceptor := _state.interceptor):
            out = interceptor(GemmOperands(mat_a, mat_b, scales_a, scales_b, bias))
            _state.replaced = out is not None
        return gemm(mat_a, mat_b, scales_a, scales_b, out_dtype, bias) if out is None else out

    return fp8_scaled_mm
