# TEMPORARY
# ruff: noqa
from .lora.fallback import LoraInputs as Lora
