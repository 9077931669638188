"""Fusion on two ranks: vLLM's own sharded model, compiler and all-reduce over gloo, with our stand-in launches."""

from types import SimpleNamespace

import pytest
import torch

from tests.dispatch.integrations.vllm.workers import COMPILED, EAGER, forward, start

# isort: split
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.models import llama
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

import dispatch
from dispatch.backends import Call
from dispatch.integrations import coverage
from dispatch.integrations.startup import tuning
from dispatch.integrations.vllm import graph_sizes, hooks
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS, LAYERS, assert_close
from tests.dispatch.integrations.rank_pool import two_processes
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.swept_keys import planned_keys, watch_lookups
from tests.dispatch.integrations.vllm import flashinfer_on_cpu, vllm_on_cpu
from tests.dispatch.integrations.vllm.random_models import attention

ALL_REDUCES = 2 * LAYERS + 1


@pytest.fixture(scope="module")
def on_ranks():
    with two_processes() as call:
        yield call


def prepare(folder, form, monkeypatch):
    """Write a model with the rows that a sweep plans for two ranks. Return their keys, and one stock rank's logits."""
    checkpoints.write(folder / "whole", form)
    checkpoints.write(folder, form)
    for key in (keys := planned_keys(folder, fusion=True, engine="vllm", tp=2)):
        tune([(key.op, key.n, key.k)], "vllm", dims=key.dims)
    monkeypatch.setenv("DISPATCH_FUSION", "1")
    monkeypatch.setattr(TritonAttentionImpl, "forward", attention)
    dispatch.configure(disable=True)
    return keys, forward(start(folder / "whole"), 7)


def run_rank(rank, monkeypatch, folder, compilation, change=None):
    monkeypatch.setattr(TritonAttentionImpl, "forward", attention)
    monkeypatch.setattr(graph_sizes, "_HOST_BOUND_BELOW", 0)
    monkeypatch.setattr(hooks._log, "info", lambda message, *values: logged.append(message % values))
    monkeypatch.setattr(tuning, "missing_buckets", lambda _, needs: needed.update(need.weight for need in needs))
    logged, needed = [], set()
    if change:
        change(monkeypatch)
    torch._dynamo.reset()
    worker = start(
        folder, rank, tensor_parallel_size=2, distributed_executor_backend="mp", compilation_config=compilation
    )
    worker.get_model().model.embed_tokens.use_fused_embedding = False  # a CUDA kernel
    asked = watch_lookups(monkeypatch)
    flashinfer_on_cpu.ran.clear()
    with set_current_vllm_config(worker.vllm_config):
        logits = forward(worker, 7).float().numpy()
        report, gemms = coverage.report(), [each for each in stand_in.launched if isinstance(each, Call)]
        patterns = list(flashinfer_on_cpu.ran)
        forward(worker, 70)  # no row covers this, so the gate-up asks for its plain GEMM too
    overlaps = [each.dependent and each.constant_weights for each in gemms]
    fused = report.get("fused")
    return SimpleNamespace(
        logits=logits, fused=fused, overlaps=overlaps, asked=asked, needed=needed, logged=logged, patterns=patterns
    )


@pytest.mark.parametrize("form", ["bf16", "tensor", "block"])
def test_a_sharded_mlp_is_fused_and_keeps_vllms_all_reduce(tmp_path, monkeypatch, on_ranks, form):
    keys, expected = prepare(tmp_path, form, monkeypatch)
    gated = {"product+silu": LAYERS} if form == "bf16" else {"product+silu+quantise": LAYERS, "quantise": 3 * LAYERS}
    for rank in on_ranks(run_rank, tmp_path, EAGER):
        assert_close(torch.from_numpy(rank.logits), expected, 0.02 if form == "bf16" else 0.1)
        assert rank.fused == {"norm": 1, "add+norm": 2 * LAYERS, **gated}
        assert rank.overlaps == [True] * DENSE_LAYERS
        assert rank.asked == keys == rank.needed  # what runs, what a sweep tunes, and what a first start tunes


@pytest.mark.parametrize(
    ("form", "pattern", "quantized"),
    [("row", flashinfer_on_cpu.NORM, 3 * LAYERS), ("tensor", flashinfer_on_cpu.NORM_AND_QUANTIZE, LAYERS)],
)
def test_what_vllm_fuses_into_an_all_reduce_stays_there(tmp_path, monkeypatch, on_ranks, form, pattern, quantized):
    _, expected = prepare(tmp_path, form, monkeypatch)
    compilation = COMPILED | {"pass_config": COMPILED["pass_config"] | {"fuse_allreduce_rms": True}}
    for rank in on_ranks(run_rank, tmp_path, compilation, flashinfer_on_cpu.install):
        assert_close(torch.from_numpy(rank.logits), expected, 0.1)
        assert rank.patterns == [pattern] * (ALL_REDUCES - 1) + [flashinfer_on_cpu.NORM]
        assert rank.fused == {"product+silu+quantise": LAYERS, "quantise": quantized}
        assert rank.overlaps == [True] * DENSE_LAYERS


class NovelAllReduce:
    pass


def with_novel_all_reduce(monkeypatch):
    load = vllm_on_cpu.get_model

    def add_and_load(**options):
        monkeypatch.setattr(get_tp_group().device_communicator, "novel_comm", NovelAllReduce(), raising=False)
        return load(**options)

    monkeypatch.setattr(vllm_on_cpu, "get_model", add_and_load)


def with_symmetric_nccl(monkeypatch):
    monkeypatch.setenv("VLLM_USE_NCCL_SYMM_MEM", "1")


def with_models_own_kernels(monkeypatch):
    monkeypatch.setattr(llama.LlamaMLP, "__module__", "vllm.models.kimi_k3.nvidia.model")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_novel_all_reduce, "NovelAllReduce"),
        (with_symmetric_nccl, "VLLM_USE_NCCL_SYMM_MEM"),
        (with_models_own_kernels, "the collectives of kimi_k3"),
    ],
)
def test_an_unknown_collective_gets_no_fusion_and_no_overlap(tmp_path, monkeypatch, on_ranks, change, cause):
    _, expected = prepare(tmp_path, "row", monkeypatch)
    tune(checkpoints.weights_of("row", shards=2), "vllm")
    for rank in on_ranks(run_rank, tmp_path, EAGER, change):
        assert_close(torch.from_numpy(rank.logits), expected, 0.1)
        assert (rank.fused, rank.overlaps) == (None, [False] * DENSE_LAYERS)
        assert sum(line.endswith(f"not known to be safe with {cause}") for line in rank.logged) == 1


def without_asking_for_fusion(monkeypatch):
    monkeypatch.delenv("DISPATCH_FUSION")
    dispatch.configure()


def test_two_ranks_get_no_fusion_and_no_overlap_unless_the_user_asks(tmp_path, monkeypatch, on_ranks):
    _, expected = prepare(tmp_path, "row", monkeypatch)
    tune(checkpoints.weights_of("row", shards=2), "vllm")
    for rank in on_ranks(run_rank, tmp_path, EAGER, without_asking_for_fusion):
        assert_close(torch.from_numpy(rank.logits), expected, 0.1)
        assert (rank.fused, rank.overlaps) == (None, [False] * DENSE_LAYERS)
        assert rank.needed == planned_keys(tmp_path, engine="vllm", tp=2)
