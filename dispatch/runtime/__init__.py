"""From a call's key to a ready launch. Only `routes` imports torch."""

from .state import current, reset

__all__ = ["current", "reset"]
