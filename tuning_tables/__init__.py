"""Ops, devices, configs, tables, and the policy for what will run. Nothing here imports torch or CUDA."""

from .buckets import STANDARD_BUCKETS, Bucket, standard_bucket
from .catalog import Catalog, Entry, find_table, find_tables, load_catalog
from .configs import Config, RasterOrder, Schedule, Sm90Config, TorchConfig
from .decision import Decision, Match
from .devices import KNOWN_LIMITS, DeviceLimits, device_slug
from .errors import GemmDispatchError, InputError, TableError
from .keys import WeightKey
from .lookup import Index
from .ops import Op, Problem, parse_op
from .rows import Origin, OriginKind, Row
from .store import merge_table, read_table, write_table
from .table import Table

__all__ = [
    "KNOWN_LIMITS",
    "STANDARD_BUCKETS",
    "Bucket",
    "Catalog",
    "Config",
    "Decision",
    "DeviceLimits",
    "Entry",
    "GemmDispatchError",
    "Index",
    "InputError",
    "Match",
    "Op",
    "Origin",
    "OriginKind",
    "Problem",
    "RasterOrder",
    "Row",
    "Schedule",
    "Sm90Config",
    "Table",
    "TableError",
    "TorchConfig",
    "WeightKey",
    "device_slug",
    "find_table",
    "find_tables",
    "load_catalog",
    "merge_table",
    "parse_op",
    "read_table",
    "standard_bucket",
    "write_table",
]
