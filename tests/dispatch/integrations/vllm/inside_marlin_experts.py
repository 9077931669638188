"""int4 experts in vLLM's Marlin: its own loader, converter and kernel class, with our stand-in launch."""

import pytest
import torch

from tests.dispatch.integrations.vllm.moe_workers import kernel_of, run_experts, start

# isort: split
from vllm.v1.worker import workspace

import dispatch
from dispatch.integrations import coverage, marlin_experts
from dispatch.integrations.vllm import experts as plugin
from tests.builders import H100
from tests.dispatch.integrations import engine_kernels, moe_checkpoints
from tests.dispatch.integrations.int4_checkpoints import SCHEMES
from tests.dispatch.integrations.moe_checkpoints import ROUTING, K, expert_counts, tokens, write
from tests.dispatch.integrations.rows import tune_experts
from tests.dispatch.integrations.swept_keys import planned_keys
from tests.dispatch.integrations.vllm import marlin_experts_on_cpu
from tests.dispatch.integrations.vllm.vllm_on_cpu import MARLIN
from tests.tuner.cpu_racer import CpuTimer
from tuner.measure.racer import Racer
from tuner.measure.rivals import installed
from tuning_tables import Op, Problem
from tuning_tables.families import MOE, Routing
from tuning_tables.rivals import HUMMING, VLLM_MARLIN

N = 256


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    marlin_experts_on_cpu.install(monkeypatch)
    monkeypatch.setattr(moe_checkpoints, "N", N)


def tuned(folder, form, rival=VLLM_MARLIN):
    op = Op(SCHEMES[form].op).in_family(MOE)
    return write(folder, form), tune_experts(op, N, K, ROUTING, rival, grouping=SCHEMES[form].dims)


def counts():
    """The layer's hits and misses, and Marlin's calls."""
    return *expert_counts(coverage.report())[0], engine_kernels.ran.count("marlin")


@pytest.mark.parametrize("form", ["int4", "int4-zero-points", "awq"])
def test_a_row_that_beat_marlin_hits_on_its_weights_and_a_miss_runs_it(tmp_path, form):
    (block, key), worker = tuned(tmp_path, form), start(tmp_path)
    assert type(kernel_of(worker).fused_experts).__name__ == "MarlinExperts"
    engine_kernels.ran.clear()
    for m, expected in ((8, (1, 0, 0)), (9, (1, 1, 1))):
        run_experts(worker, block, tokens(m, form))
        assert counts() == expected
    assert [(miss.weight, miss.rivals) for miss in dispatch.stats().by_miss] == [(key, (VLLM_MARLIN,))]
    assert key in planned_keys(tmp_path, engine="vllm")


def test_a_hit_reserves_the_workspace_that_a_later_miss_needs(tmp_path):
    (block, _), worker = tuned(tmp_path, "int4"), start(tmp_path)
    run_experts(worker, block, tokens(8))
    workspace.lock_workspace()
    dispatch.configure(disable=True)
    run_experts(worker, block, tokens(8))
    assert counts()[:2] == (1, 1)


def test_a_row_that_raced_only_humming_leaves_the_layer_to_marlin(tmp_path):
    block, _ = tuned(tmp_path, "int4", HUMMING)
    run_experts(start(tmp_path), block, tokens(3))
    assert counts()[:2] == (0, 1)


def test_another_layout_of_the_same_shape_leaves_the_layer_to_marlin(tmp_path, monkeypatch):
    codes = MARLIN.codes
    monkeypatch.setattr(MARLIN, "codes", lambda packed: codes(packed).roll(1, 0))
    monkeypatch.setattr(marlin_experts, "_probe", marlin_experts._probe.__wrapped__)
    tuned(tmp_path, "int4"), start(tmp_path)
    assert not expert_counts(coverage.report()) and "reads its experts in another way" in str(coverage.report())


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"input_dtype": torch.int8}, "quantised activations"), ({"w13_g_idx": torch.ones(4, K)}, "act-order")],
)
def test_another_option_of_marlin_is_a_reason(tmp_path, change, reason):
    write(tmp_path, "int4")
    vars(kernel_of(worker := start(tmp_path)).fused_experts).update(change)
    assert reason in plugin.plan_layers([worker.get_model()])[0]


@pytest.mark.parametrize("routing", [ROUTING, Routing(2, 2, 4)])
def test_marlin_races_on_our_tensors_unless_it_reads_them_otherwise(monkeypatch, routing):
    def raced():
        racer, dims = Racer(0, H100, CpuTimer()), routing.dims_with((("zero_points", 1),))
        return list(racer.rivals(racer.case(Problem(Op.MOE_INT4_BF16, 3, N, K, dims))))

    monkeypatch.setattr(installed, "installed_engines", lambda: {"vllm": ""})
    assert raced() == [VLLM_MARLIN]
    codes = MARLIN.codes
    monkeypatch.setattr(MARLIN, "codes", lambda packed: codes(packed).roll(1, 0))
    assert raced() == []
