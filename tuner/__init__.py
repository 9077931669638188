"""Workloads, search, measurement, reports and the command line."""
