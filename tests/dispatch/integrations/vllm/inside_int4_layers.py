"""int4 layers in vLLM's Python: its own loader, Machete's class and its compiler, with our stand-in launch."""

import multiprocessing
from functools import partial
from itertools import product

import pytest
import torch

from tests.dispatch.integrations.vllm import vllm_on_cpu
from tests.dispatch.integrations.vllm.workers import check_layers, forward, start

# isort: split
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader, reload

import dispatch
from dispatch.integrations import coverage, marlin
from dispatch.integrations.vllm import dense_layers, graph_sizes, machete
from tests.builders import H100, row, table
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, engine_kernels, first_start
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS, HIDDEN, LAYERS, assert_close
from tests.dispatch.integrations.int4_checkpoints import GROUPS_OF_32, SCHEMES, SERVED
from tests.dispatch.integrations.marlin_kernels import each_grouping
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.swept_keys import planned_keys, watch_lookups
from tests.dispatch.integrations.vllm.inside_compiled_fusion import FUSED_16_BIT, compiled, gemms
from tests.dispatch.integrations.vllm.inside_eager_fusion import logits, models_on_the_cpu, ran  # noqa: F401
from tests.tuner.cpu_racer import CpuTimer, compare_in_torch
from tuner.engines.model_setup import setup_of
from tuner.engines.weights import fill_randomly, scale_output_projections
from tuner.measure.racer import Racer
from tuning_tables import Op, Problem, TorchConfig, merge_table
from tuning_tables.files import user_tables_dir
from tuning_tables.keys import with_dim
from tuning_tables.ops import gated_op
from tuning_tables.rivals import MACHETE

INT4_LAYERS = DENSE_LAYERS - 1
ALL_MACHETE = ["machete"] * INT4_LAYERS


def kernel_of(form):
    return "marlin" if SCHEMES[form].marlin else "machete"


def all_stock(form):
    return [kernel_of(form)] * INT4_LAYERS


def tuned(folder, form, rival=None, shards=1, **race):
    expected, (head, *layers) = checkpoints.write(folder, form), checkpoints.weights_of(form, shards)
    tune([head], "vllm")
    tune(layers, rival or f"vllm/{kernel_of(form)}", dims=SCHEMES[form].dims, **race)
    return expected


def tune_gate(form, rival=None):
    op, n, k = checkpoints.weights_of(form)[3]
    tune(
        [(gated_op(Op(op)), n, k)], rival or f"vllm/{kernel_of(form)}", dims=with_dim(SCHEMES[form].dims, "chained", 1)
    )


@pytest.mark.parametrize("form", [*SERVED, *GROUPS_OF_32])
def test_every_layer_hits_on_vllms_tensors_and_a_miss_runs_vllms_kernel(tmp_path, form, caplog):
    expected, worker = tuned(tmp_path, form), start(tmp_path)
    check_layers(worker, expected)
    assert (len(gemms()), dispatch.stats().misses, engine_kernels.ran) == (DENSE_LAYERS, 0, [])
    check_layers(worker, expected, m=70)
    assert (len(gemms()), engine_kernels.ran) == (DENSE_LAYERS, all_stock(form))
    report = worker.gemm_dispatch_report()
    assert [report[key] for key in ("layers", "layers_hit", "hits", "misses")] == [DENSE_LAYERS] * 4
    assert all("covers this M" in each["reasons"][0] for each in report["weights"])
    assert {miss.rivals for miss in dispatch.stats().by_miss} == {("vllm/torch",), (f"vllm/{kernel_of(form)}",)}


@pytest.mark.parametrize(
    ("rival", "lost", "reason"), [("vllm", False, "has not raced vllm's kernel, machete"), (MACHETE, True, "slower")]
)
def test_only_a_row_that_beat_machete_displaces_it(tmp_path, rival, lost, reason):
    expected = tuned(tmp_path, "int4", rival, lost=lost)
    check_layers(start(tmp_path), expected)
    assert engine_kernels.ran == ALL_MACHETE
    assert sum(count for why, count in coverage.report()["reasons"].items() if reason in why) == INT4_LAYERS


@pytest.mark.parametrize("form", ["int4", "groups-of-32"])
def test_a_torch_row_that_beat_vllms_kernel_dequantises(tmp_path, form):
    expected = checkpoints.write(tmp_path, form)
    fields = {"rivals_us": {f"vllm/{kernel_of(form)}": 20.0}, "dims": SCHEMES[form].dims}
    rows = (row(1, 64, n, k, op, TorchConfig(), **fields) for op, n, k in checkpoints.weights_of(form)[1:])
    merge_table(table(*rows), user_tables_dir())
    dispatch.reload()
    check_layers(start(tmp_path), expected)
    assert (gemms(), engine_kernels.ran, coverage.report()["hits"]) == ([], [], INT4_LAYERS)


@pytest.mark.parametrize(
    ("form", "reason"),
    [("int8", "its weights have 8 bits"), ("groups-of-32", "needs a Hopper GPU"), ("act-order", "act-order")],
)
def test_other_layers_stay_with_vllm_and_the_log_says_why(tmp_path, monkeypatch, caplog, form, reason):
    if "Hopper" in reason:
        monkeypatch.setattr(dense_layers, "capability", lambda: (8, 9))
    if form == "act-order" and "has_g_idx" not in vllm_on_cpu.linear.MPLinearLayerConfig.__annotations__:
        pytest.skip("this release refuses act-order")
    checkpoints.write(tmp_path, form)
    start(tmp_path).compile_or_warm_up_model()
    assert [count for why, count in coverage.report()["reasons"].items() if reason in why] == [INT4_LAYERS]
    assert reason in caplog.text


def test_a_release_with_another_layout_keeps_its_layers(tmp_path, monkeypatch):
    prepack, unpack = engine_kernels.machete_prepack, engine_kernels.machete_codes
    monkeypatch.setattr(engine_kernels, "machete_prepack", lambda words: prepack(words).flip(0))
    monkeypatch.setattr(engine_kernels, "machete_codes", lambda packed: unpack(packed.flip(0)))
    monkeypatch.setattr(machete, "has_our_layout", machete.has_our_layout.__wrapped__)
    expected = tuned(tmp_path, "int4")
    check_layers(start(tmp_path), expected)
    assert engine_kernels.ran == ALL_MACHETE
    assert [count for why, count in coverage.report()["reasons"].items() if "orders" in why] == [INT4_LAYERS]


@each_grouping
def test_our_marlin_layout_is_that_of_vllms_packers(group_size):
    vllm_on_cpu.MARLIN.check_our_bytes(group_size)


def test_a_release_whose_marlin_takes_its_bias_in_another_order_keeps_its_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_on_cpu.marlin_utils, "marlin_permute_bias", lambda bias: bias)
    monkeypatch.setattr(marlin, "_probe", marlin._probe.__wrapped__)
    checkpoints.write(tmp_path, "groups-of-32")
    start(tmp_path)
    assert [count for why, count in coverage.report()["reasons"].items() if "Marlin orders" in why] == [INT4_LAYERS]


def test_a_shape_that_machete_refuses_hits_in_marlins_layout_unless_vllm_pads_it(tmp_path, monkeypatch):
    """The gate-up has an N of 64 * 39, and the down projection a K of 32 * 39."""
    monkeypatch.setattr(checkpoints, "INTERMEDIATE", 1248)
    for name, shape in {"gate": (1248, HIDDEN), "up": (1248, HIDDEN), "down": (HIDDEN, 1248)}.items():
        monkeypatch.setitem(checkpoints.SHAPES, f"mlp.{name}_proj", shape)
    expected = checkpoints.write(tmp_path, "gptq")
    tune([(Op.INT4_MARLIN_FP16, 2496, HIDDEN)], "vllm/marlin")
    check_layers(start(tmp_path), {name: each for name, each in expected.items() if "mlp" in name})
    assert ([each.op for each in gemms()], engine_kernels.ran) == ([Op.INT4_MARLIN_FP16] * LAYERS, ["marlin"] * LAYERS)
    assert coverage.report()["reasons"]["the engine pads its weight"] == LAYERS
    planned = planned_keys(tmp_path, fusion=False, engine="vllm")
    assert {key.shape for key in planned if key.op == Op.INT4_MARLIN_FP16} == {(2496, HIDDEN)}


def check_shard(folder, form, rank):
    """Compare each of a rank's layers with its share of the whole weight, for a hit and for a miss."""
    model = start(folder / form, rank, tensor_parallel_size=2, distributed_executor_backend="mp").get_model()
    expected = checkpoints.write(folder / f"{form}-{rank}", form)  # the seed gives both ranks the same inputs too
    stand_in.launched.clear()
    for (name, (weight, bias)), m in product(list(expected.items())[1:], (5, 70)):
        layer, x = model.get_submodule(name), torch.randn(m, weight.shape[1]).to(SCHEMES[form].dtype)
        whole = x.float() @ weight.T + bias
        if (parts := len(checkpoints.FUSED[name.split(".", 3)[3]])) > 1:
            assert_close(layer(x)[0], whole.view(m, parts, 2, -1)[:, :, rank].flatten(1), 0.02)
        else:
            assert_close(layer(x.chunk(2, 1)[rank].contiguous())[0], whole, 0.02)
    return len(gemms()), list(engine_kernels.ran)


def check_shards(folder, forms, rank):
    with pytest.MonkeyPatch.context() as monkeypatch, torch.no_grad():
        stand_in.install(monkeypatch)
        return [check_shard(folder, form, rank) for form in forms]


def test_two_ranks_hit_and_miss_on_their_own_shards(tmp_path):
    """The processes take long to start, so each loads every checkpoint."""
    forms = ("int4-zero-points", "gptq", "awq-32")
    for form in forms:
        tuned(tmp_path / form, form, shards=2)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        ranks = pool.starmap_async(check_shards, [(tmp_path, forms, 0), (tmp_path, forms, 1)], chunksize=1).get(300)
    assert ranks == [[(INT4_LAYERS, all_stock(form)) for form in forms]] * 2


def reload_weights(worker):
    model = worker.get_model()
    with set_current_vllm_config(worker.vllm_config), torch.compiler.set_stance("force_eager"):
        reload.initialize_layerwise_reload(model)
        model.load_weights(get_model_loader(worker.load_config).get_all_weights(worker.model_config, model))
        reload.finalize_layerwise_reload(model, worker.model_config)


@pytest.mark.parametrize("form", ["int4-zero-points", "groups-of-32"])
def test_layers_hit_and_miss_correctly_after_each_level_of_sleep(tmp_path, form):
    """Sleep keeps the weights' addresses and drops their bytes. Level 1 copies them back, and level 2 reloads."""
    expected = tuned(tmp_path, form)
    dispatch.configure(fusion=True)
    worker = start(tmp_path)
    check_layers(worker, expected)
    for level in (1, 2):
        saved = [(each.data, each.data.clone()) for each in worker.get_model().parameters()]
        for memory, _ in saved:
            memory.fill_(-1)
        if level == 1:
            for memory, copy in saved:
                memory.copy_(copy)
        else:
            expected = checkpoints.write(tmp_path, form, seed=1)
            reload_weights(worker)
        stand_in.launched.clear(), engine_kernels.ran.clear()
        check_layers(worker, expected), check_layers(worker, expected, m=70)
        assert ([each.constant_weights for each in gemms()], engine_kernels.ran) == (
            [True] * DENSE_LAYERS,
            all_stock(form),
        )


def test_reloaded_and_moved_weights_are_used_and_only_unmoved_ones_are_read_early(tmp_path):
    tuned(tmp_path, "int4-zero-points")
    dispatch.configure(fusion=True)
    worker = start(tmp_path)
    model, expected = worker.get_model(), checkpoints.write(tmp_path, "int4-zero-points", seed=1)
    reload_weights(worker)
    check_layers(worker, expected)
    assert [each.constant_weights for each in gemms()] == [True] * DENSE_LAYERS
    kept, layer = [], model.model.layers[0]
    moved = {"weight_packed": layer.self_attn.qkv_proj, "weight_scale": layer.self_attn.o_proj}
    for name, owner in (moved | {"weight_zero_point": layer.mlp.gate_up_proj}).items():
        kept.append((parameter := getattr(owner, name)).data)
        parameter.data = kept[-1].clone()
        kept[-1].zero_()
    stand_in.launched.clear()
    check_layers(worker, expected)
    assert [each.constant_weights for each in gemms()] == [True, False, False, False] + [True] * (DENSE_LAYERS - 4)


@pytest.mark.parametrize(
    ("form", "is_compiled"),
    [("int4", True), ("awq", True), ("int4", False), ("awq", False), ("awq-32", True), ("groups-of-32", False)],
)
def test_fusion_chains_each_gemm_and_gates_the_gate_up(tmp_path, monkeypatch, form, is_compiled):
    tuned(tmp_path, form)
    with monkeypatch.context() as patch:
        patch.setattr(dense_layers, "worker_skip_reason", lambda: "it is the reference")
        stock = logits(start(tmp_path), 70)
    dispatch.configure(fusion=True)
    run = compiled(tmp_path) if is_compiled else partial(logits, start(tmp_path))
    missed, fused = ran(run, 70)
    assert (fused, engine_kernels.ran, gemms()) == (FUSED_16_BIT, all_stock(form), [])
    assert_close(missed, stock, 0.03)
    assert_close(ran(run, 7)[0], stock[:7], 0.03)
    assert [(each.dependent, each.constant_weights) for each in gemms()] == [(True, True)] * DENSE_LAYERS
    tune_gate(form)
    asked = watch_lookups(monkeypatch)
    hit, fused = ran(run, 7)
    assert_close(hit, stock[:7], 0.03)
    assert (fused.get("product+silu"), fused.get("silu"), engine_kernels.ran) == (LAYERS, None, [])
    assert [(each.dependent, each.constant_weights) for each in gemms()] == [(True, True)] * DENSE_LAYERS
    if is_compiled:
        assert stand_in.released_early == [True] * 2 * LAYERS + [False]  # the last norm feeds no GEMM here
    run(70)
    assert asked == planned_keys(tmp_path, engine="vllm")


@pytest.mark.parametrize("form", ["int4", "awq", "awq-32"])
def test_steps_outside_small_graphs_call_vllms_kernel_directly(tmp_path, monkeypatch, form):
    tuned(tmp_path, form)
    unfused = logits(start(tmp_path), 40)
    monkeypatch.delenv("DISPATCH_FUSION")
    dispatch.configure(fusion=True)
    monkeypatch.setattr(graph_sizes, "_HOST_BOUND_BELOW", 2048)
    monkeypatch.setattr(vllm_on_cpu.StandInPlatform, "support_static_graph_mode", lambda _: True)
    monkeypatch.setattr("vllm.compilation.backends.wrap_with_cudagraph_if_needed", lambda compiled, *_, **__: compiled)
    run = compiled(tmp_path, cudagraph_capture_sizes=[8])
    assert_close(ran(run, 40)[0], unfused, 0.03)
    assert (engine_kernels.ran, len(stand_in.launched), coverage.report()["misses"]) == (all_stock(form), 1, 0)
    assert_close(ran(run, 8)[0], unfused[:8], 0.03)
    assert (engine_kernels.ran, len(gemms())) == ([], DENSE_LAYERS)


def test_every_call_of_an_untuned_model_hits_after_the_first_start(tmp_path, monkeypatch):
    starts, expected = first_start.install(monkeypatch, tmp_path), checkpoints.write(tmp_path, "awq")
    dispatch.configure(fusion=True)
    worker = start(tmp_path, max_num_batched_tokens=first_start.TOKENS, max_model_len=first_start.TOKENS)
    ops = first_start.check_every_call_hits(lambda m: forward(worker, m), starts, fused=True)
    assert ops == {"fp16", "int4_fp16", "gated_int4_fp16"}
    check_layers(worker, expected)


@pytest.mark.parametrize("form", ["int4", "awq", "gptq", "awq-32"])
def test_the_bench_starts_from_a_config_with_seeded_weights_around_zero(tmp_path, form):
    checkpoints.write(tmp_path, form)
    folder, found = setup_of(str(tmp_path / "config.json"), tp=1, layers=None).folder, []
    for _ in range(2):
        worker = start(folder, load_format="dummy")
        fill_randomly(model := worker.get_model())
        found.append(logits(worker, 16))
    assert sum(each["layers"] for each in coverage.report()["weights"] if "int4" in each["ops"][0]) == INT4_LAYERS
    assert torch.equal(*found)
    assert len(found[0].argmax(1).unique()) > 8
    mlp, eye = model.model.layers[0].mlp, torch.eye(checkpoints.INTERMEDIATE, dtype=SCHEMES[form].dtype)
    weight, down = mlp.gate_up_proj(eye[:HIDDEN, :HIDDEN].contiguous())[0].float(), mlp.down_proj(eye)[0]
    assert (weight.std(), weight.mean()) == (pytest.approx(0.02, rel=0.1), pytest.approx(0, abs=2e-4))
    scale_output_projections(model, 2)
    assert_close(mlp.down_proj(eye)[0], 2 * down, 1e-3)


@pytest.mark.parametrize("op", [Op.INT4_FP16, Op.GATED_INT4_BF16])
def test_machete_races_on_our_tensors_unless_it_reads_them_otherwise(monkeypatch, op):
    def raced(n=256, k=256, **dims):
        racer = Racer(0, H100, CpuTimer())
        return list(racer.rivals(racer.case(Problem(op, 20, n, k, tuple(dims.items())))))

    compare_in_torch(monkeypatch)
    assert raced() == raced(k=192) == raced(zero_points=1) == raced(group_size=64, zero_points=1) == [MACHETE]
    engine_kernels.ran.clear()
    assert raced(group_size=32) == raced(n=192) == engine_kernels.ran == []
    unpack = engine_kernels.machete_codes
    monkeypatch.setattr(engine_kernels, "machete_codes", lambda packed: unpack(packed).roll(1, 1))
    assert (raced(), raced(zero_points=1), set(engine_kernels.ran)) == ([], [], {"machete"})


def test_marlin_races_on_our_tensors_unless_it_reads_them_otherwise(monkeypatch):
    def raced(n=256, k=256, **dims):
        racer = Racer(0, H100, CpuTimer())
        return list(racer.rivals(racer.case(Problem(Op.INT4_MARLIN_BF16, 20, n, k, tuple(dims.items())))))

    compare_in_torch(monkeypatch)
    assert raced(n=192) == raced(k=192) == raced(group_size=32, zero_points=1) == ["vllm/marlin"]
    engine_kernels.ran.clear()
    assert raced(n=192, k=192) == engine_kernels.ran == []
    codes = vllm_on_cpu.MARLIN.codes
    monkeypatch.setattr(vllm_on_cpu.MARLIN, "codes", lambda packed: codes(packed).roll(1, 0))
    assert (raced(), set(engine_kernels.ran)) == ([], {"marlin"})
