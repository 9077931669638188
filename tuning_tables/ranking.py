"""Ranking the rows of one key at every M: races against an engine's kernel, fallback rows and batch invariance."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from .configs import TorchConfig
from .decision import Decision, Match
from .fallback_rows import as_torch_row, needs_fallback
from .keys import WeightKey, is_chained
from .rivals import kernel_phrase, loss_reason, speedup_over

if TYPE_CHECKING:
    from .lookup import Index

Segments = tuple[list[int], list[Decision]]
"""Sorted values of M, then the decision up to and including each of them, and one more for all larger M."""
_Judged = tuple[Match, str | None]
"""A row, and why it may not serve, or None if it may."""


class Ranking:
    """Works out one key's `Segments` from the rows of an index.

    A row that was slower than the index's rival does not serve. Where the rival is an engine, nor does a row that never
    raced it. A cuBLASLt row from another release than the loaded one gives its place to its fallback rows.
    """

    def __init__(self, index: "Index", key: WeightKey) -> None:
        self._index, self._key, self._matches = index, key, index.rows_of(key)
        self._rivals = index.rivals(key) if self._matches else ()
        self._loss = loss_reason(index.rival)
        self._torch_rows = self._torch_rows_for_cublaslt()
        self._fallbacks = index.rows_of(key.fallback) if self._torch_rows else []
        needs_unchained = self._torch_rows and is_chained(key.dims)
        self._unchained = index.resolved(key.with_dim("chained", None)) if needs_unchained else ([], [Decision("")])

    def segments(self) -> Segments:
        index, key = self._index, self._key
        judged = [(match, index.refusal(match, *key.shape)) for match in self._matches]
        buckets = [row.bucket for row, _ in (*self._matches, *self._fallbacks)] + [each.bucket for each in self._rivals]
        ends = {edge for m_min, m in buckets for edge in (m_min - 1, m) if edge is not None}
        edges = sorted({0, *self._unchained[0], *ends})
        covering: list[list[_Judged]] = [[] for _ in range(len(edges) + 1)]
        for match, refusal in _from_one_table(judged) if key.batch_invariant else judged:
            last = len(edges) if match.row.m is None else bisect_left(edges, match.row.m)
            for at in range(bisect_left(edges, match.row.m_min), last + 1):
                covering[at].append((match, refusal or self._race_refusal(match, edges[at - 1] + 1)))
        tuned = any(refusal is None for segment in covering for _, refusal in segment)
        self._no_row = f"no {'batch-invariant ' * key.batch_invariant}row for {key} on {index.device}"
        self._no_row += " covers this M" * tuned
        segments = edges, list(map(self._decide, covering, [0, *(edge + 1 for edge in edges)]))
        return self._against_tuned_engine(segments) if self._matches and index.runs_tunable_kernel(key) else segments

    def _torch_rows_for_cublaslt(self) -> dict[int, Match]:
        """Return torch's side of each row that only the loaded cuBLASLt release rules out, by the id of its match."""
        torch_rows = {
            id(match): Match(as_torch_row(match.row), match.entry)
            for match in self._matches
            if needs_fallback(match.row.config) and match.row.config.version_fault(self._index.versions)
        }
        return {place: each for place, each in torch_rows.items() if not self._index.refusal(each, *self._key.shape)}

    def _race_refusal(self, match: Match, m: int) -> str | None:
        """Return why a row may not displace the rivals that would run this M, or None if it beat each of them."""
        row = replace(match.row, n=self._key.n, k=self._key.k) if match.row.is_wildcard else match.row
        for name in (each.name for each in self._rivals if each.bucket.holds(m)):
            speedup = speedup_over(row, name)
            if speedup is None and "/" in name:  # an engine's own kernel
                cure = f"run `tuner renew {match.entry.table.name}` there"
                return f"its row has not raced {kernel_phrase(name)}; {cure}"
            if speedup is not None and speedup < 1:
                return loss_reason(name)
        return None

    def _judge(self, match: Match, m: int) -> _Judged:
        return match, self._index.refusal(match, *self._key.shape) or self._race_refusal(match, m)

    def _decide(self, covering: Sequence[_Judged], m: int) -> Decision:
        """Decide one M. If its cuBLASLt row cannot run: that row's fallback, another row, an unchained row, torch."""
        torch_rows = [self._judge(each, m) for match, _ in covering if (each := self._torch_rows.get(id(match)))]
        if not torch_rows:
            return self._first_usable(covering)
        ranked: list[_Judged] = []
        waiting = [self._judge(match, m) for match in self._fallbacks if match.row.bucket.holds(m)]
        cause, outranked = None, False
        for match, refusal in covering:
            if id(match) in self._torch_rows:
                cause = cause or refusal
                ranked += [each for each in waiting if _same_table(each[0], match)]
                waiting = [each for each in waiting if not _same_table(each[0], match)]
            outranked |= refusal is None and cause is None
            ranked.append((match, refusal))
        decision, unchained = self._first_usable(ranked), _at(self._unchained, m)
        if outranked:
            return decision
        if decision.row:
            outcome = "its fallback serves" if decision.row.is_fallback else "another row serves"
        elif any(match.row.is_fallback and why and why.startswith(self._loss) for match, why in ranked):
            outcome = "its fallback was tried"
        elif unchained.row and not isinstance(unchained.row.config, TorchConfig):
            decision, outcome = unchained, "the row that is not chained serves"
        else:
            decision, outcome = self._first_usable([*torch_rows, *ranked]), "torch's time in its race counts"
        return replace(decision, reason=f"{decision.reason}; {cause}, so {outcome}")

    def _first_usable(self, ranked: Sequence[_Judged]) -> Decision:
        """Return the decision for rows that are already in order: a hit for those that may serve, or else a miss."""
        usable, device = tuple(match for match, refusal in ranked if refusal is None), self._index.device
        if lost := [(match, why) for match, why in ranked if why and why.startswith(self._loss)]:
            losers = {match.entry.table.device: why for match, why in lost}
            if device in losers:  # a win on another GPU says less than a loss on this one
                usable = tuple(match for match in usable if match.entry.table.device == device)
            usable = tuple(match for match in usable if not any(_supersedes(each, match) for each, _ in lost))
            if not usable:
                return Decision(losers.get(device) or min(losers.values()), lost=True)
        if not usable:
            return Decision(f"{self._no_row}; {ranked[0][1]}" if ranked else self._no_row)
        (row, entry), stale = usable[0], self._index.staleness(usable[0])
        reason = f"{entry.table.name} covers {row}"
        if entry.table.device != device:
            reason += f"; borrowed from {entry.table.device}"
        if stale:
            reason += f"; stale: {', '.join(stale)}"
        return Decision(reason, usable, stale)

    def _against_tuned_engine(self, ours: Segments) -> Segments:
        """Return our MoE kernel's decisions, with a miss wherever the engine's kernel is faster with a row's config.

        Both rows raced the engine's own config, so the larger gain over that wins.
        """
        engine = self._index.rival
        theirs = self._index.resolved(self._key.with_dim("engine", engine))

        def gain(decision: Decision) -> float:
            return (decision.row and speedup_over(decision.row, f"{engine}/triton")) or 0

        def decide(m: int) -> Decision:
            own, tuned = _at(ours, m), _at(theirs, m)
            loses = own.hit and gain(tuned) > gain(own)
            return Decision(f"{self._loss} with its config from {tuned.table}", lost=True) if loses else own

        edges = sorted({*ours[0], *theirs[0]})
        return edges, [decide(m) for m in (*edges, edges[-1] + 1)]


def _at(segments: Segments, m: int) -> Decision:
    return segments[1][bisect_left(segments[0], m)]


def _same_table(one: Match, other: Match) -> bool:
    """Return whether two rows' tables have one device and name, as a user's additions to a shipped table do."""
    return (one.entry.table.device, one.entry.table.name) == (other.entry.table.device, other.entry.table.name)


def _supersedes(new: Match, old: Match) -> bool:
    """Return whether `new` is a later measurement in another copy of `old`'s table, as a renewed shipped row is."""
    return new.entry is not old.entry and _same_table(new, old) and new.row.origin.timestamp > old.row.origin.timestamp


def _from_one_table(judged: Sequence[_Judged]) -> Iterator[_Judged]:
    """Refuse the rows of all but the best table, since batch invariance needs one order of summation at every M."""
    best = next((match for match, refusal in judged if refusal is None), None)
    for match, refusal in judged:
        if best and refusal is None and (match.entry is not best.entry or match.row.key != best.row.key):
            first, other = best.entry.table.name, match.entry.table.name
            refusal = f"{first} gives this weight's other M, and {other} may sum unlike it"
        yield match, refusal
