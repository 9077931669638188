import ml_dtypes
import numpy as np
import pytest
import torch

import dispatch
from dispatch import mx
from dispatch.formats.dequantizing import dequantizer
from dispatch.formats.mx import kernel
from tuning_tables import InputError, Op

ELEMENTS = {"mxfp8": (ml_dtypes.float8_e4m3fn, 8, 448), "mxfp4": (ml_dtypes.float4_e2m1fn, 2, 6)}


def independent(weight, form):
    """The specification's conversion, on ml_dtypes' elements and scales."""
    kind, largest_exponent, largest = ELEMENTS[form]
    blocks = weight.double().numpy().reshape(len(weight), -1, 32)
    exponents = np.clip(np.frexp(np.abs(blocks).max(2, keepdims=True))[1] - 1 - largest_exponent, -127, 127)
    scales = np.exp2(exponents).astype(ml_dtypes.float8_e8m0fnu)
    elements = np.clip(blocks / np.exp2(exponents), -largest, largest).astype(kind)
    return (elements.astype(float) * scales.astype(float)).reshape(weight.shape), scales.view(np.uint8)[..., 0]


@pytest.mark.parametrize("form", ELEMENTS)
def test_values_agree_with_an_independent_implementation(form):
    torch.manual_seed(0)
    ties = torch.arange(-16, 16) * torch.tensor([[0.25], [0.375], [0.4375], [29.0], [2.0**-9]])
    ties[:, 0] = ELEMENTS[form][2]
    spread = torch.randn(1100, 32) * torch.logspace(-36, 36, 1100)[:, None]
    weight = torch.cat([ties, ties.nextafter(torch.tensor(0.0)), spread, torch.full((1, 32), 2.0**-130)]).repeat(1, 2)
    elements, scales = mx.quantize(weight, form)
    values, exponents = independent(weight, form)
    assert np.array_equal(scales.numpy(), exponents)
    assert np.array_equal(mx.dequantize(elements, scales, torch.float32).numpy(), values)


def test_the_first_of_two_elements_is_in_the_low_half():
    elements, scales = mx.quantize(torch.tensor([[0.5, -6.0] + [0] * 30]))
    assert (int(elements[0, 0]), int(scales)) == (0xF1, 127)


@pytest.mark.parametrize("form", ELEMENTS)
def test_zeros_stay_zero_and_a_nan_takes_only_its_block(form):
    weight = torch.zeros(2, 96)
    weight[0, 40], weight[1, 70] = torch.nan, torch.inf
    elements, scales = mx.quantize(weight, form)
    assert scales.tolist() == [[0, 255, 0], [0, 0, 255]]
    blocks = mx.dequantize(elements, scales).view(2, 3, 32)
    assert torch.equal(blocks.isnan().all(2), scales == 255)
    assert not blocks[scales == 0].any()


def test_bad_input_is_named():
    elements, scales = mx.quantize(torch.ones(4, 64))
    for call in (
        lambda: mx.quantize(torch.ones(4, 48)),
        lambda: mx.quantize(torch.ones(4, 64), "bf16"),
        lambda: mx.dequantize(elements, scales[:, :1]),
        lambda: dispatch.mx_linear(torch.ones(1, 64), elements.float(), scales),
    ):
        with pytest.raises(InputError):
            call()


@pytest.mark.parametrize("form", ELEMENTS)
def test_the_dequantise_kernel_compiles_without_spills(form):
    programs = [kernel.program(Op(form), half, arch) for half, arch in ((False, 89), (True, 90))]
    assert [each.build().spill_bytes for each in programs] == [0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ELEMENTS)
def test_the_dequantise_kernel_gives_the_references_bits(hopper, fresh_dequantizers, form, dtype):
    elements, scales = mx.quantize(torch.randn(5, 544, device=hopper.device), form)
    out = torch.empty(5, 544, dtype=dtype, device=hopper.device)
    launch = dequantizer(kernel.program, Op(form), dtype == torch.float16, 0, 3, out.numel() // 8)
    hopper.run(lambda stream, **at: launch(stream, *at.values()), elements=elements, out=out, scales=scales)
    assert torch.equal(out, mx.dequantize_reference(elements, scales, dtype))
