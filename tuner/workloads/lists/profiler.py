"""Reading traces of torch.profiler, recorded with record_shapes=True. Each GEMM event is one call."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuning_tables import InputError, Op
from tuning_tables.file_formats.text_files import Source
from tuning_tables.ops import scaled_op
from tuning_tables.weight_formats import Scaling

from . import trace_experts
from .entries import FP8, Listed, checked, is_tunable, kind_of, with_layout, with_output
from .trace_events import events

MARK = re.compile(r'"traceEvents"\s*:')


class _Signature(NamedTuple):
    """The positions of a GEMM operator's arguments."""

    a: int
    b: int
    scales: tuple[int, int] | None = None
    out: int | None = None
    """The position of the output, or of its dtype."""
    fast: int | None = None
    """The position of use_fast_accum, or None for an operator that always uses fast accumulation."""
    b_is_weight: bool = False
    """Whether b is [N, K], not its transpose."""


_CALLS = {  # aten::linear and aten::matmul are left out, since each ends in one of these
    "aten::mm": _Signature(0, 1, out=2),
    "aten::addmm": _Signature(1, 2),
    "aten::_addmm_activation": _Signature(1, 2),
    "aten::_scaled_mm": _Signature(0, 1, (2, 3), out=6, fast=7),
    "aten::_scaled_mm_v2": _Signature(0, 1, (2, 5), out=9, fast=11),
    "_C::cutlass_scaled_mm": _Signature(1, 2, (3, 4), out=0),
    "vllm::fp8_gemm_nt_op": _Signature(0, 2, (1, 3), out=4, b_is_weight=True),
    "sgl_kernel::fp8_scaled_mm": _Signature(0, 1, (2, 3), out=4),
    "sgl_kernel::fp8_blockwise_scaled_mm": _Signature(0, 1, (2, 3), out=4),
}
_BATCHED = ("aten::bmm", "aten::baddbmm", "aten::_grouped_mm", "aten::_scaled_grouped_mm")
_WRAPPED_EXPERTS = "a layer of experts whose sizes the trace does not give; use --model"
_WITHOUT_SIZES = {
    **dict.fromkeys(_BATCHED, "batched"),
    **dict.fromkeys(("vllm::moe_forward", "vllm::moe_forward_shared"), _WRAPPED_EXPERTS),
    "vllm::lora_shrink": "a layer's LoRA adapters; use --model with --lora-rank and --loras",
}
"""Ops that give no shape to tune, with the cause."""
_WANTED = {*_CALLS, *trace_experts.CALLS, *_WITHOUT_SIZES}
_SCALAR_TYPES = {"5": "half", "6": "float", "15": "bfloat16", "23": "float8_e5m2", "24": "float8_e4m3fn"}
_NO_SHAPES = "a call without its shapes; profile with record_shapes=True"


def read(source: Source) -> Iterator[Listed]:
    seen, sized = Counter[str | None](), False
    for event in events(source, _WANTED.__contains__):
        if event.get("ph") not in ("X", "B") or str(event.get("cat")).startswith("gpu_"):
            continue
        try:
            entry = _entry(event["name"], event.get("args") or {})
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
            raise InputError("the trace has a GEMM whose arguments cannot be read") from None
        seen[entry.kind if entry.kind in (_NO_SHAPES, _WRAPPED_EXPERTS) else event["name"]] += 1
        sized |= bool(entry.n)
        if entry.kind != _WRAPPED_EXPERTS:
            yield entry
    if seen[_NO_SHAPES] and not sized:
        raise InputError("the trace has no shapes; profile with record_shapes=True")
    if not seen:
        raise InputError("the trace has no GEMMs; profile CPU activity too, and run the model without CUDA graphs")
    with_sizes = sum(seen[name] for name in trace_experts.CALLS)  # such an op may run inside each wrapped layer
    if (unsized := seen[_WRAPPED_EXPERTS] - with_sizes) > 0:
        yield Listed(_WRAPPED_EXPERTS, calls=unsized)


def _entry(name: str, args: dict[str, Any]) -> Listed:
    if name in _WITHOUT_SIZES:
        return Listed(_WITHOUT_SIZES[name])
    if "Input Dims" not in args:
        return Listed(_NO_SHAPES)
    if name in trace_experts.CALLS:
        return trace_experts.layer_entry(name, args)
    call, dims, types = _CALLS[name], args["Input Dims"], args["Input type"]
    values = dict(enumerate(args.get("Concrete Inputs", ())))
    (m, k), n = map(int, dims[call.a]), int(dims[call.b][not call.b_is_weight])
    a, b = kind_of(types[call.a]), kind_of(types[call.b])
    kind = a if a == b else f"{a} with {b}"
    if kind == FP8 and call.scales and (call.fast is None or values):
        fast = call.fast is None or values.get(call.fast) == "True"
        kind = _fp8_kind(dims[call.scales[0]], dims[call.scales[1]], m, n, fast)
    if call.out is not None and call.out < len(types):
        out = _SCALAR_TYPES.get(values.get(call.out, "")) if types[call.out] == "Scalar" else types[call.out]
        kind = with_output(kind, out or (types[call.a] if not types[call.out] else None))
    if (strides := args.get("Input Strides")) and is_tunable(kind):
        k_major = k == 1 or int(strides[call.b][call.b_is_weight]) == 1, k == 1 or int(strides[call.a][1]) == 1
        kind = with_layout(kind, "NT"[k_major[0]] + "TN"[k_major[1]])
    return checked(Listed(kind, m, n, k))


def _fp8_kind(scale_a: list[Any], scale_b: list[Any], m: int, n: int, fast: bool) -> str:
    a, b = (math.prod(dims[0] if dims and isinstance(dims[0], list) else dims) for dims in (scale_a, scale_b))
    if a in (1, m) and b in (1, n):
        return scaled_op(Scaling.ROW if a * b > 1 else Scaling.TENSOR, fast)
    return Op.FP8_BLOCK if b < n * 2 and a % m == 0 else "scales that are not by tensor, row or 128 x 128 block"
