"""The check must be able to fail, so wrong kernels are planted."""

import math
from contextlib import nullcontext

import pytest
import torch

import dispatch
from dispatch.backends import BACKEND_NAMES, get_backend
from dispatch.cuda import driver
from tests.builders import H100, L40S, row, sm90, table
from tests.tuner.cpu_racer import CpuTimer, compare_in_torch, raced_on_cpu
from tuner.measure import FINAL_ROUNDS, Status
from tuner.measure.cases.comparison import Comparison
from tuner.measure.cases.dense.check import compare_program
from tuner.measure.cases.dense.tensors import PoolKey, TensorPool
from tuner.measure.measurer import GpuBusyError
from tuner.measure.pairing import paired
from tuner.measure.racer import Racer
from tuner.reports.bench import bench_case
from tuning_tables import Op, Problem, TorchConfig, merge_table
from tuning_tables.families import DENSE
from tuning_tables.files import user_tables_dir
from tuning_tables.ops import ops_of

FAULTS = {
    "a flipped bit": lambda case: case.d.view(torch.int16)[3, 5:6].bitwise_xor_(1 << 14),
    "a tile left unwritten": lambda case: case.d[64:128, :64].fill_(torch.nan),
    "a hundred wrong elements": lambda case: case.d[7, :100].mul_(1.25),
    "a slight error everywhere": lambda case: case.d.mul_(1.005),
    "a write past the end": lambda case: case.guarded_d[-1, :8].fill_(1),
}


@pytest.mark.parametrize("arch", [89, 90])
def test_the_comparing_kernel_compiles(arch):
    assert compare_program(arch).build().image.startswith(b"\x7fELF")


def test_a_verdict_looks_at_the_norm_the_elements_and_the_guard():
    assert Comparison(0.0019, 0, 0).fault(0.0017, 10**6) is None
    assert "torch's 0.00170" in Comparison(0.0021, 0, 0).fault(0.0017, 10**6)
    assert "100 of" in Comparison(0.0017, 100, 0).fault(0.0017, 10**6)
    assert "past the end" in Comparison(0.0017, 0, 8).fault(0.0017, 10**6)
    assert Comparison(float("nan"), 0, 0).fault(0.0017, 10**6)


@pytest.mark.parametrize("op", [Op.FP8_ROW, Op.FP8_TENSOR])
def test_with_no_engine_a_precise_op_races_the_stand_in_for_cutlass_only_on_ada(monkeypatch, op):
    monkeypatch.setattr("tuner.measure.rivals.installed.installed_engines", dict)
    assert [raced_on_cpu(monkeypatch, op, limits) for limits in (L40S, H100)] == [["tensorwise"], []]


def test_pairing_cancels_drift_and_ignores_one_outlier():
    baseline = [10 + step for step in range(20)]
    speedup, noise = paired([time / 1.1 for time in baseline[:-1]] + [500], baseline)
    assert (speedup, noise) == (pytest.approx(1.1), 0.002)
    assert paired([9, 11] * 10, [10] * 20).noise > 0.05


@pytest.mark.parametrize("op", tuple(ops_of(DENSE)))
def test_the_reference_agrees_with_torchs_call(op):
    problem = Problem(op, 20, 320 if op.weight_format.marlin else 272, 384)
    case = TensorPool(PoolKey.of(problem), 1 << 18, "cpu").tensors(problem)
    reference = math.prod(case.final_scales(), start=case.accumulator)
    assert bool(case.final_scales()) == (op.is_fp8 and op is not Op.FP8_BLOCK)
    assert (case.torch_call(case.weights[1], case.d) - reference).norm() < 0.004 * reference.norm()
    cold = [*case.weights, *(case.group_scales[each] for each in case.weights if op.is_weight_only)]
    assert len({each.data_ptr() for each in cold}) == len(cold)
    assert sum(each.nbytes for each in cold) >= 5.2 * (1 << 18)


@pytest.mark.parametrize("op", list(ops_of(DENSE)))
def test_a_dense_kernel_races_and_its_public_call_is_benchmarked(racer, monkeypatch, op):
    compare_in_torch(monkeypatch)
    problem, config = Problem(op, 20, 512, 256), sm90(op=op, swap_operands=op.is_weight_only)
    (outcome,) = racer.race(problem, [config], 2)
    assert outcome.status is Status.OK, outcome.message
    merge_table(table(row(op=op, config=config)), user_tables_dir())
    dispatch.reload()
    (result,) = bench_case(racer, problem)
    assert (result.choice, result.fault) == (config.summary(), None)
    half = "fp16" if op in (Op.INT4_FP16, Op.INT4_MARLIN_FP16) else "bf16"
    assert (half in result.ratios, "control" in result.ratios) == (op.is_weight_only, True)


@pytest.mark.parametrize(("busy_probes", "stored_us"), [(0, 1.0), (5, 1.0), (math.inf, None)])
def test_a_racer_that_must_be_alone_keeps_no_time_that_another_process_spoilt(monkeypatch, busy_probes, stored_us):
    probes = []
    timer = CpuTimer(lambda _: 9.0 if len(probes) < busy_probes else 1.0)
    timer.is_shared = lambda: probes.append(None) or len(probes) <= busy_probes
    compare_in_torch(monkeypatch)
    monkeypatch.setattr("tuner.measure.racer._BUSY_SECONDS", 10 if stored_us else 0.1)
    with nullcontext() if stored_us else pytest.raises(GpuBusyError):
        (outcome,) = Racer(0, H100, timer, alone=True).race(Problem(Op.BF16, 8, 64, 128), [TorchConfig()], 20)
        assert outcome.time_us == stored_us


@pytest.fixture
def bench():
    yield Racer(0)
    torch.cuda.set_stream(torch.cuda.default_stream())


def best_guess(problem):
    limits = driver.gpu(0).limits
    backends = [
        each for each in map(get_backend, BACKEND_NAMES) if each.preferred_on(limits) and not each.space_needs_gpu()
    ]
    return backends[0].space(problem, limits)[0].config


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_wrong_kernel_is_never_timed(bench, monkeypatch, fault):
    problem, right = Problem(Op.FP8_ROW, 1024, 4096, 1024), bench.gemm

    def planted(case, config):
        gemm = right(case, config)
        return (lambda weight: (gemm(weight), FAULTS[fault](case.tensors))) if fault else gemm

    monkeypatch.setattr(bench, "gemm", planted)
    (outcome,) = bench.race(problem, [best_guess(problem)], FINAL_ROUNDS)
    assert outcome.status is (Status.WRONG if fault else Status.OK)
    assert (outcome.time_us is None) == bool(fault)
