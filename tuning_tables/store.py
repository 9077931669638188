"""Reading, writing and merging table files, safely among several processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from . import codec
from .devices import device_slug
from .errors import TableError
from .files import remove_scratch, write_atomically
from .rows import OriginKind
from .table import Table, check_name


class Merge(NamedTuple):
    """The result of merging rows into a stored table."""

    table: Table
    outdated: int = 0
    """How many arriving rows gave way, in whole or in part, to stored rows that were measured later."""


def table_path(folder: Path, device: str, name: str) -> Path:
    return folder / device_slug(device) / f"{check_name(name)}.json"


def read_table(path: Path | str) -> Table:
    """Read and check the table in a file."""
    try:
        with open(path, "rb") as file:
            content = file.read(codec.MAX_BYTES + 1)
    except OSError as error:
        raise TableError(f"{path}: {error.strerror}") from None
    return codec.loads(content, str(path))


def write_table(table: Table, folder: Path) -> Path:
    """Store `table` under `folder`, in place of any table of its device and name."""
    table.check()
    path = table_path(folder, table.device, table.name)
    with _lock(path):
        write_atomically(path, codec.dumps(table).encode())
    return path


def merge_table(table: Table, folder: Path) -> Path:
    """Merge the rows of `table` into the one stored under `folder`. Any number of processes may do so at once."""
    path = table_path(folder, table.device, table.name)
    merge_into(path, table)
    return path


def merge_into(path: Path, table: Table, *, keep_later: bool = False) -> Merge:
    """Merge into a file of any name. With `keep_later`, stored rows that were measured later stay."""
    table.check()
    with _lock(path):
        merge = preview_merge(path, table, keep_later=keep_later)
        write_atomically(path, codec.dumps(merge.table).encode())
    return merge


def preview_merge(path: Path, table: Table, *, keep_later: bool = False) -> Merge:
    """Return what `merge_into` would write. A merge that would take rows out of service raises."""
    if not path.exists():
        return Merge(table)
    stored = read_table(path)
    if (stored.device, stored.name) != (table.device, table.name):
        raise TableError(f"{path} holds {stored.device}/{stored.name}, and not {table.device}/{table.name}")
    if stored.rows and stored.limits.sm_count != table.limits.sm_count:
        counts = f"{stored.limits.sm_count} SMs, and the new rows for {table.limits.sm_count}"
        raise TableError(f"{path} is for a GPU with {counts}; choose another folder or name")
    if table.opt_in and not stored.opt_in:
        raise TableError(f"{path} holds tuned rows, which opt-in ones would replace; choose another folder or name")
    arriving = table.yielding_to(stored) if keep_later else table
    if replayed := [row for row in arriving.rows if row.origin.kind is OriginKind.REPLAYED]:
        real = replace(stored, rows=tuple(row for row in stored.rows if row.origin.kind is not OriginKind.REPLAYED))
        if not set(map(id, real.rows)) <= set(map(id, real.with_rows(replayed).rows)):
            raise TableError(f"replayed rows would replace real ones in {path}; choose another folder or name")
    merged = stored.merged_with(arriving)
    merged.check()
    return Merge(merged, len(set(map(id, table.rows)) - set(map(id, arriving.rows))))


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        remove_scratch(path)
        yield
