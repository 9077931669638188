"""The emulator is held to the dense kernel, which is known to be right on a GPU, and must notice planted faults."""

import pytest

from dispatch.backends import get_backend
from dispatch.backends.sm90 import program
from tests.dispatch.backends.gemms import Gemm, make_call
from tests.dispatch.emulator.gpu import LIMITS, KernelFaultError
from tuning_tables import Op, Schedule, Sm90Config


def run(gpu, op, tile, mma_n, **fields):
    call = make_call(op, 70, 144, 400, bias=True)
    shapes = {"mma_shape": (64, mma_n, 32 // call.op.element_bytes), "block_tile_shape": tile}
    config = Sm90Config(**shapes, num_pipeline_stages=2, schedule=Schedule.TILE1D, **fields)
    gemm = Gemm(call, "cpu")
    launch = get_backend("sm90").prepare(config, call, 0, LIMITS)
    gpu.run(launch, **{name: getattr(gemm, name) for name in gemm.addresses})
    gemm.check()


@pytest.mark.parametrize(
    ("op", "tile", "mma_n", "fields"),
    [
        (Op.FP16, (64, 64, 64), 64, {"num_consumer": 2, "ping_pong": True}),
        (Op.FP8_ROW_FAST, (64, 64, 128), 64, {"swap_operands": True}),
        (Op.FP8_BLOCK, (24, 64, 256), 24, {"swap_operands": True, "overlap_promotion": True}),
        (Op.FP8_BLOCK, (256, 128, 128), 128, {"num_consumer": 2}),
        (Op.FP8_BLOCK, (128, 128, 256), 64, {"num_consumer": 2}),
    ],
)
def test_the_dense_kernel_is_right(emulated, op, tile, mma_n, fields):
    run(emulated, op, tile, mma_n, **fields)


@pytest.mark.parametrize(
    ("name", "old", "new", "error", "message"),
    [
        ("mainloop.cuh", "wgmma_wait<1>();", "", AssertionError, "wrong"),
        ("kernel.cuh", "shared.factors_empty().arrive();", "", KernelFaultError, "deadlock"),
        ("factors.cuh", "WEIGHT_ROW(p, tile.n, i)", "tile.n + i + 1", KernelFaultError, "outside the GPU's memory"),
    ],
)
def test_a_planted_fault_is_found(emulated, monkeypatch, name, old, new, error, message):
    monkeypatch.setitem(program.sources(), name, program.sources()[name].replace(old, new))
    monkeypatch.setattr("dispatch.backends.sm90.dense.program", program.program.__wrapped__)
    with pytest.raises(error, match=message):
        run(emulated, Op.BF16, (16, 64, 64), 16, swap_operands=True)
