"""The small kernels against float64, on the emulator and on a GPU."""

import math

import pytest
import torch

from dispatch.backends.activations import Activation
from dispatch.backends.elementwise.launch import ElementwiseLaunch, RowLayout
from dispatch.backends.elementwise.program import (
    ElementwiseSpec,
    RowSplit,
    program_for,
    quantizer_programs,
    quantizer_spec,
)
from dispatch.backends.quantization import Quantization, ScaleMode
from dispatch.errors import UnsupportedCallError
from dispatch.formats.fp8.quantize import quantize_reference
from dispatch.ops.elementwise import ACTIVATIONS, StepOperands, elementwise_fallback, empty_results
from tests.dispatch.backends.gemms import guarded, relative_error
from tests.dispatch.tensors import dequantized
from tuning_tables import Op

EPSILON = 1e-5
NONE, FIXED, TOKEN, GROUP = map(Quantization, ScaleMode)
ADD_NORM, SILU = ElementwiseSpec(norm=True, residual=True), ElementwiseSpec(activation=Activation.SILU)
NO_SUM, THREE_TERMS = ADD_NORM._replace(drops_sum=True), ADD_NORM._replace(earlier=True)


def operands(work, m, width, device):
    """RowLayout of unlike sizes, with NaN between them. The last is all zeros."""
    torch.manual_seed(width)
    dtype, columns = torch.float16 if work.half else torch.bfloat16, width * (2 if work.activation else 1)
    sizes = (torch.rand(m, 1) * 3 + 0.01) * (torch.arange(m, 0, -1) > (m > 2))[:, None]
    x, residual, earlier = (
        guarded(torch.randn(m, columns) * sizes, dtype, columns + pad, device)[0] for pad in (8, 24, 40)
    )
    weight = (1 + torch.randn(width) / 4).to(device, dtype) if work.norm else None
    scale = torch.full((1,), 0.3, device=device) if work.quantization.scales is ScaleMode.FIXED else None
    return x, scale, weight, EPSILON, residual if work.residual else None, earlier if work.earlier else None


def step_by_step(work, x, scale, weight, epsilon, residual, earlier):
    """As the engines' own kernels round it."""
    residual = residual + earlier if work.earlier else residual
    if work.activation:
        x = ACTIVATIONS[work.activation](x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]
    if work.norm:
        wide = x.float() + (0 if residual is None else residual)
        x = (wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + epsilon)).to(x.dtype) * weight
    return elementwise_fallback(ElementwiseSpec(quantization=work.quantization), StepOperands(x, scale=scale))


def check(gpu, work, m, width):
    x, scale, weight, _, residual, earlier = given = operands(work, m, width, gpu.device)
    results = empty_results(x, m, width, work.quantization, work.stores_sum)
    for each in results:
        each.copy_(torch.full(each.shape, math.nan))
    found = work.quantization.scales in (ScaleMode.TOKEN, ScaleMode.GROUP)
    strides = (each.stride(0) for each in (x, residual, earlier) if each is not None)
    launch = ElementwiseLaunch(work, RowLayout(m, width, *strides), 0, EPSILON)
    outputs = {
        "out": results[0],
        "scales": results[1] if found else scale,
        "sum": results[-1] if work.stores_sum else None,
    }
    gpu.run(launch, x=x, weight=weight, residual=residual, earlier=earlier, **outputs)

    step = StepOperands(x, residual, weight, scale, earlier)
    plain, unfused = elementwise_fallback(work, step, EPSILON), step_by_step(work, *given)
    exact = elementwise_fallback(work._replace(quantization=NONE), step._replace(x=x.double()), EPSILON)[0]
    ours, theirs = (dequantized(each[0], each[1] if found else scale) for each in (results, unfused))
    rounding = torch.finfo(results[0].dtype).eps / 2
    assert ((ours - exact).abs() <= 1.01 * rounding * exact.abs() + 1e-3 * exact.abs().amax(1, keepdim=True)).all()
    assert relative_error(ours, exact) <= relative_error(theirs, exact) * (1 + 1 / math.sqrt(m * width))
    if found:
        torch.testing.assert_close(results[1], plain[1], rtol=1e-5, atol=0)
    if work.stores_sum:
        assert torch.equal(results[-1], plain[-1])


@pytest.mark.parametrize(
    ("work", "m", "width"),
    [
        (ElementwiseSpec(norm=True), 1, 264),
        (ADD_NORM._replace(half=True), 3, 4104),
        (ADD_NORM._replace(quantization=TOKEN), 3, 4104),
        (ADD_NORM._replace(quantization=FIXED), 3, 256),
        (ADD_NORM._replace(quantization=Quantization(ScaleMode.GROUP, power_of_two=True)), 5, 640),
        (NO_SUM._replace(quantization=TOKEN), 3, 4104),
        (NO_SUM, 1, 264),
        (THREE_TERMS._replace(half=True), 3, 4104),
        (THREE_TERMS._replace(quantization=GROUP), 5, 640),
        (SILU, 3, 1032),
        (SILU._replace(quantization=TOKEN), 3, 8200),
        (SILU._replace(quantization=GROUP), 257, 384),
        (
            ElementwiseSpec(True, activation=Activation.GELU, quantization=Quantization(ScaleMode.GROUP, padding=1)),
            3,
            1152,
        ),
        (ElementwiseSpec(activation=Activation.GELU_TANH, quantization=FIXED), 3, 512),
        (ElementwiseSpec(quantization=TOKEN), 3, 8),
        (ElementwiseSpec(quantization=GROUP), 6, 128),
    ],
)
def test_the_result_is_right_and_no_worse_than_step_by_step(hopper, work, m, width):
    check(hopper, work, m, width)


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
@pytest.mark.parametrize("quantization", [NONE, TOKEN, GROUP])
@pytest.mark.parametrize(
    ("work", "width"),
    [(ADD_NORM, 5120), (ADD_NORM, 16384), (NO_SUM, 4096), (THREE_TERMS, 16384), (SILU, 14336), (SILU, 32768)],
)
def test_the_sizes_of_real_models(hopper, work, width, quantization):
    for m in (1, 64, 1001):
        check(hopper, work._replace(quantization=quantization), m, width)


@pytest.mark.parametrize(
    "work",
    [
        ADD_NORM._replace(quantization=GROUP),
        THREE_TERMS._replace(quantization=TOKEN),
        SILU._replace(quantization=TOKEN),
    ],
)
def test_the_widest_rows_fit_a_block_and_do_not_spill(work):
    widest = max(filter(work.fits, range(128, 1 << 16, 128)))
    for rows in (1, 4096):
        split = RowSplit.of(work, rows, widest)
        assert (split.threads, split.pieces * split.threads * split.steps * 8) == (1024, widest)
        assert not program_for(work, split).build().spill_bytes
    with pytest.raises(UnsupportedCallError, match="no kernel"):
        ElementwiseLaunch(work, RowLayout(1, widest + 128, 1 << 17), 0)


@pytest.mark.parametrize("mode", [ScaleMode.FIXED, ScaleMode.TOKEN, ScaleMode.GROUP])
@pytest.mark.parametrize(
    ("m", "width", "half"), [(5, 200, False), (257, 136, True), (3, 4104, True), (2, 53256, False)]
)
def test_an_fp8_layers_quantiser_gives_the_references_bits_at_any_width(hopper, mode, m, width, half):
    spec = quantizer_spec(half, mode)
    x, fixed, *_ = operands(spec, m, width, hopper.device)
    x[0, -1] = 50  # so that only the last piece of a wide row holds its amax
    out, scales = [*empty_results(x, m, width, spec.quantization), fixed][:2]
    hopper.run(ElementwiseLaunch(spec, RowLayout(m, width, x.stride(0)), 0), x=x, out=out, scales=scales)
    values, expected = quantize_reference(x, fixed, groups=mode is ScaleMode.GROUP)
    assert torch.equal(scales, expected)
    assert torch.equal(out.view(torch.uint8), values.view(torch.uint8))


@pytest.mark.parametrize(
    ("op", "half", "arch"), [(Op.FP8_ROW, False, 89), (Op.FP8_ROW, True, 90), (Op.FP8_BLOCK, True, 89)]
)
def test_the_quantisers_compile_for_ada_and_hopper_without_spills(op, half, arch):
    assert {each.build().spill_bytes for each in quantizer_programs(op, half, arch)} == {0}


@pytest.mark.parametrize(("op", "mode"), [(Op.FP8_ROW, TOKEN), (Op.FP8_ROW, FIXED), (Op.FP8_BLOCK, GROUP)])
def test_warmup_lists_the_quantiser_of_every_size(op, mode):
    spec, listed = quantizer_spec(False, mode.scales), {each.key for each in quantizer_programs(op, False, 90)}
    splits = {RowSplit.of(spec, m, k) for m in (1, 5000) for k in range(8, 140_000, 504)}
    assert {program_for(spec, split).key for split in splits} <= listed
