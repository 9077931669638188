"""Where the project keeps its files, and how it writes one atomically."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

_APPLICATION = "gemm-dispatch"

SHIPPED_TABLES = Path(__file__).with_name("shipped")


def expanded(path: Path | str) -> Path:
    """Return the path with `~` expanded as a shell does it: `~name` stays if there is no such user."""
    return Path(os.path.expanduser(path))


def data_dir() -> Path:
    """Return the folder of the user's tables and the tuner's studies: `DISPATCH_HOME`, or the platform's default."""
    return expanded(os.environ.get("DISPATCH_HOME") or platformdirs.user_data_dir(_APPLICATION))


def user_tables_dir() -> Path:
    """Return the folder where sweeps write by default, and where dispatch finds their tables."""
    return data_dir() / "tables"


def cache_dir() -> Path:
    """Return the folder of files that can be made again: `DISPATCH_CACHE_DIR`, or the platform's default."""
    return expanded(os.environ.get("DISPATCH_CACHE_DIR") or platformdirs.user_cache_dir(_APPLICATION))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put `path` in any system error that names no file. A failed write, as on a full disk, names none."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Replace `path` in one step. With `durable`, the content is on disk before the name points to it."""
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
        with naming(path):
            path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    try:
        with naming(path), scratch.open("xb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(path: Path) -> None:
    """Remove what killed writers of `path` left behind. Only the holder of a lock on `path` may call this."""
    for scratch in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}.tmp"):
        scratch.unlink(missing_ok=True)
