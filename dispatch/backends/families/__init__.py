"""What each family of ops adds to a launch: its fields of `Call`, its operands, and the kernels that warm-up builds.

Each module has its family's name, and exports a `FamilyCalls` as `CALLS`. None imports torch, since compiler processes
use them. The half of a family that handles tensors is its folder in `dispatch/ops/`.
"""

from functools import cache
from importlib import import_module

from tuning_tables.families import Family

from .base import FamilyCalls


@cache
def calls_of(family: Family) -> FamilyCalls:
    """Return the `CALLS` of the module that is named for a family."""
    calls: FamilyCalls = import_module(f"{__name__}.{family.name}").CALLS
    return calls
