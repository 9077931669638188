"""Waiting for a condition, without a fixed sleep."""

import time


def wait_until(condition, seconds=90):
    """What the condition gives once it is true. The limit is only there so that a failure ends."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
