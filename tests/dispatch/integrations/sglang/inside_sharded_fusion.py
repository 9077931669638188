"""Fusion on two ranks: SGLang's own sharded layers and all-reduce over gloo, with our stand-in launches."""

from types import SimpleNamespace

import pytest
import torch

from tests.dispatch.integrations.sglang import conftest, sglang_on_cpu

# isort: split
from sglang.srt.distributed import parallel_state
from sglang.srt.distributed.device_communicators import pynccl
from sglang.srt.layers import dp_attention
from sglang.srt.runtime_context import get_forward

from dispatch.backends import Call
from dispatch.integrations import coverage
from dispatch.integrations.sglang import hooks
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints
from tests.dispatch.integrations.checkpoints import HIDDEN, assert_close
from tests.dispatch.integrations.rank_pool import two_processes
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.sglang.inside_fusion import exact_mlp
from tests.dispatch.integrations.swept_keys import planned_keys

X = torch.randn(7, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture(scope="module")
def on_ranks():
    with two_processes() as call:
        yield call


def prepare(folder, form, monkeypatch):
    """Write a model with the rows that a sweep plans for two ranks, and return what its first MLP makes of `X`."""
    expected = exact_mlp(checkpoints.write(folder, form), X)
    tune(checkpoints.weights_of(form, shards=2), "sglang")
    for key in planned_keys(folder, fusion=True, engine="sglang", tp=2):
        tune([(key.op, key.n, key.k)], "sglang", dims=key.dims)
    monkeypatch.setenv("DISPATCH_FUSION", "1")
    return expected


def run_rank(rank, monkeypatch, folder, options, novel=None):
    conftest.enable_plugin(monkeypatch)
    monkeypatch.setattr(parallel_state, "is_shm_available", lambda *_: False)  # a compiled kernel
    monkeypatch.setattr(pynccl, "NCCLLibrary", None)  # so that its communicator disables itself, and opens no socket
    parallel_state.set_custom_all_reduce(False)
    for name, value in (("_ATTN_DP_SIZE", 1), ("_ATTN_DP_RANK", 0)):  # the oldest release's runner sets these
        monkeypatch.setattr(dp_attention, name, value, raising=False)
    monkeypatch.setattr(hooks._log, "info", lambda message, *values: logged.append(message % values))
    logged, load = [], sglang_on_cpu.get_model

    def add_and_load(**given):
        monkeypatch.setattr(parallel_state._TP, "novel_comm", novel, raising=False)
        return load(**given)

    monkeypatch.setattr(sglang_on_cpu, "get_model", add_and_load)
    mlp = sglang_on_cpu.start_runner(folder, rank, tp_size=2, **options).model.model.layers[0].mlp
    mlp.down_proj.reduce_results = True  # in newer releases, Llama's decoder layer always reduces it
    whole, fused = mlp(X).float().numpy(), coverage.report().get("fused")
    overlaps = [each.dependent and each.constant_weights for each in stand_in.launched if isinstance(each, Call)]
    with get_forward().scoped(mlp_reduce_scatter=True):  # as a decoder layer does when it reduces the result itself
        part = mlp(X).float().numpy()
    return SimpleNamespace(whole=whole, part=part, fused=fused, overlaps=overlaps, logged=logged)


@pytest.mark.parametrize("form", ["bf16", "row", "block"])
def test_a_sharded_mlp_is_fused_and_all_reduces_only_when_sglang_would(tmp_path, monkeypatch, on_ranks, form):
    expected, ranks = prepare(tmp_path, form, monkeypatch), on_ranks(run_rank, tmp_path, {})
    assert_close(torch.from_numpy(ranks[0].part + ranks[1].part), expected, 0.08)
    for rank in ranks:
        assert_close(torch.from_numpy(rank.whole), expected, 0.08)
        assert rank.fused == ({"product+silu": 1} if form == "bf16" else {"quantise": 1, "product+silu+quantise": 1})
        assert rank.overlaps == [True, True]


class NovelAllReduce:
    pass


@pytest.mark.parametrize(
    ("options", "novel", "cause"),
    [
        ({}, NovelAllReduce(), "NovelAllReduce"),
        ({"enable_two_batch_overlap": True}, None, "--enable-two-batch-overlap"),
    ],
)
def test_an_unknown_collective_gets_no_fusion_and_no_overlap(tmp_path, monkeypatch, on_ranks, options, novel, cause):
    expected = prepare(tmp_path, "row", monkeypatch)
    for rank in on_ranks(run_rank, tmp_path, options, novel):
        assert_close(torch.from_numpy(rank.whole), expected, 0.08)
        assert (rank.fused, rank.overlaps) == (None, [False, False])
        assert sum(line.endswith(f"not known to be safe with {cause}") for line in rank.logged) == 1
