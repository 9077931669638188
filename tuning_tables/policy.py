"""The one answer to "what will run?", for the dispatcher, warm-up, estimates, lookups and the server.

A call tries these in order:

1. If it is chained, as an engine's calls are with fusion: its weight's chained rows.
2. Its weight's ordinary rows.
3. An untuned config of our kernel, if `on_miss` allows a guess.
4. The fallback: torch, or the engine's own kernel. An engine's Triton MoE kernel may take its config from a row.

For each key, `ranking` orders the rows. It puts fallback rows in the place of cuBLASLt rows that cannot run, and
leaves out the rows that have not beaten the engine's kernel. A row that lost to that kernel ends the search.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from .buckets import Bucket, standard_bucket
from .configs import TorchConfig
from .decision import Decision, Match
from .guesses import GUESSED_UP_TO, guess_is_safe, guessed_m
from .keys import CHAINED, WeightKey, engine_of, is_chained
from .lookup import Index
from .ops import TUNABLE_OPS, Op
from .rivals import TORCH_OPS, Rival, speedup_over
from .rows import Row

OnMiss = Literal["torch", "heuristic", "guarded", "error"]
GUESSED = "an untuned kernel runs it"
"""How the reason starts for a miss that a guessed config runs."""


class Choice(NamedTuple):
    """What one call will run."""

    weight: WeightKey
    """The key that the call runs and is counted under. It is chained only if a chained row decided it."""
    decision: Decision
    guess_m: int | None = None
    """The M for which to guess a config of our kernel if no row can run the call. None allows no guess."""

    @property
    def torch_wins(self) -> bool:
        """Whether the best row says to run the op's fallback. That counts as a hit."""
        return (row := self.decision.row) is not None and isinstance(row.config, TorchConfig)

    @property
    def is_settled(self) -> bool:
        """Whether a row has decided the call: it hits, or it lost to the engine. If not, tuning may help."""
        return self.decision.hit or self.decision.lost

    @property
    def runs_kernel(self) -> bool:
        """Whether the best row names a kernel, rather than the fallback."""
        return self.decision.hit and not self.torch_wins


def as_called(weight: WeightKey, *, chained: bool, batch_invariant: bool = False) -> WeightKey:
    """Return the key to ask about for a call. `chained` says that its caller promises a constant weight."""
    weight = weight._replace(batch_invariant=batch_invariant)
    return weight.with_dim(*CHAINED) if chained else weight


def keys_tried(weight: WeightKey) -> tuple[WeightKey, ...]:
    """Return the keys whose rows may serve a call, in order."""
    return (weight, weight.with_dim("chained", None)) if is_chained(weight.dims) else (weight,)


def choose(index: Index, weight: WeightKey, m: int, on_miss: OnMiss = "torch") -> Choice:
    """Return what a call of this weight will run. A key with `chained=1` stands for a chained call."""
    for key in keys_tried(weight):
        decision = index.decide(key, m)
        if decision.lost or (decision.row and is_chained(decision.row.dims)):
            break
    return Choice(key, decision, _guess_m(index, key, m, decision, on_miss))


def look_up(index: Index, weight: WeightKey, m: int) -> Decision:
    """Return the decision of `choose`, for callers that only report it. It is quicker for a call that is unchained."""
    return choose(index, weight, m).decision if weight.dims else index.decide(weight, m)


def _guess_m(index: Index, weight: WeightKey, m: int, decision: Decision, on_miss: OnMiss) -> int | None:
    if on_miss in ("torch", "error") or weight.batch_invariant or decision.lost or engine_of(weight.dims):
        return None
    if on_miss == "heuristic":
        return m
    return guessed_m(m) if index.rival and not decision.hit and guess_is_safe(index, weight, m, index.rival) else None


def choose_in_engine(index: Index, weight: WeightKey, m: int) -> Choice:
    """Return what a layer of the index's engine will run: as `choose`, or else the engine's kernel with a row's config.

    Only an engine's Triton MoE kernel takes a config, so such a row counts only where the engine runs that kernel.
    """
    ours = choose(index, weight, m)
    if ours.runs_kernel or not index.runs_tunable_kernel(weight):
        return ours
    tuned = choose(index, weight.with_dim("engine", index.rival), m)
    return tuned if tuned.decision.hit else ours


def stays_with_engine(index: Index, choice: Choice) -> bool:
    """Return whether the engine keeps its own kernel because that kernel won, so that tuning again would not help."""
    calls_torch = choice.weight.op in TORCH_OPS and Rival(f"{index.rival}/torch") in index.rivals(choice.weight)
    # The plugins never run our fallback for a layer whose kernel the engine can tune. They hand it back.
    hands_back = Op(choice.weight.op).family.takes("engine")
    return choice.decision.lost or (choice.torch_wins and (calls_torch or hands_back))


def displaced(index: Index, weight: WeightKey, m: int) -> tuple[str, ...]:
    """Return the names of the kernels that would run a call if no row did. There are none outside an engine."""
    if weight.op not in TUNABLE_OPS:
        return (index.rival,) if index.rival else ()
    return tuple(each.name for each in index.rivals(weight) if each.bucket.holds(m))


def gain(index: Index, row: Row, weight: WeightKey, m: int) -> float | None:
    """Return a row's speed-up over what a call would run without it: the engine's kernel, or else the fallback."""
    row = replace(row, n=weight.n, k=weight.k) if row.is_wildcard else row
    raced = (speedup_over(row, name) for name in displaced(index, weight, m))
    return min(filter(None, raced), default=row.speedup)


def starts(index: Index, weight: WeightKey) -> set[int]:
    """Return each M from which a weight's calls may get another choice than at the M before it."""
    tuned = [weight.with_dim("engine", index.rival)] if index.runs_tunable_kernel(weight) else []
    return {edge + 1 for key in (*keys_tried(weight), *tuned) for edge in index.resolved(key)[0]}


def choices(index: Index, weight: WeightKey, bucket: Bucket) -> list[Choice]:
    """Return the choice for each part of a range of M that has its own, without guesses."""
    return [choose(index, weight, m) for m in sorted({bucket.m_min, *filter(bucket.holds, starts(index, weight))})]


def covers(index: Index, weight: WeightKey, bucket: Bucket) -> bool:
    """Return whether a row settles every call of a weight within a range of M: it hits, or it lost to the engine."""
    return all(each.is_settled for each in choices(index, weight, bucket))


def has_kernel_row(index: Index, weight: WeightKey) -> bool:
    """Return whether a row gives this weight to a kernel, rather than to the fallback, at any M."""
    return any(each.runs_kernel for each in choices(index, weight, Bucket(1, None)))


def rows_to_build(
    index: Index, shapes: Iterable[tuple[int, int]] = (), *, chained: bool, batch_invariant: bool = False
) -> list[Match]:
    """Return the rows that `choose` can put first, and whose kernels warm-up therefore builds.

    `chained` says whether any call may be chained. Wildcard rows are tried on their tables' shapes and on `shapes`.
    Rows for an engine's own kernel are left out, since the engine builds that.
    """
    return [
        match
        for match in index.serving(shapes)
        if match.row.batch_invariant == batch_invariant
        and (chained or not is_chained(match.row.dims))
        and not engine_of(match.row.dims)
    ]


def guesses_to_build(index: Index, weight: WeightKey, on_miss: OnMiss) -> list[int]:
    """Return every `guess_m` that a weight's calls can get. Only guarded guesses are few enough to build ahead."""
    if on_miss != "guarded":
        return []
    missed = (m for m in range(1, GUESSED_UP_TO + 1) if not ((found := index.decide(weight, m)).hit or found.lost))
    one_of_each = {(standard_bucket(m), guessed_m(m)): m for m in missed}.values()
    return sorted({guess_m for m in one_of_each if (guess_m := choose(index, weight, m, on_miss).guess_m)})
