"""Workloads from the shape lists and logs of other tools, and from our own misses. Start at `reading`."""
