"""LoRA calls. Besides the operands of `Launch`, their launches take:

- `x`, the 16-bit tokens that the adapters read, and `ids`, each token's adapter;
- optionally `lora_scales`, an fp32 number for each adapter slot;
- for each slice of N, its contiguous A [slots, rank, K] and B [slots, width, rank], by `A_NAMES` and `B_NAMES`.

SGLang packs the slices: their A are the parts of one [slots, slices * rank, K], and their B of one [slots, N, rank].
`lora_ranks` then has an int32 for each slot, and an adapter's slices lie that many rows apart in A. Its columns of B
past that rank must be finite.
"""

from collections.abc import Collection
from typing import NamedTuple

from tuning_tables import Bucket, Problem
from tuning_tables.buckets import STANDARD_EDGES
from tuning_tables.families.lora import MAX_SLICES

from ..activations import Activation
from ..call import Call
from .base import FamilyCalls

A_NAMES = tuple(f"lora_a{at}" for at in range(MAX_SLICES))
B_NAMES = tuple(f"lora_b{at}" for at in range(MAX_SLICES))


class LoraArgs(NamedTuple):
    """The `Call.family_args` of a LoRA op: how its adapters are stored. Their rank is in the call's `dims`."""

    slots: int
    widths: tuple[int, ...]
    """The width of each slice of N, a multiple of 8."""
    stride_x: int
    packed: bool = False
    """Whether the slices are packed as SGLang packs them."""
    wide_ids: bool = False
    """Whether the adapter ids are int64 rather than int32."""


class LoraCalls(FamilyCalls):
    dependent = True

    def default_args(self, problem: Problem) -> LoraArgs:
        """Return the layout that the tuner measures: every slot in use, and slices as equal as they can be."""
        loras, _, slices = problem.adapters
        width = problem.n // (8 * slices) * 8
        return LoraArgs(loras, (problem.n - width * (slices - 1), *[width] * (slices - 1)), problem.k)

    def warmup_calls(self, call: Call, bucket: Bucket, activations: Collection[Activation]) -> list[Call]:
        """Return both ends of the range of M, since few and many tokens may run different kernels."""
        return [call, call._replace(m=bucket.m or max(bucket.m_min, STANDARD_EDGES[-1]))]


CALLS = LoraCalls()
