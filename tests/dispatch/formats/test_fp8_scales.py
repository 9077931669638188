"""Every call that takes FP8 scales reads the same values from each dtype that can hold them."""

import pytest
import torch

import dispatch
from dispatch.backends.quantization import Quantization, ScaleMode
from dispatch.ops.elementwise import StepOperands, elementwise
from dispatch.tensors.layouts import FP8
from tests.dispatch.expert_rows import layer, tune
from tests.dispatch.experts import assert_right, call_moe
from tests.dispatch.tensors import counts, for_engine, normal
from tuning_tables import InputError, Op

pytestmark = pytest.mark.usefixtures("hopper_or_stand_in")

FORMS = {
    "uint8": lambda scales: scales.to(torch.float8_e8m0fnu).view(torch.uint8),
    "e8m0": lambda scales: scales.to(torch.float8_e8m0fnu),
    "bf16": torch.Tensor.bfloat16,
    "fp16": torch.Tensor.half,
}
SHAPES = {"fp8_tensor": ((), ()), "fp8_row": ((8, 1), (512, 1)), "fp8_block": ((8, 2), (4, 2))}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def powers_of_two(like):
    return like.abs().clamp(0.01, 1).log2().round().exp2().float()


def scaled_mm(x, weight, x_scale, weight_scale):
    return dispatch.scaled_mm(x.to(FP8), weight.t(), x_scale, weight_scale.t())


def gated_linear(x, weight, x_scale, weight_scale):
    return dispatch.gated_linear(x.to(FP8), weight, x_scale=x_scale, weight_scale=weight_scale)


def lora_linear(x, weight, x_scale, weight_scale):
    adapters = x.new_ones(1, 8, 256), x.new_ones(1, 512, 8) / 64, x.new_zeros(8).int()
    return dispatch.lora_linear(x, weight, *adapters, x_quantized=x.to(FP8), x_scale=x_scale, weight_scale=weight_scale)


@each_form
@pytest.mark.parametrize("op", SHAPES)
@pytest.mark.parametrize("call", [scaled_mm, gated_linear, lora_linear])
def test_a_dense_call_gives_what_it_gives_for_fp32_scales(tuned, call, op, form):
    x, weight = normal(8, 256), normal(512, 256).to(FP8)
    scales = [powers_of_two(normal(1).view(()) if not shape else normal(*shape)) for shape in SHAPES[op]]
    expected = call(x, weight, *scales)
    tuned(op)
    assert torch.equal(call(x, weight, *map(form, scales)), expected)
    assert torch.equal(call(x, weight, scales[0], form(scales[1])), expected)
    with pytest.raises(InputError, match=r"weight's scale is torch\.int32"):
        call(x, weight, scales[0], scales[1].int())


@each_form
@pytest.mark.parametrize("op", [Op.MOE_FP8_TENSOR_FAST, Op.MOE_FP8_ROW_FAST, Op.MOE_FP8_BLOCK])
def test_experts_read_all_four_scales_and_no_kernel_gets_their_bytes(op, form):
    tune(op)
    experts, routed = layer(op)
    scales = {"w13_scale": powers_of_two(experts.w13_scale), "w2_scale": powers_of_two(experts.w2_scale)}
    scales |= {name: routed.topk_weights.new_tensor(0.25) for name in ("a1_scale", "a2_scale")}
    experts = experts._replace(**scales)
    for name, each in scales.items():
        result = call_moe(experts, routed, **{name: form(each)})
        assert_right(result, experts, routed)
    assert counts() == ((2, 2) if op.is_blockwise else (0, 4))
    with pytest.raises(InputError, match=r"w2_scale is torch\.int32"):
        call_moe(experts, routed, w2_scale=experts.w2_scale.int())


@each_form
def test_a_fixed_scale_for_quantising(form):
    x = normal(4, 256)
    scale = x.new_tensor([0.125], dtype=torch.float32)
    (values,) = elementwise(StepOperands(x, scale=form(scale)), Quantization(ScaleMode.FIXED))
    assert torch.equal(values.float(), (x.float() * 8).to(FP8).float())


@each_form
def test_a_plugin_leaves_scales_that_are_not_fp32_to_the_engine(tuned, form):
    tuned("fp8_block")
    a, b = normal(8, 256).to(FP8), normal(512, 256).to(FP8).t()
    scale_a, scale_b = powers_of_two(normal(8, 2)), powers_of_two(normal(2, 4))
    assert isinstance(for_engine(a, b, scale_a, scale_b, fast=False), torch.Tensor)
    assert for_engine(a, b, scale_a, form(scale_b), fast=False) is None
