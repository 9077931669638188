"""How the saving on a LoRA layer depends on its adapters."""

from ..buckets import DECODE_UP_TO
from ..ops import Problem

_RACED_ADAPTERS, _MOST_MEASURED = 8, 32
_EXPONENT = 0.4
"""In decode, the saving over vLLM's kernels grows as this power of the adapters that a step uses.

It is from `benchmarks/lora.py`, with 1, 8 and 32 adapters. SGLang's live steps show no such growth.
"""


def adapter_columns(problem: Problem) -> float:
    """Return the thousands of output columns that an engine's LoRA expand kernels are launched over, at most."""
    return problem.n * problem.adapters.lora_slices / 1000


def lora_saving_share(problem: Problem, engine: str) -> float:
    """Return a call's saving as a share of that with the shipped rows' eight adapters. It is 1 without adapters."""
    used = min(problem.m, problem.adapters.loras, _MOST_MEASURED)
    if not used or engine != "vllm" or problem.m > DECODE_UP_TO:
        return 1.0
    return float((used / _RACED_ADAPTERS) ** _EXPONENT)
