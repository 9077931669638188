"""The rows of one bucket: tuned at its upper edge, and split where another config pays or torch is faster."""

from collections.abc import Collection, Sequence

from dispatch.backends import get_backend
from tuning_tables import Bucket, Config, Problem, TorchConfig, WeightKey

from .guard import Span, guarded_spans, probe_down, spaced
from .weight_search import Choice, WeightSearch

_LIKELY_GAIN = 1.03
"""An inner edge is measured if the estimate says that another config may gain this much there."""
_UNMODELLED_STEP = 0.8
_STEPS = ((1, 1), (32, 8), (64, 16), (256, 32), (512, 64), (2048, 128), (8192, 256), (16384, 512))
"""Up to each M, the spacing of inner edges. A kernel's time is flat between multiples of its tile."""


def top_m(bucket: Bucket, n: int, wanted: Collection[int] = ()) -> int:
    """Where a bucket is tuned. For the open one, an M so large that a partly filled last wave hardly matters."""
    usual = 16384 if n < 8192 else 8192 if n <= 32768 else 4352
    return bucket.m or max([usual, bucket.m_min, *wanted])


def inner_edges(bucket: Bucket, top: int) -> list[int]:
    """From the top down."""
    return sorted(spaced(_STEPS, bucket, top), reverse=True)


def tune_bucket(
    search: WeightSearch,
    weight: WeightKey,
    bucket: Bucket,
    trials: int,
    seeds: Sequence[Config] = (),
    wanted: Collection[int] = (),
) -> list[Span]:
    """Each of the `wanted` values of M is measured."""
    top = Problem.of(weight, top_m(bucket, weight.n, wanted))
    choice = search.tune(top, trials // 2 + 1 if search.history.has_sibling(top) else trials, seeds)
    search.adopt(choice)
    spans: list[Span] = []
    upper, latest = bucket.m, top
    for edge in sorted({*inner_edges(bucket, top.m), *wanted} - {top.m}, reverse=True):
        problem, incumbent = top._replace(m=edge), choice.winner.config
        if search.measurer.knows(problem) and (edge in wanted or _is_due(search, incumbent, latest, problem)):
            latest = problem
            if better := search.improve_on(problem, max(3, trials // 3), incumbent):
                spans += _guarded(search, Bucket(edge + 1, upper), choice)
                upper, choice = edge, better
                search.adopt(choice)
    return sorted([*spans, *_guarded(search, Bucket(bucket.m_min, upper), choice)], key=lambda span: span.bucket.m_min)


def _is_due(search: WeightSearch, config: Config, latest: Problem, problem: Problem) -> bool:
    """Whether much may have changed for the config since the last M that was measured."""
    if not search.may_go_on():
        return False
    if isinstance(config, TorchConfig) or get_backend(config.backend).space_needs_card():
        return problem.m <= _UNMODELLED_STEP * latest.m
    gain = _LIKELY_GAIN if problem.m <= 4096 else _LIKELY_GAIN**1.5  # power caps such products, which softens waves
    return _regret(search, config, problem) > gain * _regret(search, config, latest)


def _regret(search: WeightSearch, config: Config, problem: Problem) -> float:
    """The config's estimate over the best estimate."""
    backend, limits = get_backend(config.backend), search.measurer.environment.limits
    own = backend.assess([config], problem, limits)[0].estimate_us
    return own / min([own, *(each.estimate_us for each in backend.space(problem, limits, 1))])


def _guarded(search: WeightSearch, bucket: Bucket, choice: Choice) -> list[Span]:
    winner, top = choice.winner, choice.problem
    if not search.scope.allows_torch:
        return [Span(bucket, winner, top.m)]
    return guarded_spans(bucket, probe_down(search.measurer, search.race, bucket, top, winner))
