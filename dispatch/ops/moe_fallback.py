# TEMPORARY
# ruff: noqa
from .moe.fallback import *
Experts, plain_moe, plain_grouped_mm = ExpertWeights, moe_fallback, grouped_mm_fallback
