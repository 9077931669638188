"""A made-up format for the tests: int8 weights, with a bf16 scale for each 64. Copy this folder to start a real one."""

from dispatch.formats import register
from tuning_tables.ops import register_format
from tuning_tables.weight_formats import DType, Groups, Scaling, WeightFormat

MADE_UP = WeightFormat(
    "made_up",
    "The made-up format",
    input=DType.BF16,
    weight=DType.INT8,
    outputs=(DType.BF16,),
    scaling=Scaling.GROUP,
    groups=Groups(64, DType.BF16),
    k_multiple=64,
    backends=("sm90",),
    in_engines=True,
)
register_format(MADE_UP)
register(__name__, [MADE_UP])
