"""Choosing the row for a problem. The command line, the server and the dispatcher all ask here."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from .buckets import Bucket
from .catalog import Entry
from .configs import TorchConfig, illegal_reason
from .configs.engine_moe import EngineMoeConfig
from .devices import KNOWN_LIMITS, DeviceLimits, device_slug, have_like_sm_counts, nearest_device
from .fallbacks import as_torch_row, needs_fallback
from .keys import FALLBACK, WILDCARD, Dims, WeightKey, engine_of, is_chained
from .ops import Op
from .rivals import (
    ENGINE_OPS,
    ENGINES,
    LayerRivals,
    Rival,
    Rivals,
    cutlass_ops,
    kernel_phrase,
    layer_key,
    loss_reason,
    speedup_over,
    stock_rivals,
)
from .rows import OriginKind, Row

_MAX_RESOLVED_ROWS = 300_000
_MAX_UNKNOWN_WEIGHTS = 10_000


class Match(NamedTuple):
    """A row that covers a problem, and the table that it is in."""

    row: Row
    entry: Entry


_Judged = tuple[Match, str | None]
"""A row, and why it may not serve, or None if it may."""


@dataclass(frozen=True, slots=True)
class Decision:
    """What dispatch does with a problem, and why."""

    reason: str
    matches: tuple[Match, ...] = ()
    """Every row that can serve, best first. A later one is used if those before it fail to build or launch."""
    stale: tuple[str, ...] = ()
    """The versions that have changed since the best row was tuned."""
    lost: bool = False
    """A miss because the row was slower than the engine's own kernel, which no sweep would cure."""

    @property
    def hit(self) -> bool:
        return bool(self.matches)

    @property
    def status(self) -> Literal["hit", "miss"]:
        return "hit" if self.matches else "miss"

    def __int__(self) -> int:
        """`DISPATCH_HIT` or `DISPATCH_MISS`."""
        return int(self.hit)

    @property
    def row(self) -> Row | None:
        return self.matches[0].row if self.matches else None

    @property
    def table(self) -> str | None:
        return self.matches[0].entry.table.name if self.matches else None

    def to_json(self) -> dict[str, Any]:
        row = self.row
        return {
            "status": self.status,
            "table": self.table,
            "row": row.to_json() if row else None,
            "reason": self.reason,
        }


class Index:
    """The rows of some tables, arranged for one device.

    Precedence is settled once for each weight, on first use. After that a lookup is one hash and one bisection.
    `limits` are the driver's where the card is present. Rows tuned under other `versions` are reported stale, and so
    are those for which `kernel_changes` gives anything. A row that was slower than the `rival` library's kernel does
    not serve, and where the rival is an engine, nor does one that never raced it. The engine's kernel for a weight is
    the one in `layer_rivals`, and otherwise the one that a stock install would choose.
    A cuBLASLt row from another release than the one in `versions` gives its place to its fallback rows.
    `arranged` are rows that the caller keeps by weight, in place of those of `entries`.
    """

    def __init__(
        self,
        entries: Iterable[Entry],
        device: str,
        limits: DeviceLimits | None = None,
        versions: Mapping[str, str] | None = None,
        *,
        allow_replayed: bool = False,
        rival: str | None = None,
        layer_rivals: LayerRivals | None = None,
        kernel_changes: Callable[[Match], tuple[str, ...]] | None = None,
        arranged: Mapping[WeightKey, Sequence[Match]] | None = None,
    ) -> None:
        self.entries = tuple(entries)
        self._aim_at(device, limits, versions or {}, rival)
        self._allow_replayed, self._kernel_changes = allow_replayed, kernel_changes
        self._layer_rivals = layer_rivals or {}
        matches: dict[WeightKey, list[Match]] = defaultdict(list)
        for entry in self.entries:
            for row in entry.table.rows:
                matches[row.key].append(Match(row, entry))
        self._matches = matches if arranged is None else arranged
        self._most_resolved = min(len(self._matches), _MAX_RESOLVED_ROWS) + _MAX_UNKNOWN_WEIGHTS

    def for_device(
        self,
        device: str,
        limits: DeviceLimits | None = None,
        versions: Mapping[str, str] | None = None,
        rival: str | None = None,
    ) -> "Index":
        """The same tables for another device or other versions, at no cost for each row."""
        other = copy(self)
        other._aim_at(device, limits, versions or {}, rival or self.rival)
        return other

    def _aim_at(self, device: str, limits: DeviceLimits | None, versions: Mapping[str, str], rival: str | None) -> None:
        self.device, self.rival = device_slug(device), rival
        own = (entry.table.limits for entry in self.entries if entry.table.device == self.device)
        self.limits = limits or KNOWN_LIMITS.get(self.device) or next(own, None)
        self._versions = versions
        self._resolved: dict[WeightKey, tuple[list[int], list[Decision]]] = {}

    def lookup(self, m: int, n: int, k: int, op: Op | str, batch_invariant: bool = False, dims: Dims = ()) -> Decision:
        """The decision for a problem. `op` is an Op or its exact name."""
        key: Any = (op, n, k, batch_invariant, dims)  # equal to its WeightKey, and quicker to make
        edges, decisions = self._resolved.get(key) or self._resolve(WeightKey(*key))
        return decisions[bisect_left(edges, m)]

    def decide(self, key: WeightKey, m: int) -> Decision:
        """As `lookup`, for a weight's key."""
        edges, decisions = self._resolved.get(key) or self._resolve(key)
        return decisions[bisect_left(edges, m)]

    def edges(self, key: WeightKey) -> list[int]:
        """Return each M after which a key's decision may change."""
        return (self._resolved.get(key) or self._resolve(key))[0]

    def across(self, key: WeightKey, bucket: Bucket) -> list[Decision]:
        """Every decision within a range of M."""
        edges, decisions = self._resolved.get(key) or self._resolve(WeightKey(*key))
        return decisions[bisect_left(edges, bucket.m_min) : bucket.m and bisect_left(edges, bucket.m) + 1]

    def rivals(self, key: WeightKey) -> Rivals:
        """The kernels that a row for this weight would displace."""
        if self.rival is None or key.batch_invariant:
            return ()
        if chosen := self._layer_rivals.get(layer_key(key)):
            return chosen
        if self.rival in ENGINES and self.limits and key.op in (*ENGINE_OPS, *cutlass_ops(self.limits.arch)):
            return stock_rivals(self.rival, key, self.limits.arch)
        return (Rival(self.rival),)

    def runs_tunable_kernel(self, key: WeightKey) -> bool:
        """Return whether the engine runs this layer of ours in its Triton MoE kernel, whose config a row can give."""
        may_name_engine = key.op in EngineMoeConfig.ops and not engine_of(key.dims)
        return may_name_engine and Rival(f"{self.rival}/triton") in self.rivals(key)

    def weights_like(self, key: WeightKey) -> list[WeightKey]:
        """The other weights with rows of their own, whose keys differ from this one only in N and K."""
        return [other for other in self._matches if other.wildcard == key.wildcard and other not in (key, key.wildcard)]

    def serving(self, weights: Iterable[tuple[int, int]] = ()) -> list[Match]:
        """Each row that wins somewhere. Wildcard rows are tried on their table's shapes and on `weights`."""
        keys = {key for key in self._matches if key.n != WILDCARD}
        shapes = {*weights, *(shape for entry in self.entries for shape in entry.table.shapes)}
        keys |= {key._replace(n=n, k=k) for key in self._matches if key.n == WILDCARD for n, k in shapes}
        quick = copy(self)  # looking at each row's kernel would take most of the time
        quick._kernel_changes, quick._resolved = None, {}
        winners = (
            d.matches[0]
            for key in sorted(keys)
            if FALLBACK not in key.dims
            for d in quick._resolve(key)[1]
            if d.matches
        )
        return list({id(match.row): match for match in winners}.values())

    def _rows_of(self, key: WeightKey) -> list[Match]:
        """Return the exact and wildcard rows for a key, in order of precedence."""
        wildcards = self._matches.get(key.wildcard, [])
        matches = [*self._matches.get(key, ())] + [
            match for match in wildcards if key.shape in (match.entry.table.shapes or [key.shape])
        ]
        return sorted(matches, key=self._precedence)

    def _resolve(self, key: WeightKey) -> tuple[list[int], list[Decision]]:
        matches = self._rows_of(key)
        judged = [(match, self.refusal(match, *key.shape)) for match in matches]
        torch_rows = self._torch_rows(key, matches)
        fallbacks = self._rows_of(key.fallback) if torch_rows else []
        plain_key = key.with_dim("chained", None)
        plain_edges, plain = self._resolve(plain_key) if torch_rows and is_chained(key.dims) else ([], [Decision("")])
        if key.batch_invariant:
            judged = list(_from_one_table(judged))
        rivals = self.rivals(key) if matches else ()
        buckets = [*(row.bucket for row, _ in (*matches, *fallbacks)), *(each.bucket for each in rivals)]
        edges = sorted(
            {0, *plain_edges} | {edge for m_min, m in buckets for edge in (m_min - 1, m) if edge is not None}
        )
        covering: list[list[_Judged]] = [[] for _ in range(len(edges) + 1)]
        for match, refusal in judged:
            last = len(edges) if match.row.m is None else bisect_left(edges, match.row.m)
            for at in range(bisect_left(edges, match.row.m_min), last + 1):
                covering[at].append((match, refusal or _race_refusal(match, key, rivals, edges[at - 1] + 1)))
        tuned = any(refusal is None for segment in covering for _, refusal in segment)
        absent = f"no {'batch-invariant ' * key.batch_invariant}row for {key} on {self.device}"
        absent += " covers this M" * tuned
        if len(self._resolved) >= self._most_resolved:
            self._resolved.clear()

        def decide(segment: list[_Judged], m: int) -> Decision:
            if not any(id(match) in torch_rows for match, _ in segment):
                return self._decide(segment, absent)

            def judge(match: Match) -> _Judged:
                return match, self.refusal(match, *key.shape) or _race_refusal(match, key, rivals, m)

            here = [judge(match) for match in fallbacks if match.row.bucket.holds(m)]
            as_torch = {id(match): judge(torch_rows[id(match)]) for match, _ in segment if id(match) in torch_rows}
            return self._decide_without_cublaslt(segment, here, as_torch, plain[bisect_left(plain_edges, m)], absent)

        resolved = (edges, list(map(decide, covering, [0, *(edge + 1 for edge in edges)])))
        if self.rival and matches and self.runs_tunable_kernel(key):
            resolved = self._against_tuned_engine(key, self.rival, *resolved)
        self._resolved[key] = resolved
        return resolved

    def _torch_rows(self, key: WeightKey, matches: Iterable[Match]) -> dict[int, Match]:
        """Return torch's side of each row that only the loaded cuBLASLt release rules out, by the id of its match."""
        tied = (match for match in matches if needs_fallback(match.row.config))
        twins = {
            id(match): Match(as_torch_row(match.row), match.entry)
            for match in tied
            if match.row.config.version_fault(self._versions)
        }
        return {place: twin for place, twin in twins.items() if not self.refusal(twin, *key.shape)}

    def _decide_without_cublaslt(
        self,
        covering: Sequence[_Judged],
        fallbacks: Sequence[_Judged],
        torch_rows: Mapping[int, _Judged],
        plain: Decision,
        absent: str,
    ) -> Decision:
        """Decide an M whose cuBLASLt row cannot run: its fallback, another row, the unchained `plain`, or torch."""
        ranked: list[_Judged] = []
        waiting, cause, outranked = list(fallbacks), None, False
        for match, refusal in covering:
            if id(match) in torch_rows:
                cause = cause or refusal
                ranked += [each for each in waiting if _same_table(each[0], match)]
                waiting = [each for each in waiting if not _same_table(each[0], match)]
            outranked |= refusal is None and cause is None
            ranked.append((match, refusal))
        decision, loss = self._decide(ranked, absent), loss_reason(self.rival)
        if outranked:
            return decision
        fallback_lost = any(match.row.is_fallback and why and why.startswith(loss) for match, why in ranked)
        if decision.row:
            outcome = "its fallback serves" if decision.row.is_fallback else "another row serves"
        elif fallback_lost:
            outcome = "its fallback was tried"
        elif plain.row and not isinstance(plain.row.config, TorchConfig):
            decision, outcome = plain, "the row that is not chained serves"
        else:
            decision, outcome = self._decide([*torch_rows.values(), *ranked], absent), "torch's time in its race counts"
        return replace(decision, reason=f"{decision.reason}; {cause}, so {outcome}")

    def _against_tuned_engine(
        self, key: WeightKey, engine: str, edges: list[int], decisions: list[Decision]
    ) -> tuple[list[int], list[Decision]]:
        """Our row and the row for the engine's kernel each raced the engine's own config. The larger gain wins."""
        their_key = key.with_dim("engine", engine)
        if their_key not in self._matches:
            return edges, decisions
        their_edges, theirs = self._resolve(their_key)

        def gain(decision: Decision) -> float:
            return (decision.row and speedup_over(decision.row, f"{engine}/triton")) or 0

        def decide(m: int) -> Decision:
            ours, tuned = decisions[bisect_left(edges, m)], theirs[bisect_left(their_edges, m)]
            loses = ours.hit and gain(tuned) > gain(ours)
            return Decision(f"{loss_reason(engine)} with its config from {tuned.table}", lost=True) if loses else ours

        merged = sorted({*edges, *their_edges})
        return merged, [decide(m) for m in (*merged, merged[-1] + 1)]

    def _precedence(self, match: Match) -> tuple[object, ...]:
        row, entry = match
        borrowed = entry.table.device != self.device
        far = borrowed and entry.table.device != nearest_device(self.device)
        return (borrowed, entry.tier, entry.position, far, row.is_wildcard, -row.origin.timestamp, entry.table.name)

    def refusal(self, match: Match, n: int | None = None, k: int | None = None) -> str | None:
        """Why a row cannot run this weight here, whatever other rows and rivals there are."""
        row, entry = match
        table = entry.table
        if self.limits is None or table.limits.arch != self.limits.arch:
            mine = f"sm_{self.limits.arch}" if self.limits else "of unknown architecture"
            return f"{table.name} is for {table.device} (sm_{table.limits.arch}), and {self.device} is {mine}"
        if not have_like_sm_counts(table.limits, self.limits):
            return f"{table.name} is for {table.limits.sm_count} SMs, and {self.device} has {self.limits.sm_count}"
        if table.device != self.device and engine_of(row.dims):
            return f"{table.name} is for {table.device}, and the engine may have a better config of its own here"
        if table.opt_in and not entry.named:
            return f"the rows of {table.name} are used only when it is named in DISPATCH_TABLES"
        if row.origin.kind is OriginKind.REPLAYED and not (entry.named or self._allow_replayed):
            return f"the replayed rows of {table.name} are used only when its file is named in DISPATCH_TABLES"
        legal = entry.checked and not row.is_wildcard and table.limits == self.limits
        fault = None if legal else illegal_reason(row.config, row.op, self.limits, n, k)
        if reason := fault or row.config.version_fault(self._versions):
            return f"the row in {table.name} cannot run: {reason}"
        return None

    def _decide(self, covering: Sequence[_Judged], absent: str) -> Decision:
        usable = tuple(match for match, refusal in covering if refusal is None)
        loss = loss_reason(self.rival)
        if losers := {match.entry.table.device: why for match, why in covering if why and why.startswith(loss)}:
            if self.device in losers:  # a win on another card says less than a loss on this one
                usable = tuple(match for match in usable if match.entry.table.device == self.device)
            if not usable:
                return Decision(losers.get(self.device) or min(losers.values()), lost=True)
        if not usable:
            return Decision(f"{absent}; {covering[0][1]}" if covering else absent)
        row, entry = usable[0]
        stale = row.origin.changes(self._versions) or (self._kernel_changes(usable[0]) if self._kernel_changes else ())
        reason = f"{entry.table.name} covers {row}"
        if entry.table.device != self.device:
            reason += f"; borrowed from {entry.table.device}"
        if stale:
            reason += f"; stale: {', '.join(stale)}"
        return Decision(reason, usable, stale)


def _same_table(one: Match, other: Match) -> bool:
    """Whether two rows' tables have one device and name, as a user's additions to a shipped table do."""
    return (one.entry.table.device, one.entry.table.name) == (other.entry.table.device, other.entry.table.name)


def _race_refusal(match: Match, key: WeightKey, rivals: Rivals, m: int) -> str | None:
    """Why a row may not displace the rivals that would run this M, or None if it beat each of them."""
    row = replace(match.row, n=key.n, k=key.k) if match.row.is_wildcard else match.row
    for name in (each.name for each in rivals if each.bucket.holds(m)):
        speedup = speedup_over(row, name)
        if speedup is None and "/" in name:  # an engine's own kernel
            cure = f"run `tuner verify {match.entry.table.name} --renew` there"
            return f"its row has not raced {kernel_phrase(name)}; {cure}"
        if speedup is not None and speedup < 1:
            return loss_reason(name)
    return None


def _from_one_table(judged: Sequence[_Judged]) -> Iterator[_Judged]:
    """Batch invariance needs one order of summation, so the best table's rows shut out all others."""
    best = next((match for match, refusal in judged if refusal is None), None)
    for match, refusal in judged:
        if best and refusal is None and (match.entry is not best.entry or match.row.key != best.row.key):
            yield (
                match,
                f"{best.entry.table.name} gives this weight's other M, and {match.entry.table.name} may sum unlike it",
            )
        else:
            yield match, refusal
