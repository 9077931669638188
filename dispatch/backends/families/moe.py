"""Calls of a whole MoE layer.

N is an expert's intermediate size, K is the hidden size, and `dims` give the `Routing`. The weights and their scales
are contiguous. `stride_a` and `stride_d` are those of the tokens and of the output.

A launch takes `a`, which holds 16-bit tokens in every weight format; `w` (w13) and `w2`; and `d`, which may be `a`. It
also takes `topk_ids` and the fp32 `topk_weights`, both contiguous [M, top_k], and optionally an int32 `expert_map`. FP8
adds `scale_w` and `scale_w2`, and either both or neither of the fixed input scales `scale_a` and `scale_a2`.
MXFP4 adds `scale_w` and `scale_w2` in its layout's order, and optionally `bias_w` and `bias_w2`. Those are fp32, or in
Marlin's layout bf16 and permuted.
int4 adds `scale_w` and `scale_w2`, and `zero_points_w` and `zero_points_w2` if its `dims` have zero points.
"""

from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

from tuning_tables import Bucket, DeviceLimits, Problem

from ...cuda.nvrtc import Program
from ..activations import Activation
from ..call import Call
from .base import FamilyCalls

INTERLEAVED_ROWS = 32


class W13Order(IntEnum):
    """The order of the gate's and up's rows in each expert of w13, and in its scales."""

    GATE_FIRST = 0
    UP_FIRST = 1
    """As FlashInfer's CUTLASS kernel has them."""
    INTERLEAVED = 2
    """`INTERLEAVED_ROWS` of up, then as many of the gate, and so on, as FlashInfer's CuTe DSL kernel has them."""


class MoeArgs(NamedTuple):
    """The `Call.family_args` of an op with experts. A grouped GEMM always has the defaults."""

    activation: Activation = Activation.SILU
    """MXFP4 ignores it, since that op always has the clamped SwiGLU."""
    wide_ids: bool = False
    """Whether the expert ids are int64 rather than int32."""
    w13_order: W13Order = W13Order.GATE_FIRST
    marlin_zero_points: bool = False
    """Whether int4's zero points have Marlin's order, and not Humming's. Nothing else differs between those two."""
    padded_swizzle: bool = False
    """Whether swizzled elements have the padded `values_shape`."""


class ExpertCalls(FamilyCalls):
    """What MoE layers and grouped GEMMs share."""

    def default_args(self, problem: Problem) -> MoeArgs:
        return MoeArgs()

    def gpu_fault(self, limits: DeviceLimits) -> str | None:
        return None if limits.arch == 90 else "our kernels for experts need Hopper"

    def helper_kernels(self, call: Call, arch: int) -> list[Program]:
        """Return none, since these launches quantise their own input."""
        return []


class MoeCalls(ExpertCalls):
    def warmup_calls(self, call: Call, bucket: Bucket, activations: Collection[Activation]) -> list[Call]:
        return [call.with_args(activation=each, wide_ids=wide) for each in activations for wide in (False, True)]


CALLS = MoeCalls()
