"""4-bit experts against SGLang's real repacking and kernels. These need a Hopper GPU, and SGLang in the same Python."""

from importlib import import_module

import pytest
import torch

import dispatch
from dispatch.formats.int4.nibbles import words_of
from dispatch.integrations.marlin_experts import layout_fault, with_marlin_zero_points
from dispatch.ops.moe.fallback import ExpertWeights
from tests.dispatch.backends.real_gpu import RealGpu
from tests.dispatch.backends.sm90_moe.launches import BACKEND, prepare
from tests.dispatch.experts import Routed, exact_moe, in_marlins_layout, make_experts, make_tokens, tokens_dtype
from tuner.measure.rivals.moe import router_logits
from tuning_tables import Op, Problem
from tuning_tables.families import Routing

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]  # SGLang compiles Marlin at its first call
ROUTING, MS = Routing(8, 4, 8), (1, 16, 300)


@pytest.fixture
def kernels():
    pytest.importorskip("sglang")
    return import_module("dispatch.integrations.sglang.experts_kernel")


def layers(name):
    return import_module(f"sglang.srt.layers.{name}")


def check_errors(experts, theirs, dtype=torch.bfloat16, chance=1.0, **options):
    """Our best guess at each M is at least as near float64 as `theirs`, which takes the tokens and their routing.

    Where both round at the same steps, either error may be the larger by the factor `chance`.
    """
    gpu, (_, k, n) = RealGpu(), experts.sizes
    for m in MS:
        x, weights, ids = make_tokens(m, k, ROUTING.experts, ROUTING.top_k, dtype=dtype, device="cuda")
        routed = Routed(x, weights / weights.sum(1, keepdim=True), ids)
        config = BACKEND.space(Problem(experts.op, m, n, k, ROUTING.dims_with(experts.grouping)), gpu.limits)[0].config
        launch, operands = prepare(gpu, config, experts, routed, ours := torch.empty_like(x), **options)
        gpu.run(launch, **operands)
        exact = exact_moe(experts, routed)
        our_error, their_error = (float((each.cpu() - exact).norm() / exact.norm()) for each in (ours, theirs(*routed)))
        print(f"{experts.op} M={m}: our error is {our_error:.5f}, and SGLang's {their_error:.5f}")
        assert our_error / chance <= their_error < 0.02


def check_marlin(kernels, experts, dtype=torch.bfloat16):
    check_errors(experts, kernels.load_layer(experts, dtype, ROUTING.top_k, "marlin"), dtype, marlin_zero_points=True)
    load = import_module("dispatch.integrations.sglang.experts_marlin_kernel").load_marlin
    assert layout_fault("sglang", torch.cuda.get_device_capability(), load, experts) is None


@pytest.mark.parametrize(
    ("op", "group_size", "zero_points"),
    [(Op.MOE_INT4_BF16, 128, False), (Op.MOE_INT4_BF16, 32, False), (Op.MOE_INT4_FP16, 128, True)],
)
def test_int4_is_as_sglang_repacks_it_and_as_exact_as_marlin(kernels, op, group_size, zero_points):
    experts = make_experts(
        op, ROUTING.experts, 768, 2048, device="cuda", group_size=group_size, zero_points=zero_points
    )
    utils = layers("quantization.marlin_utils")
    repack = import_module("sglang.srt.hardware_backend.gpu.quantization.gptq_kernels").gptq_marlin_repack
    for ours, stored in zip(experts.int4_weights, with_marlin_zero_points(experts).int4_weights, strict=True):
        codes, scales, zeros = dispatch.int4.unpack(dispatch.int4.unpack_experts(*ours.chosen(slice(1, 2)))[0])
        (n, k), no_order = codes.shape, torch.empty(0, dtype=torch.int32, device="cuda")
        assert torch.equal(stored.codes[1], repack(words_of(codes).T.contiguous(), no_order, k, n, 4))
        assert torch.equal(stored.scales[1], utils.marlin_permute_scales(scales.T, k, n, group_size))
        if zero_points:
            assert torch.equal(stored.zero_points[1], utils.marlin_zero_points(zeros.T.int(), k // group_size, n, 4))
    check_marlin(kernels, experts, tokens_dtype(op))


def test_mxfp4_is_as_sglang_repacks_it_and_as_exact_as_marlin(kernels):
    swizzled, layer = make_experts(Op.MOE_MXFP4, ROUTING.experts, 1536, 3072, device="cuda"), torch.nn.Module()
    names = [f"{gemm}_{part}" for gemm in ("w13", "w2") for part in ("weight", "weight_scale", "weight_bias")]
    first = (*dispatch.mx.unpack_experts(swizzled.w13, swizzled.w13_scale), swizzled.w13_bias.bfloat16())
    second = (*dispatch.mx.unpack_experts(swizzled.w2, swizzled.w2_scale), swizzled.w2_bias.bfloat16())
    for name, each in zip(names, (*first, *second), strict=True):
        layer.register_parameter(name, torch.nn.Parameter(each, requires_grad=False))
    layers("quantization.marlin_utils_fp4").deinterleave_moe_mxfp4_w13_for_marlin(layer)
    layers("quantization.marlin_utils_fp4").prepare_moe_mxfp4_layer_for_marlin(layer)
    ours = in_marlins_layout(swizzled)
    for name in names:
        mine = getattr(ours, name.replace("_weight", ""))
        assert torch.equal(getattr(layer, name).data.view(torch.uint8), mine.view(torch.uint8)), name
    check_marlin(kernels, ours)


def test_mxfp4_runs_on_sglangs_swizzled_tensors_and_is_as_exact_as_openais_kernels(kernels):
    ours = make_experts(Op.MOE_MXFP4, ROUTING.experts, 1472, 2880, device="cuda")
    if (theirs := kernels.load_layer(ours, torch.bfloat16, ROUTING.top_k, "triton")) is None:
        pytest.skip("this release of SGLang does not run OpenAI's kernels")
    stored = import_module("dispatch.integrations.sglang.experts_swizzled").weights_of(theirs.method, theirs.layer)
    experts = ExpertWeights(Op.MOE_MXFP4, **stored)
    check_errors(experts, lambda x, weights, ids: theirs(x, router_logits(experts, weights, ids)), chance=1.05)
    weights, ids = make_tokens(5, 64, ROUTING.experts, ROUTING.top_k, device="cuda")[1:]
    logits = router_logits(experts, weights, ids).bfloat16()
    chosen = import_module("dispatch.integrations.sglang.experts_swizzled_kernel").choose_experts(logits, ROUTING.top_k)
    dense = torch.zeros(logits.shape, device="cuda").scatter(1, chosen[1].long(), chosen[0])
    torch.testing.assert_close(dense, logits.float().softmax(1), rtol=0, atol=1e-3)
