"""MXFP8 and MXFP4 weights with bf16 activations. `quantize.py` describes their layout."""

from tuning_tables.weight_formats import MX_FORMATS, MXFP4_MARLIN

from .. import register
from .kernel import warmup_programs

register(__name__, (*MX_FORMATS, MXFP4_MARLIN), warmup_programs)
