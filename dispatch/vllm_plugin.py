"""The earlier home of `dispatch.integrations.vllm`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .integrations.vllm import RIVAL, register

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["RIVAL", "engine_product", "register"]


def engine_product() -> "Callable[..., Tensor]":
    """vLLM's own kernel. It takes A, B, their scales, the output's dtype and a bias."""
    from .integrations.vllm.kernels import cutlass

    return cutlass
