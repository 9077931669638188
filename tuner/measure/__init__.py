"""Checking and timing configs: on a card, in a process that can be replaced, or from a recording."""

from .measurer import FINAL_ROUNDS, Environment, Measurer, Outcome, Status

__all__ = ["FINAL_ROUNDS", "Environment", "Measurer", "Outcome", "Status"]
