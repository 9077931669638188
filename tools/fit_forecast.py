"""Fits the forecast for untuned GEMMs to the races in the shipped tables: `python tools/fit_forecast.py`.

Run it after any change to those tables. It needs no GPU. `benchmarks/forecast_error.py` gives the fit's error.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from tuning_tables import Op, OriginKind, Problem, read_table, standard_bucket
from tuning_tables.devices import DEFAULT_DEVICE
from tuning_tables.estimate.forecast import FORECAST_FILE, TERMS, Curve, Forecast, KernelFit
from tuning_tables.families import LORA, MOE
from tuning_tables.files import SHIPPED_TABLES, write_atomically
from tuning_tables.keys import ENGINES, is_chained
from tuning_tables.ops import HALF_OPS, MAX_DIMENSION, ops_of
from tuning_tables.rivals import TORCH_OPS, engine_calls, raced_rivals, rival_us

EDGES = (16, 32, 64, 128, 256, MAX_DIMENSION)
"""The largest M of each range that has its own coefficients. The engines change their tiles at these."""
_DIGITS = 4
_GEMM_TERMS = ("launch", "roofline", "idle")


class Group(NamedTuple):
    """Ops that share one fit, and the names of its terms."""

    ops: tuple[Op, ...]
    terms: tuple[str, ...]


GROUPS = {
    "16-bit": Group(HALF_OPS, (*_GEMM_TERMS, "wide_roofline")),
    "FP8 per channel": Group((Op.FP8_ROW_FAST,), _GEMM_TERMS),
    "FP8 per tensor": Group((Op.FP8_TENSOR_FAST,), _GEMM_TERMS),
    "FP8 per tensor, in torch": Group((Op.FP8_TENSOR,), _GEMM_TERMS),
    "FP8 in blocks": Group((Op.FP8_BLOCK,), _GEMM_TERMS),
    "Experts": Group(tuple(op for op in ops_of(MOE) if not op.is_weight_only), ("launch", "roofline")),
    "LoRA": Group(tuple(ops_of(LORA)), ("launch", "roofline", "adapter_columns")),
}


class Race(NamedTuple):
    """One shipped row's race against one kernel of an engine."""

    table: str
    engine: str
    kernel: str
    problem: Problem
    engine_us: float
    saved_us: float


def shipped_races(device: str = DEFAULT_DEVICE) -> list[Race]:
    """Return each measured row's race against each engine: against its stock kernel, or else another that it has."""
    races = []
    for table in map(read_table, sorted((SHIPPED_TABLES / device).glob("*.json"))):
        for row in table.rows:
            if row.origin.kind is not OriginKind.MEASURED or row.is_fallback or not row.time_us:
                continue
            for engine in (each for each in ENGINES if engine_calls(each, row.key, table.limits.arch)):
                times = ((name, rival_us(row, name)) for name in raced_rivals(engine, row.key, row.problem.m))
                if kernel_and_time := next(((name, time) for name, time in times if time), None):
                    kernel, theirs = kernel_and_time
                    races.append(Race(table.name, engine, kernel, row.problem, theirs, max(theirs - row.time_us, 0)))
    return races


def races_of(group: Group, engine: str, races: Sequence[Race]) -> list[Race]:
    """Return the races that a group's fit for one engine uses: those of its ops' ordinary rows."""
    own = (each for each in races if each.engine == engine and each.problem.op in group.ops)
    return [each for each in own if not is_chained(each.problem.dims)]


def shares(races: Sequence[Race]) -> np.ndarray:
    """Return each race's share of its weight's standard bucket. Some buckets hold many more rows than others."""
    buckets = [(each.engine, each.problem.weight, standard_bucket(each.problem.m)) for each in races]
    counts = Counter(buckets)
    return np.array([1 / counts[each] for each in buckets])


def fit(races: Sequence[Race], device: str = DEFAULT_DEVICE) -> Forecast:
    """Return the forecast that fits these races best."""
    kernels = [
        _kernel_fit(group, own, device)
        for engine in ENGINES
        for group in GROUPS.values()
        if (own := races_of(group, engine, races))
    ]
    extras = list(_fusion_extras(races))
    chained, gated = ([each for each in extras if each.problem.op.is_gated == wanted] for wanted in (False, True))
    return Forecast(
        device=device,
        kernels=kernels,
        early_loads_us=_saved_curve(chained, ("launch",), device),
        gated_us=_saved_curve(gated, ("launch", "roofline"), device),
    )


def _kernel_fit(group: Group, races: Sequence[Race], device: str) -> KernelFit:
    theirs, ops = np.array([each.engine_us for each in races]), sorted({each.problem.op for each in races})
    return KernelFit(
        engine=races[0].engine,
        ops=list(group.ops),
        raced={op: sorted({each.kernel for each in races if each.problem.op is op}) for op in ops},
        engine_us=_curve(races, theirs, theirs, group.terms, device),
        saved_us=_saved_curve(races, group.terms, device),
    )


def _fusion_extras(races: Sequence[Race]) -> Iterator[Race]:
    """Yield each chained race that has an ordinary twin in vLLM, with only what it saves beyond that twin."""
    in_vllm = {each.problem: each for each in races if each.engine == "vllm"}
    for problem, race in in_vllm.items():
        plain = in_vllm.get(problem._replace(op=problem.op.dense, dims=()))
        if plain and plain.kernel == race.kernel and is_chained(problem.dims):
            raced_our_gemm = problem.op.is_gated and problem.op in TORCH_OPS
            yield race if raced_our_gemm else race._replace(saved_us=race.saved_us - plain.saved_us)


def _saved_curve(races: Sequence[Race], terms: Sequence[str], device: str) -> Curve:
    """Fit the savings. Their scatter grows more slowly than the GEMM's time, about as its square root."""
    scatter = np.sqrt([each.engine_us for each in races])
    return _curve(races, np.array([each.saved_us for each in races]), scatter, terms, device)


def _curve(races: Sequence[Race], times: np.ndarray, scatter: np.ndarray, terms: Sequence[str], device: str) -> Curve:
    """Fit a time in each range of M by weighted least squares. A range with no race gets no terms."""
    ms, weights = np.array([each.problem.m for each in races]), np.sqrt(shares(races)) / scatter
    values = np.array([[TERMS[name](each.problem, device) for name in terms] for each in races])
    up_to = {}
    for below, most in pairwise((0, *EDGES)):
        inside = (below < ms) & (ms <= most)
        found = _non_negative_fit((values.T * weights).T[inside], (times * weights)[inside]) if inside.any() else {}
        up_to[most] = {terms[at]: float(f"{value:.{_DIGITS}g}") for at, value in found.items()}
    return Curve(up_to=up_to)


def _non_negative_fit(values: np.ndarray, times: np.ndarray) -> dict[int, float]:
    """Return the least-squares coefficients by column, all above 0. There are few enough to try every subset."""
    least, best = float(times @ times), {}
    for count in range(1, min(values.shape) + 1):
        for columns in combinations(range(values.shape[1]), count):
            found = np.linalg.lstsq(values[:, columns], times, rcond=None)[0]
            if found.min() > 0 and (error := float(np.sum((values[:, columns] @ found - times) ** 2))) < least:
                least, best = error, dict(zip(columns, found, strict=True))
    return best


def forecast_text() -> str:
    """Return what the shipped forecast file must hold."""
    return fit(shipped_races()).model_dump_json(indent=1) + "\n"


if __name__ == "__main__":
    write_atomically(FORECAST_FILE, forecast_text().encode())
    print(f"wrote {FORECAST_FILE}")
