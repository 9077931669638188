"""LoRA in SGLang's Python: its own manager, pool, layers and Triton kernels, with our stand-in launch."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.dispatch.integrations import interpreter  # noqa: F401  # before Triton

# isort: split
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.lora.backend import chunked_backend
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

import dispatch
from dispatch.integrations import FUSED_ADAPTERS, coverage
from tests.builders import H100
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, first_start
from tests.dispatch.integrations.checkpoints import assert_close
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.sglang import sglang_on_cpu
from tests.dispatch.integrations.sglang.models import FP8_OPS
from tests.tuner.cpu_racer import CpuTimer
from tuner.engines import adapters
from tuner.engines.sglang import lora_options, replace_dummy_weights
from tuner.engines.weights import fill_randomly
from tuner.measure.racer import Racer
from tuning_tables import Op, Problem
from tuning_tables.families import Adapters
from tuning_tables.ops import lora_op

SLOTS, RANK = 3, 16
RANKS = {"full": RANK, "low": 4, "other": 8}


@pytest.fixture(autouse=True)
def with_lora(monkeypatch):
    """The CPU has no pinned memory."""
    for name in ("tensor", "empty", "zeros", "arange"):
        own = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *given, own=own, pin_memory=False, **named: own(*given, **named))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(model_runner, "cuda_graph_fully_disabled", lambda: True)
    monkeypatch.setattr(adapters, "_SIZE", 0.1)
    for step in ("shrink", "expand"):  # it finds configs by the GPU's name
        module = sys.modules[getattr(chunked_backend, f"chunked_sgmv_lora_{step}_forward").__module__]
        tuning = sys.modules[getattr(module, f"get_lora_{step}_config").__module__]
        monkeypatch.setattr(tuning, "get_device_name", lambda: "none")


def start(folder, form, lost=False, **options):
    checkpoints.write(folder, form)
    weights = checkpoints.weights_of(form, fp8_op=FP8_OPS.get(form))[1:]
    for (op, n, k), parts in zip(weights, checkpoints.FUSED.values(), strict=True):
        tune([(lora_op(Op(op)), n, k)], "sglang", dims=Adapters(SLOTS, RANK, len(parts)).dims, lost=lost)
    runner = sglang_on_cpu.start_runner(folder, **lora_options(Adapters(SLOTS, RANK)), **options)
    runner.dtype, runner.ps = torch.bfloat16, SimpleNamespace(tp_size=1, tp_rank=0)
    runner.init_lora_manager()
    if options.get("load_format") == "dummy":
        replace_dummy_weights(runner)
    shapes = adapters.sglang_adapted_shapes(runner.model)
    for name, rank in RANKS.items():
        path = adapters.write_adapter(folder / name, shapes, rank, rank)
        assert runner.lora_manager.load_lora_adapter(LoRARef(name, name, str(path), pinned=False)).success
    return runner.lora_manager, [runner.model.get_submodule(f"model.layers.0.{name}") for name in checkpoints.FUSED]


def assign(manager, names, lengths=None):
    """A decode step, or with `lengths` a prefill."""
    size, mode = len(names), ForwardMode.EXTEND if lengths else ForwardMode.DECODE
    batch = ForwardBatch.__new__(ForwardBatch)
    vars(batch).update(forward_mode=mode, batch_size=size, lora_ids=names, return_logprob=False)
    if lengths:
        vars(batch).update(extend_seq_lens=torch.tensor(lengths), extend_seq_lens_cpu=lengths)
        batch.extend_num_tokens = sum(lengths)
    manager.fetch_new_loras(set(names))
    manager.prepare_lora_batch(batch)
    return [name is not None for name, length in zip(names, lengths or [1] * size, strict=True) for _ in range(length)]


def check(layers, adapted):
    """It gives how many calls were fused."""
    before = coverage.report().get("fused", {}).get(FUSED_ADAPTERS, 0)
    for layer in layers:
        x = torch.randn(len(adapted), layer.base_layer.input_size).bfloat16()
        theirs, _ = type(layer).forward(layer, x)
        assert_close(layer(x)[0], theirs, 0.01)
        assert (theirs != layer.base_layer(x)[0]).any(1).tolist() == adapted
    return coverage.report().get("fused", {}).get(FUSED_ADAPTERS, 0) - before


@pytest.mark.parametrize("form", ["bf16", "row", "tensor", "block"])
def test_each_layer_gives_what_sglangs_own_kernels_give(tmp_path, form):
    manager, layers = start(tmp_path, form)
    assert check(layers, assign(manager, ["low", None, "full", "low"], [2, 1, 3, 1])) == len(layers)
    assert check(layers[:1], assign(manager, ["low"], [65])) == 0
    assert sum(call.op.is_lora for call in stand_in.launched) == len(layers)
    assert coverage.report()["lora"] == {"layers": 8, "layers_served": 8, "hits": len(layers), "misses": 1}


def test_the_bench_loads_adapters_beside_random_weights(tmp_path):
    manager, layers = start(tmp_path, "row", load_format="dummy")
    assert check(layers, assign(manager, ["low", None, "full"])) == len(layers)


def test_fusion_keeps_the_adapters(tmp_path):
    dispatch.configure(fusion=True)
    manager, layers = start(tmp_path, "row")
    assert check(layers, assign(manager, ["low", "full"])) == len(layers)
    mlp, x = manager.base_model.model.layers[0].mlp, torch.randn(2, checkpoints.HIDDEN).bfloat16()
    assert torch.equal(mlp(x), layers[3](mlp.act_fn(layers[2](x)[0]))[0])


def test_an_evicted_adapters_nans_do_not_reach_the_one_of_lower_rank_in_its_slot(tmp_path):
    manager, layers = start(tmp_path, "bf16")
    assign(manager, ["full", "other", None])
    slot = manager.memory_pool.get_buffer_id("full")
    for stack in (layers[0].A_buffer_qkv, layers[0].B_buffer_qkv):
        stack[slot] = math.nan
    adapted = assign(manager, ["low", "other", None])
    assert manager.memory_pool.get_buffer_id("low") == slot
    assert check(layers[:1], adapted) == 1


def test_what_a_graph_reads_keeps_its_address_and_padding_has_no_adapter(tmp_path, monkeypatch):
    manager, layers = start(tmp_path, "bf16")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "device", lambda _, own=torch.device: own("cpu"))
        (getattr(manager, "init_decode_cuda_graph_batch_info", None) or manager.init_cuda_graph_batch_info)(4, 1)
    seen = []
    for names in (["low", "full", "full", "low"], [None, "low"]):
        assert check(layers[:1], assign(manager, names) + [False] * (4 - len(names))) == 1
        seen.append(manager.lora_backend.batch_info.gemm_dispatch_ids)
    assert seen[0].data_ptr() == seen[1].data_ptr()


def test_a_call_that_sglang_gives_to_another_kernel_keeps_its_adapters_and_counts_as_a_miss(tmp_path, monkeypatch):
    manager, layers = start(tmp_path, "row")
    monkeypatch.setattr(fp8_utils, "use_triton_w8a8_fp8_kernel", True)
    monkeypatch.setattr(fp8_utils, "triton_scaled_mm", sglang_on_cpu.fp8_scaled_mm)
    assert check(layers[:1], assign(manager, ["low", None])) == 0
    assert coverage.report()["lora"]["misses"] == 1


def test_the_benchs_random_weights_have_the_sizes_that_they_have_without_adapters(tmp_path):
    manager, layers = start(tmp_path, "bf16")
    fill_randomly(manager.base_model)
    assert [round(each.weight.float().std().item(), 3) for each in layers] == [0.02, 0.01, 0.02, 0.01]


@pytest.mark.parametrize("options", [{"lost": True}, {"lora_backend": "triton"}, {"form": "compressed-tensor"}])
def test_nothing_changes_without_a_row_that_beat_the_kernels_in_use(tmp_path, options):
    manager, layers = start(tmp_path, **{"form": "row"} | options)
    assert not any("forward" in vars(each) for each in layers)
    assert "prepare_lora_batch" not in vars(manager.lora_backend)


def test_the_first_start_tunes_the_adapters_too(tmp_path, monkeypatch):
    first_start.install(monkeypatch, tmp_path)
    checkpoints.write(tmp_path, "row")
    runner = sglang_on_cpu.start_runner(tmp_path, chunked_prefill_size=8, **lora_options(Adapters(SLOTS, RANK)))
    runner.dtype, runner.ps = torch.bfloat16, SimpleNamespace(tp_size=1, tp_rank=0)
    runner.init_lora_manager()
    assert coverage.report()["lora"]["layers_served"] == checkpoints.DENSE_LAYERS - 1


@pytest.mark.parametrize("op", [Op.LORA_BF16, Op.LORA_FP8_ROW_FAST])
def test_the_tuners_rival_is_sglangs_gemm_with_its_adapters(op, monkeypatch):
    monkeypatch.setattr("sglang.kernels.ops.gemm.fp8_scaled_mm", sglang_on_cpu.fp8_scaled_mm)
    racer = Racer(0, H100, CpuTimer())
    racer.timer.l2_bytes = 1  # for the fewest copies
    case = racer.case(Problem(op, 40, 128, 256, Adapters(2, RANK, 2).dims))
    error, fault = racer.check(case, case.rival_makers()["sglang/cutlass" if op.is_fp8 else "sglang/torch"]())
    assert (error < 0.01, fault) == (True, None)
