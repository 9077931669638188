"""The tasks that the bench runs inside an engine's workers. Each takes the model, and returns plain data."""

from collections.abc import Callable
from typing import Any

import torch

from .adapters import adapted_shapes, sglang_adapted_shapes
from .gpu_busy_time import end_profile, start_profile
from .weights import fill_randomly, flip_last_embedding_bits, scale_output_projections


def _report(_: object) -> dict[str, Any]:
    from dispatch.integrations.coverage import report

    return report()


TASKS: dict[str, Callable[..., Any]] = {
    "fill_randomly": fill_randomly,
    "flip_last_embedding_bits": flip_last_embedding_bits,
    "scale_output_projections": scale_output_projections,
    "vllm_adapted_shapes": adapted_shapes,
    "sglang_adapted_shapes": sglang_adapted_shapes,
    "report": _report,
    "synchronize": lambda _: None,  # `run_task` does that for every task
    "start_profile": start_profile,
    "end_profile": end_profile,
    "reserved_bytes": lambda _: torch.cuda.memory_reserved(),
}


def run_task(model: torch.nn.Module, task: str, *arguments: Any) -> Any:
    """Run a task while the GPU is idle. Engines run their steps on other streams, and may run one step ahead."""
    _synchronize()
    result = TASKS[task](model, *arguments)
    _synchronize()
    return result


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
