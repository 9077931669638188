"""The time of one call of a layer, in the engine and with our rows: from a row's race, or else from the roofline."""

from collections.abc import Sequence

from ..buckets import DECODE_UP_TO
from ..catalog import Entry
from ..decision import Match
from ..devices import KNOWN_LIMITS, KNOWN_PEAKS, Peaks
from ..keys import is_chained
from ..lookup import Index
from ..ops import Op, Problem, gated_op
from ..policy import as_called, choose_in_engine, stays_with_engine
from ..rivals import TORCH_OPS, rival_us, speedup_over
from ..rows import OriginKind
from ..workload import HEAD, OtherFormat, Shape, untunable_reason
from .report import Timing

_ROOFLINE_SHARE, _LAUNCH_US = 0.85, 3.0
"""A GEMM that was never timed is taken to reach this share of its roofline, after this many µs to start."""


def _problem(shape: Shape, op: Op, m: int) -> Problem:
    """Return a layer's problem in a step of `m` tokens. In prefill, the output head sees only the last token."""
    return Problem(op, 1 if shape.label == HEAD and m > DECODE_UP_TO else m, shape.n, shape.k, shape.weight.dims)


class LayerTimer:
    """Times layers for one engine on one device. `policy` says which row each call would use."""

    def __init__(self, entries: Sequence[Entry], device: str, engine: str, ep: int, fusion: bool) -> None:
        self._serving, self._without_rival = Index(entries, device, rival=engine), Index(entries, device)
        self._device, self._engine, self._ep, self._peaks = device, engine, ep, KNOWN_PEAKS[device]
        self._fusion, self._arch = fusion, KNOWN_LIMITS[device].arch

    def time(self, shape: Shape, own_op: Op | None, m: int) -> Timing:
        """Return the time of one call. `own_op` is a dense layer's op at this M, where that is not its usual one."""
        op = shape.op if shape.experts else own_op or shape.op
        problem = _problem(shape, op, m)
        timing = self._by_roofline(shape, problem, m, self._peaks)
        if shape.is_one_expert or untunable_reason(shape):
            return timing
        gemm = self._by_rows(problem, timing)
        gated = gated_op(op) if self._fusion and shape.is_gate_up else None
        return self._with_gate(problem._replace(op=gated), gemm) if gated else gemm

    def time_other(self, other: OtherFormat, m: int) -> Timing:
        """Time a weight that has no op as a 16-bit GEMM that moves fewer bytes, in proportion to its bits."""
        peaks = self._peaks._replace(bytes_per_us=self._peaks.bytes_per_us * 16 / other.bits)
        return self._by_roofline(other.shape, _problem(other.shape, other.shape.op, m), m, peaks)

    def _by_roofline(self, shape: Shape, problem: Problem, m: int, peaks: Peaks) -> Timing:
        floor = self._experts_floor(shape, problem, peaks) if shape.is_one_expert else peaks.floor_us(problem)
        modelled = round(floor / _ROOFLINE_SHARE + _LAUNCH_US, 2)
        return Timing(m=m, status="not served", measured=False, rival_us=modelled, ours_us=modelled)

    def _with_gate(self, gated: Problem, gemm: Timing) -> Timing:
        """Return the time of a gate-up layer as a gated op if a row serves that, or else `gemm` unchanged.

        A 16-bit gated row has raced our own GEMM and not the engine's, so its gain adds to that GEMM's gain.
        """
        whole = self._by_rows(gated, gemm)
        if whole.status != "hit":
            return gemm
        whole.fused = True
        if gated.op in TORCH_OPS:
            whole.rival_us = round(whole.rival_us + gemm.rival_us - gemm.ours_us, 2)
            whole.measured &= gemm.measured
        return whole

    def _by_rows(self, problem: Problem, modelled: Timing) -> Timing:
        """Return the time from the race of the row that would run. With no race, the `modelled` time stays."""
        choice = choose_in_engine(self._serving, as_called(problem.weight, chained=self._fusion), problem.m)
        decision = choice.decision
        timing = modelled.model_copy(update={"fused": is_chained(choice.weight.dims), "table": decision.table})
        timing.status = "slower" if stays_with_engine(self._serving, choice) else "hit" if decision.hit else "untuned"
        matches = decision.matches or self._without_rival.decide(choice.weight, problem.m).matches
        if raced := next((match for match in matches if speedup_over(match.row, self._engine, self._arch)), None):
            theirs, ours, timing.measured = self._from_race(raced, problem)
            timing.rival_us, timing.ours_us = round(theirs, 2), round(ours if timing.status == "hit" else theirs, 2)
        return timing

    def _from_race(self, match: Match, problem: Problem) -> tuple[float, float, bool]:
        """Return the engine's time, ours, and whether both were measured for exactly this problem and device.

        A race at another M, or on another GPU, is scaled by the ratio of the rooflines.
        """
        row, device = match.row, match.entry.table.device
        raced = row.problem._replace(n=problem.n, k=problem.k)
        scale = self._peaks.floor_us(problem) / KNOWN_PEAKS.get(device, self._peaks).floor_us(raced)
        ours = (row.time_us or 0) * scale
        exact = raced.m == problem.m and device == self._device and not row.is_wildcard
        real = row.origin.kind is OriginKind.MEASURED and rival_us(row, self._engine, self._arch) is not None
        return ours * (speedup_over(row, self._engine, self._arch) or 1), ours, exact and real

    def _experts_floor(self, shape: Shape, problem: Problem, peaks: Peaks) -> float:
        """Return the roofline of one weight in all of a layer's experts, if all are equally likely."""
        held = shape.experts or 1
        chance = min((shape.top_k or 1) / (held * self._ep), 1)
        used = held * (1 - (1 - chance) ** problem.m)
        return used and used * peaks.floor_us(problem._replace(m=round(problem.m * chance * held / used)))
