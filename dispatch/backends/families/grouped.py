"""Calls of a grouped GEMM: one GEMM whose rows are cut into groups, each with its own weight.

A launch takes `a`, `w` [groups, N, K], `d`, and `offsets`, the int32 end of each group's rows.
"""

from .moe import ExpertCalls

CALLS = ExpertCalls()
