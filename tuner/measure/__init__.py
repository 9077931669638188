"""Checking and timing configs: on a GPU, through a replaceable process, or from recorded trials."""

from .measurer import FINAL_ROUNDS, Environment, Measurer, Outcome, Status

__all__ = ["FINAL_ROUNDS", "Environment", "Measurer", "Outcome", "Status"]
