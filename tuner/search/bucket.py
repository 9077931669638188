"""The rows of one bucket: tuned at its upper edge, and split where another config pays or torch is faster."""

from collections.abc import Collection, Sequence

from dispatch.backends import get_backend
from tuning_tables import Bucket, Config, Op, Problem, TorchConfig

from .contest import Referee, Verdict
from .guard import Span, guarded_spans, probe_down, spaced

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
    referee: Referee,
    weight: tuple[Op, int, int],
    bucket: Bucket,
    trials: int,
    seeds: Sequence[Config] = (),
    wanted: Collection[int] = (),
) -> list[Span]:
    """Each of the `wanted` values of M is measured."""
    op, n, k = weight
    top = Problem(op, top_m(bucket, n, wanted), n, k)
    verdict = referee.contest(top, trials // 2 + 1 if referee.experience.has_sibling(top) else trials, seeds)
    referee.adopt(verdict)
    spans: list[Span] = []
    upper, latest = bucket.m, top
    for edge in sorted({*inner_edges(bucket, top.m), *wanted} - {top.m}, reverse=True):
        problem, incumbent = top._replace(m=edge), verdict.winner.config
        if referee.measurer.knows(problem) and (edge in wanted or _is_due(referee, incumbent, latest, problem)):
            latest = problem
            if better := referee.challenge(problem, max(3, trials // 3), incumbent):
                spans += _guarded(referee, Bucket(edge + 1, upper), verdict)
                upper, verdict = edge, better
                referee.adopt(verdict)
    return sorted(
        [*spans, *_guarded(referee, Bucket(bucket.m_min, upper), verdict)], key=lambda span: span.bucket.m_min
    )


def _is_due(referee: Referee, config: Config, latest: Problem, problem: Problem) -> bool:
    """Whether much may have changed for the config since the last M that was measured."""
    if not referee.may_go_on():
        return False
    if isinstance(config, TorchConfig) or get_backend(config.backend).space_needs_card():
        return problem.m <= _UNMODELLED_STEP * latest.m
    gain = _LIKELY_GAIN if problem.m <= 4096 else _LIKELY_GAIN**1.5  # power caps such products, which softens waves
    return _regret(referee, config, problem) > gain * _regret(referee, config, latest)


def _regret(referee: Referee, config: Config, problem: Problem) -> float:
    """The config's estimate over the best estimate."""
    backend, limits = get_backend(config.backend), referee.measurer.environment.limits
    own = backend.assess([config], problem, limits)[0].estimate_us
    return own / min([own, *(each.estimate_us for each in backend.space(problem, limits, 1))])


def _guarded(referee: Referee, bucket: Bucket, verdict: Verdict) -> list[Span]:
    winner, top = verdict.winner, verdict.problem
    if not referee.scope.allows_torch or isinstance(winner.config, TorchConfig):
        return [Span(bucket, winner, top.m)]
    return guarded_spans(bucket, probe_down(referee.measurer, referee.race, bucket, top, winner))
