"""The sizes that `tuner bench` runs, and its results and their summary. Nothing here needs a GPU."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tuning_tables import Problem
from tuning_tables.buckets import DECODE_UP_TO, STANDARD_EDGES
from tuning_tables.devices import Peaks

from .summary import geometric_mean

GRID_MODELS = ("llama-8b-fp8", "llama-405b-fp8")
FAST_P = (1.0, 1.1, 1.25)
LOSS = 0.97
GUESS = "miss, run by an untuned kernel"


def off_edge_ms(count: int, highest: int, chance: random.Random) -> list[int]:
    """Return one random M from each of `count` equal log steps from 2 to `highest`, none on a bucket's edge."""
    drawn = (round(2 * (highest / 2) ** ((step + chance.random()) / count)) for step in range(count))
    return [m - 1 if m in STANDARD_EDGES else m for m in drawn]


@dataclass(frozen=True)
class BenchResult:
    """The times and errors of one benchmarked problem."""

    problem: Problem
    off_edge: bool
    choice: str
    """The config that dispatch ran, "miss" or GUESS."""
    time_us: float
    ratios: dict[str, float] = field(default_factory=dict)
    """Each baseline's time divided by ours. "control" compares one contender with itself, to show the noise."""
    error: float = 0.0
    torch_error: float = 0.0
    fault: str | None = None
    repeats: tuple[float, ...] = ()
    """The ratio to torch in fresh races, where the first showed a loss."""
    routing: str | None = None
    """For an MoE problem, the routing that was timed: "uniform" or "skewed"."""

    @property
    def phase(self) -> str:
        return "off-edge" if self.off_edge else "decode" if self.problem.m <= DECODE_UP_TO else "prefill"

    @property
    def is_repeated_loss(self) -> bool:
        return bool(self.repeats) and max(self.repeats) < LOSS

    def to_json(self, peaks: Peaks | None) -> dict[str, Any]:
        return self.problem.to_json() | {
            "phase": self.phase,
            **_routing(self.routing),
            "choice": self.choice,
            "time_us": self.time_us,
            "tflops": self.problem.flops / self.time_us / 1e6,
            "gb_per_s": self.problem.traffic_bytes / self.time_us / 1e3,
            "roofline_share": peaks and peaks.floor_us(self.problem) / self.time_us,
            "ratios": self.ratios,
            "repeats": self.repeats,
            "error": self.error if math.isfinite(self.error) else None,
            "torch_error": self.torch_error,
            "fault": self.fault,
        }


def _routing(name: str | None) -> dict[str, str]:
    return {"routing": name} if name else {}


def _worst(results: Sequence[BenchResult]) -> dict[str, Any] | None:
    """Return the number of results and their lowest ratio to each baseline, or None if there are none."""
    names = dict.fromkeys(name for each in results for name in each.ratios if name != "control")
    worst = {name: min(each.ratios[name] for each in results if name in each.ratios) for name in names}
    return {"cases": len(results), "worst": worst} if results else None


def summarise(results: Sequence[BenchResult]) -> dict[str, Any]:
    """Return the report's totals: geometric means by op and phase, fast_p, and counts of faults and misses."""
    groups: dict[tuple[str, str, str], list[BenchResult]] = defaultdict(list)
    for result in results:
        groups[result.problem.op, result.routing or "", result.phase].append(result)
    means = [
        {"op": op, "phase": phase, "cases": len(group), "worst": min(each.ratios["torch"] for each in group)}
        | _routing(routing)
        | {
            name: geometric_mean(each.ratios.get(name) for each in group)
            for name in dict.fromkeys(name for each in group for name in each.ratios)
        }
        for (op, routing, phase), group in sorted(groups.items())
    ]
    right = [each for each in results if not each.fault]
    return {
        "means": means,
        "fast_p": {str(p): sum(each.ratios["torch"] > p for each in right) / len(results) for p in FAST_P},
        "wrong": len(results) - len(right),
        "misses": sum(each.choice in ("miss", GUESS) for each in results),
        "guessed": _worst([each for each in results if each.choice == GUESS]),
        "repeated_losses": [str(each.problem) for each in results if each.is_repeated_loss],
        "worst_error_over_torch": max(
            (each.error / each.torch_error for each in right if each.torch_error), default=None
        ),
    }
