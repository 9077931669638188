"""Compiling an engine's MoE kernel for any GPU, with none present.

Triton compiles a kernel for its arguments' types and divisibility, and the engine's own code decides those. So that
code is run on tensors with no memory, and its two launches are compiled by the same path as a real launch takes.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tuning_tables import DeviceLimits
from tuning_tables.configs.engine_moe import EngineMoeConfig
from tuning_tables.weight_formats import Scaling

from ...errors import BuildError
from ..call import Call
from .engine import Engine, replaced
from .operands import operands_of

_one_at_a_time = threading.Lock()


class _BothSeenError(Exception):
    """Stops the trace after the second GEMM's launch, since nothing later is needed."""


class _Launches:
    """Takes the Triton kernel's place, and records the arguments of each launch."""

    def __init__(self) -> None:
        self.seen: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self._note

    def _note(self, *arguments: Any, **keywords: Any) -> None:
        self.seen.append((arguments, keywords))
        if len(self.seen) == 2:
            raise _BothSeenError


class _Weight(Tensor):
    """A meta tensor that claims to be on a GPU, since vLLM checks the weights' device before it chooses TMA."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    device = torch.device("cuda", 0)


def compile_gemms(engine: Engine, config: EngineMoeConfig, call: Call, limits: DeviceLimits) -> list[Any]:
    """Return Triton's compiled kernels for the layer's two GEMMs, through Triton's disk cache."""
    try:
        from triton.backends.compiler import GPUTarget
        from triton.runtime import driver

        # A sweep that emulates another GPU runs the engine as it is on the host.
        host = limits.model_copy(update={"arch": getattr(limits, "host_arch", limits.arch)})
        target = GPUTarget("cuda", host.arch, 32)
        no_gpu = SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: target, get_current_stream=lambda _: 0
        )
        with _one_at_a_time:
            launches = _trace(engine, config, call, host)
            with replaced(driver, _active=no_gpu):
                kernel = engine.kernels.fused_moe_kernel
                return [kernel.run(*each, grid=None, warmup=True, **keywords) for each, keywords in launches.seen]
    except Exception as error:  # the engine, Triton's passes and its tools fail in many ways
        cause = f"{type(error).__name__}: {str(error).strip()[-400:]}"
        raise BuildError(f"{config.engine}'s kernel was not built: {cause}") from error


def _trace(engine: Engine, config: EngineMoeConfig, call: Call, limits: DeviceLimits) -> _Launches:
    routing = call.problem.routing
    absent = {"expert_map"} if routing.experts == routing.global_experts else set()
    absent |= set() if call.op.weight_format.scaling is Scaling.TENSOR else {"scale_a", "scale_a2"}

    def operand(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        return None if name in absent else tensor.as_subclass(_Weight) if name in ("w", "w2") else tensor

    launches = _Launches()
    noting = replaced(engine.kernels, fused_moe_kernel=launches)
    with engine.using(config), engine.traced_for(limits), noting, suppress(_BothSeenError):
        engine.run(*operands_of(call, operand))
    if len(launches.seen) != 2:
        raise BuildError("this release does not run a layer as two launches of fused_moe_kernel")
    return launches
