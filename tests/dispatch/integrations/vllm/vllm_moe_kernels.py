"""Plain forms of the compiled kernels that vLLM prefers to Triton for experts, each with its own weight layout.

`install` puts them under vLLM's real classes, so that its oracle chooses as it does on an H100 with FlashInfer.
"""

import sys
from collections import defaultdict
from contextlib import contextmanager
from enum import IntEnum
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.fused_moe import moe_permute_unpermute
from vllm.model_executor.layers.fused_moe.experts import cutlass_moe, flashinfer_cutlass_moe

from dispatch.ops.moe.fallback import ExpertWeights
from tests.dispatch.integrations import engine_kernels
from tests.tuner.cpu_racer import moe_by_loop
from tuning_tables import Op

CUTEDSL = "vllm.model_executor.layers.fused_moe.experts.flashinfer_cutedsl_sm90_moe"
HAS_CUTEDSL = bool(find_spec(CUTEDSL))
ActivationType = IntEnum("ActivationType", "Swiglu Geglu GegluTanh Relu2")


def places(total, count, first):
    ids = torch.arange(total) - first
    return torch.where((ids >= 0) & (ids < count), ids, -1)


def swapped(halves):
    return halves.float().roll(halves.shape[1] // 2, 1)


def gate_and_quantize(out, gate_up, scale):
    """For a shared expert with fixed scales."""
    gate, up = gate_up.float().chunk(2, -1)
    engine_kernels.quantize_by(torch.nn.functional.silu(gate) * up, out, scale)


class Kernels:
    """`ran` lists the calls. `tuned` lists the buckets of those that FlashInfer's autotuner would have timed."""

    def __init__(self):
        self.ran, self.tuned, self.buckets, self.tactics_fail = [], [], None, False
        self.reset_statistics()

    @property
    def is_tuning_mode(self):
        return bool(self.buckets)

    def reset_statistics(self):
        self.stats = SimpleNamespace(failed_profiling_count=defaultdict(set), tuned_op_successful_configs={})

    @contextmanager
    def autotune(self, *, tuning_buckets, round_up):
        self.buckets = tuning_buckets
        yield
        self.buckets = None

    def _note(self, name):
        self.ran.append(name)
        if self.buckets:
            self.tuned.append(self.buckets)
            self.stats.failed_profiling_count[name].add("a tactic")
            self.stats.tuned_op_successful_configs[name] = not self.tactics_fail

    def cutlass(self, out, x8, w13, w2, ids, activation, total, expert_map, *rest, **_):
        self._note("cutlass")
        (w13_scale, w2_scale, x_scale, a2_scale), (topk_weights, scratch) = rest[:4], rest[-2:]
        if hasattr(scratch, "reserve"):
            scratch.reserve(ids.numel())
        layer = ExpertWeights(Op.MOE_FP8_ROW_FAST, w13, w2, w13_scale, w2_scale, None, a2_scale, expert_map=expert_map)
        layer = layer._replace(a1_scale=x_scale if x_scale.numel() == 1 else None)
        out.copy_(moe_by_loop(x8.float() * x_scale, layer, topk_weights, ids))

    def flashinfer_cutedsl(self, *, x, token_selected_experts, token_final_scales, w1_weight, w2_weight, **given):
        self._note("flashinfer_cutedsl")
        up, gate = (each.flatten(1, 2) for each in w1_weight.unflatten(1, (-1, 2, 32)).unbind(2))
        here = places(given["num_experts"], given["num_local_experts"], given["local_expert_offset"])
        layer = ExpertWeights(Op.MOE_BF16, torch.cat([gate, up], 1), w2_weight, expert_map=here)
        given["moe_output"].copy_(moe_by_loop(x, layer, token_final_scales, token_selected_experts))

    def flashinfer_cutlass(self, *, input, fc1_expert_weights, fc2_expert_weights, quant_scales, **given):
        self._note("flashinfer_cutlass")
        weights, count = (swapped(fc1_expert_weights), fc2_expert_weights), len(fc1_expert_weights)
        if given["use_deepseek_fp8_block_scale"]:
            x, layer = input, ExpertWeights(Op.MOE_FP8_BLOCK, *weights, swapped(quant_scales[0]), quant_scales[1])
        else:
            first, inverse_a2, second, a1 = quant_scales
            x = input.float() * a1
            layer = ExpertWeights(Op.MOE_FP8_TENSOR_FAST, *weights, first / a1, second * inverse_a2, a1, 1 / inverse_a2)
        layer = layer._replace(expert_map=places(count * given["ep_size"], count, count * given["ep_rank"]))
        given["output"].copy_(moe_by_loop(x, layer, given["token_final_scales"], given["token_selected_experts"]))


def install(monkeypatch):
    kernels = Kernels()
    modules = {
        "flashinfer": {},
        "flashinfer.autotuner": {"autotune": kernels.autotune, "AutoTuner": SimpleNamespace(get=lambda: kernels)},
        "flashinfer.fused_moe.core": {"ActivationType": ActivationType},
        "flashinfer.fused_moe.utils": {"get_hybrid_num_tokens_buckets": lambda most: (1, 2, 4, 8, 16, most)},
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=None, **contents))
    monkeypatch.setattr(flashinfer_cutlass_moe, "has_flashinfer_cutlass_fused_moe", lambda: True)
    monkeypatch.setattr(flashinfer_cutlass_moe, "activation_to_flashinfer_type", str, raising=False)  # by release
    monkeypatch.setattr(flashinfer_cutlass_moe, "flashinfer_cutlass_fused_moe", kernels.flashinfer_cutlass)
    if HAS_CUTEDSL:
        monkeypatch.setattr(import_module(CUTEDSL), "has_flashinfer_cutedsl_moe_bf16", lambda: True)
        monkeypatch.setattr(import_module(CUTEDSL), "flashinfer_cute_dsl_fused_moe_bf16", kernels.flashinfer_cutedsl)
    monkeypatch.setattr(cutlass_moe, "cutlass_group_gemm_supported", lambda: True)
    monkeypatch.setattr(cutlass_moe, "run_cutlass_moe_fp8", kernels.cutlass)
    for module in (cutlass_moe, moe_permute_unpermute):
        monkeypatch.setattr(module, "moe_permute_unpermute_supported", lambda: True)
    monkeypatch.setattr(torch.ops._moe_C, "moe_permute_sort_workspace_size", lambda *_: 16, raising=False)
    monkeypatch.setattr(torch.ops._C, "silu_and_mul_quant", gate_and_quantize, raising=False)
    return kernels
