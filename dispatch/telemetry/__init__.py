"""Counts of hits and misses, and their writer."""
