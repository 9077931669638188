"""One file for each family of ops: its public call, how it recognises its tensors, its fallback and its traced form.

Importing the package registers every family's torch ops, which a saved graph needs before it loads.
"""

from . import dense, gated, grouped, lora, moe, mx, scaled

__all__ = ["dense", "gated", "grouped", "lora", "moe", "mx", "scaled"]
