"""The time of a decode step, from the start times that SGLang's scheduler notes."""

import pytest

from tuner.engines.base import TIMED_STEPS
from tuner.engines.sglang import step_seconds


def test_a_step_is_timed_over_the_last_steps_of_the_whole_batch():
    joining, slow = [(3, 0.0), (15, 0.5)], [(16, 1.0 + at) for at in range(TIMED_STEPS)]
    steady = [(16, 100 + 0.004 * at) for at in range(TIMED_STEPS + 1)]
    assert step_seconds([*joining, *slow, *steady, (13, 200.0)], 16) == pytest.approx(0.004)
    with pytest.raises(RuntimeError, match="too few steps"):
        step_seconds([*joining, *steady], 16)
