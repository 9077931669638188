"""Gated calls. Their output is N / 2 wide and contiguous.

A launch that quantises its output also takes `scale_d`: the scales that it writes, or the fixed scale that it reads.
"""

from collections.abc import Collection
from typing import NamedTuple

from tuning_tables import Bucket, Problem

from ..activations import Activation
from ..call import Call
from ..quantization import UNQUANTIZED, Quantization, ScaleMode
from .base import FamilyCalls


class GatedArgs(NamedTuple):
    """The `Call.family_args` of a gated op."""

    activation: Activation = Activation.SILU
    quantization: Quantization = UNQUANTIZED
    """How the output is quantised for the next GEMM."""


class GatedCalls(FamilyCalls):
    def default_args(self, problem: Problem) -> GatedArgs:
        """Return SiLU, and for an FP8 op the output quantisation that a following GEMM in its format needs."""
        op = problem.op
        mode = ScaleMode.GROUP if op.is_blockwise else ScaleMode.TOKEN if op.is_fp8 else ScaleMode.NONE
        return GatedArgs(quantization=Quantization(mode))

    def warmup_calls(self, call: Call, bucket: Bucket, activations: Collection[Activation]) -> list[Call]:
        return [call.with_args(activation=each) for each in activations]


CALLS = GatedCalls()
