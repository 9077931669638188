"""The racer on the CPU. TensorPool and checks are the real ones; a graph is a list of calls, and times are given."""

import math
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch

from dispatch.ops.moe.fallback import ExpertWeights
from tests.dispatch.experts import dequantized, gpt_oss_expert
from tests.dispatch.stand_in import extras_at, matrix, swizzled, tiled_experts
from tuner.measure.cases.comparison import Comparison
from tuner.measure.cases.dense import case as dense_case
from tuner.measure.racer import Racer
from tuning_tables import Problem

FP8 = torch.float8_e4m3fn


class Graph(NamedTuple):
    gemm: object
    steps: list

    def replay(self):
        for step in self.steps:
            self.gemm(step)


class CpuTimer:
    device, stream, l2_bytes = "cpu", 0, 1 << 16

    def __init__(self, time_us=lambda graph: 1.0):
        self.time_us, self.replayed = time_us, []

    capture = Graph

    def race(self, graphs, copies, rounds):
        assert all(len(graph.steps) == copies for graph in graphs)
        self.replayed += graphs * rounds
        return [[self.time_us(graph)] * rounds for graph in graphs]

    def wait_for_clock(self):
        pass


def compare_in_torch(monkeypatch):
    """Replace the dense case's comparison kernel, which needs a GPU, by a check of the error's norm."""

    def compare(case, run, torch_error=0.0):
        case.guarded_d.fill_(torch.nan)
        run()
        exact = math.prod(case.final_scales(), start=case.accumulator)
        return Comparison(float((case.d - exact).norm() / exact.norm()), 0, 0)

    monkeypatch.setattr(dense_case, "checker_on", lambda _: SimpleNamespace(compare=compare))


def raced_on_cpu(monkeypatch, op, limits):
    """Return the names of the rivals that a sweep races for a dense FP8 op."""
    compare_in_torch(monkeypatch)
    racer = Racer(0, limits, CpuTimer())
    return list(racer.rivals(racer.case(Problem(op, 48, 64, 128))))


def tensor(address, dtype, *shape):
    return matrix(address, dtype, shape, torch.empty(shape, device="meta").stride()) if address else None


def quantised(op, values, scale):
    if not op.is_fp8:
        return values
    groups = values.unflatten(1, (-1, 128 if op.is_blockwise else values.shape[1]))
    scale = groups.abs().amax(2, keepdim=True) / 448 if scale is None else scale
    return ((groups / scale).clamp(-448, 448).to(FP8).float() * scale).flatten(1)


def widened(op, weights, scales):
    if scales is not None and op.is_blockwise:
        scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return weights.float() * (1 if scales is None else scales)


def moe_by_loop(x, experts, topk_weights, topk_ids):
    """It rounds at fewer steps than the fallback, so that their errors are not the same."""
    experts = dequantized(experts) if experts.op.is_int4 else experts
    op, w13, w2, w13_scale, w2_scale, a1_scale, a2_scale, _, places, *_ = experts
    ids, out = topk_ids if places is None else places[topk_ids], torch.zeros(x.shape)
    for at in set(ids.flatten().tolist()) - {-1}:
        tokens, slots = (ids == at).nonzero().T
        if op.is_mx:
            rows = gpt_oss_expert(experts, at, x[tokens].double(), lambda gated: gated.to(x.dtype).double())
            out[tokens] += rows.float() * topk_weights[tokens, slots, None]
            continue
        first, second = (
            widened(op, weights[at], None if scales is None else scales[at])
            for weights, scales in ((w13, w13_scale), (w2, w2_scale))
        )
        gate, up = (quantised(op, x[tokens].float(), a1_scale) @ first.T).chunk(2, 1)
        gated = quantised(op, (torch.nn.functional.silu(gate) * up).to(x.dtype).float(), a2_scale)
        out[tokens] += (gated @ second.T) * topk_weights[tokens, slots, None]
    return out


def moe_launch(call, compute, stream, *, a, w, w2, d, topk_ids, topk_weights, expert_map=0, **scales):
    """`compute` is given the layer's operands, and the output with the row after its last."""
    (op, m, n, k), (count, top_k, everywhere) = call.problem, call.problem.routing
    half = torch.float16 if call.half_out else torch.bfloat16

    def weight(address, name, rows, columns):
        if op.has_swizzled_experts:
            return swizzled(address, scales[name], count, rows, columns)
        if op.has_tiled_experts:
            return tiled_experts(call, address, scales[name], rows, columns)
        shape = (rows // 128, columns // 128) if op.is_blockwise else (rows, 1) if op.is_rowwise else ()
        values = tensor(address, FP8 if op.is_fp8 else half, count, rows, columns)
        return values, tensor(scales.get(name), torch.float32, count, *shape)

    (w13, w13_scale), (down, down_scale) = weight(w, "scale_w", 2 * n, k), weight(w2, "scale_w2", k, n)
    fixed = (tensor(scales.get(name), torch.float32, 1) for name in ("scale_a", "scale_a2"))
    experts = ExpertWeights(
        op,
        w13,
        down,
        w13_scale,
        down_scale,
        *fixed,
        expert_map=tensor(expert_map, torch.int32, everywhere),
        **extras_at(scales, call),
    )
    routed = tensor(topk_weights, torch.float32, m, top_k), tensor(topk_ids, torch.int32, m, top_k)
    compute(tensor(d, half, m + 1, k), tensor(a, half, m, k), experts, *routed)


def right_moe(guarded, *operands):
    guarded[:-1] = moe_by_loop(*operands)


def grouped_launch(call, compute, stream, *, a, w, d, offsets):
    (_, m, n, k), count = call.problem, call.problem.routing.experts
    x, weights = tensor(a, torch.bfloat16, m, k), tensor(w, torch.bfloat16, count, n, k)
    compute(tensor(d, torch.bfloat16, m + 1, n), x, weights, tensor(offsets, torch.int32, count).tolist())


def right_grouped(guarded, x, weights, ends):
    for start, end, weight in zip([0, *ends], ends, weights, strict=False):
        guarded[start:end] = x[start:end].float() @ weight.float().T


def launch_for(call, compute=None):
    if call.op.is_moe:
        return partial(moe_launch, call, compute or right_moe)
    return partial(grouped_launch, call, compute or right_grouped)
