"""The index: which rows of some tables may run on one device, in order of precedence. `policy` is built on it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from .buckets import Bucket
from .catalog import Entry
from .configs.engine_moe import EngineMoeConfig
from .decision import Decision, Match
from .devices import KNOWN_LIMITS, DeviceLimits, device_slug, have_like_sm_counts, nearest_device
from .keys import ENGINES, FALLBACK, WILDCARD, Dims, WeightKey, engine_of
from .ops import Op
from .ranking import Ranking, Segments
from .rivals import ENGINE_OPS, LayerRivals, Rival, Rivals, cutlass_ops, layer_key, stock_rivals
from .rows import OriginKind

_MAX_RESOLVED_ROWS = 300_000
_MAX_UNKNOWN_WEIGHTS = 10_000


class Index:
    """The rows of some tables, arranged for lookups on one device.

    Precedence is settled once for each weight, on first use. After that a lookup is one hash and one bisection.

    `limits` are the driver's where the GPU is present. A row is reported stale if it was tuned under other `versions`,
    or if `kernel_changes` returns anything for it. `rival` names the engine or library whose kernel a row must beat. An
    engine's kernel for a weight is the one in `layer_rivals`, and otherwise the one that a stock install would choose.
    `arranged` replaces the rows of `entries`, for a caller that already keeps its rows by weight.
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
        self._set_host(device, limits, versions or {}, rival)
        self._allow_replayed, self._kernel_changes = allow_replayed, kernel_changes
        self._layer_rivals = layer_rivals or {}
        self._every_layers_rivals: Rivals = ()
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
        """Return an index of the same tables for another device, versions or rival. It shares their rows."""
        other = copy(self)
        other._set_host(device, limits, versions or {}, rival or self.rival)
        return other

    def against(self, engine: str, kernels: Iterable[str]) -> "Index":
        """Return this index for an engine that runs these kernels in every layer, or with none, its stock ones."""
        other = self.for_device(self.device, self.limits, self.versions, engine)
        other._every_layers_rivals = tuple(map(Rival, kernels))
        return other

    def _set_host(
        self, device: str, limits: DeviceLimits | None, versions: Mapping[str, str], rival: str | None
    ) -> None:
        self.device, self.rival = device_slug(device), rival
        own = (entry.table.limits for entry in self.entries if entry.table.device == self.device)
        self.limits = limits or KNOWN_LIMITS.get(self.device) or next(own, None)
        self.versions = versions
        self._resolved: dict[WeightKey, Segments] = {}

    def lookup(self, m: int, n: int, k: int, op: Op | str, batch_invariant: bool = False, dims: Dims = ()) -> Decision:
        """Return the decision among the rows of exactly this key. `op` is an `Op` or its exact name."""
        key: Any = (op, n, k, batch_invariant, dims)  # equal to its WeightKey, and quicker to make
        edges, decisions = self._resolved.get(key) or self.resolved(WeightKey(*key))
        return decisions[bisect_left(edges, m)]

    def decide(self, key: WeightKey, m: int) -> Decision:
        """Return the decision among the rows of exactly this key. `policy.choose` says what a call runs."""
        edges, decisions = self._resolved.get(key) or self.resolved(key)
        return decisions[bisect_left(edges, m)]

    def across(self, key: WeightKey, bucket: Bucket) -> list[Decision]:
        """Return every decision that a key has within a range of M."""
        edges, decisions = self.resolved(key)
        return decisions[bisect_left(edges, bucket.m_min) : bucket.m and bisect_left(edges, bucket.m) + 1]

    def rivals(self, key: WeightKey) -> Rivals:
        """Return the kernels that a row for this weight would displace."""
        if self.rival is None or key.batch_invariant:
            return ()
        if chosen := self._every_layers_rivals or self._layer_rivals.get(layer_key(key)):
            return chosen
        if self.rival in ENGINES and self.limits and key.op in (*ENGINE_OPS, *cutlass_ops(self.limits.arch)):
            return stock_rivals(self.rival, key, self.limits.arch)
        return (Rival(self.rival),)

    def runs_tunable_kernel(self, key: WeightKey) -> bool:
        """Return whether the engine runs this layer of ours in its Triton MoE kernel, whose config a row can give."""
        may_name_engine = key.op in EngineMoeConfig.ops and not engine_of(key.dims)
        return may_name_engine and Rival(f"{self.rival}/triton") in self.rivals(key)

    def weights_like(self, key: WeightKey) -> list[WeightKey]:
        """Return the other weights that have rows of their own, and differ from this one only in N and K."""
        return [other for other in self._matches if other.wildcard == key.wildcard and other not in (key, key.wildcard)]

    def serving(self, weights: Iterable[tuple[int, int]] = ()) -> list[Match]:
        """Return each row that is best for some M. Wildcard rows are tried on their table's shapes and `weights`."""
        keys = {key for key in self._matches if key.n != WILDCARD}
        shapes = {*weights, *(shape for entry in self.entries for shape in entry.table.shapes)}
        keys |= {key._replace(n=n, k=k) for key in self._matches if key.n == WILDCARD for n, k in shapes}
        quick = copy(self)  # it skips the check for changed kernels, which would take most of the time
        quick._kernel_changes, quick._resolved = None, {}
        winners = (
            d.matches[0]
            for key in sorted(keys)
            if FALLBACK not in key.dims
            for d in quick.resolved(key)[1]
            if d.matches
        )
        return list({id(match.row): match for match in winners}.values())

    def rows_of(self, key: WeightKey) -> list[Match]:
        """Return the exact and wildcard rows for a key, in order of precedence."""
        wildcards = self._matches.get(key.wildcard, [])
        matches = [*self._matches.get(key, ())] + [
            match for match in wildcards if key.shape in (match.entry.table.shapes or [key.shape])
        ]
        return sorted(matches, key=self._precedence)

    def resolved(self, key: WeightKey) -> Segments:
        """Return a key's decisions for all M. They are worked out on first use."""
        if (segments := self._resolved.get(key)) is None:
            segments = Ranking(self, key).segments()
            if len(self._resolved) >= self._most_resolved:
                self._resolved.clear()
            self._resolved[key] = segments
        return segments

    def staleness(self, match: Match) -> tuple[str, ...]:
        """Return what has changed since a row was tuned: library versions, or else its own kernel."""
        return match.row.origin.changes(self.versions) or (self._kernel_changes(match) if self._kernel_changes else ())

    def _precedence(self, match: Match) -> tuple[object, ...]:
        row, entry = match
        borrowed = entry.table.device != self.device
        far = borrowed and entry.table.device != nearest_device(self.device)
        return (borrowed, entry.tier, entry.position, far, row.is_wildcard, -row.origin.timestamp, entry.table.name)

    def refusal(self, match: Match, n: int | None = None, k: int | None = None) -> str | None:
        """Return why a row cannot run this weight on this device, whatever other rows and rivals exist, or None."""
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
        fault = None if legal else row.config.illegal_reason(row.op, self.limits, n, k)
        if reason := fault or row.config.version_fault(self.versions):
            return f"the row in {table.name} cannot run: {reason}"
        return None
