"""Reading MoE layers in a profiler trace, from the custom ops that run them."""

import math
from typing import Any, NamedTuple

from tuning_tables import Op
from tuning_tables.families import Routing
from tuning_tables.weight_formats import SCALE_BLOCK

from .entries import FP8, Listed, checked, kind_of


class _Signature(NamedTuple):
    """The positions of an MoE op's arguments. All start with the tokens, w13, w2, and the top-k weights and ids."""

    w13_scale: int
    expert_map: int | None = None
    changes_gating: tuple[int, ...] = ()
    """The positions of biases, and of the factor and limits of a clamped SwiGLU."""
    is_spread: int | None = None
    """The position of the flag for expert parallelism, where the op has no expert map."""


CALLS = {
    "vllm::fused_experts": _Signature(15, expert_map=14, changes_gating=(22, 23)),
    "sglang::inplace_fused_experts": _Signature(15, changes_gating=(5, 6, 23, 24, 26), is_spread=25),
    "sglang::outplace_fused_experts": _Signature(15, changes_gating=(5, 6, 24, 25, 27), is_spread=26),
    "gemm_dispatch::moe": _Signature(5, expert_map=9),
}
_HALF_OPS: dict[str | None, Op] = {Op.BF16: Op.MOE_BF16, Op.FP16: Op.MOE_FP16}


def layer_entry(name: str, args: dict[str, Any]) -> Listed:
    """Return the layer of one event, or why it cannot be tuned."""
    call, dims, types = CALLS[name], args["Input Dims"], args["Input type"]
    (experts, w13_rows, k), n, top_k = map(int, dims[1]), int(dims[2][2]), int(dims[4][-1])
    kind, optional = kind_of(types[1]), dict(enumerate(dims))
    if kind != FP8 and kind not in _HALF_OPS:
        return Listed(f"experts in {kind}")
    if w13_rows != 2 * n or any(at < len(types) and types[at] for at in call.changes_gating):
        return Listed("experts with no gate, with biases or with a clamp, which our kernels do not run")
    if dict(enumerate(args.get("Concrete Inputs", ()))).get(call.is_spread or -1) == "True":
        return Listed("experts under expert parallelism, whose total the trace does not give; use --model and --ep")
    if (op := _HALF_OPS.get(kind) or _fp8_op(optional.get(call.w13_scale), experts, w13_rows)) is None:
        return Listed("FP8 experts whose scales are not by tensor, row or 128 x 128 block")
    total = int(mapped[0]) if (mapped := optional.get(call.expert_map or -1)) else experts
    m = math.prod(map(int, dims[0][:-1]))
    return checked(Listed(op, m, n, k, dims=Routing(experts, top_k, total).dims))


def _fp8_op(scale: list[int] | None, experts: int, w13_rows: int) -> Op | None:
    """Return the op for the shape of w13's scales."""
    if not scale:
        return None
    if len(scale) == 3 and scale[1] == -(-w13_rows // SCALE_BLOCK) and scale[2] > 1:
        return Op.MOE_FP8_BLOCK
    each = math.prod(map(int, scale)) / max(experts, 1)
    return Op.MOE_FP8_ROW_FAST if each == w13_rows else Op.MOE_FP8_TENSOR_FAST if each <= 2 else None
