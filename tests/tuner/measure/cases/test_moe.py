"""Races of expert layers, with launches that the CPU computes from the addresses that a kernel would get."""

from types import SimpleNamespace

import pytest
import torch

from dispatch.backends import Call, best_guess
from dispatch.cuda import driver
from tests.builders import H100
from tests.dispatch.experts import Routed, exact_moe
from tests.tuner.cpu_racer import CpuTimer, launch_for, moe_by_loop, right_grouped, right_moe
from tuner.measure import FINAL_ROUNDS, Status, racer
from tuner.measure.cases.moe import draws_walked
from tuner.measure.cases.moe.case import layers_walked
from tuner.measure.cases.moe.routings import SKEWS, Router
from tuner.measure.racer import Racer
from tuner.measure.scoring import WalkTimes, score
from tuning_tables import Op, Problem, TorchConfig
from tuning_tables.configs.triton import TritonConfig
from tuning_tables.families import GROUPED, MOE, Routing
from tuning_tables.ops import ops_of

TORCH = TorchConfig()
FIRST, SECOND = (TritonConfig.model_construct(num_stages=stages) for stages in (2, 3))


def layer(op, m, routing=Routing(8, 2, 8)):  # noqa: B008
    return Problem(op, m, 128, 256, routing.dims if op.is_moe else routing.dims[:1])


def verdict(problem, compute=None):
    bench = Racer(0, H100, CpuTimer())
    case = bench.case(problem)
    return bench.check(case, case.kernel_gemm(launch_for(Call.contiguous(problem), compute), 0))


@pytest.mark.parametrize("routing", [Routing(8, 2, 8), Routing(4, 4, 16)])
@pytest.mark.parametrize("op", tuple(ops_of(MOE)))
def test_the_reference_agrees_with_a_loop_over_tokens(op, routing):
    case = Racer(0, H100, CpuTimer()).case(layer(op, 5, routing))
    draw = case.walks["skewed"][1]
    exact, _ = draw.layer.results(case.x, [case.first_step.routed, draw.routed])
    torch.testing.assert_close(exact[5:], exact_moe(draw.layer.experts, Routed(case.x, *draw.routed)))
    assert 0 < case.torch_error < (0.07 if op.is_fp8 else 0.006)


@pytest.mark.parametrize(("m", "routing"), [(1, Routing(8, 2, 8)), (1, Routing(2, 1, 16)), (600, Routing(4, 4, 16))])
@pytest.mark.parametrize("op", tuple(ops_of(MOE, GROUPED)))
def test_a_right_launch_passes(op, m, routing):
    assert verdict(layer(op, m, routing)).fault is None


def skips_an_expert(guarded, x, experts, weights, ids):
    right_moe(guarded, x, experts, weights * (ids != 3), ids)


def skips_one_expert_of_one_token(guarded, x, experts, weights, ids):
    weights = weights.clone()
    weights[-1, weights[-1].argmin()] = 0
    right_moe(guarded, x, experts, weights, ids)


def leaves_a_tile_unwritten(guarded, *operands):
    out = moe_by_loop(*operands)
    guarded[:-1, 64:], guarded[8:-1] = out[:, 64:], out[8:]


def takes_a_neighbours_scale(guarded, x, experts, weights, ids):
    right_moe(guarded, x, experts._replace(w2_scale=experts.w2_scale.roll(1, 0)), weights, ids)


def swaps_one_tokens_routing_weights(guarded, x, experts, weights, ids):
    right_moe(guarded, x, experts, torch.cat([weights[:1].flip(1), weights[1:]]), ids)


def writes_past_the_end(guarded, *operands):
    right_moe(guarded, *operands)
    guarded[-1, :8] = 0


def is_a_little_off_everywhere(guarded, x, experts, weights, ids):
    right_moe(guarded, x, experts, weights * (1.05 if experts.op.is_fp8 else 1.006), ids)


def is_a_little_off_in_one_token(guarded, x, experts, weights, ids):
    right_moe(guarded, x, experts, weights, ids)
    guarded[7] += guarded[7].sign() * guarded[7].std() * (0.2 if experts.op.is_fp8 else 0.016)


def flips_a_bit(guarded, *operands):
    right_moe(guarded, *operands)
    guarded.view(torch.int16)[3, 5:6].bitwise_xor_(1 << 14)


FAULTS = {
    skips_an_expert: "are wrong",
    skips_one_expert_of_one_token: "are wrong",
    leaves_a_tile_unwritten: "4096 of 131072 elements",
    takes_a_neighbours_scale: "",
    swaps_one_tokens_routing_weights: "",
    writes_past_the_end: "past the end",
    is_a_little_off_everywhere: "its error is",
    is_a_little_off_in_one_token: "tokens are wrong",
    flips_a_bit: "elements are wrong",
}


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        (op, fault)
        for op in (Op.MOE_BF16, Op.MOE_FP8_BLOCK, Op.MOE_FP8_TENSOR_FAST)
        for fault in FAULTS
        if op.is_fp8 or fault is not takes_a_neighbours_scale
    ],
)
def test_a_wrong_launch_is_rejected(op, fault):
    found = verdict(layer(op, 64), fault).fault
    assert found is not None
    assert FAULTS[fault] in found


def test_a_launch_that_keeps_its_first_routing_is_rejected():
    kept = []

    def stale(guarded, x, weights, ends):
        kept.append(ends)
        right_grouped(guarded, x, weights, kept[0])

    assert "wrong" in verdict(layer(Op.GROUPED_BF16, 40), stale).fault


def test_a_launch_that_fails_only_where_an_expert_is_crowded_is_rejected():
    def drops_rows(guarded, x, experts, weights, ids):
        right_moe(guarded, x, experts, weights * (ids.flatten().bincount()[ids] <= 200), ids)

    assert verdict(layer(Op.MOE_BF16, 600), drops_rows).fault.startswith("with skewed routing")


def test_a_token_with_no_expert_on_this_rank_must_be_zero():
    def dirty(guarded, *operands):
        right_moe(guarded, *operands)
        guarded[guarded == 0] = 1e-6

    assert "elements are wrong" in verdict(layer(Op.MOE_BF16, 16, Routing(2, 1, 16)), dirty).fault


def loads(routing, skew, m=8192):
    _, ids = Router(routing, SKEWS[skew], torch.Generator().manual_seed(0)).draw(m)
    assert (ids.sort(1).values.diff() > 0).all()
    return ids.flatten().bincount(minlength=routing.global_experts) / (m * routing.top_k / routing.global_experts)


def test_the_skew_is_what_the_manual_says():
    assert loads(Routing(128, 8, 128), "uniform").max() < 1.2
    assert loads(Routing(128, 8, 128), "skewed").max() == pytest.approx(7, abs=0.5)
    assert loads(Routing(8, 2, 8), "skewed").max() == pytest.approx(2, abs=0.2)
    assert loads(Routing(32, 8, 256), "skewed").argmax() >= 256 - 32


@pytest.mark.parametrize("skew", SKEWS.values())
def test_no_expert_is_used_again_until_all_have_been(skew):
    router = Router(Routing(128, 8, 128), skew, torch.Generator().manual_seed(0))
    assert torch.cat([router.draw(1)[1] for _ in range(16)]).unique().numel() == 128


def test_a_walk_reads_five_times_l2_and_copies_only_a_small_layer():
    whole, part = (Problem(Op.MOE_FP8_BLOCK, 1, 768, 2048, Routing(count, 8, 128).dims) for count in (128, 8))
    assert (layers_walked(whole, H100.l2_bytes), layers_walked(part, H100.l2_bytes)) == (1, 8)
    assert draws_walked(whole, H100.l2_bytes) * whole.traffic_bytes > 5.2 * H100.l2_bytes
    assert [draws_walked(whole._replace(m=m), H100.l2_bytes) for m in (1, 64, 256, 4096)] == [8, 8, 4, 2]


def walks(ours, torch_us, vllm_us):
    times = zip(ours, torch_us, vllm_us, strict=True)
    return [WalkTimes([plain] * 3, {FIRST: [own] * 3}, {"vllm": [vllm] * 3}, 0.0) for own, plain, vllm in times]


def test_a_rival_is_stored_as_it_stood_on_the_routing_that_suits_us_least():
    outcome = score(FIRST, walks((100, 60), (1000, 1000), (150, 57)), 0.0, 3)
    assert (outcome.time_us, outcome.baseline_us) == pytest.approx((80, 1000))
    assert outcome.rivals_us == pytest.approx({"vllm": 76})


def test_a_config_that_loses_to_the_fallback_on_one_routing_has_lost():
    assert score(FIRST, walks((100, 60), (300, 54), (1, 1)), 0.0, 3).speedup == pytest.approx(0.9)


def test_the_fallback_is_timed_once_and_a_drift_between_races_cancels(monkeypatch):
    problem, gemms, clock = layer(Op.MOE_BF16, 4), {}, [1.0]
    wrong = FIRST.model_copy(update={"num_stages": 4})
    computes = {FIRST: right_moe, SECOND: right_moe, wrong: skips_an_expert}
    backend = SimpleNamespace(prepare=lambda config, call, *_: launch_for(call, computes[config]))
    monkeypatch.setattr(racer, "get_backend", lambda _: backend)
    timer = CpuTimer(lambda graph: clock[0] * {FIRST: 100, SECOND: 80, None: 4000}[gemms.get(graph.gemm)])
    bench = Racer(0, H100, timer)
    make = bench.gemm

    def noted(case, config):
        gemms[gemm := make(case, config)] = config
        return gemm

    monkeypatch.setattr(bench, "gemm", noted)
    (alone,) = bench.race(problem, [TORCH], FINAL_ROUNDS)
    rejected, first = bench.race(problem, [wrong, FIRST], 4)
    clock[0] = 1.1
    second, plain = bench.race(problem, [SECOND, TORCH], FINAL_ROUNDS)
    assert (rejected.status, rejected.time_us) == (Status.WRONG, None)
    assert (alone.time_us, first.time_us, second.time_us) == pytest.approx((4000, 100, 88))
    assert (first.speedup, second.speedup, plain.speedup) == pytest.approx((40, 50, 1))
    assert sum(graph.gemm not in gemms for graph in timer.replayed) == 6


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize("op", tuple(ops_of(MOE, GROUPED)))
def test_a_kernel_races_on_the_gpu_and_a_wrong_one_does_not(monkeypatch, op, m):
    problem = layer(op, m, Routing(16, 4, 32))._replace(n=512, k=1024)
    if not (config := best_guess(problem, driver.gpu(0).limits)):
        pytest.skip("this GPU has no kernel for experts")
    try:
        (outcome,) = Racer(0).race(problem, [config], FINAL_ROUNDS)
        assert (outcome.status, outcome.message) == (Status.OK, "")
        right, bench = Racer.gemm, Racer(0)

        def planted(case, config):
            gemm = right(bench, case, config)
            return lambda draw: (gemm(draw), case.d[-1, :64].mul_(2))

        monkeypatch.setattr(bench, "gemm", planted)
        assert bench.race(problem, [config], FINAL_ROUNDS)[0].status is Status.WRONG
    finally:
        torch.cuda.set_stream(torch.cuda.default_stream())
