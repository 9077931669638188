"""The LoRA family: a GEMM plus each token's own low-rank adapter. Adapters read the tokens in the output's type."""

from typing import TYPE_CHECKING, NamedTuple

from ..keys import Dims
from .base import Family

if TYPE_CHECKING:
    from ..ops import Op, Problem

MAX_LORAS = 1024
MAX_RANK = 128
MAX_SLICES = 4


class Adapters(NamedTuple):
    """The dimensions in the key of a LoRA op."""

    loras: int
    """How many adapters are in use."""
    lora_rank: int
    """The rank of the stacked adapters. An adapter of a lower rank is padded with zeros."""
    lora_slices: int = 1
    """How many parts of a fused weight have adapters of their own: 3 for qkv, and 2 for gate-up."""

    @classmethod
    def of(cls, dims: Dims) -> "Adapters":
        named = dict(dims)
        return cls(named.get("loras", 0), named.get("lora_rank", 0), named.get("lora_slices", 1))

    @property
    def dims(self) -> Dims:
        sliced = (("lora_slices", self.lora_slices),) if self.lora_slices != 1 else ()
        return (("lora_rank", self.lora_rank), *sliced, ("loras", self.loras))

    @property
    def fault(self) -> str | None:
        """Why these values are out of range, or None."""
        if not 8 <= self.lora_rank <= MAX_RANK or self.lora_rank % 8:
            return f"lora_rank must be a multiple of 8 up to {MAX_RANK}"
        if not 1 <= self.loras <= MAX_LORAS:
            return f"loras must be 1 to {MAX_LORAS}"
        return None if 1 <= self.lora_slices <= MAX_SLICES else f"lora_slices must be 1 to {MAX_SLICES}"

    def elements(self, n: int, k: int) -> int:
        """Return the number of values in one adapter's A and B matrices."""
        return self.lora_rank * (n + self.lora_slices * k)


class Lora(Family):
    name = "lora"
    title = "LoRA ops"
    dimensions = Adapters._fields
    example_dims = "loras=8,lora_rank=16"
    baseline = "the PyTorch fallback"
    fuses = True
    needs_hopper = "our LoRA kernels need a Hopper GPU"

    def dims_fault(self, op: "Op", dims: Dims) -> str | None:
        adapters = Adapters.of(dims)
        needs = f"{op} needs loras and lora_rank, lora_slices only above 1, and no other dimension"
        return adapters.fault if dims == adapters.dims else needs

    def shape_fault(self, op: "Op", n: int, k: int) -> str | None:
        return "LoRA needs N and K to be multiples of 8" if n % 8 or k % 8 else None

    def flops(self, problem: "Problem") -> int:
        return super().flops(problem) + 2 * problem.m * problem.adapters.elements(problem.n, problem.k)

    def weight_traffic(self, problem: "Problem") -> int:
        (op, m, n, k), adapters = problem, problem.adapters
        return super().weight_traffic(problem) + min(m, adapters.loras) * adapters.elements(n, k) * op.output_bytes

    def token_traffic(self, problem: "Problem") -> int:
        op, m, _, k = problem
        unquantised_input = m * k * op.output_bytes * op.is_fp8
        return super().token_traffic(problem) + unquantised_input


LORA = Lora()
