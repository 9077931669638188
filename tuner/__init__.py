"""Workloads, search, measurement, reports and the command line."""

DEFAULT_TRIALS = 24
