"""The questions that generic code asks about a family's calls. The default answers are those of one plain GEMM."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from tuning_tables import Bucket, DeviceLimits, Problem

from ...cuda.nvrtc import Program
from ...formats import fallback_kernels
from ..activations import Activation
from ..elementwise.program import quantizer_programs

if TYPE_CHECKING:
    from ..call import Call


class FamilyCalls:
    """How the calls of one family are described to backends and warmed up."""

    dependent = False
    """Whether its calls use programmatic dependent launch by default."""

    def default_args(self, problem: Problem) -> Any:
        """Return the `Call.family_args` that the tuner measures a problem with."""
        return None

    def gpu_fault(self, limits: DeviceLimits) -> str | None:
        """Return why no kernel of ours can run this family on such a GPU, or None."""
        return None

    def warmup_calls(self, call: "Call", bucket: Bucket, activations: Collection[Activation]) -> list["Call"]:
        """Return variants of a default call that together need every kernel that this range of M may run."""
        return [call]

    def helper_kernels(self, call: "Call", arch: int) -> list[Program]:
        """Return the untuned kernels that run beside a call: FP8's input quantiser, and those of the fallback."""
        quantizers = quantizer_programs(call.op, call.half_out, arch) if call.op.is_fp8 else []
        return quantizers + fallback_kernels(call.op, arch)
