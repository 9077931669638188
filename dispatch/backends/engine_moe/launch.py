"""Running an engine's MoE layer on raw addresses, so that the tuner can launch it as it does our kernels."""

from contextlib import nullcontext
from functools import lru_cache

import torch
from torch import Tensor

from tuning_tables.configs.engine_moe import EngineMoeConfig

from ...errors import BuildError, UnsupportedCallError
from ..call import Call
from .engine import Engine
from .operands import operands_of, tensor_at

_tensor_at = lru_cache(4096)(tensor_at)


class EngineLaunch:
    """An MoE launch that runs an engine's kernel, from one thread. Its first call cannot be captured in a graph."""

    def __init__(self, engine: Engine, config: EngineMoeConfig, call: Call, device: torch.device) -> None:
        if not call.stride_a == call.stride_d == call.k:
            raise UnsupportedCallError("an engine's kernel needs contiguous tokens and output")
        self._engine, self._config, self._call, self._device = engine, config, call, device

    def __call__(self, stream: int, **addresses: int) -> None:
        from triton.errors import TritonError

        def operand(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
            return _tensor_at(addresses[name], shape, dtype, self._device) if addresses.get(name) else None

        device = self._device
        is_current = device.type != "cuda" or torch.cuda.current_stream(device).cuda_stream == stream
        on_stream = nullcontext() if is_current else torch.cuda.stream(torch.cuda.ExternalStream(stream, device))
        try:
            with on_stream, self._engine.using(self._config):
                self._engine.run(*operands_of(self._call, operand))
        except TritonError as error:
            raise BuildError(f"Triton failed: {str(error).strip()[-400:]}") from error
