"""Calls of a whole MoE layer.

N is an expert's intermediate size, K is the hidden size, and `dims` give the `Routing`. The weights and their scales
are contiguous. `stride_a` and `stride_d` are those of the tokens and of the output.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from tuning_tables import Bucket, DeviceLimits, Problem

from ...cuda.nvrtc import Program
from ..activations import Activation
from ..call import Call
from .base import FamilyCalls


class MoeArgs(NamedTuple):
    """The `Call.family_args` of an op with experts. A grouped GEMM always has the defaults."""

    activation: Activation = Activation.SILU
    wide_ids: bool = False
    """Whether the expert ids are int64 rather than int32."""


class MoeLaunch(Protocol):
    """The `Launch` of an MoE layer. `a` holds 16-bit tokens in every weight format, and `d` may be `a`.

    `w` is w13. `topk_ids` and the fp32 `topk_weights` are contiguous [M, top_k], and `expert_map` is int32.
    `scale_a` and `scale_a2` are fixed scales for the two GEMMs' inputs; a call has both or neither.
    """

    def __call__(
        self,
        stream: int,
        *,
        a: int,
        w: int,
        w2: int,
        d: int,
        topk_ids: int,
        topk_weights: int,
        expert_map: int = 0,
        scale_w: int = 0,
        scale_w2: int = 0,
        scale_a: int = 0,
        scale_a2: int = 0,
    ) -> None: ...


class ExpertCalls(FamilyCalls):
    """What MoE layers and grouped GEMMs share."""

    def default_args(self, problem: Problem) -> MoeArgs:
        return MoeArgs()

    def gpu_fault(self, limits: DeviceLimits) -> str | None:
        return None if limits.arch == 90 else "our kernels for experts need Hopper"

    def helper_kernels(self, call: Call, arch: int) -> list[Program]:
        """The launch quantises its own input."""
        return []


class MoeCalls(ExpertCalls):
    def warmup_calls(self, call: Call, bucket: Bucket, activations: Collection[Activation]) -> list[Call]:
        return [call.with_args(activation=each, wide_ids=wide) for each in activations for wide in (False, True)]


CALLS = MoeCalls()
