"""Runs in vLLM's environment. The platform and the CUTLASS call are stood in for, since there is no card."""

import itertools
import os
from unittest import mock

import torch
from vllm import _custom_ops, envs
from vllm.config import DeviceConfig, LoggingConfig, VllmConfig, set_current_vllm_config
from vllm.logger import configure_logging
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import PlatformEnum, current_platform
from vllm.plugins import load_general_plugins

import dispatch
from dispatch.ops.scaled_fallback import reference_scaled_mm

FP8 = torch.float8_e4m3fn
enabled = os.environ["DISPATCH_ENABLE"] == "1"
configure_logging(LoggingConfig())  # as each worker does
load_general_plugins()
assert ("DISPATCH_ENABLE" in envs.compile_factors()) == enabled


def cutlass(a, b, scale_a, scale_b, out_dtype, bias=None):
    arrived.append((tuple(scale_a.shape), tuple(scale_b.shape)))
    return reference_scaled_mm("fp8_row", a, b, scale_a, scale_b, bias).to(out_dtype)


def layer_and_kernel(static, n):
    activations = keys.kFp8StaticTensorSym if static else keys.kFp8DynamicTokenSym
    weights = keys.kFp8StaticTensorSym if static else keys.kFp8StaticChannelSym
    config = linear.FP8ScaledMMLinearLayerConfig(
        weight_quant_key=weights,
        activation_quant_key=activations,
        weight_shape=(n, 64),
        input_dtype=torch.bfloat16,
        out_dtype=torch.bfloat16,
    )
    with mock.patch.object(type(current_platform), "_enum", PlatformEnum.CUDA):
        chosen = linear.choose_scaled_mm_linear_kernel(
            config, linear._POSSIBLE_FP8_KERNELS, 90, quantization="fp8_w8a8"
        )
    assert chosen.__name__ == ("GemmDispatchFP8LinearKernel" if enabled else "CutlassFP8ScaledMMLinearKernel")
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(torch.randn(n, 64).to(FP8).t(), requires_grad=False)
    layer.weight_scale = torch.nn.Parameter(torch.full((1,) if static else (n, 1), 0.5), requires_grad=False)
    layer.input_scale = torch.tensor([0.02]) if static else None
    kernel = chosen(config, ["weight", "weight_scale", "input_scale", "input_scale_ub"])
    kernel.quant_fp8.forward = kernel.quant_fp8.forward_native
    plain = layer.weight.float() / 2
    kernel.process_weights_after_loading(layer)
    return layer, kernel, plain


arrived = []
mock.patch("vllm.model_executor.kernels.linear.scaled_mm.cutlass.cutlass_fp8_supported", lambda: True).start()
with (
    set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))),
    mock.patch.object(_custom_ops, "cutlass_scaled_mm", cutlass),
):
    for layer, kernel, plain in [layer_and_kernel(*form) for form in itertools.product((False, True), (32, 40))]:
        x, bias = torch.randn(2, 3, 64).bfloat16(), torch.randn(plain.shape[1]).bfloat16()
        expected = x.float() @ plain + bias
        assert (kernel.apply_weights(layer, x, bias) - expected).norm() < 0.05 * expected.norm()

assert arrived == [((6, 1), (32, 1)), ((6, 1), (48, 1)), ((1,), (1,)), ((1,), (1,))], arrived
missed = {(miss.op, miss.m, miss.n, miss.k) for miss in dispatch.stats().by_miss}
assert missed == ({("fp8_row_fast", 6, 32, 64), ("fp8_tensor_fast", 6, 32, 64)} if enabled else set()), missed
