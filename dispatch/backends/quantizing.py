# TEMPORARY
# ruff: noqa
from .quantization import UNQUANTIZED as UNQUANTIZED
