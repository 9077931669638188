"""int4 experts in SGLang's Python: its own loader, schemes and `fused_marlin_moe`, with our stand-in launch."""

import pytest
import torch

from tests.dispatch.integrations.sglang.marlin_experts_on_cpu import MODULE
from tests.dispatch.integrations.sglang.sglang_on_cpu import MARLIN, start

# isort: split
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_loader import loader
from sglang.srt.models import qwen3_moe

import dispatch
from dispatch.integrations import coverage, marlin_experts
from dispatch.integrations.sglang import experts as plugin
from dispatch.integrations.sglang.experts_marlin_kernel import original_marlin_moe
from dispatch.integrations.worker import WORKER
from dispatch.ops.moe.fallback import ExpertWeights
from tests.builders import H100
from tests.dispatch.experts import Routed, dequantized, exact_moe, make_tokens
from tests.dispatch.integrations import engine_kernels, first_start, moe_checkpoints
from tests.dispatch.integrations.checkpoints import assert_close
from tests.dispatch.integrations.int4_checkpoints import SCHEMES, Scheme
from tests.dispatch.integrations.moe_checkpoints import BLOCK, ROUTING, K, expert_counts, tokens, write
from tests.dispatch.integrations.rows import tune_experts
from tests.dispatch.integrations.swept_keys import planned_keys
from tests.tuner.cpu_racer import CpuTimer
from tuner.engines.weights import fill_randomly, scale_output_projections
from tuner.measure.racer import Racer
from tuning_tables import Op, Problem
from tuning_tables.families import MOE, Routing
from tuning_tables.rivals import SGLANG_MARLIN

N, MXFP4 = 256, Op.MOE_MXFP4_MARLIN
qwen3_moe.get_rope = qwen3_moe.LayerCommunicator = lambda *_, **__: None  # attention does not run here


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    model = qwen3_moe.Qwen3MoeForCausalLM
    monkeypatch.setattr(loader, "get_model_architecture", lambda _: (model, model.__name__))
    monkeypatch.setattr(MODULE, "fused_marlin_moe", original_marlin_moe)
    monkeypatch.setattr(moe_checkpoints, "N", N)
    monkeypatch.setattr(WORKER, "compiled_fallbacks", set())
    monkeypatch.setitem(SCHEMES, "gptq-128", Scheme("gptq", torch.float16, 128))
    WORKER.expert_layers.clear()


def tune(form, routing=ROUTING, **race):
    op = Op(SCHEMES[form].op.replace("marlin_", "")).in_family(MOE)
    return tune_experts(op, N, K, routing, SGLANG_MARLIN, grouping=SCHEMES[form].dims, **race)


def layer_of(model):
    return model.get_submodule(BLOCK).experts


def routing_of(x):
    return [each[: len(x)].clone() for each in make_tokens(70, K, 4, 2)[1:]]


def run_layer(layer, x, routing=None):
    weights, ids = routing or routing_of(x)
    return layer(x, StandardTopKOutput(weights, ids, weights))


def counts():
    """The layer's hits and misses, and Marlin's calls."""
    return *expert_counts(coverage.report())[0], len(engine_kernels.ran)


@pytest.mark.parametrize("form", ["int4", "awq", "gptq-128", "groups-of-32"])
def test_a_row_that_beat_marlin_hits_on_its_weights_and_a_miss_runs_it(tmp_path, form):
    block, key, layer = write(tmp_path, form), tune(form), layer_of(start(tmp_path))
    for m, expected in ((8, (1, 0, 1)), (1, (2, 0, 1)), (9, (2, 1, 2))):  # the first call makes Marlin compile
        x = tokens(m, form)
        assert_close(run_layer(layer, x), block.routed(x, routing_of(x)), 0.01)
        assert counts() == expected
    assert [(miss.weight, miss.rivals) for miss in dispatch.stats().by_miss] == [(key, (SGLANG_MARLIN,))]
    assert key in planned_keys(tmp_path, engine="sglang")


def test_a_row_that_lost_leaves_the_layer_to_marlin(tmp_path):
    write(tmp_path, "int4"), tune("int4", lost=True)
    run_layer(layer_of(start(tmp_path)), tokens(3))
    assert counts() == (0, 1, 1)


@pytest.mark.parametrize(("changes", "hits"), [({"routed_scaling_factor": 2.5}, 1), ({"swiglu_limit": 0.5}, 0)])
def test_a_layers_options_give_sglangs_result(tmp_path, monkeypatch, changes, hits):
    write(tmp_path, "int4"), tune("int4")
    vars((layer := layer_of(start(tmp_path))).moe_runner_config).update(changes)
    served = run_layer(layer, tokens(5))
    assert counts()[:2] == (hits, 1 - hits)
    monkeypatch.setattr(MODULE, "fused_marlin_moe", original_marlin_moe)
    assert_close(served, run_layer(layer, tokens(5)), 0.01)


@pytest.mark.parametrize(
    ("form", "n", "reason"),
    [
        ("act-order", N, "act-order"),
        ("int4", 128, "one scale for each channel"),
        ("awq", 192, "N to be a multiple of 128"),
        ("awq", N, "reads its experts in another way"),
    ],
)
def test_another_layer_stays_with_marlin_and_the_report_says_why(tmp_path, monkeypatch, form, n, reason):
    monkeypatch.setattr(moe_checkpoints, "N", n)
    if "another way" in reason:  # as if Marlin had Humming's zero points
        zero_points = MARLIN.utils.marlin_zero_points
        monkeypatch.setattr(MARLIN.utils, "marlin_zero_points", lambda z, *sizes: zero_points(z.roll(8, 1), *sizes))
        monkeypatch.setattr(marlin_experts, "_probe", marlin_experts._probe.__wrapped__)
    write(tmp_path, form)
    (plan,) = plugin.plan_layers(start(tmp_path))
    assert reason in plan and MODULE.fused_marlin_moe is original_marlin_moe
    assert any(key.op.is_moe for key in planned_keys(tmp_path, engine="sglang")) == ("another way" in reason)


def test_a_rank_of_expert_parallelism_uses_the_rows_for_its_share(tmp_path):
    block, _, model = write(tmp_path, "awq"), tune("awq", Routing(4, 2, 8)), start(tmp_path)
    layer_of(model).moe_runner_config.num_experts = 8
    WORKER.coverage.clear(), WORKER.expert_layers.clear()
    coverage.take_over("sglang", {}, plugin.plan_layers(model))
    routing = routing_of(x := tokens(5, "awq"))
    routing[1][::2, 0] = -1
    assert_close(run_layer(layer_of(model), x, routing), block.routed(x, routing), 0.01)
    assert [(each["global_experts"], each["hits"]) for each in coverage.report()["weights"]] == [(8, 1)]


def test_a_compiled_layer_chooses_at_each_call(tmp_path):
    block, _ = write(tmp_path, "int4"), tune("int4")
    torch._dynamo.reset()
    compiled = torch.compile(layer_of(start(tmp_path)), dynamic=True, backend="aot_eager")
    for m, stance in ((9, "default"), (5, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_close(run_layer(compiled, x := tokens(m)), block.routed(x, routing_of(x)), 0.01)
    assert counts() == (1, 1, 1)


def test_every_call_of_an_untuned_layer_hits_after_the_first_start(tmp_path, monkeypatch):
    first_start.install(monkeypatch, tmp_path), write(tmp_path, "awq")
    layer = layer_of(start(tmp_path, chunked_prefill_size=first_start.TOKENS))
    for m in (1, 2, first_start.TOKENS):
        run_layer(layer, tokens(m, "awq"))
    assert counts()[:2] == (3, 0)


@pytest.mark.parametrize("routing", [ROUTING, Routing(2, 2, 4)])
@pytest.mark.parametrize(("op", "grouping"), [(Op.MOE_INT4_FP16, (("zero_points", 1),)), (MXFP4, ())])
def test_marlin_races_on_our_tensors_unless_it_reads_them_otherwise(monkeypatch, op, grouping, routing):
    def raced():
        racer = Racer(0, H100, CpuTimer())
        return list(racer.rivals(racer.case(Problem(op, 3, N, K, routing.dims_with(grouping)))))

    assert raced() == [SGLANG_MARLIN]
    codes = MARLIN.codes
    monkeypatch.setattr(MARLIN, "codes", lambda packed: codes(packed).roll(1, 0))
    assert raced() == []


@pytest.mark.parametrize("form", ["int4", "awq"])
def test_the_bench_seeds_int4_experts_around_zero(tmp_path, form):
    write(tmp_path, form)
    fill_randomly(model := start(tmp_path, load_format="dummy"))
    own = dict(layer_of(model).named_parameters())
    ends = ("qweight", "scales") if form == "awq" else ("weight_packed", "weight_scale")
    packed = ExpertWeights(Op.MOE_INT4_BF16, *(own[f"{gemm}_{end}"] for end in ends for gemm in ("w13", "w2")))
    w13, w2 = (each.float() for each in dequantized(packed)[1:3])
    assert (w13.std(), w13.mean()) == (pytest.approx(0.02, rel=0.1), pytest.approx(0, abs=2e-4))
    assert w2.std() == pytest.approx(0.02 * (16384 / N) ** 0.5, rel=0.1)
    before = run_layer(layer_of(model), x := tokens(5, form))
    assert_close(before, exact_moe(packed, Routed(x, *routing_of(x))), 0.01)  # so its zero points are all 8
    scale_output_projections(model, 2)
    assert_close(run_layer(layer_of(model), x), 2 * before, 0.01)
