"""Choosing the fallback for a range that cuBLASLt won: a short race of our kernels, with no search."""

from collections.abc import Iterable, Sequence

from tuning_tables import Bucket, Config, Problem, WeightKey
from tuning_tables.fallback_rows import needs_fallback

from ..measure import Measurer
from ..measure.cases import top_m
from .bucket import guarded
from .range_check import Span
from .scope import Scope
from .weight_search import WeightSearch

_SEEDS, _GUESSES = 4, 4


def fallback_problem(measurer: Measurer, weight: WeightKey, bucket: Bucket, measured_m: int) -> Problem:
    """Return the problem at the top of the range. A recording may hold only the M at which cuBLASLt was measured."""
    top = Problem.of(weight, top_m(bucket, weight, [measured_m]))
    return top if measurer.knows(top) else top._replace(m=measured_m)


def fallback_candidates(measurer: Measurer, scope: Scope, problem: Problem, seeds: Iterable[Config]) -> list[Config]:
    """Return the first few seeds that can run the problem, and then the configs with the best estimates."""
    seeds = list(dict.fromkeys(seeds))
    pool = scope.for_fallbacks(measurer.environment.limits).pool(measurer, problem, seeds)
    ranked = [each.config for each in sorted(pool, key=lambda each: each.estimate_us)]
    chosen = [config for config in seeds if config in ranked][:_SEEDS]
    return chosen + [config for config in ranked if config not in chosen][:_GUESSES]


def tune_fallback(search: WeightSearch, bucket: Bucket, problem: Problem, candidates: Sequence[Config]) -> list[Span]:
    """Return spans that cover the range with the best candidate, or with torch wherever that is faster."""
    return guarded(search, bucket, search.choose_among(problem, candidates))


def fallback_spans(search: WeightSearch, weight: WeightKey, spans: Sequence[Span]) -> list[Span]:
    """Return the fallbacks for those of a bucket's spans that cuBLASLt won, seeded with the search's runners-up."""
    found = []
    for span in (span for span in spans if needs_fallback(span.outcome.config)):
        problem = fallback_problem(search.measurer, weight, span.bucket, span.m)
        searches = [search.history.observations.get(problem, []), *search.history.related(problem)]
        seeds = (each.candidate.config for observations in searches for each in observations)
        candidates = fallback_candidates(search.measurer, search.scope, problem, seeds)
        found += tune_fallback(search, span.bucket, problem, candidates)
    return found
