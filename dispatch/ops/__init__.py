"""One folder for each family of ops: its public calls, their operands, their fallback and their torch custom ops.

Importing the package registers every family's custom ops, which a saved graph needs before it loads.
"""

from . import dense, gated, lora, moe

__all__ = ["dense", "gated", "lora", "moe"]
