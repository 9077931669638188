"""FP8 (e4m3) weights and activations, with per-tensor, row-wise or block scales."""

from tuning_tables.weight_formats import FP8_BLOCK, FP8_FORMATS

from .. import register

register(__name__, (*FP8_FORMATS, FP8_BLOCK))
