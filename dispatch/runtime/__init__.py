"""From a call's key to a prepared launch. `state` and `control` do not import torch."""

from .state import current, reset

__all__ = ["current", "reset"]
