"""The kernels that vLLM chooses for experts on an H100: racing each, and taking or leaving its layers."""

import pytest
import torch

from tests.dispatch.integrations.vllm.moe_workers import kernel_of, run_block, start

# isort: split
from vllm.v1.worker import workspace

import dispatch
from dispatch.backends import get_backend
from dispatch.integrations import coverage
from dispatch.integrations.vllm.experts_kernel import load_layer
from dispatch.ops.moe.fallback import ExpertWeights
from tests.builders import H100
from tests.dispatch.integrations import moe_checkpoints
from tests.dispatch.integrations.checkpoints import assert_close
from tests.dispatch.integrations.moe_checkpoints import BLOCK, OPS, ROUTING, K, N, expert_counts, tokens
from tests.dispatch.integrations.rows import tune_experts
from tests.dispatch.integrations.tuned_engine import tune_engine
from tests.dispatch.integrations.vllm import vllm_moe_kernels
from tests.tuner.cpu_racer import CpuTimer
from tuner.measure.racer import Racer
from tuner.measure.rivals import installed
from tuning_tables import Op, Problem
from tuning_tables.configs.engine_moe import EngineMoeConfig
from tuning_tables.families import Routing
from tuning_tables.rivals import raced_rivals, stock_rivals

SPLIT = Routing(2, 2, 4)
LAYERS = [Problem(op, 3, N, K, routing.dims) for op in EngineMoeConfig.ops for routing in (ROUTING, SPLIT)]
CLASSES = {
    "vllm/triton": "TritonExperts",
    "vllm/cutlass": "TritonOrCutlassExperts",
    "vllm/flashinfer_cutlass": "FlashInferExperts",
    "vllm/flashinfer_cutedsl": "FlashInferCuteDSLSm90Experts",
}
newest_only = pytest.mark.skipif(not vllm_moe_kernels.HAS_CUTEDSL, reason="needs the newest vLLM")


@pytest.fixture
def kernels(monkeypatch):
    return vllm_moe_kernels.install(monkeypatch)


@pytest.fixture
def racer(monkeypatch):
    monkeypatch.setattr(installed, "installed_engines", lambda: {"vllm": ""})
    return Racer(0, H100, CpuTimer())


def stock_class(problem):
    (rival,) = stock_rivals("vllm", problem.weight)
    return CLASSES[rival.name]


@newest_only
@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_the_stock_rival_is_the_oracles_choice(kernels, racer, problem):
    from vllm.config import VllmConfig, set_current_vllm_config

    case = racer.case(problem)
    with set_current_vllm_config(VllmConfig()):
        chosen = load_layer(case.first_step.layer.experts, case.x.dtype, 2, "auto")
    assert type(chosen.kernel.fused_experts).__name__ == stock_class(problem)


@newest_only
@pytest.mark.parametrize("form", OPS)
def test_the_tuner_builds_the_kernel_and_the_weights_that_the_loader_does(tmp_path, kernels, form):
    moe_checkpoints.write(tmp_path, form)
    plain, stock = (
        start(tmp_path, moe_backend=backend).get_model().get_submodule(BLOCK).experts.routed_experts
        for backend in ("triton", "auto")
    )
    problem, served = Problem(OPS[form], 5, N, K, ROUTING.dims), stock.quant_method.moe_kernel
    assert type(served.fused_experts).__name__ == stock_class(problem)
    given = plain.quant_method.moe_kernel.fused_experts.quant_config
    scales = (given.w1_scale, given.w2_scale, given.a1_scale, given.a2_scale)
    x, (rival,) = tokens(5, form), stock_rivals("vllm", problem.weight)
    layer = ExpertWeights(problem.op, plain.w13_weight, plain.w2_weight, *scales)
    raced = load_layer(layer, x.dtype, 2, rival.name.removeprefix("vllm/"))
    assert type(raced.kernel.prepare_finalize) is type(served.prepare_finalize)
    assert torch.equal(raced.w13.float(), stock.w13_weight.float())
    weights, ids = torch.rand(5, 4).topk(2)
    theirs = stock.quant_method.apply(stock, x, weights, ids.int(), None, None)
    assert torch.equal(raced(x, weights, ids.int()), theirs)


@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_each_rival_that_this_release_has_races_and_passes_the_check(kernels, racer, problem):
    lacking = set() if vllm_moe_kernels.HAS_CUTEDSL else {"vllm/flashinfer_cutedsl"}
    names = set(raced_rivals("vllm", problem.weight, problem.m)) - lacking
    assert set(racer.rivals(racer.case(problem))) == names
    assert {f"vllm/{name}" for name in kernels.ran} == names - {"vllm/triton"}


def test_without_flashinfer_and_cutlass_only_triton_races_and_nothing_warns(racer, caplog):
    assert list(racer.rivals(racer.case(Problem(Op.MOE_FP8_TENSOR_FAST, 3, N, K, ROUTING.dims)))) == ["vllm/triton"]
    assert "does not race" not in caplog.text


@pytest.mark.parametrize("tactics_fail", [False, True])
def test_flashinfer_is_autotuned_once_for_its_bucket_and_never_races_untuned(kernels, racer, tactics_fail):
    kernels.tactics_fail = tactics_fail
    found = racer.rivals(racer.case(Problem(Op.MOE_FP8_BLOCK, 3, N, K, SPLIT.dims)))
    assert (kernels.tuned, "vllm/flashinfer_cutlass" in found) == ([(4,)], not tactics_fail)


def test_a_rival_that_reads_the_weights_in_another_layout_does_not_race(kernels, racer, monkeypatch):
    monkeypatch.setattr(vllm_moe_kernels, "swapped", lambda halves: halves.float())
    assert list(racer.rivals(racer.case(Problem(Op.MOE_FP8_BLOCK, 3, N, K, SPLIT.dims)))) == ["vllm/triton"]
    assert kernels.ran


def test_a_larger_problem_does_not_move_the_workspace_that_a_graph_holds(racer, monkeypatch):
    case, outputs = racer.case(Problem(Op.MOE_BF16, 1, N, K, ROUTING.dims)), []
    larger, get = racer.case(case.problem._replace(m=4)), workspace.WorkspaceManager.get_simultaneous
    monkeypatch.setattr(
        workspace.WorkspaceManager, "get_simultaneous", lambda *given: outputs.append(get(*given)) or outputs[-1]
    )
    for each in (case, larger, case):
        each.rival_makers()["vllm/triton"]()(each.first_step)
    first, _, again = (each[0].data_ptr() for each in outputs)
    assert first == again


@pytest.mark.parametrize(
    ("form", "op", "options"),
    [
        ("row", Op.MOE_FP8_ROW_FAST, {}),
        ("compressed-tensor", Op.MOE_FP8_TENSOR_FAST, {"moe_backend": "cutlass"}),
        pytest.param("bf16", Op.MOE_FP8_ROW_FAST, {"quantization": "fp8_per_channel"}, marks=newest_only),
    ],
)
def test_a_row_that_beat_cutlass_hits_and_a_miss_runs_cutlass_after_the_lock(tmp_path, kernels, form, op, options):
    expected, x = moe_checkpoints.write(tmp_path, form), tokens(8)
    tune_experts(op, N, K, ROUTING, "vllm/cutlass")
    worker = start(tmp_path, **options)
    hit = run_block(worker, x)
    assert (expert_counts(coverage.report()), kernels.ran) == ([(1, 0)], [])
    workspace.lock_workspace()
    dispatch.configure(disable=True)
    missed = run_block(worker, x)
    assert (expert_counts(coverage.report()), kernels.ran) == ([(1, 1)], ["cutlass"])
    assert_close(hit, expected(x), 0.1)
    assert_close(hit, missed, 0.05)


def test_rows_that_raced_only_triton_and_rows_for_triton_leave_cutlass_alone(tmp_path, kernels):
    moe_checkpoints.write(tmp_path, "row")
    tune_experts(OPS["row"], N, K, ROUTING, "vllm")
    tune_engine("vllm", OPS["row"])
    run_block(start(tmp_path), tokens(3))
    report = coverage.report()
    assert (expert_counts(report), kernels.ran, "engine_config_hits" in report) == ([(0, 1)], ["cutlass"], False)
    assert any("has not raced vllm's kernel, cutlass" in each for each in report["reasons"])


def test_cutlass_keeps_calls_with_the_routers_weights_on_the_input(tmp_path, kernels, monkeypatch):
    moe_checkpoints.write(tmp_path, "row")
    tune_experts(OPS["row"], N, K, ROUTING, "vllm/cutlass")
    worker = start(tmp_path)
    worker.get_model().get_submodule(BLOCK).experts.routed_experts.apply_router_weight_on_input = True
    monkeypatch.setattr(kernel_of(worker).impl, "apply", lambda hidden_states, **_: hidden_states)
    run_block(worker, tokens(3))
    assert expert_counts(coverage.report()) == [(0, 1)]


each_flashinfer_layer = pytest.mark.parametrize(
    ("form", "backend", "kernel"),
    [
        pytest.param("bf16", "auto", "flashinfer_cutedsl", marks=newest_only),
        pytest.param("fp16", "auto", "flashinfer_cutedsl", marks=newest_only),
        ("tensor", "auto", "flashinfer_cutlass"),
        ("block", "flashinfer_cutlass", "flashinfer_cutlass"),
    ],
)


@each_flashinfer_layer
def test_a_row_that_beat_flashinfer_reads_the_weights_as_vllm_rearranged_them(
    tmp_path, kernels, monkeypatch, form, backend, kernel
):
    expected, x = moe_checkpoints.write(tmp_path, form), tokens(9, form)
    tune_experts(OPS[form], N, K, ROUTING, f"vllm/{kernel}")
    ours, built = get_backend("sm90_moe"), []
    monkeypatch.setattr(ours, "build", lambda *job: built.append(ours.build_key(*job)))
    worker = start(tmp_path, moe_backend=backend)
    at_load, hit = set(built), run_block(worker, x[:8])
    assert (expert_counts(coverage.report()), kernels.ran, built[-1] in at_load) == ([(1, 0)], [], True)
    missed = run_block(worker, x)
    assert (expert_counts(coverage.report()), kernels.ran) == ([(1, 1)], [kernel])
    assert_close(hit, expected(x[:8]), 0.1 if OPS[form].is_fp8 else 0.01)
    assert_close(hit, missed[:8], 0.05 if OPS[form].is_fp8 else 0.01)


@each_flashinfer_layer
def test_flashinfer_keeps_its_autotuning_and_a_layer_whose_row_raced_only_triton(
    tmp_path, kernels, form, backend, kernel
):
    moe_checkpoints.write(tmp_path, form)
    tune_experts(OPS[form], N, K, ROUTING, f"vllm/{kernel}")
    worker = start(tmp_path, moe_backend=backend)
    with kernels.autotune(tuning_buckets=(8,), round_up=True):
        run_block(worker, tokens(3, form))
    assert kernels.tuned == [(8,)]
    tune_experts(OPS[form], N, K, ROUTING, "vllm/triton")
    dispatch.reload()
    run_block(worker, tokens(3, form))
    assert (expert_counts(coverage.report()), kernels.ran) == ([(0, 1)], [kernel] * 2)


@pytest.mark.parametrize(("form", "backend"), [("block", "auto"), *((form, "triton") for form in OPS)])
def test_an_old_row_serves_a_layer_that_runs_triton(tmp_path, kernels, form, backend):
    expected, x = moe_checkpoints.write(tmp_path, form), tokens(3, form)
    tune_experts(OPS[form], N, K, ROUTING, "vllm")
    assert_close(run_block(start(tmp_path, moe_backend=backend), x), expected(x), 0.1)
    assert (expert_counts(coverage.report()), kernels.ran) == ([(1, 0)], [])
