"""The rows of one bucket: tuned at its upper edge, and split where another config pays or torch is faster."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from dispatch.backends import get_backend
from tuning_tables import Bucket, Config, Op, Problem, TorchConfig

from ..measure import Outcome, Status
from .contest import Referee, Verdict

_LIKELY_GAIN = 1.03
"""An inner edge is measured if the estimate says that another config may gain this much there."""
_GUARD_ROUNDS = 8
_TOLERATED_SPEEDUP = 0.985
_UNMODELLED_STEP = 0.8
_BISECTIONS = 3
_STEPS = ((64, 16), (256, 32), (512, 64), (2048, 128), (8192, 256), (1 << 31, 512))
"""Up to each M, the spacing of inner edges. A kernel's time is flat between multiples of its tile."""


class Span(NamedTuple):
    """A range of M, its config's outcome, and the M at which that was measured."""

    bucket: Bucket
    outcome: Outcome
    m: int


def top_m(bucket: Bucket, n: int, wanted: Collection[int] = ()) -> int:
    """Where a bucket is tuned. For the open one, an M so large that a partly filled last wave hardly matters."""
    usual = 16384 if n < 8192 else 8192 if n <= 32768 else 4352
    return bucket.m or max([usual, *wanted])


def inner_edges(bucket: Bucket, top: int) -> list[int]:
    """From the top down."""
    edges, below = {1, 24}, 0
    for bound, step in _STEPS:
        edges |= set(range(below + step, min(bound, top, 16384) + 1, step))
        below = bound
    return sorted((edge for edge in edges if bucket.m_min <= edge < top), reverse=True)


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


def _guarded(referee: Referee, bucket: Bucket, verdict: Verdict) -> Iterator[Span]:
    """The verdict's span, once it is checked at its low end. The part where it loses goes to torch."""
    config, top = verdict.winner.config, verdict.problem

    def loss_at(m: int) -> Outcome | None:
        """Torch's outcome, if the config loses to it."""
        if not referee.measurer.knows(top._replace(m=m), config):
            return None
        ours, torch = referee.race(top._replace(m=m), [config, TorchConfig()], _GUARD_ROUNDS)
        return torch if torch.status is Status.OK and ours.speedup + ours.noise / 2 < _TOLERATED_SPEEDUP else None

    checked = referee.scope.allows_torch and bucket.m_min < top.m and not isinstance(config, TorchConfig)
    if not checked or not (torch := loss_at(bucket.m_min)):
        yield Span(bucket, verdict.winner, top.m)
        return
    losing, winning = bucket.m_min, top.m
    for _ in range(_BISECTIONS):
        middle = (losing + winning) // 2
        if middle == losing or not referee.measurer.knows(top._replace(m=middle), config):
            break
        if loss := loss_at(middle):
            losing, torch = middle, loss
        else:
            winning = middle
    yield Span(Bucket(bucket.m_min, winning - 1), torch, losing)
    yield Span(Bucket(winning, bucket.m), verdict.winner, top.m)
