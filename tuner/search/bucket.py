"""Tuning one bucket of M: a search at its upper edge, then splits where another config or torch is faster."""

from collections.abc import Collection, Sequence

from dispatch.backends import get_backend
from tuning_tables import Bucket, Config, Problem, TorchConfig, WeightKey

from ..measure.cases import top_m, tuning_of
from .range_check import Span, guarded_spans, probe_down
from .weight_search import SearchResult, WeightSearch

_LIKELY_GAIN = 1.03
"""An inner edge is measured if the estimate says that another config may gain this much there."""
_UNMODELLED_STEP = 0.8


def tune_bucket(
    search: WeightSearch,
    weight: WeightKey,
    bucket: Bucket,
    trials: int,
    seeds: Sequence[Config] = (),
    wanted: Collection[int] = (),
) -> list[Span]:
    """Return the spans that cover a bucket, each with its best config. Every M in `wanted` is measured."""
    top = Problem.of(weight, top_m(bucket, weight, wanted))
    choice = search.tune(top, trials // 2 + 1 if search.history.has_sibling(top) else trials, seeds)
    search.adopt(choice)
    spans: list[Span] = []
    upper, latest = bucket.m, top
    edges = tuning_of(top.op).inner_edges(bucket, top, search.measurer.environment.limits.l2_bytes)
    for edge in sorted({*edges, *wanted} - {top.m}, reverse=True):
        problem, incumbent = top._replace(m=edge), choice.winner.config
        required = edge in wanted or (edges[edge] and search.may_go_on())
        if search.measurer.knows(problem) and (required or _is_due(search, incumbent, latest, problem)):
            latest = problem
            if better := search.improve_on(problem, max(3, trials // 3), incumbent):
                spans += guarded(search, Bucket(edge + 1, upper), choice)
                upper, choice = edge, better
                search.adopt(choice)
    return sorted([*spans, *guarded(search, Bucket(bucket.m_min, upper), choice)], key=lambda span: span.bucket.m_min)


def _is_due(search: WeightSearch, config: Config, latest: Problem, problem: Problem) -> bool:
    """Return whether `config` may have lost its lead between `latest`, the last problem measured, and `problem`."""
    if not search.may_go_on():
        return False
    if isinstance(config, TorchConfig) or get_backend(config.backend).space_needs_gpu():
        return problem.m <= _UNMODELLED_STEP * latest.m
    gain = _LIKELY_GAIN if problem.m <= 4096 else _LIKELY_GAIN**1.5  # power caps such GEMMs, which softens waves
    return _regret(search, config, problem) > gain * _regret(search, config, latest)


def _regret(search: WeightSearch, config: Config, problem: Problem) -> float:
    """Return the config's estimated time divided by the best estimate of its backend."""
    backend, limits = get_backend(config.backend), search.measurer.environment.limits
    own = backend.assess([config], problem, limits)[0].estimate_us
    return own / min([own, *(each.estimate_us for each in backend.space(problem, limits, 1))])


def guarded(search: WeightSearch, bucket: Bucket, choice: SearchResult) -> list[Span]:
    """Return spans that give the range to the choice's winner, but to torch wherever that is faster."""
    winner, top = choice.winner, choice.problem
    if not search.scope.allows_torch:
        return [Span(bucket, winner, top.m)]
    return guarded_spans(bucket, probe_down(search.measurer, search.race, bucket, top, winner, search.may_go_on))
