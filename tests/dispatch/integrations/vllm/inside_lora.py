"""Tests that run in vLLM's Python: its own LoRA manager, layers and Triton kernels, with our stand-in launch."""

import pytest
import torch

from tests.dispatch.integrations import interpreter  # noqa: F401  # before Triton
from tests.dispatch.integrations.vllm import vllm_on_cpu  # before vLLM chooses a platform

# isort: split
from vllm import envs
from vllm.lora.layers import LoRAMapping
from vllm.lora.request import LoRARequest

import dispatch
from dispatch.integrations import FUSED_ADAPTERS
from tests.builders import H100
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, first_start
from tests.dispatch.integrations.checkpoints import LAYERS, assert_close
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.vllm import lora_on_cpu
from tests.dispatch.integrations.vllm.workers import COMPILED, forward, start
from tests.tuner.cpu_racer import CpuTimer
from tuner.engines import adapters
from tuner.measure.racer import Racer
from tuning_tables import Op, Problem, WeightKey
from tuning_tables.families import Adapters
from tuning_tables.ops import lora_op

SLOTS, RANK = 2, 16
OPTIONS = {"enable_lora": True, "max_loras": SLOTS, "max_lora_rank": RANK}
FUSED_LAYERS = LAYERS * len(checkpoints.FUSED)


@pytest.fixture(autouse=True)
def with_lora(monkeypatch):
    lora_on_cpu.install(monkeypatch)
    monkeypatch.setattr(vllm_on_cpu.Worker, "with_lora_layers", True)
    monkeypatch.setattr(adapters, "_SIZE", 0.1)


def tune_adapters(form, rival="vllm", **options):
    for (op, n, k), parts in zip(checkpoints.weights_of(form)[1:], checkpoints.FUSED.values(), strict=True):
        tune([(lora_op(Op(op)), n, k)], rival, dims=Adapters(SLOTS, RANK, len(parts)).dims, **options)


def assign(worker, folder, ids):
    """Ids are those of requests: 0 has no adapter. The two adapters have different ranks."""
    shapes = adapters.adapted_shapes(worker.get_model())
    folders = {each: adapters.write_adapter(folder / str(each), shapes, RANK // each, each) for each in set(ids) - {0}}
    requests = {LoRARequest(str(each), each, str(path)) for each, path in folders.items()}
    worker.loras.set_active_adapters(requests, LoRAMapping(tuple(ids), tuple(ids), is_prefill=True))


def fused_calls(worker):
    return worker.gemm_dispatch_report().get("fused", {}).get(FUSED_ADAPTERS, 0)


@pytest.mark.parametrize("form", ["bf16", "row", "tensor", "block", "flashinfer"])
def test_each_layer_gives_what_vllms_own_kernels_give(tmp_path, request, form):
    form, rival = (
        ("block", request.getfixturevalue(form) or "vllm/flashinfer") if form == "flashinfer" else (form, "vllm")
    )
    checkpoints.write(tmp_path, form)
    tune_adapters(form, rival)
    worker = start(tmp_path, **OPTIONS)
    layers = [worker.get_model().get_submodule(f"model.layers.0.{name}") for name in checkpoints.FUSED]
    for ids, hits in (([1, 0, 2, 2, 1], len(layers)), ([2] * 65, 0), ([0] * 5, 0)):
        assign(worker, tmp_path, ids)
        before = fused_calls(worker)
        for layer in layers[: 1 if len(ids) > 64 else None]:
            x, bias = torch.randn(len(ids), layer.input_size).bfloat16(), layer.base_layer.bias
            theirs = type(layer)._apply_sync(layer, x, bias)
            assert_close(layer(x)[0], theirs, 0.01 * bool(hits))
            adapted = (theirs != layer.base_layer(x)[0]).any(1)
            assert adapted.tolist() == [each > 0 for each in ids]
        assert fused_calls(worker) - before == hits
    assert sum(call.op.is_lora for call in stand_in.launched) == len(layers)
    counts = {"layers": FUSED_LAYERS, "layers_served": FUSED_LAYERS, "hits": len(layers), "misses": 1}
    assert worker.gemm_dispatch_report()["lora"] == counts


@pytest.mark.parametrize("lost", [None, True])
def test_nothing_changes_without_a_row_that_beat_vllm(tmp_path, lost):
    checkpoints.write(tmp_path, "row")
    if lost:
        tune_adapters("row", lost=True)
    model = start(tmp_path, **OPTIONS).get_model()
    assert {"_apply_sync" in vars(each) for each in model.modules() if hasattr(each, "_apply_sync")} == {False}
    assert "lora" not in envs.environment_variables["DISPATCH_ENABLE"]()


def test_the_log_gives_the_sweep_for_each_layer_that_has_no_row(tmp_path, caplog):
    checkpoints.write(tmp_path, "row")
    tune([(Op.LORA_FP8_ROW_FAST, 256, 512)], "vllm", dims=Adapters(SLOTS, RANK).dims)
    start(tmp_path, **OPTIONS).compile_or_warm_up_model()
    told = [line.partition("To tune them: ")[2] for line in caplog.messages if "2 LoRA layers have no row" in line]
    assert told == [
        f"tuner sweep --weight {weight} --op lora_fp8_row_fast --dims lora_rank=16,{slices}loras=2"
        for weight, slices in (("1536x256", "lora_slices=3,"), ("2560x256", "lora_slices=2,"), ("256x1280", ""))
    ]


def test_a_layer_with_no_row_is_a_miss_that_names_its_adapters_and_vllms_kernel(tmp_path):
    checkpoints.write(tmp_path, "row")
    start(tmp_path, max_num_batched_tokens=16, max_model_len=16, **OPTIONS)
    found = [miss for miss in dispatch.stats().by_miss if miss.n == 1536]
    key = WeightKey(Op.LORA_FP8_ROW_FAST, 1536, 256, dims=Adapters(SLOTS, RANK, 3).dims)
    assert {(miss.weight, miss.m, miss.count, miss.rivals) for miss in found} == {
        (key, m, LAYERS, ("vllm/cutlass",)) for m in (8, 16)
    }


def test_the_first_start_tunes_the_adapters_too(tmp_path, monkeypatch):
    starts = first_start.install(monkeypatch, tmp_path)
    checkpoints.write(tmp_path, "row")
    worker = start(tmp_path, max_num_batched_tokens=8, max_model_len=8, **OPTIONS)
    assign(worker, tmp_path, [1, 0, 2])
    forward(worker, 3)
    assert (fused_calls(worker), len(starts())) == (FUSED_LAYERS, 1)


def test_one_compiled_graph_serves_any_assignment(tmp_path):
    checkpoints.write(tmp_path, "row")
    tune_adapters("row")
    results = []
    for options in ({}, {"compilation_config": COMPILED}):
        worker = start(tmp_path, **OPTIONS, **options)
        for ids in ([1, 0, 2, 2, 1], [2, 2, 1]):
            assign(worker, tmp_path, ids)
            results.append(forward(worker, len(ids)))
        assert fused_calls(worker) >= 2 * FUSED_LAYERS
    for eager, compiled in zip(results[:2], results[2:], strict=True):
        assert_close(compiled, eager, 0.15)
    assert (results[3] - results[2][:3]).norm() > 0.5 * results[3].norm()


@pytest.mark.parametrize("options", [{}, {"compilation_config": COMPILED}])
def test_two_models_in_one_process_keep_their_own_adapter_ids(tmp_path, options):
    checkpoints.write(tmp_path, "row")
    tune_adapters("row")
    first = start(tmp_path, **OPTIONS, **options)
    assign(first, tmp_path, [1, 0, 2, 2, 1])
    alone = forward(first, 5)
    second = start(tmp_path, **OPTIONS, **options)
    assign(second, tmp_path, [2, 2, 0, 1, 0])
    assert (forward(second, 5) - alone).norm() > 0.5 * alone.norm()
    launches = len(stand_in.launched)
    assert torch.equal(forward(first, 5), alone)
    assert sum(call.op.is_lora for call in stand_in.launched[launches:]) == FUSED_LAYERS


@pytest.mark.parametrize("known", [True, False])
def test_the_kernels_use_dependent_launch_only_where_the_collectives_are_known(tmp_path, monkeypatch, known):
    monkeypatch.setattr("dispatch.integrations.lora.WORKER.is_single_rank", False)
    monkeypatch.setattr("dispatch.integrations.lora.WORKER.unknown_collectives", set() if known else {"a new one"})
    checkpoints.write(tmp_path, "row")
    tune_adapters("row")
    worker = start(tmp_path, **OPTIONS)
    assign(worker, tmp_path, [1, 0, 2])
    forward(worker, 3)
    assert [call.dependent for call in stand_in.launched if call.op.is_lora] == [known] * FUSED_LAYERS


@pytest.mark.parametrize("op", [Op.LORA_BF16, Op.LORA_FP8_ROW_FAST])
def test_the_tuners_rival_is_vllms_gemm_with_its_adapters(op):
    racer = Racer(0, H100, CpuTimer())
    racer.timer.l2_bytes = 1  # for the fewest copies
    case = racer.case(Problem(op, 6, 128, 256, Adapters(3, RANK, 2).dims))
    error, fault = racer.check(case, case.rival_makers()["vllm/cutlass" if op.is_fp8 else "vllm/torch"]())
    assert (error < 0.01, fault) == (True, None)
