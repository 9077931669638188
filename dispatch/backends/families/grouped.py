"""Calls of a grouped GEMM: one GEMM whose rows are cut into groups, each with its own weight."""

from typing import Protocol

from .moe import ExpertCalls


class GroupedLaunch(Protocol):
    """The `Launch` of a grouped GEMM. `w` is [groups, N, K], and `offsets` has the int32 end of each group's rows."""

    def __call__(self, stream: int, *, a: int, w: int, d: int, offsets: int) -> None: ...


CALLS = ExpertCalls()
