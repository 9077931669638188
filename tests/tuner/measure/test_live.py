"""The measuring process is real here, and the GPU is made up."""

from contextlib import closing

import pytest

from dispatch.cuda import driver
from dispatch.errors import CudaError
from tests.builders import H100, L40S, row, sm90, table
from tests.tuner.synthetic import ENVIRONMENT, FragileRacer, LookingRacer, SlowEngineRacer, SyntheticMeasurer, no_gpu
from tuner.measure import Status, gpus
from tuner.measure.builder import Builder
from tuner.measure.live import LiveMeasurer
from tuner.measure.measurer import GpuLostError, MeasureError
from tuner.reports.verify import cases_of, verify_rows
from tuning_tables import Entry, InputError, Op, Problem, TorchConfig

PROBLEM = Problem(Op.FP8_ROW, 64, 512, 256)
GPUS = [
    driver.Gpu(at, slug, slug, H100 if slug == "h200" else L40S, f"u{at}")
    for at, slug in enumerate(["h200", "l40s", "h200"])
]


@pytest.fixture(scope="module")
def builder():
    with closing(Builder(H100)) as builder:
        yield builder


@pytest.mark.parametrize(
    ("depth", "status"),
    [
        (FragileRacer.DIES, Status.CRASHED),
        (FragileRacer.SPOILS, Status.CRASHED),
        (FragileRacer.DIES_IN_COMPANY, Status.CRASHED),
        (FragileRacer.HANGS, Status.HUNG),
    ],
)
def test_a_crash_or_a_hang_costs_one_trial(builder, depth, status):
    configs = [sm90(num_pipeline_stages=stages, direct_store=True) for stages in (2, depth, 4)]
    with closing(LiveMeasurer(0, ENVIRONMENT, builder, factory=FragileRacer, patience_seconds=10)) as measurer:
        assert [outcome.status for outcome in measurer.race(PROBLEM, configs, 4)] == [Status.OK, status, Status.OK]


def test_no_config_is_blamed_for_an_engine_that_is_slow_to_start_or_crashes(builder):
    configs = [sm90(num_pipeline_stages=stages, direct_store=True) for stages in (2, 4)]
    patience = SlowEngineRacer.SECONDS - 1
    with closing(LiveMeasurer(0, ENVIRONMENT, builder, factory=SlowEngineRacer, patience_seconds=patience)) as measurer:
        with pytest.raises(MeasureError, match="an engine's kernel fails"):
            measurer.race(PROBLEM._replace(m=SlowEngineRacer.FATAL_M), configs, 4)
        assert [outcome.status for outcome in measurer.race(PROBLEM, configs, 4)] == [Status.OK, Status.OK]
        measurer._process.kill()
        measurer._process.join()
        assert [outcome.status for outcome in measurer.race(PROBLEM, configs[:1], 4)] == [Status.OK]


def test_the_measuring_process_dispatches_with_the_sweeps_rows_even_after_a_crash(builder):
    with closing(LiveMeasurer(0, ENVIRONMENT, builder, factory=LookingRacer)) as measurer:
        assert not measurer.race(PROBLEM, [TorchConfig()], 4)[0].message
        measurer.use_rows([row()])
        for _ in range(2):
            assert measurer.race(PROBLEM, [TorchConfig()], 4)[0].message == "sweep"
            measurer._process.kill()
            measurer._process.join()


def test_a_kernel_that_spills_never_reaches_the_gpu(builder):
    with closing(LiveMeasurer(0, ENVIRONMENT, builder, factory=no_gpu)) as measurer:
        problem = PROBLEM._replace(op=Op.BF16)
        (outcome,) = measurer.race(problem, [sm90(128, 208, "bf16", num_consumer=2, ping_pong=True)], 4)
        assert (outcome.status, "spills" in outcome.message) == (Status.UNBUILT, True)
        with pytest.raises(GpuLostError, match="fallen off the bus"):
            measurer.race(problem, [TorchConfig()], 4)


def test_a_gpu_that_is_present_but_unusable_is_an_error(monkeypatch):
    def broken():
        raise CudaError("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")

    monkeypatch.setattr(driver, "api", broken)
    monkeypatch.setattr(gpus, "_hardware_is_present", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(CudaError, match=r"present but cannot be used.*MISMATCH"):
        gpus.usable_gpus()


def test_gpus_are_chosen_of_one_kind():
    def chosen(*arguments):
        return [gpu.index for gpu in gpus.choose_gpus(GPUS, *arguments)]

    assert [chosen(None), chosen("l40s"), chosen(None, "all"), chosen(None, "2")] == [[0], [1], [0, 2], [2]]
    for arguments in [(None, "0,1"), (None, "7"), ("h100",), ("l40s", "0")]:
        with pytest.raises(InputError):
            chosen(*arguments)


def test_another_process_on_the_gpu_is_warned_of(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU-u2, 4242'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpus.crowding_warnings(GPUS) == ["warning: process 4242 is using GPU 2, which spoils timings"]


def test_verify_tells_wrong_from_slower_from_unusable():
    statuses = {16: Status.WRONG, 24: Status.UNBUILT}
    measurer = SyntheticMeasurer(
        lambda problem: 1 if problem.m == 32 else 99, lambda problem, _: statuses.get(problem.m, Status.OK)
    )
    rows = [row(m - 7, m) for m in (8, 16, 24, 32)] + [row(33, 64, config=TorchConfig())]
    findings = list(verify_rows(cases_of([Entry(table(*rows), "here")]), measurer))
    assert [finding.verdict for finding in findings] == ["ok", "wrong", "unusable", "slower", "ok"]
    assert sum(problem.m == 32 for problem, *_ in measurer.raced) == 3
