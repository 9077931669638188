"""Workloads: the shapes of a model, or of a list that another tool recorded."""

from .workload import Shape, Workload

__all__ = ["Shape", "Workload"]
