"""The GEMM ops that stand in for an engine's: a tuned kernel where a row has one, and else the engine's own."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tuning_tables import Op

from ..ops.dense.half import select_linear
from ..ops.dense.scaled import select_for_engine
from .engine_ops import Binding, Counts, EngineOp
from .worker import WORKER, Ops, Weight

HALF: dict[torch.dtype, Ops] = {torch.bfloat16: (Op.BF16,), torch.float16: (Op.FP16,)}
FP8_FAST: Ops = (Op.FP8_ROW_FAST, Op.FP8_TENSOR_FAST)
FP8_PRECISE: Ops = (Op.FP8_ROW, Op.FP8_TENSOR)
FP8_BLOCK: Ops = (Op.FP8_BLOCK,)

ScaledGemm = Callable[[Tensor, Tensor, Tensor, Tensor, torch.dtype, Tensor | None], Tensor]
"""An FP8 GEMM of a [M, K], b [K, N], their scales, the output's dtype and a bias."""

SCALED_GEMMS: dict[str, tuple[Ops, Callable[..., Tensor]]] = {}
"""The ops and the function of each FP8 GEMM op, by its name."""


def hit_of(weight: Weight) -> Counts:
    return [(WORKER.coverage.hits, weight)]


def scaled_gemm(name: str, ops: Ops, own: ScaledGemm) -> ScaledGemm:
    """Define the op for the FP8 layers that an engine gives to `own`. Its compile cache refers to the op by `name`."""

    def select(
        a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, bias: Tensor | None
    ) -> Binding:
        operands, weight = (a, b, scale_a, scale_b), Weight(ops, b.shape[1], b.shape[0])
        handler, by_torch = select_for_engine(operands, bias, dtype, ops[0].is_fast, WORKER.is_constant(b))
        otherwise = hit_of(weight) if by_torch else [(WORKER.coverage.misses, weight)]
        return Binding(handler, by_torch or own, hit_of(weight), otherwise)

    op = EngineOp(
        f"{name}(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType dtype, Tensor? bias) -> Tensor",
        select,
        lambda a, b, scale_a, scale_b, dtype, bias: a.new_empty((a.shape[0], b.shape[1]), dtype=dtype),
        "a b scale_a scale_b bias",
        weight="b",
    )
    SCALED_GEMMS[name] = ops, op.call
    return op.call


def _select_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Binding:
    chained, counted = WORKER.is_constant(weight), Weight(HALF.get(weight.dtype, ()), weight.shape[0], weight.shape[1])
    handler = select_linear(x, weight, bias, False, chained, chained)
    return Binding(handler, functional.linear, hit_of(counted), [(WORKER.coverage.misses, counted)])


LINEAR = EngineOp(
    "engine_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    _select_linear,
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
    "x weight bias",
    weight="weight",
)
linear: Callable[..., Tensor] = LINEAR.call
"""The GEMM of the layers that an engine gives to `torch.nn.functional.linear`."""
