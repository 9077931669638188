"""Bringing this release's shipped tables into the database. An upgrade waits on canary, like any other change."""

from typing import NamedTuple

from tuning_tables import Table, TableError, codec
from tuning_tables.files import SHIPPED_TABLES

from .schemas import RevisionInfo
from .storage import TableStore
from .storage.faults import log
from .storage.tables import TableEdit


class Shipped(NamedTuple):
    """A table that comes with this release."""

    table: Table
    text: bytes
    digest: str


def read_shipped() -> dict[tuple[str, str], Shipped]:
    """Return this release's tables, by device and name."""
    texts = {path: path.read_bytes() for path in sorted(SHIPPED_TABLES.glob("*/*.json"))}
    found = (Shipped(codec.loads(text, str(path)), text, codec.digest_of(text)) for path, text in texts.items())
    return {(each.table.device, each.table.name): each for each in found}


def seed(store: TableStore, shipped: list[Shipped]) -> None:
    """Put the shipped tables on stable if the database has never had any, and otherwise offer those that are new."""
    store.fill_if_new([(each.table, each.text) for each in shipped])
    for each in shipped:
        offer(store, each)


def offer(store: TableStore, shipped: Shipped) -> None:
    """Put a shipped table on canary, with the users' changes on it. An offer that was rolled back is not made again.

    A waiting canary gets the new rows too. It stays on top, so that a rollback of it leaves the upgrade waiting.
    """
    device, name = shipped.table.device, shipped.table.name
    try:
        with store.editing(device, name) as edit:
            _offer(edit, shipped)
    except TableError as error:
        log.warning("the shipped rows of %s/%s are not offered: %s", device, name, error)


def _offer(edit: TableEdit, shipped: Shipped) -> None:
    stable, canary = edit.head("stable"), edit.head("canary")
    known = edit.last(digest=shipped.digest, shipped=True)
    if known and (known != edit.last(shipped=True) or (canary and canary.base == known.revision)):
        return  # it is in use already, or a replica of a later release has been here
    base = (known or edit.add(shipped.table, shipped.text, shipped=True, upgrade=True)).revision
    waiting = canary if canary and canary != stable and not canary.upgrade else None
    trail = []
    if not stable or stable.shipped:
        trail += [] if known else [base]
    elif stable.base != base and (table := _rebased(edit, stable, shipped)):
        if edit.last(digest=codec.digest_of(text := codec.dumps(table).encode()), base=base, upgrade=True):
            return
        message = f"New shipped rows, under the users' rows of revision {stable.revision}"
        trail.append(edit.add(table, text, base=base, upgrade=True, message=message).revision)
    if waiting and (trail or not known):
        if table := _rebased(edit, waiting, shipped):
            message = f"Revision {waiting.revision} with new shipped rows. {waiting.message}".strip()[:200]
            text = codec.dumps(table).encode()
            waiting = edit.add(table, text, base=base, message=message, publisher=waiting.publisher)
        trail.append(waiting.revision)
    if trail:
        edit.set_canary(trail)


def _rebased(edit: TableEdit, info: RevisionInfo, shipped: Shipped) -> Table | None:
    if table := edit.served(info).rebased(shipped.table):
        table.check()
    return table
