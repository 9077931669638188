"""The CPU standing in for each CUDA kernel inside SGLang's `fused_marlin_moe`. Importing this installs them."""

from functools import partial
from importlib import import_module

import torch
from sglang.srt.layers.quantization import marlin_utils, marlin_utils_fp4
from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16_moe

from tests.dispatch.integrations.checkpoints import spread
from tests.dispatch.integrations.sglang.sglang_on_cpu import MARLIN, marlin_workspace

MODULE = import_module("sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def mxfp4_gemm(a, packed, scales, bias):
    """The orders of the scales and of the bias come from SGLang's own functions."""
    codes, columns = MARLIN.codes(packed), torch.arange(scales.shape[1])[None]

    def stored(digits):
        in_order = marlin_utils.marlin_permute_scales(2.0**digits, *codes.shape, 32)
        return marlin_utils_fp4.mxfp4_marlin_process_scales(in_order, a.dtype).float().log2().long()[0]

    places = (stored(columns % 64) + 64 * stored(columns // 64)).argsort()
    out = a.float() @ (E2M1[codes] * spread(scales.float()[:, places], *codes.shape))
    return (out + bias[marlin_utils.marlin_permute_bias(columns)[0].argsort()]).to(a.dtype)


def gemm(a, out, codes, bias, scales, _, zeros, g_idx, __, workspace, ids, ___, ____, weights, **given):
    """`ids` is each pair's expert, as the stand-in for the sort returns them."""
    assert g_idx is None or not g_idx.numel()

    def multiply(at, rows):
        if given["b_q_type"].is_floating_point():
            return mxfp4_gemm(rows, codes[at], scales[at], bias[at])
        points = torch.empty(0) if zeros is None else zeros[at]
        return MARLIN.gemm(rows, codes[at], scales[at], points, given["b_q_type"].bias, workspace)

    return MARLIN.experts_gemm(a, out, ids, weights, given, multiply)


def sort(ids, *_, **__):
    return ids.flatten(), None, None


def silu_and_mul(first, out):
    gate, up = first.float().chunk(2, 1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def clamped_swiglu(first, alpha, beta, limit, out):
    gate, up = first.float().clamp(max=limit).chunk(2, 1)
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up.clamp(min=-limit) + beta))


def add_up(rows, out, factor=1):
    out.copy_(rows.float().sum(1) * factor)


vars(MODULE).update(
    moe_wna16_marlin_gemm=gemm, silu_and_mul=silu_and_mul, swiglu_oai_split=clamped_swiglu, moe_sum_reduce=add_up
)
import_module("sglang.srt.layers.moe.fused_moe_triton").moe_align_block_size = sort
import_module("sglang.kernels.ops.moe.moe_align_single_token").moe_align_single_token = sort
import_module("sglang.kernels.ops.moe.moe_topk_sum").moe_topk_sum = add_up
import_module("sglang.kernels.ops.quantization.awq_marlin_repack").awq_marlin_repack = lambda words, *_: (
    MARLIN.awq_repack(words)
)
marlin_utils_fp4.gptq_marlin_repack = lambda b_q_weight, **_: MARLIN.gptq_repack(b_q_weight)
for module in (marlin_utils_fp4, compressed_tensors_wNa16_moe):
    module.marlin_make_workspace = marlin_workspace
_op = torch.ops.sglang.fused_marlin_moe.default
torch.library.register_kernel(_op, "cpu", partial(_op.redispatch, torch.DispatchKeySet(torch.DispatchKey.CUDA)))
