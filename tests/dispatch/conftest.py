import shutil

import pytest

import dispatch
from dispatch.backends import BACKEND_NAMES, get_backend
from dispatch.cuda import driver
from dispatch.formats import dequantizing
from tests.builders import row, table
from tuning_tables import Op, Problem, merge_table
from tuning_tables.files import user_tables_dir


@pytest.fixture
def tuned():
    """Gives a weight two rows for this GPU, split at M=64, with the best guesses of its own backend."""

    def install(op, n=512, k=256, *, configs=None, invariant=False, dims=()):
        gpu = driver.gpu(0)
        backends = [get_backend(name) for name in BACKEND_NAMES]
        own = next(each for each in backends if each.preferred_on(gpu.limits) and not each.space_needs_gpu())
        spaces = [own.space(Problem(Op(op), m, n, k, dims), gpu.limits) for m in (64, 2048)]
        if not all(spaces):
            pytest.skip(f"this GPU has no kernel for {op}")
        guesses = (space[0].config for space in spaces)
        small, large = configs or [each.model_copy(update={"splits": 1}) for each in guesses]
        key = {"invariant": invariant, "dims": dims}
        rows = row(1, 64, n, k, op, small, **key), row(65, None, n, k, op, large, **key)
        merge_table(table(*rows, device=gpu.slug, limits=gpu.limits), user_tables_dir())
        dispatch.reload()
        return small, large

    return install


@pytest.fixture
def emulated(monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    from tests.dispatch.emulator.gpu import EmulatedGpu

    return EmulatedGpu(monkeypatch)


@pytest.fixture
def fresh_dequantizers():
    """Keeps an emulated dequantise kernel and a real one out of each other's tests."""
    caches = (dequantizing.dequantizer, dequantizing._function)
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def hopper(request):
    """An emulated GPU, and a real one behind the same interface."""
    from tests.dispatch.backends.real_gpu import RealGpu

    return RealGpu() if request.param == "real" else request.getfixturevalue("emulated")


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "stand-in"])
def gpu_or_stand_in(request, monkeypatch):
    """Runs a test twice: on a GPU, and on the CPU behind launches that compute from the same addresses."""
    from tests.dispatch import stand_in, tensors

    if request.param == "stand-in":
        monkeypatch.setattr(tensors, "DEVICE", "cpu")
        stand_in.install(monkeypatch)


@pytest.fixture
def hopper_or_stand_in(gpu_or_stand_in):
    """As `gpu_or_stand_in`, for kernels that only Hopper has."""
    if driver.gpu(0).limits.arch != 90:
        pytest.skip("needs a Hopper GPU")
