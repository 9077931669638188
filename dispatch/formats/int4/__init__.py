"""int4 weights with bf16 or fp16 activations. `packing.py` and `marlin.py` describe their two layouts."""

from tuning_tables.weight_formats import INT4_FORMATS, MARLIN_FORMATS

from .. import register
from .kernel import warmup_programs

register(__name__, (*INT4_FORMATS, *MARLIN_FORMATS), warmup_programs)
