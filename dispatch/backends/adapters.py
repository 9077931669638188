# TEMPORARY
# ruff: noqa
from .families.lora import A_NAMES, B_NAMES, LoraLayout as Stack
