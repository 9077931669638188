"""The custom ops that replace an engine's dense GEMMs. A miss falls back on the engine's own kernel."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tuning_tables import Op

from ..formats.int4.orders import USUAL_ORDERS, Int4Orders
from ..formats.int4.packing import WORDS_PER_ROW, Int4Weight
from ..formats.int4.quantize import dequantize
from ..formats.int4.reordering import from_orders
from ..ops.dense.half import select_linear
from ..ops.dense.int4 import select_int4_for_engine
from ..ops.dense.scaled import select_for_engine
from .engine_ops import Binding, Counts, EngineOp
from .worker import WORKER, LayerKey, Ops

HALF: dict[torch.dtype, Ops] = {torch.bfloat16: (Op.BF16,), torch.float16: (Op.FP16,)}
FP8_FAST: Ops = (Op.FP8_ROW_FAST, Op.FP8_TENSOR_FAST)
FP8_PRECISE: Ops = (Op.FP8_ROW, Op.FP8_TENSOR)
FP8_BLOCK: Ops = (Op.FP8_BLOCK,)

ScaledGemm = Callable[[Tensor, Tensor, Tensor, Tensor, torch.dtype, Tensor | None], Tensor]
"""An FP8 GEMM of a [M, K], b [K, N], their scales, the output's dtype and a bias."""

SCALED_GEMMS: dict[str, tuple[Ops, Callable[..., Tensor]]] = {}
"""For the name of each FP8 custom op: the tables' ops that it may run, and the function that calls it."""

Int4Gemm = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
"""An int4 GEMM of x [..., K], the packed codes that an engine keeps, their scales and offsets, and a bias."""
INT4_SCHEMA = "Tensor x, Tensor packed, Tensor scales, Tensor? offsets, Tensor? bias"
INT4_OPERANDS, INT4_WEIGHTS = "x packed scales offsets bias", "packed scales offsets"

INT4_GEMMS: dict[str, EngineOp] = {}
"""Each int4 custom op, by its name."""
INT4_ORDERS: dict[str, Int4Orders] = {}
"""The orders in which each of those takes its bias and zero points."""


def hit_of(key: LayerKey) -> Counts:
    """Return the counts that record one hit for the layers of this key."""
    return [(WORKER.coverage.hits, key)]


def scaled_gemm(name: str, ops: Ops, original: ScaledGemm) -> ScaledGemm:
    """Define the op that replaces the engine's FP8 GEMM `original`. Compiled graphs refer to the op by `name`."""

    def select(
        a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, bias: Tensor | None
    ) -> Binding:
        operands, key = (a, b, scale_a, scale_b), LayerKey(ops, b.shape[1], b.shape[0])
        handler, by_torch = select_for_engine(operands, bias, dtype, ops[0].is_fast, WORKER.is_constant(b))
        on_fallback = hit_of(key) if by_torch else [(WORKER.coverage.misses, key)]
        return Binding(handler, by_torch or original, hit_of(key), on_fallback)

    op = EngineOp(
        f"{name}(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType dtype, Tensor? bias) -> Tensor",
        select,
        lambda a, b, scale_a, scale_b, dtype, bias: a.new_empty((a.shape[0], b.shape[1]), dtype=dtype),
        "a b scale_a scale_b bias",
        weights="b",
    )
    SCALED_GEMMS[name] = ops, op.call
    return op.call


def int4_weight(packed: Tensor, scales: Tensor, offsets: Tensor | None) -> Int4Weight:
    """Return Machete's, Marlin's or Humming's tensors as our weight, on the same memory.

    Machete's `packed` has the shape [K / 8, N], and that kernel ignores its strides.
    """
    if (weight := Int4Weight(packed, scales, offsets)).is_marlin:
        return weight
    width = WORDS_PER_ROW * packed.shape[1]
    return Int4Weight(packed.as_strided((packed.numel() // width, width), (width, 1)), scales, offsets)


def int4_layer_key(weight: Int4Weight) -> LayerKey:
    """Return the key of the layers that have an int4 weight of this shape and grouping."""
    op, n, k, _, dims = weight.key
    return LayerKey((Op(op),), n, k, dims)


def int4_gemm(name: str, original: Int4Gemm, orders: Int4Orders = USUAL_ORDERS) -> EngineOp:
    """Define the op that replaces the engine's int4 GEMM `original`. Compiled graphs refer to the op by `name`."""

    def select(x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None) -> Binding:
        weight = int4_weight(packed, scales, offsets)
        chained = WORKER.are_constant(packed, scales, offsets)
        handler, torch_wins = select_int4_for_engine(x, weight, bias, chained, orders)
        hit = hit_of(key := int4_layer_key(weight))
        if torch_wins:
            return Binding(handler, partial(_int4_by_torch, orders), hit, hit)
        return Binding(handler, original, hit, [(WORKER.coverage.misses, key)])

    INT4_ORDERS[name] = orders
    INT4_GEMMS[name] = EngineOp(f"{name}({INT4_SCHEMA}) -> Tensor", select, fake_int4, INT4_OPERANDS, INT4_WEIGHTS)
    return INT4_GEMMS[name]


def fake_int4(x: Tensor, packed: Tensor, scales: Tensor, *_: Tensor | None) -> Tensor:
    """Return an empty output for the arguments of `INT4_SCHEMA`."""
    return x.new_empty((*x.shape[:-1], scales.shape[1]))


def _int4_by_torch(
    orders: Int4Orders, x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Dequantise the weight and call torch, which is what a `torch` row has timed."""
    weight, bias = from_orders(orders, int4_weight(packed, scales, offsets), bias)
    return functional.linear(x, dequantize(weight, x.dtype), bias)


def _select_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Binding:
    chained, key = WORKER.is_constant(weight), LayerKey(HALF.get(weight.dtype, ()), weight.shape[0], weight.shape[1])
    handler = select_linear(x, weight, bias, False, chained, chained)
    return Binding(handler, functional.linear, hit_of(key), [(WORKER.coverage.misses, key)])


LINEAR = EngineOp(
    "engine_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    _select_linear,
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
    "x weight bias",
    weights="weight",
)
linear: Callable[..., Tensor] = LINEAR.call
"""The GEMM of the layers that an engine gives to `torch.nn.functional.linear`."""
