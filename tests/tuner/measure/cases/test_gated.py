"""Tuning gated ops, and timing rows in a chain."""

import json

import pytest
import torch

from dispatch.backends import best_guess, get_backend
from dispatch.cuda import driver
from tests.builders import H100, sm90
from tests.dispatch import stand_in
from tests.tuner.cpu_racer import Graph
from tuner.measure import FINAL_ROUNDS, Status
from tuner.measure.racer import Racer
from tuner.workloads import from_model
from tuning_tables import Op, Problem, TorchConfig
from tuning_tables.families import GATED
from tuning_tables.keys import CHAINED
from tuning_tables.ops import ops_of
from tuning_tables.workload import with_fusion

FAULTS = {
    "a wrong element": lambda values, *_: values.view(torch.uint8)[3, 4:6].fill_(0x7E),
    "a slight error everywhere": lambda *results: results[-1].mul_(1.03),
}


@pytest.mark.parametrize("op", tuple(ops_of(GATED)))
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_gated_kernel_is_timed_only_if_it_is_right(racer, monkeypatch, op, fault):
    right = racer.gemm

    def planted(case, config):
        gemm = right(case, config)
        return lambda weight: (results := gemm(weight), fault and FAULTS[fault](*results))[0]

    monkeypatch.setattr(racer, "gemm", planted)
    config = sm90(64, 128, op, swap_operands=op.is_weight_only)
    (outcome,) = racer.race(Problem(op, 20, 512, 384), [config], 2)
    assert outcome.status is (Status.WRONG if fault else Status.OK), outcome.message


def test_a_chained_row_is_timed_behind_our_norm_with_its_weights_loaded_early(racer):
    racer.timer.capture = lambda gemm, steps, before: Graph(lambda step: (before(), gemm(step)), steps)
    racer.race(Problem(Op.GATED_BF16, 4, 512, 384, (CHAINED,)), [sm90(op="bf16")], 1)
    stand_in.launched.clear()
    racer.timer.replayed[-1].replay()
    norm, gemm = stand_in.launched[:2]
    assert (norm.norm, gemm.dependent, gemm.constant_weights) == (True, True, True)


def test_a_chained_search_also_tries_pipelines_that_fill_shared_memory():
    spaces = (
        get_backend("sm90").space(Problem(Op.FP8_ROW_FAST, 8, 4096, 4096, dims), H100) for dims in ((), (CHAINED,))
    )
    plain, chained = ({each.config for each in space} for space in spaces)
    assert plain & chained
    added = [each.layout(Op.FP8_ROW_FAST).offsets(H100.shared_bytes).end for each in chained - plain]
    assert min(added) > 0.75 * H100.shared_bytes


def test_fusion_chains_a_models_weights_and_gates_its_gate_up(cli):
    shapes = with_fusion(from_model("llama-8b-fp8", engine="vllm")).shapes
    assert {each.weight.dims for each in shapes} == {(CHAINED,)}
    assert [(each.op, each.n, each.k) for each in shapes if each.op.is_gated] == [("gated_fp8_row_fast", 28672, 4096)]
    listed = cli("shapes", "--model", "llama-8b-fp8", "--op", "gated_fp8_block", "--json")
    assert [(each["n"], each["k"]) for each in json.loads(listed.out)] == [(28672, 4096)]
    for command in (
        "sweep --fusion --op mxfp4",
        "bench --op bf16 --dims chained=1",
        "sweep --op bf16 --dims chained=2",
    ):
        refused = cli(*command.split(), "--weight", "512x512")
        assert refused.status == 2
        assert "fusion" in refused.err or "chained" in refused.err


@pytest.mark.gpu
@pytest.mark.parametrize(
    "op", [Op.FP8_ROW_FAST, Op.GATED_BF16, Op.GATED_FP8_ROW_FAST, Op.GATED_FP8_BLOCK, Op.GATED_INT4_BF16]
)
def test_chained_races_on_a_gpu(op):
    if (limits := driver.gpu(0).limits).arch != 90:
        pytest.skip("needs a Hopper GPU")
    racer = Racer(0)
    try:
        for problem in (Problem(op, m, 8192, 4096, (CHAINED,)) for m in (8, 1100)):
            outcomes = racer.race(problem, [best_guess(problem, limits), TorchConfig()], FINAL_ROUNDS)
            assert [each.status for each in outcomes] == [Status.OK] * 2, outcomes[0].message
    finally:
        torch.cuda.set_stream(torch.cuda.default_stream())
