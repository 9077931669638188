"""Tests that run in vLLM's Python: which accumulation displaces its CUTLASS FP8 kernel, on Ada and on Hopper."""

import pytest

from tests.dispatch.integrations.vllm import vllm_on_cpu  # before vLLM chooses a platform

# isort: split
from vllm.config import set_current_vllm_config

from tests.builders import H100, L40S
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, engine_kernels
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.vllm.workers import COMPILED, check_layers, forward, start
from tests.tuner.cpu_racer import raced_on_cpu
from tuning_tables import Op

ADA, HOPPER = (8, 9), (9, 0)
FP8_LAYERS = DENSE_LAYERS - 1


def start_on(capability, monkeypatch, folder, **options):
    reported = vllm_on_cpu.DeviceCapability(*capability)
    monkeypatch.setattr(vllm_on_cpu.StandInPlatform, "get_device_capability", lambda *_, **__: reported)
    return start(folder, **options)


def tune_both_accumulations(form):
    for op in (f"fp8_{form}", f"fp8_{form}_fast"):
        tune(checkpoints.weights_of(form, fp8_op=op), "vllm/cutlass")


def fp8_launches():
    return [call.op for call in stand_in.launched if call.op.is_fp8]


@pytest.mark.parametrize("form", ["row", "tensor"])
@pytest.mark.parametrize(("capability", "ending"), [(ADA, ""), (HOPPER, "_fast")], ids=["ada", "hopper"])
def test_the_precise_op_is_launched_on_ada_and_the_fast_one_on_hopper(tmp_path, monkeypatch, capability, ending, form):
    expected = checkpoints.write(tmp_path, form)
    tune_both_accumulations(form)
    check_layers(start_on(capability, monkeypatch, tmp_path), expected, m=48)
    assert (fp8_launches(), engine_kernels.gemms()) == ([f"fp8_{form}{ending}"] * FP8_LAYERS, [])


def test_a_compiled_model_launches_the_precise_op_on_ada(tmp_path, monkeypatch):
    checkpoints.write(tmp_path, "row")
    tune_both_accumulations("row")
    worker = start_on(ADA, monkeypatch, tmp_path, compilation_config=COMPILED)
    with set_current_vllm_config(worker.vllm_config):
        forward(worker, 48)
    assert fp8_launches() == [Op.FP8_ROW] * FP8_LAYERS


def test_on_ada_neither_a_fast_row_nor_one_that_raced_only_torch_displaces_cutlass(tmp_path, monkeypatch):
    expected = checkpoints.write(tmp_path, "tensor")
    tune(checkpoints.weights_of("tensor"), "vllm/cutlass")
    tune(checkpoints.weights_of("tensor", fp8_op="fp8_tensor"), "vllm/torch")
    check_layers(start_on(ADA, monkeypatch, tmp_path), expected, m=48)
    assert (fp8_launches(), engine_kernels.gemms()) == ([], ["cutlass"] * FP8_LAYERS)


@pytest.mark.parametrize("op", [Op.FP8_ROW, Op.FP8_TENSOR])
def test_a_sweep_of_a_precise_op_races_cutlass_only_on_ada(monkeypatch, op):
    assert [raced_on_cpu(monkeypatch, op, limits) for limits in (L40S, H100)] == [["vllm/cutlass"], []]
