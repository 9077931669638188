"""The forecast for untuned GEMMs: a few fitted terms that give the engine's time, and what tuning would save.

`tools/fit_forecast.py` fits the coefficients to the races in the shipped tables, and writes them to `FORECAST_FILE`.
"""

from collections.abc import Callable, Mapping
from functools import cache
from math import ceil
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from ..devices import KNOWN_LIMITS, KNOWN_PEAKS, have_like_sm_counts
from ..ops import Problem
from .lora_scaling import adapter_columns, lora_saving_share

FORECAST_FILE = Path(__file__).with_name("forecast.json")

_SMALL_TILE, _LARGE_TILE = 64, 128
"""The side of the output tile that wave quantisation is counted in: the small one while it holds all the tokens."""
_VOCABULARY_WIDE = 100_000
"""From this N, as in an output head, cuBLAS stays further from the roofline than it does in a layer's GEMMs."""
_FASTEST = 0.95
"""The least share of its roofline that a call can take. Our 16-bit decode kernels beat the roofline a little."""


def _roofline_us(problem: Problem, device: str) -> float:
    return KNOWN_PEAKS[device].floor_us(problem)


def _idle_us(problem: Problem, device: str) -> float:
    """Return the µs that wave quantisation would add to the roofline if idle SMs got no other work."""
    side, sm_count = _SMALL_TILE if problem.m <= _SMALL_TILE else _LARGE_TILE, KNOWN_LIMITS[device].sm_count
    tiles = ceil(problem.m / side) * ceil(problem.n / side)
    return _roofline_us(problem, device) * (ceil(tiles / sm_count) * sm_count / tiles - 1)


TERMS: Mapping[str, Callable[[Problem, str], float]] = {
    "launch": lambda problem, device: 1.0,
    "roofline": _roofline_us,
    "idle": _idle_us,
    "wide_roofline": lambda problem, device: _roofline_us(problem, device) * (problem.n >= _VOCABULARY_WIDE),
    "adapter_columns": lambda problem, device: adapter_columns(problem),
}
"""What each coefficient multiplies, for a problem on a device."""


class Curve(BaseModel):
    """A time in µs, as a sum of `TERMS` with other coefficients in each range of M."""

    up_to: dict[int, dict[str, float]]
    """The coefficients by the largest M of their range, in rising order."""

    def at(self, problem: Problem, device: str) -> float:
        coefficients = next(each for most, each in self.up_to.items() if problem.m <= most)
        return sum(value * TERMS[name](problem, device) for name, value in coefficients.items())


class Times(NamedTuple):
    """The µs of one call in the engine, and how many of them our kernel saves."""

    engine_us: float
    saved_us: float


class KernelFit(BaseModel):
    """The forecast for some ops in one engine."""

    engine: str
    ops: list[str]
    raced: dict[str, list[str]]
    """The engine's kernels in the races that it was fitted to, by op. The other ops and kernels borrow the fit."""
    engine_us: Curve
    saved_us: Curve
    """The mean saving. A race that our kernel lost counts as 0, since the engine then keeps its own."""

    def times(self, problem: Problem, device: str) -> Times:
        """Return the forecast for one call. The saving is limited by the roofline."""
        theirs = self.engine_us.at(problem, device)
        saved = min(self.saved_us.at(problem, device), max(theirs - _FASTEST * _roofline_us(problem, device), 0))
        scaled = saved * lora_saving_share(problem, self.engine)
        return Times(theirs - saved + scaled, scaled)


class Forecast(BaseModel):
    """All the fitted coefficients."""

    device: str
    """The device of the races."""
    kernels: list[KernelFit]
    early_loads_us: Curve
    """How much more a chained row saves than the ordinary row of its GEMM."""
    gated_us: Curve
    """How much more a chained gated row saves than the ordinary row of its GEMM."""

    def applies_to(self, device: str) -> bool:
        """Return whether a device is like enough to the fitted one, by the rule for borrowing rows."""
        fitted, other = KNOWN_LIMITS[self.device], KNOWN_LIMITS[device]
        return fitted.arch == other.arch and have_like_sm_counts(fitted, other)

    def fit_for(self, engine: str, op: str) -> KernelFit | None:
        return next((each for each in self.kernels if each.engine == engine and op in each.ops), None)


@cache
def shipped_forecast() -> Forecast:
    return Forecast.model_validate_json(FORECAST_FILE.read_bytes())
