"""Fallback rows: what serves the range of a cuBLASLt row on a host that has another release of the library.

A fallback row has its weight's key plus `fallback=1`. It belongs to the cuBLASLt rows of the tables with its own
table's device and name, so a user's table can hold the fallbacks of shipped rows.
"""

import re
from dataclasses import replace

from .configs import Config, TorchConfig
from .configs.cublaslt import CublasLtConfig
from .errors import InputError
from .keys import FALLBACK, Dims, with_dim
from .ops import Op, dims_fault
from .rows import Row

LIBRARY = CublasLtConfig.backend
"""The name of both the backend and its entry among a host's versions."""


def needs_fallback(config: Config) -> bool:
    """Return whether the config runs under only one release of cuBLASLt."""
    return isinstance(config, CublasLtConfig)


def versions_with(release: str | None) -> dict[str, str]:
    """Return the versions to look rows up under, for a cuBLASLt release that a user may have named."""
    if release is not None and not re.fullmatch(r"\d{1,3}\.\d{1,2}\.\d{1,2}", release, re.ASCII):
        raise InputError(f"{release[:40]!r} is not a cuBLASLt release; write three numbers, such as 13.1.1")
    return {LIBRARY: release} if release else {}


def as_torch_row(row: Row) -> Row:
    """Return torch's side of a cuBLASLt row's race, as a row for the same range."""
    versions = {name: release for name, release in row.origin.versions.items() if name != LIBRARY}
    origin = row.origin.model_copy(update={"versions": versions})
    return replace(row, config=TorchConfig(), time_us=row.baseline_us, origin=origin)


def stored_dims_fault(op: Op, dims: Dims) -> str | None:
    """Return why a stored row cannot have these dimensions, or None. Unlike a weight, a row may be a fallback."""
    return dims_fault(op, with_dim(dims, "fallback", None) if FALLBACK in dims and op in CublasLtConfig.ops else dims)
