"""Random layers of experts, and their result in float64 by a loop over tokens."""

from typing import NamedTuple

import torch

import dispatch
from dispatch.backends.families.moe import W13Order
from dispatch.ops.elementwise import ACTIVATIONS
from dispatch.ops.moe.fallback import ExpertWeights
from tuning_tables import Op


class Routed(NamedTuple):
    x: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor


def make_experts(op, count, n, k, *, dtype=torch.bfloat16, device="cpu", **options):
    """Scales differ by up to 4 times, so that a wrong one shows."""
    generator = torch.Generator().manual_seed(count + n + k)
    dtype = torch.float16 if op is Op.MOE_FP16 else dtype

    def weight(rows, columns):
        values = torch.randn(count, rows, columns, generator=generator)
        if not op.is_fp8:
            return (values / columns**0.5).to(device, dtype), None
        shape = (-(-rows // 128), -(-columns // 128)) if op.is_blockwise else (rows, 1) if op.is_rowwise else ()
        scales = 2 ** (2 * torch.rand(count, *shape, generator=generator) - 1) / columns**0.5
        return values.to(torch.float8_e4m3fn).to(device), scales.to(device)

    (w13, w13_scale), (w2, w2_scale) = weight(2 * n, k), weight(k, n)
    return ExpertWeights(op, w13, w2, w13_scale, w2_scale, **options)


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


def exact_moe(experts, routed):
    """With the weights as they are stored, and no rounding or quantising of anything else."""

    def wide(weights, scales, at):
        matrix = weights[at].cpu().double()
        if scales is None:
            return matrix
        scale = scales[at].cpu().double()
        if experts.op.is_blockwise:
            scale = torch.kron(scale.contiguous(), torch.ones(128, 128))[: len(matrix), : matrix.shape[1]]
        return matrix * (scale if experts.op.is_blockwise else scale.reshape(-1, 1))

    x, weights, ids = (each.cpu() for each in routed)
    places = range(len(experts.w13)) if experts.expert_map is None else experts.expert_map.tolist()
    out = torch.zeros(x.shape, dtype=torch.float64)
    for given, place in enumerate(places):
        tokens, slots = (ids.long() == given).nonzero().T
        if 0 <= place < len(experts.w13) and len(tokens):
            gate, up = (x[tokens].double() @ wide(experts.w13, experts.w13_scale, place).T).chunk(2, 1)
            rows = (ACTIVATIONS[experts.activation](gate) * up) @ wide(experts.w2, experts.w2_scale, place).T
            out.index_add_(0, tokens, rows * weights[tokens, slots, None])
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
    named = {name: value for name, value in experts._asdict().items() if name not in ("op", "w13", "w2")}
    blocks = {"block_shape": [128, 128]} if experts.op.is_blockwise else {}
    return dispatch.moe(routed.x, experts.w13, experts.w2, *routed[1:], **named | blocks | options)
