"""Reviewing a change of tables in the hosts' terms: what each engine will run before and after, across all tables.

`diff` compares the rows that two tables store. This asks `policy` what those rows lead to.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args

from . import policy
from .buckets import Bucket
from .decision import Match
from .diff import NOISE, config_summaries, header_changes, place_json, spelt_out
from .fallback_rows import versions_with
from .keys import ENGINES, FALLBACK, WILDCARD, WeightKey, engine_of, is_chained
from .lookup import Index
from .rivals import baseline_name, engine_calls
from .rows import Row
from .table import Table

DIRECT = "direct"
"""The caller that is no engine: a program that calls `dispatch` itself."""
CALLERS = (*ENGINES, DIRECT)
ROUGH_NOISE = 0.25
"""The noise between two races that were run at different M, or on different kinds of GPU."""
_UNTUNED_SHAPE = (7936, 7424)
"""A weight that stands for all those which only a wildcard row serves."""
_OTHER_CUBLASLT = versions_with("0.0.0")

Kind = Literal["lost", "slower", "unmeasured", "unused", "gained", "faster", "retimed", "noise"]
"""The kinds of effect, worst first. docs/server.md explains each."""
REGRESSIONS: tuple[Kind, ...] = ("lost", "slower")
_WORDS = {
    "unmeasured": "changed, with no times to compare",
    "unused": "with a new row that it will not run",
    "retimed": "with the same kernel and another gain",
    "noise": "within noise",
}


class Outcome(NamedTuple):
    """What one caller runs for one range of M."""

    match: Match | None
    """The row that runs, or None if the caller keeps its own kernel."""
    gain: float | None
    """The speed-up over the caller's own kernel. It is None for a row that was never timed."""
    reason: str

    @property
    def row(self) -> Row | None:
        return self.match.row if self.match else None

    @property
    def table(self) -> str | None:
        return f"{self.match.entry.table.device}/{self.match.entry.table.name}" if self.match else None


class Effect(NamedTuple):
    """One range of M in which a change of tables matters to one caller."""

    caller: str
    key: WeightKey
    bucket: Bucket
    kind: Kind
    old: Outcome
    new: Outcome
    why: str = ""
    """Why the caller does not run the changed table's row here, if it does not."""

    @property
    def ratio(self) -> float | None:
        """The caller's speed after the change, over its speed before."""
        return self.new.gain / self.old.gain if self.old.gain and self.new.gain else None

    def to_json(self) -> dict[str, Any]:
        own = baseline_name(self.key) if self.caller == DIRECT else f"{self.caller}'s own kernel"
        old, new = (
            {"runs": config or own, "table": side.table, "gain": side.gain, "time_us": side.row and side.row.time_us}
            for side, config in zip((self.old, self.new), config_summaries(self.old.row, self.new.row), strict=True)
        )
        facts = {"kind": self.kind, "ratio": self.ratio, "old": old, "new": new, "why": self.why}
        return place_json(self.key, self.bucket) | facts

    def __str__(self) -> str:
        speed = f" ({self.ratio:.2f} times its present speed)" if self.ratio else ""
        return f"{self.key} M={self.bucket} is {self.kind}{speed}"


class Side(NamedTuple):
    """The tables before or after a change."""

    everything: Index
    """The index of all tables, for the changed table's device."""
    tables: Sequence[Table]
    """The changed table, and then any shipped rows that lie under it. It is empty if there is no such table."""


def review(before: Side, after: Side, noise: float = NOISE) -> dict[str, list[Effect]]:
    """Return the effects of a change on each of `CALLERS`, worst first."""
    changed = _changed_rows(before.tables, after.tables)
    return {caller: _worst_first(_effects(caller, before, after, changed, noise)) for caller in CALLERS}


def regressions(before: Side, after: Side) -> list[Effect]:
    """Return the effects that make an engine slower, worst first."""
    changed = _changed_rows(before.tables, after.tables)
    effects = (effect for engine in ENGINES for effect in _effects(engine, before, after, changed, NOISE))
    return _worst_first(effect for effect in effects if effect.kind in REGRESSIONS)


def slows_an_engine(effects: Mapping[str, Iterable[Effect]]) -> bool:
    return any(effect.kind in REGRESSIONS for engine in ENGINES for effect in effects.get(engine, ()))


def all_worst_first(effects: Mapping[str, Iterable[Effect]]) -> list[Effect]:
    """Return the effects of a review in one list: regressions, other effects on the engines, and then the rest."""
    ordered = _worst_first(effect for each in effects.values() for effect in each)
    return sorted(ordered, key=lambda effect: effect.caller == DIRECT and effect.kind not in REGRESSIONS)


def counts(effects: Iterable[Effect]) -> dict[str, int]:
    return Counter(effect.kind for effect in effects)


def count_phrases(counted: Mapping[str, int]) -> list[tuple[str, str]]:
    """Return each kind with its count in words, such as "3 ranges of M lost" and then "2 faster"."""
    return [
        (kind, f"{count:,} {'' if at else 'range of M ' if count == 1 else 'ranges of M '}{_WORDS.get(kind, kind)}")
        for at, (kind, count) in enumerate(counted.items())
    ]


def caller_name(caller: str) -> str:
    return "Direct calls" if caller == DIRECT else caller


def _worst_first(effects: Iterable[Effect]) -> list[Effect]:
    kinds = get_args(Kind)
    return sorted(effects, key=lambda effect: (kinds.index(effect.kind), effect.ratio or 0))


def _changed_rows(old: Sequence[Table], new: Sequence[Table]) -> dict[WeightKey, list[Row]]:
    """Return the keys that a change may affect, each with the rows that only the new table has for it."""
    sides: dict[WeightKey, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for side, tables in enumerate((old, new)):
        for row in (row for table in tables for row in spelt_out(table)):
            sides[row.key][side].append(row)
    everything = bool(old and new and header_changes(old[0], new[0]))
    own = {(row.key, row.m_min) for table in new[:1] for row in spelt_out(table)}
    return {
        key: [row for row in now if (key, row.m_min) in own and not any(map(row.is_like, then))]
        for key, (then, now) in sorted(sides.items())
        if everything or then != now
    }


def _effects(
    caller: str, before: Side, after: Side, changed: dict[WeightKey, list[Row]], noise: float
) -> Iterator[Effect]:
    rival = None if caller == DIRECT else caller
    usual, without_cublaslt = (
        [index.for_device(index.device, index.limits, versions, rival) for index, _ in (before, after)]
        for versions in (None, _OTHER_CUBLASLT)
    )
    arch = (after.tables or before.tables)[0].limits.arch
    calls: dict[WeightKey, list[Row]] = defaultdict(list)
    for key, rows in changed.items():
        if engine_calls(rival, key, arch) if rival else not (engine_of(key.dims) or is_chained(key.dims)):
            calls[key.with_dim("engine", None)] += rows
    for key, rows in calls.items():
        old, new = without_cublaslt if FALLBACK in key.dims else usual
        found: list[Effect] = []
        for effect in _compare(caller, key, old, new, rows, noise):
            last = found[-1] if found else None
            if last and last.bucket.m == effect.bucket.m_min - 1 and _can_merge(last, effect):
                found[-1] = last._replace(bucket=Bucket(last.bucket.m_min, effect.bucket.m))
            else:
                found.append(effect)
        yield from found


def _can_merge(one: Effect, other: Effect) -> bool:
    """Return whether two effects on neighbouring ranges of M can be listed as one."""
    first, second = ((each.kind, each.old.row, each.new.row, each.ratio, each.why) for each in (one, other))
    return first == second


def _compare(
    caller: str, key: WeightKey, old: Index, new: Index, arriving: Sequence[Row], noise: float
) -> Iterator[Effect]:
    """Yield the effects on one key. `arriving` are its new rows, which should run."""
    weight = key.with_dim("fallback", None)
    if key.n == WILDCARD:
        weight = weight._replace(n=_UNTUNED_SHAPE[0], k=_UNTUNED_SHAPE[1])
    edges = {1, *policy.starts(old, weight), *policy.starts(new, weight)}
    edges |= {edge for row in arriving for edge in (row.m_min, row.m and row.m + 1) if edge}
    for start, end in pairwise([*sorted(edges), None]):
        assert start is not None
        before, after = _outcome(old, weight, start), _outcome(new, weight, start)
        offered = [row for row in arriving if row.bucket.holds(start)]
        passed_over = bool(offered) and not (after.row and any(row.config == after.row.config for row in offered))
        kind = _kind(before, after, noise)
        if not any(side.row and _has_role_of(side.row, key) for side in (before, after)):
            kind = None if is_chained(key.dims) or FALLBACK in key.dims else kind  # the ordinary key tells of it
        if not kind and offered and not (after.row and any(map(after.row.is_like, offered))):
            kind, passed_over = "unused", True
        if kind:
            why = after.reason if not after.match else f"{after.table} serves in its place" if passed_over else ""
            yield Effect(caller, key, Bucket(start, end and end - 1), kind, before, after, why)


def _has_role_of(row: Row, key: WeightKey) -> bool:
    """Return whether a row is chained, or is a fallback, as the key is."""
    return row.is_fallback if FALLBACK in key.dims else is_chained(row.dims)


def _outcome(index: Index, weight: WeightKey, m: int) -> Outcome:
    choice = policy.choose_in_engine(index, weight, m)
    decision = choice.decision
    if not decision.hit:
        no_row, _, refusal = decision.reason.partition("; ")
        return Outcome(None, 1.0, refusal if refusal and no_row.startswith("no ") else decision.reason)
    if policy.stays_with_engine(index, choice) if index.rival else choice.torch_wins:
        return Outcome(None, 1.0, f"{decision.table} found nothing faster")
    return Outcome(decision.matches[0], policy.gain(index, decision.matches[0].row, choice.weight, m), decision.reason)


def _kind(old: Outcome, new: Outcome, noise: float) -> Kind | None:
    """Return how two outcomes differ, or None if they do not."""
    if not old.match or not new.match:
        return "lost" if old.match else "gained" if new.match else None
    (then, earlier), (now, later) = old.match, new.match
    same_config = then.config == now.config
    if same_config and (old.gain, then.time_us) == (new.gain, now.time_us):
        return None
    if not (old.gain and new.gain and then.time_us and now.time_us):
        return "retimed" if same_config else "unmeasured"
    ratio = new.gain / old.gain
    if then.origin.m != now.origin.m or earlier.table.device != later.table.device:
        return "retimed" if same_config else "slower" if _trend(ratio, max(noise, ROUGH_NOISE)) < 0 else "unmeasured"
    if not (trend := _trend(ratio, noise)):
        return "noise"
    if same_config and _trend(then.time_us / now.time_us, noise) != trend:
        return "retimed"
    return "faster" if trend > 0 else "slower"


def _trend(ratio: float, noise: float) -> int:
    return (ratio > 1 + noise) - (ratio < 1 / (1 + noise))
