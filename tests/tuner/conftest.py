"""Fixtures for the tuner's tests."""

import pytest

from tests.builders import H100
from tests.dispatch import stand_in
from tests.tuner.cpu_racer import CpuTimer
from tuner.measure.racer import Racer


@pytest.fixture
def racer(monkeypatch):
    """On the CPU, with the stand-in's launches."""
    stand_in.install(monkeypatch)
    return Racer(0, H100, CpuTimer())
