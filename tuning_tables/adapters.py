"""The adapters of a LoRA product: the dimensions that its key gains."""

from typing import NamedTuple

from .keys import Dims

MAX_LORAS = 1024
MAX_RANK = 128
MAX_SLICES = 4


class Adapters(NamedTuple):
    loras: int
    """How many are in use."""
    lora_rank: int
    """That of their stack. An adapter of a lower rank is padded with zeros."""
    lora_slices: int = 1
    """The parts of a fused weight that have adapters of their own: 3 for qkv, and 2 for gate-up."""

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
        if not 8 <= self.lora_rank <= MAX_RANK or self.lora_rank % 8:
            return f"lora_rank must be a multiple of 8 up to {MAX_RANK}"
        if not 1 <= self.loras <= MAX_LORAS:
            return f"loras must be 1 to {MAX_LORAS}"
        return None if 1 <= self.lora_slices <= MAX_SLICES else f"lora_slices must be 1 to {MAX_SLICES}"

    def elements(self, n: int, k: int) -> int:
        """Of one adapter's A and B."""
        return self.lora_rank * (n + self.lora_slices * k)
