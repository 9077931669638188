"""Counting hits and misses, and writing the miss file."""
