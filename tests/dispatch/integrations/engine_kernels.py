"""The CPU standing in for the engines' CUDA kernels. Each notes that it ran."""

import torch

from dispatch import int4
from tests.dispatch.integrations.checkpoints import FP8, spread

ran = []


def engine_calls():
    """Of its kernel for experts."""
    return ran.count("experts")


def gemms():
    return [name for name in ran if name != "quantize"]


def scaled_mm(name, a, weight, scale_a, scale_w, bias=None):
    """`weight` is [N, K], and its scales lie the same way."""
    ran.append(name)
    product = (a.float() * spread(scale_a, *a.shape)) @ (weight.float() * spread(scale_w, *weight.shape)).T
    return product if bias is None else product + bias


def deep_gemm(tokens, weights, out, *_, **__):
    (a, scale_a), (weight, scale_w) = tokens, weights
    assert scale_a.stride(0) == 1 or len(a) == 1
    assert weight.is_contiguous()
    assert scale_w.is_contiguous()
    out.copy_(scaled_mm("deep_gemm", a, weight, scale_a, scale_w))


def machete_prepack(words):
    """`words` is [K / 8, N], with neighbours along K in each. The result has that shape, and our order of codes."""
    assert words.t().is_contiguous()
    codes = (words.t()[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
    return int4.pack(codes, torch.ones(len(codes), 1).bfloat16()).codes.view(words.shape)


def machete_codes(packed):
    rows, n = packed.shape
    return int4.unpack(int4.Int4Weight(packed.view(rows // 8, -1), torch.ones(1, n).bfloat16()))[0]


def machete(a, packed, code_bias, scales, offsets, group_size):
    """It has the real kernel's checks, and like it rounds each weight once."""
    ran.append("machete")
    (_, k), n = a.shape, packed.shape[1]
    assert (len(packed) * 8, n % 128, a.stride(1), code_bias) == (k, 0, 1, 8 if offsets is None else 0)
    assert group_size in (-1, 64, 128)
    for each in (scales, offsets):
        assert each is None or (each.shape, each.dtype) == ((1 if group_size < 0 else -(-k // group_size), n), a.dtype)
    weight = (machete_codes(packed).double() - code_bias) * spread(scales.T, n, k)
    weight += 0 if offsets is None else spread(offsets.T, n, k)
    return (a.float() @ weight.to(a.dtype).float().T).to(a.dtype)


def quantize(x, values, scales, *, e8m0=False):
    """Fills `values` and `scales`, whose shape says how the elements are grouped."""
    if not torch.compiler.is_compiling():
        ran.append("quantize")
    largest = x.float().reshape(scales.numel(), -1).abs().amax(1).clamp(min=1e-10) / torch.finfo(FP8).max
    scales.copy_((largest.log2().ceil().exp2() if e8m0 else largest).view(scales.shape))
    quantize_by(x, values, scales)


def quantize_by(x, values, scales):
    values.copy_((x.float() / spread(scales, *x.shape)).clamp(-448, 448))


def operands(op, m=5, n=256, k=384):
    """As the tuner gives them, and their product."""
    a, weight = torch.randn(m, k).to(FP8), torch.randn(n, k).to(FP8)
    tokens, across, down = {"fp8_block": (m, k // 128, n // 128), "fp8_tensor": (1, 1, 1)}.get(op, (m, 1, n))
    scale_a, scale_w = torch.rand(across, tokens).t(), torch.rand(down, across)
    return a, weight, scale_a, scale_w.t(), scaled_mm("reference", a, weight, scale_a, scale_w)
