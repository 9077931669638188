"""Publishing the rows of `sweep --push` and `renew --push`."""

from collections.abc import Sequence

from tuning_tables import Entry, InputError, Table
from tuning_tables.remote import Client, ServerError

from ..reports.unpublished import unpublished_rows
from . import options
from .output import note

_REFUSED = 409


def publisher(url: str | None, channel: str | None, other_source: str) -> Client:
    """Return a client that may publish to the server. `other_source` is what names one besides --server."""
    if url is None:
        raise InputError(f"--push needs a server: --server URL, or {other_source}")
    client = options.connect(url, channel)
    client.check_can_publish()
    return client


def publish(client: Client, table: Table, message: str = "", force: bool = False) -> int:
    """Merge a table's rows into the server's, say so, and return the new revision."""
    revision = client.publish(table, message=message, force=force).revision
    note(f"Published as revision {revision} on {client.address.channel}, in {table.name}.")
    return revision


def publish_renewed(client: Client, device: str, message: str, force: bool) -> tuple[dict[str, int], dict[str, str]]:
    """Publish the device's unpublished rows. Return each table's new revision, and why the review refused others."""
    published, refused, base = {}, {}, client.address.base
    for served in options.connect(base, client.address.channel).tables():  # with no pins, as a merge sees them
        store, name = unpublished_rows(Entry(served.table, base), device), served.table.name
        if not (store and store.table.rows):
            continue
        try:
            published[name] = publish(client, store.table, message, force)
        except ServerError as error:
            if error.status != _REFUSED:
                raise
            refused[name] = str(error)
            note(f"{name} was not published: {error}")
        else:
            store.remove()
    return published, refused


def waiting_rows(entries: Sequence[Entry], device: str) -> int:
    """Return how many renewed rows of the servers' tables among `entries` are not published yet."""
    return sum(len(store.table.rows) for entry in entries if (store := unpublished_rows(entry, device)))
