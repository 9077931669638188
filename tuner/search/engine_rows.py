"""Searching for configs of an engine's own MoE kernel.

In these races the `torch` config stands for the engine with no config file of ours, so a config is kept only where it
beats the engine's default. An exported file must cover every M, so the other rows store that default.
"""

from collections.abc import Iterable, Iterator

from tuning_tables import Bucket, Config, Problem, TorchConfig, WeightKey, load_catalog
from tuning_tables.configs.engine_moe import ENGINE_CONFIGS, EngineMoeConfig
from tuning_tables.keys import engine_of, with_dim

from ..measure import FINAL_ROUNDS, Measurer, Status
from ..measure.cases import top_m
from ..measure.measurer import MeasureError
from .range_check import Span
from .weight_search import History

_MOST_STORED = 4


def engine_seeds(problem: Problem, measurer: Measurer, history: History) -> list[Config]:
    """Return the first configs to try: the nearest M's winner, the engine's default, and the tables' for this layer."""
    if not (engine := engine_of(problem.dims)):
        return []
    neighbours = [each.candidate.config for observations in history.related(problem)[:1] for each in observations[:1]]
    own = [config for _, config in measurer.own_configs(problem, Bucket(problem.m, problem.m))]
    layer = _any_engine(problem.weight)
    stored = (
        ENGINE_CONFIGS[engine].of_entries(*_entries(row.config, engine), problem.op)
        for entry in load_catalog().entries
        for row in entry.table.rows
        if isinstance(row.config, EngineMoeConfig) and _any_engine(row.key) == layer and row.bucket.holds(problem.m)
    )
    usable = (config for config in stored if not config.version_fault(measurer.environment.versions))
    return [*neighbours, *own, *list(dict.fromkeys(usable))[:_MOST_STORED]]


def with_own_configs(weight: WeightKey, spans: Iterable[Span], measurer: Measurer) -> Iterator[Span]:
    """Yield the spans, with each one that the engine's default won split into the engine's own configs."""
    for span in spans:
        if not (engine_of(weight.dims) and isinstance(span.outcome.config, TorchConfig)):
            yield span
            continue
        for bucket, config in measurer.own_configs(Problem.of(weight, span.m), span.bucket):
            m, outcome = span.m, span.outcome
            if not bucket.holds(m):
                m = top_m(bucket, weight)
                (outcome,) = measurer.race(Problem.of(weight, m), [TorchConfig()], FINAL_ROUNDS)
            if outcome.status is not Status.OK:
                raise MeasureError(f"{Problem.of(weight, m)}: the engine's own config fails: {outcome.message}")
            yield Span(bucket, outcome._replace(config=config), m)


def _any_engine(weight: WeightKey) -> WeightKey:
    return weight._replace(dims=with_dim(weight.dims, "engine", None))


def _entries(config: EngineMoeConfig, engine: str) -> tuple[dict[str, int], dict[str, int]]:
    """Return a config's entries for the up and down GEMMs. TMA is dropped across engines, where its meaning differs."""
    up, down = (each if config.engine == engine else each.model_copy(update={"tma": None}) for each in config.gemms)
    return up.entry(), down.entry()
