"""One folder for each family of ops: how its problems are searched, and the tensors and checks of its races.

A family's folder has the family's name. Its `__init__.py` exports a `FamilyTuning` as `TUNING`, and must not import
torch. Its `case.py` exports a `CaseMaker` subclass as `CASE_MAKER`, and is imported only by the measuring process.
"""

from collections.abc import Collection
from importlib import import_module

from tuning_tables import Bucket, Op, WeightKey

from .base import CaseMaker
from .tuning import FamilyTuning


def tuning_of(op: Op) -> FamilyTuning:
    """Return the search rules of an op's family."""
    tuning: FamilyTuning = import_module(f"{__name__}.{op.family.name}").TUNING
    return tuning


def case_maker_of(op: Op) -> type[CaseMaker]:
    """Return the class that makes the race cases of an op's family. This imports torch."""
    maker: type[CaseMaker] = import_module(f"{__name__}.{op.family.name}.case").CASE_MAKER
    return maker


def top_m(bucket: Bucket, weight: WeightKey, wanted: Collection[int] = ()) -> int:
    """Return the M at which a bucket is searched: its upper edge, or a large M if it has none."""
    return bucket.m or max([tuning_of(Op(weight.op)).open_bucket_m(weight), bucket.m_min, *wanted])
