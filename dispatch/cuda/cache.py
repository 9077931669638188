"""The disk cache of compiled kernels, keyed by everything that went into them."""

import hashlib
import json
import os
import struct
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from filelock import FileLock, Timeout

from tuning_tables.files import cache_dir, write_atomically

from ..logs import warn_once

_LOCK_SECONDS = 120
_folder: Path | None = None
_unsaved: dict[tuple[Path, str], "Binary"] = {}
"""The binaries that could not be written, by folder and key. Each new M would otherwise compile its kernel again."""


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, with the compiler's report on it."""

    image: bytes
    entry: str
    shared_bytes: int = 0
    registers: int = 0
    spill_bytes: int = 0
    notes: Mapping[str, int] = field(default_factory=dict)
    """Any other numbers that the backend or the compiler reports."""

    @property
    def kernels(self) -> tuple["Binary", ...]:
        """Every kernel that a launch of this binary loads."""
        return (self,)

    @property
    def code_digest(self) -> str:
        """A digest of the cubin's instructions, which no name, comment or unused function in the source changes."""
        (start,) = struct.unpack_from("<Q", self.image, 0x28)  # ELF64: e_shoff; e_shentsize, e_shnum and e_shstrndx
        size, count, of_names = struct.unpack_from("<3H", self.image, 0x3A)
        sections = [struct.unpack_from("<I20xQQ", self.image, start + at * size) for at in range(count)]
        names = sections[of_names][1]
        code = [(at, length) for name, at, length in sections if self.image.startswith(b".text.", names + name)]
        return hashlib.sha256(b"".join(self.image[at : at + length] for at, length in code)).hexdigest()[:10]


@dataclass(frozen=True)
class Chain(Binary):
    """The binaries of a launch that runs several kernels, each cached separately. Its own fields are the main one's."""

    links: tuple[Binary, ...] = ()

    @property
    def kernels(self) -> tuple[Binary, ...]:
        return self.links

    @property
    def code_digest(self) -> str:
        return digest(*(each.code_digest for each in self.links))


def set_folder(folder: Path | None) -> None:
    """Use `folder` as the cache. None restores the default."""
    global _folder
    _folder = folder and folder / "kernels"


def kernel_folder() -> Path:
    """Return the folder that holds the compiled kernels."""
    return _folder or cache_dir() / "kernels"


def cache_key(*parts: object) -> str:
    """Return a hash of JSON values, such as a kernel's source, its flags and the compiler's version."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:40]


def digest(*parts: object) -> str:
    """Return a `cache_key` that is short enough for a row to record."""
    return cache_key(*parts)[:10]


def peek(key: str) -> Binary | None:
    """Return the cached binary for `key`, or None if it is absent or damaged. This never builds."""
    folder = kernel_folder()
    try:
        status = os.stat(path := f"{folder}/{key}.bin")  # a `Path` would take several times as long
        return _read(path, (status.st_mtime_ns, status.st_size))
    except OSError:
        return _unsaved.get((folder, key))


@lru_cache(maxsize=512)
def _read(path: str, _revision: tuple[int, int]) -> Binary | None:
    """Read a cache entry once, since an engine asks for the same kernel again for each new number of tokens."""
    digest, _, body = Path(path).read_bytes().partition(b"\n")
    if digest != hashlib.sha256(body).hexdigest().encode():
        warn_once(f"the cached kernel {path} is damaged, and is built again")
        return None
    facts, _, image = body.partition(b"\n")
    return Binary(image, **json.loads(facts))


def cached(key: str, build: Callable[[], Binary]) -> Binary:
    """Return the binary for `key`, building it if need be. If several processes ask at once, only one builds it."""
    if binary := peek(key):
        return binary
    folder = kernel_folder()
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / f".{key}.lock", timeout=_LOCK_SECONDS))
        except Timeout:
            warn_once(f"another process has held a lock in {folder} for {_LOCK_SECONDS} s; building without it")
        except (OSError, NotImplementedError):
            pass  # the write below meets the same fault, and reports it
        if binary := peek(key):
            return binary
        binary = build()
        facts = {name: value for name, value in vars(binary).items() if name != "image"}
        body = json.dumps(facts).encode() + b"\n" + binary.image
        try:
            digest = hashlib.sha256(body).hexdigest().encode()
            write_atomically(folder / f"{key}.bin", digest + b"\n" + body, durable=False)
        except OSError as error:
            _unsaved[folder, key] = binary
            warn_once(f"kernels cannot be kept in {folder} ({error.strerror}); set DISPATCH_CACHE_DIR")
        return binary
