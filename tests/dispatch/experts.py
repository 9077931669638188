"""Random layers of experts, and their result in float64 by a loop over tokens."""

from typing import NamedTuple

import torch

import dispatch
from dispatch.backends.families.moe import W13Order
from dispatch.formats.int4.marlin import permute_channels
from dispatch.formats.mx import marlin
from dispatch.ops.elementwise import ACTIVATIONS
from dispatch.ops.moe.fallback import ExpertWeights
from tuning_tables import Op


class Routed(NamedTuple):
    x: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor


def tokens_dtype(op, otherwise=torch.bfloat16):
    return torch.float16 if op in (Op.MOE_FP16, Op.MOE_INT4_FP16) else otherwise


def int4_weights(count, n, k, dtype=torch.bfloat16, group_size=128, zero_points=False):
    """Each expert's w13, and each one's w2. Every group has a size and a mean of its own."""
    generator = torch.Generator().manual_seed(count + n + k)

    def weight(rows, columns):
        sizes, means = torch.rand(2, rows, columns // 32, generator=generator).repeat_interleave(32, 2)
        values = (torch.randn(rows, columns, generator=generator) + 3 * means - 1.5) * 4**sizes / (3 * columns**0.5)
        return dispatch.int4.quantize(values, group_size, zero_points=zero_points, dtype=dtype)

    return [[weight(*shape) for _ in range(count)] for shape in ((2 * n, k), (k, n))]


def dequantized(experts):
    """An int4 layer with its weights in 16 bits, by way of the dense layout."""
    w13, w2 = (
        torch.stack([dispatch.int4.dequantize_reference(each) for each in dispatch.int4.unpack_experts(*packed)])
        for packed in experts.int4_weights
    )
    return ExpertWeights(Op.MOE_BF16, w13, w2, activation=experts.activation, expert_map=experts.expert_map)


def make_experts(op, count, n, k, *, dtype=torch.bfloat16, device="cpu", group_size=128, zero_points=False, **options):
    """Scales differ by up to 4 times, so that a wrong one shows."""
    generator = torch.Generator().manual_seed(count + n + k)
    dtype = tokens_dtype(op, dtype)
    if op is Op.MOE_MXFP4_MARLIN:
        return in_marlins_layout(make_experts(Op.MOE_MXFP4, count, n, k, device=device))._replace(**options)
    if op.is_int4:
        first, second = (
            [each if each is None else each.to(device) for each in dispatch.int4.pack_experts(weights)]
            for weights in int4_weights(count, n, k, dtype, group_size, zero_points)
        )
        zeros = {"w13_zero_points": first[2], "w2_zero_points": second[2]}
        return ExpertWeights(op, first[0], second[0], first[1], second[1], **zeros | options)

    def weight(rows, columns):
        values = torch.randn(count, rows, columns, generator=generator)
        if op.is_mx:  # large enough that the SwiGLU clamps some values
            sizes = 2 ** (2 * torch.rand(count, rows, columns // 32, generator=generator)) / columns**0.5
            parts = dispatch.mx.quantize((values * sizes.repeat_interleave(32, 2)).flatten(0, 1))
            return [each.to(device) for each in dispatch.mx.pack_experts(*(p.view(count, rows, -1) for p in parts))]
        if not op.is_fp8:
            return (values / columns**0.5).to(device, dtype), None
        shape = (-(-rows // 128), -(-columns // 128)) if op.is_blockwise else (rows, 1) if op.is_rowwise else ()
        scales = 2 ** (2 * torch.rand(count, *shape, generator=generator) - 1) / columns**0.5
        return values.to(torch.float8_e4m3fn).to(device), scales.to(device)

    (w13, w13_scale), (w2, w2_scale) = weight(2 * n, k), weight(k, n)
    if op.is_mx:
        biases = [torch.randn(count, rows, generator=generator).to(device) for rows in (2 * n, k)]
        options = {"w13_bias": biases[0], "w2_bias": biases[1]} | options
    return ExpertWeights(op, w13, w2, w13_scale, w2_scale, **options)


def in_marlins_layout(experts):
    """A swizzled MXFP4 layer with its biases in bf16, as SGLang prepares it for Marlin."""

    def gate_first(rows):
        return torch.cat([rows[:, ::2], rows[:, 1::2]], 1)

    w13, w13_scale = marlin.pack_experts(*map(gate_first, dispatch.mx.unpack_experts(experts.w13, experts.w13_scale)))
    w2, w2_scale = marlin.pack_experts(*dispatch.mx.unpack_experts(experts.w2, experts.w2_scale))
    first, second = (permute_channels(each).bfloat16() for each in (gate_first(experts.w13_bias), experts.w2_bias))
    return ExpertWeights(Op.MOE_MXFP4_MARLIN, w13, w2, w13_scale, w2_scale, w13_bias=first, w2_bias=second)


def with_padded_swizzle(experts):
    """A swizzled layer whose elements lie in padded tensors. No padding is zero, so that any use of it shows."""

    def padded(values):
        count, lines, width = values.shape
        whole = values.new_full((count, lines + -lines % 64, width + -width % 256), 0x5A)
        return whole[:, :lines, :width].copy_(values)

    return experts._replace(w13=padded(experts.w13), w2=padded(experts.w2))


def in_order(rows, order):
    """Gate-first rows of w13, or of its scales, in another order."""
    if order is W13Order.GATE_FIRST or rows is None or rows.numel() == len(rows):
        return rows
    return rows[:, row_places(rows.shape[1], order)].contiguous()


def row_places(count, order):
    gate, up = torch.arange(count).chunk(2)
    group = 32 if order is W13Order.INTERLEAVED else len(gate)
    return torch.stack([up.view(-1, group), gate.view(-1, group)], 1).flatten()


def make_tokens(m, k, experts, top_k, *, dtype=torch.bfloat16, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(m + seed)
    x = torch.randn(m, k, generator=generator) * 2 ** (2 * torch.rand(m, 1, generator=generator) - 1)
    weights, ids = torch.rand(m, experts, generator=generator).topk(top_k)
    return Routed(x.to(device, dtype), weights.to(device), ids.to(device, torch.int32))


def mxfp4_weight(values, scales):
    """One packed expert in float64."""
    (pairs,), (exponents,) = (marlin if values.dtype == torch.int32 else dispatch.mx).unpack_experts(
        values[None].cpu(), scales[None].cpu()
    )
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    codes = torch.stack([pairs % 16, pairs // 16], 2).flatten(1).long()
    return torch.cat([sizes, -sizes])[codes] * (2 ** (exponents.double() - 127)).repeat_interleave(32, 1)


def gpt_oss_expert(experts, at, x, rounded=lambda gated: gated):
    """One MXFP4 expert's output for float64 tokens."""
    first, second = (0 if bias is None else bias[at].cpu() for bias in map(experts.bias, (0, 1)))
    gate_up = x @ mxfp4_weight(experts.w13[at], experts.w13_scale[at]).T + first
    gate, up = gate_up.chunk(2, 1) if experts.op.has_tiled_experts else gate_up.unflatten(1, (-1, 2)).unbind(2)
    gate, up = gate.minimum(torch.tensor(7)), up.minimum(torch.tensor(7)).maximum(torch.tensor(-7))
    gated = rounded((up + 1) * gate / (1 + torch.exp(-1.702 * gate)))
    return gated @ mxfp4_weight(experts.w2[at], experts.w2_scale[at]).T + second


def exact_moe(experts, routed):
    """With the weights as they are stored, and no rounding or quantising of anything else."""
    experts = dequantized(experts) if experts.op.is_int4 else experts

    def wide(weights, scales, at):
        matrix = weights[at].cpu().double()
        if scales is None:
            return matrix
        scale = scales[at].cpu().double()
        if experts.op.is_blockwise:
            scale = torch.kron(scale.contiguous(), torch.ones(128, 128))[: len(matrix), : matrix.shape[1]]
        return matrix * (scale if experts.op.is_blockwise else scale.reshape(-1, 1))

    def expert(at, tokens):
        if experts.op.is_mx:
            return gpt_oss_expert(experts, at, tokens)
        gate, up = (tokens @ wide(experts.w13, experts.w13_scale, at).T).chunk(2, 1)
        return (ACTIVATIONS[experts.activation](gate) * up) @ wide(experts.w2, experts.w2_scale, at).T

    x, weights, ids = (each.cpu() for each in routed)
    places = range(len(experts.w13)) if experts.expert_map is None else experts.expert_map.tolist()
    out = torch.zeros(x.shape, dtype=torch.float64)
    for given, place in enumerate(places):
        tokens, slots = (ids.long() == given).nonzero().T
        if 0 <= place < len(experts.w13) and len(tokens):
            out.index_add_(0, tokens, expert(place, x[tokens].double()) * weights[tokens, slots, None])
    return out


def assert_right(result, experts, routed):
    """Each token on its own. Quantising twice to e4m3 costs about 5%."""
    expected = exact_moe(experts, routed)
    sound = expected.isfinite().all(1)
    errors = (result.cpu().double() - expected).norm(dim=1)[sound]
    allowed = (0.11 if experts.op.is_fp8 else 0.012) * expected.norm(dim=1)[sound]
    assert result.shape == expected.shape
    assert (errors <= allowed).all(), (errors / expected.norm(dim=1)[sound]).tolist()


def call_moe(experts, routed, **options):
    """`dispatch.moe` for these."""
    return dispatch.moe(**routed._asdict() | experts.arguments() | options)
