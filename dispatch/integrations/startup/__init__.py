"""Tuning what the tables lack while an engine starts.

`needs` lists the rows that the loaded layers will look up, and `tuning` decides whether this worker tunes the missing
ones. The tuner runs in a process of its own, which `process` starts and `messages` talks to. `ranks` gives all ranks of
an engine the same rows.
"""
