"""int4 experts in vLLM: its own choice of kernel, its loader and Humming's converter, with our stand-in launch."""

import sys

import pytest
import torch

sys.path.append(f"{sys.prefix}/humming")  # where .ci/engines puts it

from tests.dispatch.integrations.vllm.moe_workers import kernel_of, run_experts, start

# isort: split
import vllm.utils.humming
from humming import ops
from vllm.model_executor.kernels.linear import HummingLinearKernel
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe

import dispatch
from dispatch.backends import best_guess
from dispatch.formats.int4.packing import grouping_dims
from dispatch.integrations import coverage
from dispatch.integrations.vllm import experts_int4
from dispatch.integrations.vllm.experts_kernel import load_layer
from dispatch.integrations.worker import WORKER
from dispatch.ops.moe.fallback import ExpertWeights
from tests.builders import H100, row, table
from tests.dispatch.experts import dequantized, make_experts
from tests.dispatch.integrations import first_start, moe_checkpoints
from tests.dispatch.integrations.checkpoints import assert_close
from tests.dispatch.integrations.int4_checkpoints import SCHEMES, Scheme
from tests.dispatch.integrations.moe_checkpoints import ROUTING, K, N, expert_counts, tokens, write
from tests.dispatch.integrations.swept_keys import planned_keys
from tests.dispatch.integrations.vllm import humming_on_cpu, marlin_experts_on_cpu
from tests.dispatch.integrations.vllm.workers import forward
from tests.tuner.cpu_racer import CpuTimer, moe_by_loop
from tuner.engines.weights import fill_randomly, scale_output_projections
from tuner.measure.racer import Racer
from tuner.measure.rivals import installed
from tuning_tables import Op, Problem, merge_table
from tuning_tables.families import MOE, Routing
from tuning_tables.files import user_tables_dir
from tuning_tables.rivals import HUMMING


@pytest.fixture(scope="module")
def repack_weight(tmp_path_factory):
    return humming_on_cpu.build_repack(tmp_path_factory.mktemp("humming"))


def experts_in(kernel_experts, w13, w2, expert_map=None):
    given = kernel_experts.quant_config
    zero_points = {"w13_zero_points": given.w1_zp, "w2_zero_points": given.w2_zp}
    return ExpertWeights(
        Op.MOE_INT4_BF16, w13, w2, given.w1_scale, given.w2_scale, expert_map=expert_map, **zero_points
    )


@pytest.fixture(autouse=True)
def ran(monkeypatch, repack_weight):
    """Humming's GEMMs get a plain form, which lists its calls by their class."""
    calls = []

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
        calls.append(type(self).__name__)
        self.estimate_local_valid_shape_m(topk_ids)  # as the real one does, which needs a forward context
        output.copy_(moe_by_loop(hidden_states, experts_in(self, w1, w2, expert_map), topk_weights, topk_ids))

    humming_on_cpu.install(monkeypatch, repack_weight)
    marlin_experts_on_cpu.install(monkeypatch)
    monkeypatch.setattr(vllm.utils.humming, "get_heuristics_config", lambda **_: [])
    monkeypatch.setattr(fused_humming_moe, "create_humming_locks", lambda _: None)
    for name in experts_int4.EXPERTS_CLASSES:
        monkeypatch.setattr(getattr(fused_humming_moe, name), "apply", apply)
    monkeypatch.setattr(HummingLinearKernel, "process_weights_after_loading", lambda *_: None)
    monkeypatch.setattr(WORKER, "compiled_fallbacks", set())
    monkeypatch.setitem(SCHEMES, "gptq-128", Scheme("gptq", torch.float16, 128))
    monkeypatch.setitem(SCHEMES, "zero-points-32", Scheme("compressed-tensors", torch.bfloat16, 32, zero_points=True))
    return calls


def tune(form, rival_us=20.0):
    grouping = grouping_dims(SCHEMES[form].group_size, SCHEMES[form].zero_points)
    problem = Problem(Op(SCHEMES[form].op).in_family(MOE), 8, N, K, ROUTING.dims_with(grouping))
    race = {"dims": problem.dims, "rivals_us": {HUMMING: rival_us}}
    merge_table(table(row(1, 8, N, K, problem.op, best_guess(problem, H100), **race)), user_tables_dir())
    dispatch.reload()
    return problem.weight


@pytest.mark.parametrize("form", ["int4", "zero-points-32", "awq", "gptq-128"])
def test_a_row_that_beat_humming_hits_on_its_weights_and_a_miss_runs_it(tmp_path, ran, form):
    block, key, worker = write(tmp_path, form), tune(form), start(tmp_path)
    run_experts(worker, block, tokens(8, form))
    assert (expert_counts(coverage.report()), ran) == ([(1, 0)], ["HummingIndexedExperts"])  # so that it compiles
    run_experts(worker, block, tokens(3, form))
    assert (expert_counts(coverage.report()), len(ran)) == ([(2, 0)], 1)
    run_experts(worker, block, tokens(9, form))
    assert (expert_counts(coverage.report()), len(ran)) == ([(2, 1)], 2)
    assert [(miss.weight, miss.rivals) for miss in dispatch.stats().by_miss] == [(key, (HUMMING,))]
    assert key in planned_keys(tmp_path, engine="vllm")


def test_a_row_that_lost_leaves_the_layer_to_humming(tmp_path, ran):
    block, _ = write(tmp_path, "int4"), tune("int4", rival_us=5.0)
    run_experts(start(tmp_path), block, tokens(3))
    assert (expert_counts(coverage.report()), len(ran)) == ([(0, 1)], 1)


def left_because(reason):
    return not expert_counts(coverage.report()) and reason in str(coverage.report())


def test_another_layout_of_the_same_shape_leaves_the_layer_to_humming(tmp_path, monkeypatch, repack_weight):
    monkeypatch.setattr(ops, "repack_weight", lambda **given: repack_weight(**given | {"interleave_mode": 0}))
    monkeypatch.setattr(experts_int4, "_probe", experts_int4._probe.__wrapped__)
    write(tmp_path, "int4"), tune("int4"), start(tmp_path)
    assert left_because("packs its weights in another way")


@pytest.mark.parametrize(
    ("form", "n", "reason"),
    [
        ("awq", 64, "vLLM pads its weights"),
        ("int4-zero-points", N, "one scale for each channel"),
    ],
)
def test_an_unusual_layer_stays_with_vllm_and_the_log_says_why(tmp_path, monkeypatch, caplog, form, n, reason):
    monkeypatch.setattr(moe_checkpoints, "N", n)
    write(tmp_path, form)
    start(tmp_path).compile_or_warm_up_model()
    assert left_because(reason) and reason in caplog.text
    assert not any(key.op.is_moe for key in planned_keys(tmp_path, engine="vllm"))


def test_weights_that_humming_recodes_stay_with_it(tmp_path, monkeypatch):
    words = Scheme._words
    monkeypatch.setattr(Scheme, "_words", lambda self, codes: words(self, codes.clamp(min=1)))
    write(tmp_path, "int4"), tune("int4"), start(tmp_path)
    assert left_because("signs and magnitudes")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda given: vars(given.w2_humming_config).update(is_fp_zero_point=True), "unusual is_fp_zero_point"),
        (lambda given: vars(given.w1_humming_config).update(b_dtype="uint8"), "on uint8 weights"),
        (lambda given: vars(given.w1_humming_config).update(weight_scale_group_size=0), "groups are whole channels"),
        (lambda given: vars(given).update(w2_hadamard_block_size=32), "Hadamard"),
    ],
)
def test_any_other_option_of_humming_is_a_reason(change, reason):
    theirs = load_layer(make_experts(Op.MOE_INT4_BF16, 2, N, K), torch.bfloat16, 2, "humming").kernel.fused_experts
    assert experts_int4.layout_fault(theirs, torch.device("cpu")) is None
    change(theirs.quant_config)
    assert reason in experts_int4.layout_fault(theirs, torch.device("cpu"))


def test_the_tuner_builds_the_kernel_that_the_loader_does_on_our_own_tensors(tmp_path):
    write(tmp_path, "awq")
    ours = make_experts(Op.MOE_INT4_FP16, 4, N, K, group_size=64, zero_points=True)
    served, raced = kernel_of(start(tmp_path)), load_layer(ours, torch.float16, 2, "humming")
    for part in ("fused_experts", "prepare_finalize"):
        assert type(getattr(raced.kernel, part)) is type(getattr(served, part))
    assert raced.kernel.fused_experts.humming_configs == served.fused_experts.humming_configs
    theirs = experts_in(raced.kernel.fused_experts, raced.w13, raced.w2)
    addresses = [[part.data_ptr() for weight in each.int4_weights for part in weight] for each in (theirs, ours)]
    assert addresses[0] == addresses[1]


@pytest.mark.parametrize(
    ("routing", "name"), [(ROUTING, "HummingIndexedExperts"), (Routing(2, 2, 4), "HummingGroupedExperts")]
)
def test_humming_races_only_if_it_passes_the_check(monkeypatch, ran, routing, name):
    def rivals():
        racer = Racer(0, H100, CpuTimer())
        dims = routing.dims_with((("zero_points", 1),))
        return list(racer.rivals(racer.case(Problem(Op.MOE_INT4_BF16, 3, N, K, dims))))

    monkeypatch.setattr(installed, "installed_engines", lambda: {"vllm": "", "sglang": ""})
    assert (rivals(), set(ran)) == ([HUMMING], {name})
    right = (experts_class := getattr(fused_humming_moe, name)).apply
    monkeypatch.setattr(experts_class, "apply", lambda self, w2, **given: right(self, w2=w2.flip(1), **given))
    assert rivals() == []


def test_every_call_of_an_untuned_model_hits_after_the_first_start(tmp_path, monkeypatch):
    starts, _ = first_start.install(monkeypatch, tmp_path), write(tmp_path, "awq")
    worker = start(tmp_path, max_num_batched_tokens=first_start.TOKENS, max_model_len=first_start.TOKENS)
    assert Op.MOE_INT4_FP16 in first_start.check_every_call_hits(lambda m: forward(worker, m), starts, fused=False)


@pytest.mark.parametrize("form", ["int4", "awq"])
def test_the_bench_seeds_hummings_weights_around_zero(tmp_path, form):
    write(tmp_path, form)
    worker = start(tmp_path, load_format="dummy")
    fill_randomly(model := worker.get_model())
    layer = model.get_submodule(moe_checkpoints.BLOCK).experts.routed_experts
    packed = experts_in(kernel_of(worker).fused_experts, layer.w13_weight, layer.w2_weight)
    w13, w2 = (each.float() for each in dequantized(packed)[1:3])
    assert (w13.std(), w13.mean()) == (pytest.approx(0.02, rel=0.1), pytest.approx(0, abs=2e-4))
    assert w2.std() == pytest.approx(0.02 * (16384 / N / 2) ** 0.5, rel=0.1)  # two row-parallel layers damp it
    scale_output_projections(model, 2)
    assert_close(dequantized(packed).w2, 2 * w2, 1e-3)
