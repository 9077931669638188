"""SGLang's Marlin kernel. SGLang adds the bias afterwards, so a layer stores that in plain order."""

from sglang.srt.layers.quantization import marlin_utils

from ..marlin import Marlin

MARLIN = Marlin(marlin_utils, marlin_utils.scalar_types, marlin_utils.marlin_make_workspace, permuted_bias=False)
