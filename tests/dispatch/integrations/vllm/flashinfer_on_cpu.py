"""vLLM's own pass that fuses an all-reduce with the norm after it, with the CPU standing in for FlashInfer's kernel."""

import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch

from tests.dispatch.integrations import engine_kernels

NORM, NORM_AND_QUANTIZE = 1, 2
NAMED_OPS = [
    "rotary_embedding",
    "silu_and_mul",
    "fused_add_rms_norm",
    "rms_norm_static_fp8_quant",
    "fused_add_rms_norm_static_fp8_quant",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
]
"""CUDA ops that the pass's imports name, and that never run here."""
ran = []
"""The pattern of each fused all-reduce that ran."""


def allreduce_fusion(input, pattern, residual_in, residual_out, norm_out, quant_out, scale_factor, **given):
    ran.append(pattern)
    total = input.float()
    torch.distributed.all_reduce(total)
    total += residual_in
    residual_out.copy_(total)
    normed = torch.nn.functional.rms_norm(total, total.shape[1:], given["rms_gamma"].float(), given["rms_eps"])
    if pattern == NORM:
        norm_out.copy_(normed)
    else:
        engine_kernels.quantize_by(normed, quant_out, scale_factor)


@cache
def _import_pass():
    """Return the pass's module, which registers vLLM's op only if it finds FlashInfer."""
    patterns = {"kARResidualRMSNorm": NORM, "kARResidualRMSNormFP8Quant": NORM_AND_QUANTIZE}
    package, comm = ModuleType("flashinfer"), ModuleType("flashinfer.comm")
    vars(package).update(__spec__=ModuleSpec("flashinfer", None), comm=comm)
    vars(comm).update(allreduce_fusion=allreduce_fusion, create_allreduce_fusion_workspace=None)
    comm.AllReduceFusionPattern = SimpleNamespace(**patterns, kARResidualRMSNormFP4Quant=None)
    for name in (each for each in NAMED_OPS if not hasattr(torch.ops._C, each)):
        torch.library.define(f"_C::{name}", "(Tensor x) -> ()")
    with pytest.MonkeyPatch.context() as importing:
        for module in (package, comm):
            importing.setitem(sys.modules, module.__name__, module)
        return import_module("vllm.compilation.passes.fusion.allreduce_rms_fusion")


def install(monkeypatch):
    fusion = _import_pass()
    for name in ("get_fi_ar_workspace", "get_fi_ar_quant_workspace"):
        monkeypatch.setattr(fusion, name, lambda **_: SimpleNamespace(backend="stand-in"))
    manager = import_module("vllm.compilation.passes.pass_manager")
    monkeypatch.setattr(manager, "AllReduceFusionPass", fusion.AllReduceFusionPass, raising=False)
