"""The time of one call of a layer, in the engine and with our rows: from a race, the forecast or the roofline."""

from collections.abc import Iterator, Sequence

from ..buckets import DECODE_UP_TO, STANDARD_BUCKETS
from ..catalog import Entry
from ..decision import Match
from ..devices import KNOWN_LIMITS, KNOWN_PEAKS, Peaks
from ..keys import WeightKey, is_chained
from ..lookup import Index
from ..ops import MAX_DIMENSION, Op, Problem, gated_op
from ..policy import Choice, as_called, choose_in_engine, stays_with_engine
from ..rivals import TORCH_OPS, rival_us, speedup_over, stock_rivals
from ..rows import OriginKind
from ..workload import HEAD, OtherFormat, Shape, is_chainable, untunable_reason
from .forecast import Forecast, KernelFit
from .report import Status, Timing
from .small_kernels import saved_before_us

_ROOFLINE_SHARE, _LAUNCH_US = 0.85, 3.0
"""A GEMM that was never timed is taken to reach this share of its roofline, after this many µs to start."""


def _problem(shape: Shape, op: Op, m: int) -> Problem:
    """Return a layer's problem in a step of `m` tokens. In prefill, the output head sees only the last token."""
    return Problem(op, 1 if shape.label == HEAD and m > DECODE_UP_TO else m, shape.n, shape.k, shape.weight.dims)


class LayerTimer:
    """Times layers for one engine on one device. `policy` says which row each call would use."""

    def __init__(
        self, entries: Sequence[Entry], device: str, engine: str, ep: int, fusion: bool, forecast: Forecast | None
    ) -> None:
        self._serving, self._without_rival = Index(entries, device, rival=engine), Index(entries, device)
        self._device, self._engine, self._ep, self._peaks = device, engine, ep, KNOWN_PEAKS[device]
        self._fusion, self._arch, self._forecast = fusion, KNOWN_LIMITS[device].arch, forecast

    def time(self, shape: Shape, own_op: Op | None, m: int) -> Timing:
        """Return the time of one call. `own_op` is a dense layer's op at this M, where that is not its usual one."""
        op = shape.op if shape.experts else own_op or shape.op
        problem = _problem(shape, op, m)
        timing = self._by_roofline(shape, problem, m, self._peaks)
        if shape.is_one_expert or untunable_reason(shape):
            return timing
        gemm = self._by_rows(problem, timing)
        gated = self._gated_op(shape, op)
        whole = self._with_gate(problem._replace(op=gated), gemm) if gated else gemm
        return self._by_forecast(shape, problem, whole) if whole.status == "untuned" else whole

    def saved_by_fusion_us(self, shape: Shape, timing: Timing) -> float:
        """Return what fusion saves on one call besides the times in `timing`, which has the saving of fusion's rows."""
        if not self._is_fused(shape) or not (timing.status == "hit" or timing.forecast):
            return 0.0
        saved = saved_before_us(self._engine, shape.op, timing.m, shape.k, self._peaks)
        if self._forecast and not timing.fused:  # an ordinary row loads its weights early too
            saved += self._forecast.early_loads_us.at(_problem(shape, shape.op, timing.m), self._device)
        return saved

    def untuned_buckets(self, shape: Shape) -> Iterator[WeightKey]:
        """Yield a layer's weight once for each standard bucket that lacks rows, and then likewise its gated form."""
        if shape.is_one_expert or untunable_reason(shape):
            return
        for op in filter(None, (shape.op, self._gated_op(shape, shape.op))):
            weight, most = shape.weight._replace(op=op), shape.m_max or MAX_DIMENSION
            for bucket in (each for each in STANDARD_BUCKETS if each.m_min <= most):
                ends = (bucket.m_min, bucket.m or bucket.m_min)
                if any(self._status(self._choose(weight, m)) == "untuned" for m in ends):
                    yield weight

    def forecast_caveat(self, shape: Shape) -> str | None:
        """Return why an untuned layer has no forecast, or a weaker one than usual. None if it has the usual one."""
        if not (fit := self._fit_for(shape.op)):
            return f"there is no forecast for {shape.op}, so its untuned layers show no saving"
        for kernel in stock_rivals(self._engine, shape.weight, self._arch):
            if kernel.name not in fit.raced.get(shape.op, ()):
                return f"no shipped {shape.op} row raced {kernel.name}, so the forecast borrows from similar kernels"
        return None

    def time_other(self, other: OtherFormat, m: int) -> Timing:
        """Time a weight that has no op as a 16-bit GEMM that moves fewer bytes, in proportion to its bits."""
        peaks = self._peaks._replace(bytes_per_us=self._peaks.bytes_per_us * 16 / other.bits)
        return self._by_roofline(other.shape, _problem(other.shape, other.shape.op, m), m, peaks)

    def _is_fused(self, shape: Shape) -> bool:
        return self._fusion and is_chainable(shape) and shape.label != HEAD

    def _gated_op(self, shape: Shape, op: Op) -> Op | None:
        return gated_op(op) if self._fusion and shape.is_gate_up else None

    def _fit_for(self, op: Op) -> KernelFit | None:
        return self._forecast.fit_for(self._engine, op) if self._forecast else None

    def _choose(self, weight: WeightKey, m: int) -> Choice:
        return choose_in_engine(self._serving, as_called(weight, chained=self._fusion), m)

    def _status(self, choice: Choice) -> Status:
        return "slower" if stays_with_engine(self._serving, choice) else "hit" if choice.decision.hit else "untuned"

    def _by_forecast(self, shape: Shape, problem: Problem, untuned: Timing) -> Timing:
        """Return an untuned call's times after tuning, with fusion's rows where an engine would use them."""
        if not self._forecast or not (fit := self._fit_for(problem.op)):
            return untuned
        theirs, saved = fit.times(problem, self._device)
        ours, fused = theirs - saved, self._is_fused(shape)
        if gated := self._gated_op(shape, problem.op):
            theirs += self._forecast.gated_us.at(problem._replace(op=gated), self._device)
        elif fused:
            theirs += self._forecast.early_loads_us.at(problem, self._device)
        times = {"rival_us": round(theirs, 2), "ours_us": round(ours, 2)}
        return untuned.model_copy(update=times | {"measured": False, "forecast": True, "fused": fused})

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
        choice = self._choose(problem.weight, problem.m)
        decision = choice.decision
        timing = modelled.model_copy(update={"fused": is_chained(choice.weight.dims), "table": decision.table})
        timing.status = self._status(choice)
        matches = decision.matches or self._without_rival.decide(choice.weight, problem.m).matches
        if raced := next((match for match in matches if speedup_over(match.row, self._engine, self._arch)), None):
            theirs, ours, timing.measured = self._from_race(raced, problem)
            timing.rival_us, timing.ours_us = round(theirs, 2), round(ours if timing.status == "hit" else theirs, 2)
        return timing

    def _from_race(self, match: Match, problem: Problem) -> tuple[float, float, bool]:
        """Return the engine's time, ours, and whether both were measured for exactly this problem and device.

        A race at another M, or on another GPU, is scaled by the ratio of the rooflines. With experts or adapters, the
        roofline moves much faster with M than the time does, so the forecast's ratios are used where there are any.
        """
        row, device = match.row, match.entry.table.device
        raced = row.problem._replace(n=problem.n, k=problem.k)
        ours = row.time_us or 0
        saved = ours * ((speedup_over(row, self._engine, self._arch) or 1) - 1)
        raced_on = device if device in KNOWN_PEAKS else self._device
        scale = saved_scale = self._peaks.floor_us(problem) / KNOWN_PEAKS[raced_on].floor_us(raced)
        if problem.op.family.example_dims and (fit := self._fit_for(problem.op)):
            now, then = fit.times(problem, self._device), fit.times(raced, raced_on)
            scale = (now.engine_us - now.saved_us) / (then.engine_us - then.saved_us)
            saved_scale = now.saved_us / then.saved_us if saved > 0 and then.saved_us else scale
        exact = raced.m == problem.m and device == self._device and not row.is_wildcard
        real = row.origin.kind is OriginKind.MEASURED and rival_us(row, self._engine, self._arch) is not None
        return ours * scale + saved * saved_scale, ours * scale, exact and real

    def _experts_floor(self, shape: Shape, problem: Problem, peaks: Peaks) -> float:
        """Return the roofline of one weight in all of a layer's experts, if all are equally likely."""
        held = shape.experts or 1
        chance = min((shape.top_k or 1) / (held * self._ep), 1)
        used = held * (1 - (1 - chance) ** problem.m)
        return used and used * peaks.floor_us(problem._replace(m=round(problem.m * chance * held / used)))
