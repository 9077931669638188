"""The rivals of a LoRA op: an engine's GEMM, followed by its own LoRA kernels."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple, cast

from torch import Tensor
from torch.nn import functional

from tuning_tables import Problem
from tuning_tables.rivals import engine_in

from ..cases.base import Gemm
from ..cases.dense.tensors import DenseTensors
from .dense import engine_gemm
from .installed import rival_names


class LoraCopy(NamedTuple):
    """One step of a LoRA walk: a copy of the weight with its own copy of the adapters, so that both are cold."""

    weight: Tensor
    a: list[Tensor]
    b: list[Tensor]


def lora_rival_names(problem: Problem) -> list[str]:
    """Return the rivals whose whole engine is installed. SGLang's kernel package alone has no LoRA kernels."""
    return [name for name in rival_names(problem) if find_spec(str(engine_in(name)))]


def engine_lora(name: str, dense: DenseTensors, x: Tensor, ids: Tensor, copies: Sequence[LoraCopy]) -> Gemm | None:
    """Return the named rival for these copies, or None if the engine has no such GEMM. The adapters read `x`."""
    adapters = import_module(f"dispatch.integrations.{engine_in(name)}.lora_kernels")
    base = engine_gemm(name, dense)
    if base is None and dense.problem.op.is_fp8:
        return None
    add = adapters.adder(x, ids, [(copy.a, copy.b) for copy in copies])

    def gemm(copy: LoraCopy) -> Tensor:
        out = cast(Tensor, base(copy.weight)) if base else functional.linear(dense.a, copy.weight)
        add(out, copy.a, copy.b)
        return out

    for copy in copies:  # vLLM uploads a table of each copy's addresses at its first call, which no graph may hold
        gemm(copy)
    return gemm
