"""Pushes and promotions, with the checks that refuse one which would harm the fleet unless it is forced."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from tuning_tables import Row, Table, TableError, codec
from tuning_tables.diff import paired_rows
from tuning_tables.layering import Served
from tuning_tables.remote import WITHDRAWN
from tuning_tables.review import regressions
from tuning_tables.rivals import OWN_KERNEL_OPS, engine_in
from tuning_tables.table import ranges_of

from . import upgrades
from .errors import RefusalError
from .hosts import may_serve
from .schemas import CHANNELS, Channel, RevisionInfo
from .service import Service
from .storage.tables import Heads, MovedError

_ATTEMPTS = 20
_EXAMPLES = 3
_TO_FORCE = "To go ahead, add --force to `tuner push`, `promote` or `renew`, or force=true to the request"


def push(
    service: Service,
    table: Table,
    channel: Channel,
    agreed: Callable[[RevisionInfo | None], bool],
    *,
    force: bool,
    message: str,
    publisher: str,
) -> tuple[RevisionInfo, bool]:
    """Publish a table, and return its revision and whether that is new. `agreed` may refuse the present revision."""
    force |= message == WITHDRAWN and not table.rows  # taking a table out of service is never held up
    text = codec.dumps(table).encode()

    def attempt(heads: Heads) -> tuple[RevisionInfo, bool]:
        if not agreed(present := heads[channel]):
            raise RefusalError(412, f"{table.device}/{table.name} has changed; fetch it again and merge")
        if present and present.digest == codec.digest_of(text):
            return present, False
        base, served = _nearest_base(service, table, [present, *heads.values()])
        if not force:
            _check(service, heads, channel, served, leaves_canary=False)
        credit = {"message": message, "publisher": publisher}
        return service.tables.publish(table, channel, seen=heads, text=text, base=base, **credit)

    return _move(service, table.device, table.name, attempt, table)


def promote(
    service: Service, device: str, name: str, channel: Channel, revision: int | None, *, force: bool
) -> RevisionInfo:
    """Point a channel at a revision, by default at canary's."""

    def attempt(heads: Heads) -> tuple[RevisionInfo, bool]:
        canary = heads["canary"]
        target = service.tables.find(device, name, revision=revision) if revision else canary
        if target and target != heads[channel] and not force:
            try:
                served = service.served(target)
            except TableError as error:
                raise RefusalError(409, f"this server cannot review that revision. {_TO_FORCE}. {error}") from None
            leaves_canary = channel == "stable" and canary is not None and target.revision < canary.revision
            _check(service, heads, channel, served, leaves_canary=leaves_canary or target == canary)
        return service.tables.promote(device, name, channel, revision, seen=heads), False

    return _move(service, device, name, attempt)[0]


def _move(
    service: Service,
    device: str,
    name: str,
    attempt: Callable[[Heads], tuple[RevisionInfo, bool]],
    table: Table | None = None,
) -> tuple[RevisionInfo, bool]:
    """Run `attempt` until no other publisher has moved a channel during its checks, which hold no lock."""
    for _ in range(_ATTEMPTS):
        service.refresh()
        heads = service.tables.heads(device, name)
        with suppress(MovedError):
            info, created = attempt(heads)
            waiting, shipped = _waiting(heads), service.shipped.get((device, name))
            if waiting and waiting.upgrade and shipped and len(info.channels) == len(CHANNELS):
                upgrades.offer(service.tables, shipped)  # again, with stable's new rows on it
            service.refresh({info.digest: table} if table else {})
            return info, created
    raise RefusalError(409, f"{device}/{name} kept changing; try again")


def _waiting(heads: Heads) -> RevisionInfo | None:
    return heads["canary"] if heads["canary"] != heads["stable"] else None


def _nearest_base(service: Service, table: Table, heads: list[RevisionInfo | None]) -> tuple[int, Served]:
    """Return the base, among the heads', that the table has most rows from, and the two as one. The first wins ties."""
    bases: dict[int, Served] = {}
    for info in heads:
        if (number := info.base if info else 0) not in bases:
            bases[number] = Served(table, service.base_table(info) if info else None)
    if len(bases) == 1:
        return bases.popitem()
    return max(bases.items(), key=lambda each: each[1].shared_ranges())


def _check(service: Service, heads: Heads, channel: Channel, new: Served, *, leaves_canary: bool) -> None:
    """Refuse a table that would make an engine slower on the channel, or displace a waiting canary."""
    reasons, waiting, present, table = [], _waiting(heads), heads[channel], new.table
    with suppress(TableError):  # a revision that this server cannot read serves no lookup, so it has nothing to lose
        before = service.side(channel, table.device, table.name, service.served(present) if present else None)
        if found := regressions(before, service.side(channel, table.device, table.name, new)):
            ranges = Counter(effect.caller for effect in found)
            slower = " and ".join(f"{engine} slower in {count} of its ranges of M" for engine, count in ranges.items())
            worst = "; ".join(f"in {effect.caller}, {effect}" for effect in found[:_EXAMPLES])
            reasons.append((f"make {slower}", f" The worst: {worst}."))
    if present and (older := _older_hosts(service, channel, present)):
        with suppress(TableError):
            pairs = paired_rows(service.table(present).rows, table.rows)
            if unread := sum(_is_lost_on_older_hosts(old, new) for *_, old, new in pairs):
                advice = " They do not use rows that name the engines' kernels, so upgrade them first."
                advice += " A host counts for an hour after its last report."
                reasons.append((f"take {unread} ranges of M from the {older} hosts that run release 0.2.0", advice))
    if waiting and not (waiting.upgrade or leaves_canary) and _displaces(service, heads, waiting, channel, table):
        by = f" by {waiting.publisher}" * bool(waiting.publisher)
        advice = " Promote that first, roll it back, or merge into it with --channel canary."
        reasons.append((f"displace revision {waiting.revision}{by}, which is waiting on canary", advice))
    if reasons:
        harms, details = zip(*reasons, strict=True)
        raise RefusalError(409, f"this would {', and '.join(harms)}. {_TO_FORCE}.{''.join(details)}")


def _older_hosts(service: Service, channel: Channel, info: RevisionInfo) -> int:
    """Return how many active hosts of release 0.2.0 may use a table on a channel."""
    older = (host for host in service.hosts() if host.engine is None and host.channel == channel)
    return sum(any(may_serve(service.views[channel], info, device) for device in host.devices) for host in older)


def _is_lost_on_older_hosts(old: Row | None, new: Row | None) -> bool:
    """Return whether a time under an engine's bare name, the only one that release 0.2.0 reads, gives way to others."""
    if not (old and new and old.op in OWN_KERNEL_OPS):
        return False
    then, now = old.origin.rivals_us, new.origin.rivals_us
    return any(engine in then and engine not in now for engine in map(engine_in, now) if engine)


def _displaces(service: Service, heads: Heads, waiting: RevisionInfo, channel: Channel, table: Table) -> bool:
    """Return whether a table ends a waiting canary, or on canary takes back one of the changes that wait there."""
    try:
        canary = service.table(waiting)
        stable = service.table(heads["stable"]).rows if heads["stable"] else ()
    except TableError:
        return True
    if channel == "stable":
        return codec.to_json(canary) != codec.to_json(table)
    waits, stays = (_differences(stable, each.rows) for each in (canary, table))
    # A merge drops the fallback row of a range that no longer goes to cuBLASLt.
    return any(not row.is_fallback for row in replace(canary, rows=tuple(waits)).without(ranges_of(stays)).rows)


def _differences(old: Sequence[Row], new: Sequence[Row]) -> list[Row]:
    """Return a row for each range of M in which two lists of rows differ."""
    pieces = ((bucket, then or now, then, now) for _, bucket, then, now in paired_rows(old, new))
    return [row.with_bucket(bucket) for bucket, row, then, now in pieces if row and not (then and then.is_like(now))]
