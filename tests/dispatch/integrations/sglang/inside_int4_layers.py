"""int4 layers in SGLang's Python: its own loader and Marlin's schemes, with our stand-in launch."""

import pytest
import torch

from tests.dispatch.integrations.sglang.models import become_ready, call, check_layers
from tests.dispatch.integrations.sglang.sglang_on_cpu import MARLIN, start

# isort: split
import dispatch
from dispatch.backends import Call
from dispatch.integrations import coverage, marlin
from dispatch.integrations.sglang import dense_layers
from tests.builders import H100
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, engine_kernels, first_start
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS, HIDDEN, assert_close
from tests.dispatch.integrations.int4_checkpoints import IN_MARLIN, SCHEMES
from tests.dispatch.integrations.marlin_kernels import each_grouping
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.sglang.inside_fusion import exact_mlp, ran
from tests.dispatch.integrations.swept_keys import planned_keys, watch_lookups
from tests.tuner.cpu_racer import CpuTimer, compare_in_torch
from tuner.engines.weights import fill_randomly
from tuner.measure.racer import Racer
from tuning_tables import Op, Problem
from tuning_tables.keys import with_dim
from tuning_tables.ops import gated_op

RIVAL, INT4_LAYERS = "sglang/marlin", DENSE_LAYERS - 1


def tuned(folder, form, **race):
    expected, (head, *layers) = checkpoints.write(folder, form), checkpoints.weights_of(form)
    tune([head], "sglang")
    tune(layers, RIVAL, dims=SCHEMES[form].dims, **race)
    return expected


def gemms():
    return [each for each in stand_in.launched if isinstance(each, Call)]


def left(reason):
    return sum(count for why, count in coverage.report()["reasons"].items() if reason in why)


@each_grouping
def test_our_layout_is_that_of_sglangs_packers(group_size):
    MARLIN.check_our_bytes(group_size)


@pytest.mark.parametrize("form", IN_MARLIN)
def test_every_layer_hits_on_marlins_tensors_and_a_miss_runs_marlin(tmp_path, form):
    expected, model = tuned(tmp_path, form), start(tmp_path)
    check_layers(model, expected)
    assert (len(gemms()), dispatch.stats().misses, engine_kernels.ran) == (DENSE_LAYERS, 0, [])
    for _ in range(2):
        check_layers(model, expected, m=70)
    assert (len(gemms()), engine_kernels.ran) == (DENSE_LAYERS, ["marlin"] * 2 * INT4_LAYERS)
    assert len({*map(id, MARLIN.workspaces[-2 * INT4_LAYERS :])}) == INT4_LAYERS  # each layer's own
    assert {miss.rivals for miss in dispatch.stats().by_miss} == {("sglang/torch",), (RIVAL,)}


def test_a_row_that_lost_to_marlin_does_not_displace_it(tmp_path):
    expected = tuned(tmp_path, "int4-marlin", lost=True)
    check_layers(start(tmp_path), expected)
    assert (engine_kernels.ran, left("slower")) == (["marlin"] * INT4_LAYERS, INT4_LAYERS)


@pytest.mark.parametrize(
    ("form", "reason"), [("int8", "8 bits"), ("act-order", "act-order"), ("int4", "Hopper"), ("awq", "orders")]
)
def test_other_layers_stay_with_sglang_and_the_log_says_why(tmp_path, monkeypatch, caplog, form, reason):
    if reason == "Hopper":
        monkeypatch.setattr(dense_layers, "capability", lambda: (8, 9))
    if reason == "orders":
        codes = MARLIN.codes
        monkeypatch.setattr(MARLIN, "codes", lambda packed: codes(packed).roll(1, 0))
        monkeypatch.setattr(marlin, "_probe", marlin._probe.__wrapped__)
    checkpoints.write(tmp_path, form)
    model = start(tmp_path)
    call(model, "lm_head", torch.ones(1, HIDDEN, dtype=SCHEMES[form].dtype))
    become_ready()
    assert left(reason) == INT4_LAYERS
    assert reason in caplog.text


@pytest.mark.parametrize("form", ["int4-marlin", "awq-marlin"])
def test_fusion_chains_each_gemm_and_gates_the_gate_up_with_the_rows_that_a_sweep_plans(tmp_path, monkeypatch, form):
    dispatch.configure(fusion=True)
    expected, model = tuned(tmp_path, form), start(tmp_path)
    mlp, x = model.model.layers[0].mlp, torch.randn(70, HIDDEN).to(SCHEMES[form].dtype)
    op, n, k = checkpoints.weights_of(form)[3]
    tune([(gated_op(Op(op)), n, k)], RIVAL, dims=with_dim(SCHEMES[form].dims, "chained", 1))
    asked = watch_lookups(monkeypatch)
    missed, fused = ran(mlp, x)
    assert (fused, engine_kernels.ran, gemms()) == ({"silu": 1}, ["marlin"] * 2, [])
    hit, fused = ran(mlp, x[:7])
    assert (fused, [each.constant_weights for each in gemms()]) == ({"product+silu": 1}, [True, True])
    assert_close(missed, exact_mlp(expected, x), 0.02)
    assert_close(hit, missed[:7], 0.02)
    check_layers(model, expected, 70)
    assert asked == planned_keys(tmp_path, engine="sglang")


def test_every_call_of_an_untuned_model_hits_after_the_first_start(tmp_path, monkeypatch):
    starts, expected = first_start.install(monkeypatch, tmp_path), checkpoints.write(tmp_path, "awq")
    dispatch.configure(fusion=True)
    model = start(tmp_path, chunked_prefill_size=first_start.TOKENS)

    def run(m):
        check_layers(model, expected, m)
        call(model, "model.layers.0.mlp", torch.randn(m, HIDDEN).half())

    ops = first_start.check_every_call_hits(run, starts, fused=True)
    assert ops == {"fp16", "int4_marlin_fp16", "gated_int4_marlin_fp16"}


@pytest.mark.parametrize("form", ["int4", "awq", "gptq"])
def test_the_benchs_seeded_weights_repeat_and_lie_around_zero(tmp_path, form):
    checkpoints.write(tmp_path, form)
    eye, found = torch.eye(HIDDEN, dtype=SCHEMES[form].dtype), []
    for _ in range(2):
        fill_randomly(model := start(tmp_path, load_format="dummy"))
        found.append(call(model, "model.layers.0.mlp.gate_up_proj", eye).float())
    assert sum(each["layers"] for each in coverage.report()["weights"] if "marlin" in each["ops"][0]) == INT4_LAYERS
    assert torch.equal(*found)
    assert (found[0].std(), found[0].mean()) == (pytest.approx(0.02, rel=0.1), pytest.approx(0, abs=2e-4))


@pytest.mark.parametrize("op", [Op.INT4_MARLIN_FP16, Op.GATED_INT4_MARLIN_BF16])
def test_marlin_races_on_our_tensors_unless_it_reads_them_otherwise(monkeypatch, op):
    def raced(k=256, **dims):
        racer = Racer(0, H100, CpuTimer())
        return list(racer.rivals(racer.case(Problem(op, 20, 256, k, tuple(dims.items())))))

    compare_in_torch(monkeypatch)
    assert raced() == raced(zero_points=1) == raced(group_size=32, zero_points=1) == [RIVAL]
    engine_kernels.ran.clear()
    assert raced(k=192) == engine_kernels.ran == []
    codes = MARLIN.codes
    monkeypatch.setattr(MARLIN, "codes", lambda packed: codes(packed).roll(1, 0))
    assert (raced(), set(engine_kernels.ran)) == ([], {"marlin"})
