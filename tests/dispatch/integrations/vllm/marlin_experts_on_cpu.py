"""The CPU standing in for the CUDA kernels inside vLLM's `MarlinExperts`."""

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.experts import marlin_moe
from vllm.utils import torch_utils

from tests.dispatch.integrations.vllm.vllm_on_cpu import MARLIN


def gemm(a, out, codes, bias, scales, *others, **given):
    """Releases differ in the tensors for quantised activations and for act-order, which here are absent or empty."""
    *optional, workspace, ids, _, _, weights = others
    zeros = [each for each in optional if each is not None and each.numel()]
    assert bias is None and len(zeros) <= 1

    def multiply(at, rows):
        points = zeros[0][at] if zeros else torch.empty(0)
        return MARLIN.gemm(rows, codes[at], scales[at], points, given["b_q_type"].bias, workspace)

    return MARLIN.experts_gemm(a, out, ids, weights, given, multiply)


def sort(ids, size, experts, expert_map=None, **_):
    return (ids if expert_map is None else expert_map[ids]).flatten(), None, None


def install(monkeypatch):
    monkeypatch.setattr(marlin_moe.MarlinExpertsBase, "_supports_current_device", staticmethod(lambda: True))
    monkeypatch.setattr(torch_utils, "current_stream", lambda: "the one stream")
    monkeypatch.setattr(marlin_moe, "moe_align_block_size", sort)
    monkeypatch.setattr(_custom_ops, "moe_wna16_marlin_gemm", gemm)
    monkeypatch.setattr(torch.ops._C, "gptq_marlin_repack", MARLIN.gptq_repack, raising=False)
    monkeypatch.setattr(torch.ops._C, "awq_marlin_repack", lambda words, *_: MARLIN.awq_repack(words), raising=False)
