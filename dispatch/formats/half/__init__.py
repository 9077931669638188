"""bf16 and fp16 weights, which are not quantised."""

from tuning_tables.weight_formats import HALF_FORMATS

from .. import register

register(__name__, HALF_FORMATS)
