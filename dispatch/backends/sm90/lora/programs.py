"""The source and macros of the LoRA kernels."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tuning_tables import DeviceLimits, Sm90Config

from ....cuda.cache import digest
from ....cuda.launcher import ceil_div
from ....cuda.nvrtc import Program, read_sources, shared_headers, without_comments
from ...call import Call
from ..program import Variant, program
from . import params

WINDOW, GROUP = 256, 16
"""The shrink kernel looks for tokens that share an adapter among WINDOW of them, and takes GROUP at a time."""
EXPAND_GROUP, EXPAND_COLUMNS = 64, 1024
"""The tokens and columns that one block takes when the adapters are added after the GEMM."""
MAX_SPLITS = 8
_MOST_ROW_GROUPS = 6
_FUSED_TOKENS, _FUSED_PASSES = 128, 8
"""Up to this many tokens or passes, the GEMM's epilogue adds the adapters. It makes a pass for each 16 of rank."""


class LoraVariant(NamedTuple):
    """Everything that the binaries of a LoRA call depend on."""

    gemm: Variant
    rank: int
    row_groups: int
    """How many groups of 8 rows of A one block of the many-token shrink kernel takes. With few tokens it is one."""
    loads_in_flight: int
    """How many loads of B each thread of the epilogue keeps in flight. Each takes two registers."""
    expands_after: bool

    @classmethod
    def for_call(cls, config: Sm90Config, call: Call, limits: DeviceLimits) -> "LoraVariant":
        _, rank, slices = call.problem.adapters
        groups = max(count for count in range(1, _MOST_ROW_GROUPS + 1) if slices * rank // 8 % count == 0)
        gemm = Variant.of(config, call.op, call.half_out, limits)
        layout = config.layout(call.op)
        crowded = layout.accumulator_registers > (64 if layout.swapped else 128)
        return cls(gemm, rank, groups, 4 if layout.consumers > 2 else 8 if crowded else 16, expands_after(call))


def expands_after(call: Call) -> bool:
    """Return whether a second pass over the output costs less than the reads of B that the epilogue would make."""
    loras, rank, _ = call.problem.adapters
    return call.m > _FUSED_TOKENS and loras * ceil_div(rank, 16) > _FUSED_PASSES


def expand_shared_bytes(rank: int) -> int:
    return 64 * EXPAND_GROUP * ((rank + 31) // 32 | 1) + 4 * (WINDOW + EXPAND_GROUP) + 64


def shrink_shared_bytes(row_groups: int) -> int:
    return 16 * WINDOW * row_groups + 4 * WINDOW + 128


@cache
def programs(variant: LoraVariant) -> tuple[Program, ...]:
    """Return the GEMM, the shrink kernels for few and for many tokens, and then any kernel that expands afterwards."""
    plain, own = program(variant.gemm), _sources()
    shrinks = _shrink(variant, 1), _shrink(variant, variant.row_groups)
    if variant.expands_after:
        macros = {"GROUP": EXPAND_GROUP, "COLUMNS": EXPAND_COLUMNS, "SHARED_BYTES": expand_shared_bytes(variant.rank)}
        return plain, *shrinks, _by_groups(variant, "expand_after", macros, params.EXPAND_HEADER)
    headers = {name: own[name] for name in ("adapters.cuh", "expand.cuh")}
    gemm = replace(
        plain,
        source=own["gemm.cu"],
        entry="gemm_dispatch_sm90_lora_gemm",
        macros={**plain.macros, "RANK": variant.rank, "LOADS_IN_FLIGHT": variant.loads_in_flight},
        headers={**plain.headers, **headers, "param_fields.cuh": params.GEMM_HEADER},
    )
    return gemm, *shrinks


def _shrink(variant: LoraVariant, row_groups: int) -> Program:
    macros = {"GROUP": GROUP, "ROW_GROUPS": row_groups, "MAX_SPLITS": MAX_SPLITS}
    macros |= {"SHARED_BYTES": shrink_shared_bytes(row_groups)}
    return _by_groups(variant, "shrink", macros, params.SHRINK_HEADER)


def _by_groups(variant: LoraVariant, name: str, macros: dict[str, int], fields: str) -> Program:
    """Return a kernel in which each block finds its own group of tokens that share an adapter."""
    macros = {"RANK": variant.rank, "HALF_OUT": variant.gemm.half_out, "WINDOW": WINDOW, **macros}
    headers = shared_headers() | {each: _sources()[each] for each in ("adapters.cuh", "groups.cuh")}
    entry = f"gemm_dispatch_sm90_lora_{name}"
    return Program(_sources()[f"{name}.cu"], entry, "sm_90a", macros, headers | {"own_fields.cuh": fields})


@cache
def kernel_version() -> str:
    """Return a digest of this folder's source, which comments and layout do not change."""
    return digest(*map(without_comments, _sources().values()))


def _sources() -> dict[str, str]:
    return read_sources(Path(__file__).parent)
