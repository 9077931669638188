"""What the launches of LoRA products add to the backend interface.

They also take `x`, the 16-bit tokens that the adapters read; `ids`, one for each token; `lora_scales`, an fp32 number
for each slot, if there are any; and for each slice its A [slots, rank, K] and B [slots, width, rank], both contiguous.

Packed stacks are SGLang's. The slices' A are the parts of one [slots, slices * rank, K], and their B of one
[slots, N, rank]. `lora_ranks` then has an int32 for each slot: an adapter's slices lie that many rows apart in A.
Its columns of B past that rank must be finite.
"""

from typing import NamedTuple

from tuning_tables import Problem
from tuning_tables.families.lora import MAX_SLICES

A_NAMES = tuple(f"lora_a{at}" for at in range(MAX_SLICES))
B_NAMES = tuple(f"lora_b{at}" for at in range(MAX_SLICES))


class LoraLayout(NamedTuple):
    """How a call's adapters are stored. Their rank is in its `dims`."""

    slots: int = 0
    widths: tuple[int, ...] = ()
    """Of the slices of N. Each is a multiple of 8."""
    stride_x: int = 0
    packed: bool = False

    @classmethod
    def usual(cls, problem: Problem) -> "LoraLayout":
        """Every slot is in use, and the slices are as equal as can be."""
        loras, _, slices = problem.adapters
        width = problem.n // (8 * slices) * 8
        return cls(loras, (problem.n - width * (slices - 1), *[width] * (slices - 1)), problem.k)
