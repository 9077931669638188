"""Tests that run in vLLM's Python: a model that no table has is tuned as its worker starts."""

from tests.dispatch.integrations.vllm import moe_workers  # before Triton, and before vLLM chooses a platform

# isort: split
import pytest
import torch

import dispatch
from tests.dispatch.integrations import checkpoints, first_start, moe_checkpoints
from tests.dispatch.integrations.first_start import TOKENS, check_every_call_hits
from tests.dispatch.integrations.vllm.workers import check_layers, forward, start

SMALL_STEPS = {"max_num_batched_tokens": TOKENS, "max_model_len": TOKENS}


@pytest.fixture
def starts(monkeypatch, tmp_path):
    return first_start.install(monkeypatch, tmp_path)


def test_experts_are_tuned(tmp_path, starts):
    """This is first, since vLLM makes its group for experts only with a process's first model."""
    moe_checkpoints.write(tmp_path, "bf16")
    worker = moe_workers.start(tmp_path, **SMALL_STEPS)

    def run(m):
        moe_workers.run_block(worker, torch.randn(m, moe_checkpoints.K).bfloat16())

    assert "moe_bf16" in check_every_call_hits(run, starts, fused=False)


@pytest.mark.parametrize("form", ["bf16", "tensor", "flashinfer"])
def test_every_call_of_an_untuned_model_hits(tmp_path, request, starts, form):
    form = request.getfixturevalue(form) or "block" if form == "flashinfer" else form
    expected = checkpoints.write(tmp_path, form)
    dispatch.configure(fusion=True)
    worker = start(tmp_path, **SMALL_STEPS)
    check_every_call_hits(lambda m: forward(worker, m), starts, fused=True)
    check_layers(worker, expected)


def test_a_weight_with_one_scale_gets_rows_for_a_lone_token_and_for_more(tmp_path, starts, monkeypatch):
    per_token = checkpoints.compressed("tensor", "token")
    monkeypatch.setitem(checkpoints.QUANTIZATION, "compressed-tensor", per_token)
    stored = checkpoints.layer_tensors

    def without_input_scale(*arguments):
        tensors, weight = stored(*arguments)
        return {name: each for name, each in tensors.items() if name != "input_scale"}, weight

    monkeypatch.setattr(checkpoints, "layer_tensors", without_input_scale)
    checkpoints.write(tmp_path, "compressed-tensor")
    worker = start(tmp_path, **SMALL_STEPS)
    ops = check_every_call_hits(lambda m: forward(worker, m), starts, fused=False)
    assert ops == {"bf16", "fp8_tensor_fast", "fp8_row_fast"}
