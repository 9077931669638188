"""Tables on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from . import codec
from .devices import device_slug
from .errors import TableError
from .files import remove_scratch, write_atomically
from .table import Table, check_name


def table_path(folder: Path, device: str, name: str) -> Path:
    return folder / device_slug(device) / f"{check_name(name)}.json"


def read_table(path: Path | str) -> Table:
    """The checked table in a file."""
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
    table.check()
    path = table_path(folder, table.device, table.name)
    with _lock(path):
        if path.exists():
            table = read_table(path).merged_with(table)
            table.check()
        write_atomically(path, codec.dumps(table).encode())
    return path


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        remove_scratch(path)
        yield
