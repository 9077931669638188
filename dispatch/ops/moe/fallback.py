"""The MoE fallback in PyTorch. It never waits for a GPU.

Rows are sorted into blocks that each belong to one expert, and the blocks are multiplied in batches. Values are rounded
to 16 bits and quantised at the same steps as in the kernels.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tuning_tables import Op
from tuning_tables.keys import Dims
from tuning_tables.weight_formats import SCALE_BLOCK

from ...backends.activations import Activation
from ...formats.fp8.quantize import quantize_reference
from ...formats.fp8.scales import spread_groups
from ...formats.int4 import experts as int4
from ...formats.int4.marlin import permute_channels, sizes_of
from ...formats.mx.experts import layout_of
from ...formats.mx.swizzle import is_padded
from ...tensors.observers import needs_grad
from ...tensors.rounding import rounded_to
from ..elementwise import ACTIVATIONS
from .sorting import sort_rows

CLAMPED_SWIGLU = "swigluoai"
"""vLLM's name for gpt-oss's activation, which MXFP4 experts always have."""
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7
_TOKENS_AT_ONCE = 8192


class ExpertWeights(NamedTuple):
    """One layer's expert weights and scales, as the engines store them."""

    op: Op
    w13: Tensor
    """[experts, 2 N, K]: each expert's gate rows, and then its up rows. In swizzled MXFP4 they alternate."""
    w2: Tensor
    """[experts, K, N]. 4-bit weights are both packed, by their layout's `pack_experts`."""
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    a1_scale: Tensor | None = None
    """A fixed scale for the tokens. Without one, each token gets its own, or one for each 128 elements."""
    a2_scale: Tensor | None = None
    activation: Activation = Activation.SILU
    """MXFP4 ignores it, and has `CLAMPED_SWIGLU`."""
    expert_map: Tensor | None = None
    """For each id that the router gives, the expert's place on this rank, or -1."""
    w13_bias: Tensor | None = None
    """[experts, 2 N]. Only MXFP4 has biases. In Marlin's layout they are permuted."""
    w2_bias: Tensor | None = None
    w13_zero_points: Tensor | None = None
    """Only int4 may have zero points."""
    w2_zero_points: Tensor | None = None

    @property
    def int4_weights(self) -> tuple[int4.Int4Experts, int4.Int4Experts]:
        """An int4 layer's w13 and w2, each with its scales and zero points."""
        assert self.w13_scale is not None and self.w2_scale is not None
        first = int4.Int4Experts(self.w13, self.w13_scale, self.w13_zero_points)
        return first, int4.Int4Experts(self.w2, self.w2_scale, self.w2_zero_points)

    @property
    def grouping(self) -> Dims:
        """The dimensions that the weights' format adds to a key."""
        return self.int4_weights[0].dims if self.op.is_int4 else ()

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of experts, K and N."""
        return stored_sizes(self.w2)

    @property
    def is_contiguous(self) -> bool:
        return self.w13.is_contiguous() and self.w2.is_contiguous()

    @property
    def has_padded_swizzle(self) -> bool:
        """Whether its weights are swizzled MXFP4 with the gaps that triton_kernels leaves."""
        return self.op.has_swizzled_experts and not self.is_contiguous and is_padded(self.w13) and is_padded(self.w2)

    @property
    def activation_name(self) -> str:
        return CLAMPED_SWIGLU if self.op.is_mx else str(self.activation)

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of `dispatch.moe` that make this layer, by name."""
        named = {name: getattr(self, name) for name in self._fields if name != "op"}
        blocks = (SCALE_BLOCK, SCALE_BLOCK) if self.op.is_blockwise else None
        return named | {"activation": self.activation_name, "block_shape": blocks}

    def bias(self, gemm: int) -> Tensor | None:
        """Return any biases of the first or the second GEMM, in the order of its rows."""
        stored = (self.w13_bias, self.w2_bias)[gemm]
        return permute_channels(stored) if stored is not None and self.op.has_tiled_experts else stored

    def gated(self, gate_up: Tensor) -> Tensor:
        """Return the gated values [..., N] for the first GEMM's output [..., 2 N], in its dtype."""
        gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if self.op.has_swizzled_experts else gate_up.chunk(2, -1)
        if not self.op.is_mx:
            return ACTIVATIONS[self.activation](gate) * up
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)


def moe_fallback(
    x: Tensor, experts: ExpertWeights, topk_weights: Tensor, topk_ids: Tensor, weights_on_input: bool = False
) -> Tensor:
    """Return the layer's output for `x` [M, K]. An id that names none of this rank's experts adds nothing."""
    if not topk_ids.numel():
        return x.new_zeros(x.shape)
    tokens, weights, ids = (each.split(_TOKENS_AT_ONCE) for each in (x, topk_weights, topk_ids))
    pieces = zip(tokens, weights, ids, strict=True)
    return torch.cat([_layer(experts, *piece, weights_on_input) for piece in pieces])


def grouped_mm_fallback(a: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """Multiply `a` [M, K] by `weights` [groups, N, K]. `offsets` ends each group's rows, and later rows give zeros."""
    groups, n, _ = weights.shape
    if not len(a) or not groups:
        return a.new_zeros((len(a), n))
    ids = torch.searchsorted(offsets.long().cummax(0).values, torch.arange(len(a), device=a.device), right=True)
    blocks = sort_rows(ids, weights, groups)
    outputs = [torch.bmm(a[sources], weights[chosen].mT).flatten(0, 1) for chosen, sources in blocks.batches]
    return torch.where((ids < groups)[:, None], torch.cat(outputs)[blocks.places], 0)


def stored_sizes(weights: Tensor) -> tuple[int, int, int]:
    """Return the experts, rows and columns that w13 or w2 stands for. Its dtype tells how it is packed."""
    if weights.dtype == torch.int32:
        return sizes_of(weights)
    count, rows, columns = weights.shape
    return (count, 4 * rows, columns // 2) if weights.dtype == torch.uint8 else (count, rows, columns)


def local_ids(topk_ids: Tensor, experts: int, expert_map: Tensor | None) -> Tensor:
    """Return each id's local expert number on this rank, or `experts` for an id that has none."""
    ids = topk_ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[torch.where(known, ids, 0)].long(), -1)
    return torch.where((ids >= 0) & (ids < experts), ids, experts)


def dequantize_experts(op: Op, weights: Tensor, scales: Tensor | None, chosen: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weights of the `chosen` experts in `dtype`, with their scales applied."""
    if scales is None:
        return weights[chosen].to(dtype)
    if op.is_mx:
        return layout_of(op).dequantize_packed(weights[chosen], scales.view(torch.uint8)[chosen]).to(dtype)
    values = weights.view(torch.uint8)[chosen].view(weights.dtype).to(torch.promote_types(dtype, torch.float32))
    _, n, k = values.shape
    if not op.is_blockwise:
        return (values * scales.reshape(len(weights), -1, 1)[chosen]).to(dtype)
    by_row = scales[chosen].repeat_interleave(SCALE_BLOCK, 1)[:, :n, :, None]
    padded = functional.pad(values, (0, -k % SCALE_BLOCK)) if k % SCALE_BLOCK else values
    return (torch.unflatten(padded, 2, (-1, SCALE_BLOCK)) * by_row).flatten(2)[..., :k].to(dtype)


def _layer(experts: ExpertWeights, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, weights_on_input: bool) -> Tensor:
    op, w13, w2, w13_scale, w2_scale, a1_scale, a2_scale, _, expert_map, *_ = experts
    count, top_k, wide = len(w13), topk_ids.shape[1], torch.promote_types(x.dtype, torch.float32)
    dtype, x = x.dtype, x.float() if x.dtype == torch.float16 else x  # fp16 would overflow between the steps
    ids = local_ids(topk_ids, count, expert_map)
    blocks = sort_rows(ids.flatten(), w13, count if expert_map is None else len(expert_map))
    inputs = rounded_to(x[:, None] * topk_weights[..., None], dtype).flatten(0, 1) if weights_on_input else x
    tokens, outputs = _as_quantised(op, inputs, a1_scale), []
    multiplied = wide if op.is_mx else x.dtype  # MXFP4's biases are added to unrounded accumulators

    def linear(rows: Tensor, gemm: int, chosen: Tensor) -> Tensor:
        (weights, scales), bias = ((w13, w13_scale), (w2, w2_scale))[gemm], experts.bias(gemm)
        if op.is_int4:
            matrices = int4.dequantize_packed(experts.int4_weights[gemm].chosen(chosen)).to(multiplied)
        else:
            matrices = dequantize_experts(op, weights, scales, chosen, multiplied)
        out = torch.bmm(rows.to(multiplied), matrices.mT)
        return out if bias is None else out + bias[chosen, None]

    for chosen, sources in blocks.batches:
        first = linear(tokens[sources if weights_on_input else sources // top_k], 0, chosen)
        first = first if op.has_swizzled_experts else rounded_to(first, dtype).to(wide)
        gated = rounded_to(experts.gated(first), dtype)
        gated = _as_quantised(op, gated.flatten(0, 1), a2_scale).view(gated.shape)
        outputs.append(rounded_to(linear(gated, 1, chosen), dtype).flatten(0, 1))
    rows, places = torch.cat(outputs), blocks.places.view(ids.shape)
    total = x.new_zeros(x.shape, dtype=wide)
    for slot in range(top_k):
        share = rows[places[:, slot]].to(wide) * (1 if weights_on_input else topk_weights[:, slot, None])
        total = total + torch.where(ids[:, slot, None] < count, share, 0)
    return total.to(dtype)


def _as_quantised(op: Op, matrix: Tensor, scale: Tensor | None) -> Tensor:
    """Quantise a matrix as the op does, and return the dequantised values in the matrix's own dtype."""
    if not op.is_fp8:
        return matrix
    values, scales = quantize_reference(matrix, scale, groups=op.is_blockwise)
    dequantized = (values.float() * (spread_groups(scales, matrix) if op.is_blockwise else scales)).to(matrix.dtype)
    # Autograd would quantise the gradient to e4m3 too, where it is mostly zero. So it passes straight through.
    return dequantized.detach() + (matrix - matrix.detach()) if needs_grad(matrix, scale) else dequantized
