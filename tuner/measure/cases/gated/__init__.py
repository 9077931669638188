"""Tuning gated GEMMs."""

from tuning_tables import Problem

from ..tuning import FamilyTuning


class GatedTuning(FamilyTuning):
    report_note = "A gated op is set against its GEMM and a small kernel, and a row that says torch runs those two."

    def torch_handicap(self, problem: Problem, torch_us: float | None) -> float:
        """Return 1: the baseline is our own dispatched GEMM, which costs the host no more than the fused one."""
        return 1.0


TUNING = GatedTuning()
