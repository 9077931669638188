"""Compiling CUDA C++ to cubin with the NVRTC that comes with torch. No GPU and no CUDA toolkit is needed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ..errors import BuildError
from .cache import Binary, cache_key, cached, digest


@cache
def _api() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).splitlines()[0]
        raise BuildError(f"NVRTC cannot be loaded; it comes with a CUDA build of torch ({cause})") from None
    return nvrtc


@cache
def version() -> str:
    """Return NVRTC's version, such as "13.0"."""
    _, major, minor = _api().nvrtcVersion()
    return f"{major}.{minor}"


def _release_options() -> list[str]:
    """Return the options that only newer NVRTC releases have.

    `--minimal` skips unused built-in headers, which threads can only parse one at a time. `--no-cache` turns off
    NVRTC's own cache, whose hits come with no log and so would hide a register spill.
    """
    release = tuple(map(int, version().split(".")))
    return [option for option, since in (("--minimal", (12, 4)), ("--no-cache", (12, 9))) if release >= since]


@cache
def read_sources(folder: Path) -> dict[str, str]:
    """Return the text of a folder's `.cu` and `.cuh` files, by file name."""
    return {path.name: path.read_text() for path in sorted(folder.glob("*.cu*"))}


def shared_headers() -> dict[str, str]:
    """Return the headers in this folder, which any kernel may include."""
    return read_sources(Path(__file__).parent)


@cache
def without_comments(source: str) -> str:
    """Strip the comments and white space from CUDA source, so that editing them changes no digest."""
    return re.sub(r"//.*|(?s:/\*.*?\*/)|\s", "", source)


@dataclass(frozen=True)
class Program:
    """Everything that one kernel is compiled from. Macros are numbers, so no text from a table reaches the compiler."""

    source: str
    entry: str
    """The kernel's name in a profile. The source may spell it `ENTRY`."""
    arch: str
    """The target architecture, such as "sm_90a"."""
    macros: Mapping[str, int]
    headers: Mapping[str, str]

    @property
    def options(self) -> list[str]:
        return [f"-arch={self.arch}", "-std=c++17", "--ptxas-options=-v", *_release_options(), *self.defines]

    @property
    def defines(self) -> list[str]:
        return [f"-DENTRY={self.entry}", *(f"-D{name}={int(value)}" for name, value in self.macros.items())]

    @cached_property
    def source_digest(self) -> str:
        """A digest of the source, headers and macros, which comments and layout do not change."""
        return digest(*map(without_comments, (self.source, *self.headers.values())), dict(self.macros))

    @cached_property
    def key(self) -> str:
        return cache_key("nvrtc", version(), self.source, dict(self.headers), self.options)

    def build(self) -> Binary:
        """Return the compiled kernel, from the disk cache if it is there. Raises BuildError."""
        return cached(self.key, self._compile)

    def _compile(self) -> Binary:
        nvrtc = _api()
        texts, names = [text.encode() for text in self.headers.values()], [name.encode() for name in self.headers]
        _, program = nvrtc.nvrtcCreateProgram(self.source.encode(), b"kernel.cu", len(names), texts, names)
        try:
            options = [option.encode() for option in self.options]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, raw_log)
            log = raw_log.rstrip(b"\0").decode(errors="replace")
            if status:
                raise BuildError(f"NVRTC failed with {status.name}: {log.strip()}")
            image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, image)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        return Binary(
            bytes(image),
            self.entry,
            registers=_largest(r"Used (\d+) registers", log),
            spill_bytes=_largest(r"(\d+) bytes spill stores", log),
            notes={"serialized_wgmma": int("instructions are serialized" in log)},
        )


def _largest(pattern: str, log: str) -> int:
    return max(map(int, re.findall(pattern, log)), default=0)
