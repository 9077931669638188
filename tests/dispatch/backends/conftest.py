import shutil

import pytest


@pytest.fixture
def emulated(monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    from tests.dispatch.emulator.card import EmulatedCard

    return EmulatedCard(monkeypatch)


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def hopper(request):
    """An emulated card, and a real one behind the same interface."""
    from tests.dispatch.backends.layers import RealCard

    return RealCard() if request.param == "real" else request.getfixturevalue("emulated")
