"""The source and macros of the two kernels."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tuning_tables import DeviceLimits, Sm90Config

from ....cuda.cache import digest
from ....cuda.nvrtc import Program
from ...base import Call
from ..program import Variant, program, program_digest, source, without_comments
from . import params

WINDOW, GROUP = 256, 16
"""The shrink kernel looks for tokens that share an adapter among WINDOW of them, and takes GROUP at a time."""
MAX_SPLITS = 8
_MOST_ROW_GROUPS = 6


class LoraVariant(NamedTuple):
    """All that the binaries depend on."""

    product: Variant
    rank: int
    row_groups: int
    """Of 8 rows of A, in a block of the shrink kernel for many tokens. With few tokens a block has one."""
    loads_in_flight: int
    """Of B, for each thread of the epilogue. Each takes two registers."""

    @classmethod
    def for_call(cls, config: Sm90Config, call: Call, limits: DeviceLimits) -> "LoraVariant":
        _, rank, slices = call.problem.adapters
        groups = max(count for count in range(1, _MOST_ROW_GROUPS + 1) if slices * rank // 8 % count == 0)
        product = Variant.of(config, call.op, call.half_out, limits)
        layout = config.layout(call.op)
        crowded = layout.sum_registers > (64 if layout.swapped else 128)
        return cls(product, rank, groups, 4 if layout.consumers > 2 else 8 if crowded else 16)


def shrink_shared_bytes(row_groups: int) -> int:
    return 16 * WINDOW * row_groups + 4 * WINDOW + 128


@cache
def programs(variant: LoraVariant) -> tuple[Program, Program, Program]:
    """The product, the shrink kernel for few tokens, and that for many."""
    plain, own = program(variant.product), _sources()
    headers = {name: own[name] for name in ("adapters.cuh", "expand.cuh")}
    product = replace(
        plain,
        source=own["product.cu"],
        macros={**plain.macros, "RANK": variant.rank, "LOADS_IN_FLIGHT": variant.loads_in_flight},
        headers={**plain.headers, **headers, "param_fields.cuh": params.product_declaration()},
    )
    return product, _shrink(variant, 1), _shrink(variant, variant.row_groups)


def _shrink(variant: LoraVariant, row_groups: int) -> Program:
    macros = {"RANK": variant.rank, "HALF_OUT": variant.product.half_out, "WINDOW": WINDOW}
    macros |= {"ROW_GROUPS": row_groups, "SHARED_BYTES": shrink_shared_bytes(row_groups), "MAX_SPLITS": MAX_SPLITS}
    headers = {name: source(name) for name in ("ptx.cuh", "barrier.cuh")}
    headers |= {"adapters.cuh": _sources()["adapters.cuh"], "shrink_fields.cuh": params.shrink_declaration()}
    return Program(_sources()["shrink.cu"], "shrink", "sm_90a", macros, headers)


@cache
def source_digest(variant: LoraVariant) -> str:
    return digest(*map(program_digest, programs(variant)))


@cache
def kernel_version() -> str:
    """A digest of this folder's source, which comments and layout do not change."""
    return digest(*map(without_comments, _sources().values()))


@cache
def _sources() -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted(Path(__file__).parent.glob("*.cu*"))}
