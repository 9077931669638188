"""The CPU standing in for an H100, so that all of a hit but the kernel runs with no GPU.

Its launch is given what a kernel is given, raw addresses and a `Call`, and works the GEMM out from those alone.
"""

import ctypes
from functools import lru_cache

import torch

from dispatch import int4
from dispatch.backends import get_backend
from dispatch.backends.building import Job
from dispatch.backends.elementwise.program import ElementwiseSpec
from dispatch.backends.families.lora import A_NAMES, B_NAMES
from dispatch.backends.quantization import ScaleMode
from dispatch.cuda import driver
from dispatch.formats import format_of
from dispatch.formats.fp8.fallback import reference_scaled_mm
from dispatch.formats.int4.marlin import permute_channels
from dispatch.formats.int4.nibbles import values_of, words_of
from dispatch.formats.int4.reordering import from_orders
from dispatch.formats.mx.swizzled_shapes import scales_shape, values_shape
from dispatch.ops import elementwise
from dispatch.ops.lora.fallback import LoraInputs
from dispatch.ops.moe.fallback import ExpertWeights, grouped_mm_fallback, moe_fallback
from dispatch.runtime import launch as launch_path
from dispatch.runtime import selection
from dispatch.sources.library import Library
from dispatch.tensors.observers import is_observed
from tests.builders import H100
from tests.dispatch.adapters import exact_update, unpack
from tests.dispatch.experts import row_places
from tuning_tables import Op

CARD = driver.Gpu(0, "A stand-in", "h100-sxm", H100, "")
launched = []
"""The `Call` of each dense GEMM that ran, and the `ElementwiseSpec` of each elementwise kernel."""
released_early = []
"""For each elementwise kernel that ran, whether it let the next kernel start before its own wait."""


def residual_adds():
    """For each that ran, its number of terms, and whether it stored their sum."""
    return [
        (2 + each.earlier, each.stores_sum) for each in launched if isinstance(each, ElementwiseSpec) and each.residual
    ]


def matrix(address, dtype, shape, strides):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).as_strided(shape, strides)


def gemm(call, a, w, scale_a, scale_w, offset_w=0):
    op, m, n, k = call.problem
    dtype = format_of(op).input_dtype
    a = matrix(a, dtype, (m, k), (call.stride_a, 1))
    if op.weight_format.repacked:
        groups, atom_k = k // call.group_size, 16 if op.weight_format.marlin else 64
        offset_type, width = (torch.int32, n // 8) if op.weight_format.marlin else (dtype, n)
        of_groups = packed(scale_w, dtype, groups, n), packed(offset_w, offset_type, groups, width)
        weight = int4.Int4Weight(packed(w, torch.int32, k // atom_k, atom_k // 8 * n), *of_groups)
        return a.float() @ int4.dequantize_reference(from_orders(call.orders, weight)[0]).float().T
    if op.is_weight_only:
        weight_format = format_of(op)
        values, scales = weight_format.quantize_weight(torch.zeros(1, k))  # for their dtypes and widths
        w = matrix(w, torch.uint8, (n, values.nbytes), (op.weight_bytes(call.stride_w), 1)).view(values.dtype)
        scales = matrix(scale_w, torch.uint8, (n, scales.nbytes), (call.scale_strides.w, 1)).view(scales.dtype)
        return a.float() @ weight_format.dequantize_reference(w, scales, dtype).float().T
    w = matrix(w, dtype, (n, k), (call.stride_w, 1))
    if not op.is_fp8:
        return a.float() @ w.float().T
    along_k, along_n = (-(-k // 128), -(-n // 128)) if op is Op.FP8_BLOCK else (1, n)
    scale_a = matrix(scale_a, torch.float32, (m, along_k), (call.scale_strides.a, call.scale_strides.a_k))
    scale_w = matrix(scale_w, torch.float32, (along_k, along_n), (call.scale_strides.w_k, call.scale_strides.w))
    return reference_scaled_mm(op, a, w.T, scale_a, scale_w)


def prepare(config, call, index, limits):
    get_backend("sm90").build(config, call, limits)
    dtype = torch.float16 if call.half_out else torch.bfloat16

    def launch(stream, *, a, w, d, scale_a=0, scale_w=0, offset_w=0, bias=0, scale_d=0, **adapters):
        with torch.autocast("cpu", enabled=False):
            plain = call._replace(op=call.op.dense) if call.op.is_gated or call.op.is_lora else call
            result = gemm(plain, a, w, scale_a, scale_w, offset_w)
            result = result + update(call, dtype, **adapters) if call.op.is_lora else result
        if call.bias:
            biases = matrix(bias, dtype, (call.n,), (1,))
            result = result + (permute_channels(biases) if call.orders.permuted_bias else biases)
        if call.op.is_gated:
            fixed = call.family_args.quantization.scales is ScaleMode.FIXED
            work, scale = (
                ElementwiseSpec(activation=call.family_args.activation, quantization=call.family_args.quantization),
                packed(scale_d * fixed, torch.float32, 1),
            )
            out, *scales = elementwise.elementwise_fallback(work, elementwise.StepOperands(result, scale=scale))
            store(
                call.family_args.quantization,
                [out.to(dtype) if out.itemsize > 1 else out, *scales],
                d,
                scale_d * (not fixed),
            )
        else:
            matrix(d, dtype, (call.m, call.n), (call.stride_d, 1)).copy_(result)
        launched.append(call)

    return launch


def update(call, dtype, *, x, ids, lora_scales=0, lora_ranks=0, **stacks):
    (slots, widths, stride_x, is_packed, _), rank = call.family_args, call.problem.adapters.lora_rank
    a = [packed(stacks[name], dtype, slots, rank, call.k) for name in A_NAMES[: len(widths)]]
    b = [
        matrix(stacks[name], dtype, (slots, width, rank), (rank * (call.n if is_packed else width), rank, 1))
        for name, width in zip(B_NAMES, widths, strict=False)
    ]
    if is_packed:
        a = packed(stacks[A_NAMES[0]], dtype, slots, len(widths) * rank, call.k).chunk(len(widths), 1)
    x, ids = (
        matrix(x, dtype, (call.m, call.k), (stride_x, 1)),
        packed(ids, torch.int64 if call.family_args.wide_ids else torch.int32, call.m),
    )
    lora = LoraInputs(x, a, b, ids, packed(lora_scales, torch.float32, slots))
    return exact_update(unpack(lora, packed(lora_ranks, torch.int32, slots).tolist()) if is_packed else lora)[0].float()


def packed(address, dtype, *shape):
    return matrix(address, dtype, shape, torch.empty(shape, device="meta").stride()) if address else None


def swizzled(values, scales, count, rows, columns, padded=False):
    """MXFP4 experts' elements and scales, from their addresses."""
    elements = packed(values, torch.uint8, count, *values_shape(rows, columns, padded=padded))
    return elements[:, : rows // 4, : 2 * columns], packed(scales, torch.uint8, count, *scales_shape(rows, columns))


def tiled_experts(call, codes, scales, rows, columns):
    """The codes and scales of experts in Marlin's tiles, from their addresses."""
    count, dtype = call.problem.routing.experts, torch.float16 if call.half_out else torch.bfloat16
    dtype, size = (torch.uint8, 32) if call.op.is_mx else (dtype, call.group_size)
    words = packed(codes, torch.int32, count, columns // 16, 2 * rows)
    return words, packed(scales, dtype, count, columns // size, rows)


def extras_at(addresses, call):
    """An MoE launch's biases and zero points, by their names in `ExpertWeights`."""
    found, count, n, k = {}, call.problem.routing.experts, call.n, call.k
    bias_type = torch.bfloat16 if call.op.has_tiled_experts else torch.float32
    for field, name, rows, columns in (("w13", "w", 2 * n, k), ("w2", "w2", k, n)):
        found[f"{field}_bias"] = packed(addresses.get(f"bias_{name}"), bias_type, count, rows)
        if address := addresses.get(f"zero_points_{name}"):
            words = packed(address, torch.int32, count, columns // call.group_size, rows // 8)
            if call.family_args.marlin_zero_points:
                words = words_of(values_of(words).reshape(-1, 2, 4).mT.reshape(count, -1, rows))
            found[f"{field}_zero_points"] = words
    return found


def prepare_experts(config, call, index, limits):
    get_backend("sm90_moe").build(config, call, limits)
    (op, m, n, k), (count, top_k, known) = call.problem, call.problem.routing
    dtype = torch.float16 if call.half_out else torch.bfloat16

    def grouped(stream, *, a, w, d, offsets):
        ends = packed(offsets, torch.int32, count)
        result = grouped_mm_fallback(matrix(a, dtype, (m, k), (call.stride_a, 1)), packed(w, dtype, count, n, k), ends)
        matrix(d, dtype, (m, n), (call.stride_d, 1))[: ends[-1]] = result[: ends[-1]]

    def weight(values, scales, rows, columns):
        if op.has_swizzled_experts:
            return swizzled(values, scales, count, rows, columns, call.family_args.padded_swizzle)
        if op.has_tiled_experts:
            return tiled_experts(call, values, scales, rows, columns)
        shape = (-(-rows // 128), -(-columns // 128)) if op.is_blockwise else (rows if op.is_rowwise else 1, 1)
        stored = torch.float8_e4m3fn if op.is_fp8 else dtype
        return packed(values, stored, count, rows, columns), packed(scales, torch.float32, count, *shape)

    def moe(
        stream,
        *,
        a,
        w,
        w2,
        d,
        topk_ids,
        topk_weights,
        expert_map=0,
        scale_w=0,
        scale_w2=0,
        scale_a=0,
        scale_a2=0,
        **extras,
    ):
        assert bool(scale_a) == bool(scale_a2)
        assert not (scale_a and op.is_blockwise)
        (w13, w13_scale), (w2, w2_scale) = weight(w, scale_w, 2 * n, k), weight(w2, scale_w2, k, n)
        if order := call.family_args.w13_order:
            w13, w13_scale = (
                each if each is None or each.shape[1] == 1 else each[:, row_places(each.shape[1], order).argsort()]
                for each in (w13, w13_scale)
            )
        fixed = (packed(each, torch.float32) for each in (scale_a, scale_a2))
        experts = ExpertWeights(
            op,
            w13,
            w2,
            w13_scale,
            w2_scale,
            *fixed,
            call.family_args.activation,
            packed(expert_map, torch.int32, known),
            **extras_at(extras, call),
        )
        x, weights = matrix(a, dtype, (m, k), (call.stride_a, 1)), packed(topk_weights, torch.float32, m, top_k)
        ids = packed(topk_ids, torch.int64 if call.family_args.wide_ids else torch.int32, m, top_k)
        with torch.autocast("cpu", enabled=False):
            matrix(d, dtype, (m, k), (call.stride_d, 1)).copy_(moe_fallback(x, experts, weights, ids))

    return moe if op.is_moe else grouped


def prepare_elementwise(work, rows, index, epsilon, dependent):
    dtype, (m, width, stride_x, *strides, early) = torch.float16 if work.half else torch.bfloat16, rows

    def launch(stream, *, x, out, scales=0, weight=0, residual=0, earlier=0, sum=0):
        fixed = work.quantization.scales is ScaleMode.FIXED
        x = matrix(x, dtype, (m, width * (2 if work.activation else 1)), (stride_x, 1))
        terms = zip((residual, earlier), strides, strict=True)
        terms = [matrix(address, dtype, (m, width), (stride, 1)) if address else None for address, stride in terms]
        scale = packed(scales * fixed, torch.float32, 1)
        step = elementwise.StepOperands(x, terms[0], packed(weight, dtype, width), scale, terms[1])
        results = elementwise.elementwise_fallback(work, step, epsilon)
        store(work.quantization, results, out, scales * (not fixed), sum)
        launched.append(work)
        released_early.append(early)

    return launch


def store(quantization, results, out, scales, total=0):
    for result, address in zip(results, filter(None, (out, scales, total)), strict=True):
        strides = (1, quantization.column_stride(len(result))) if address == scales else (result.shape[1], 1)
        matrix(address, result.dtype, result.shape, strides).copy_(result)


def record_gated_builds(monkeypatch):
    """Return a set that gets the activation of each gated kernel that is built ahead of its call."""
    found, build = set(), Job.build

    def build_and_record(job, gpu=None):
        found.update([job.call.family_args.activation] if job.call.op.is_gated else [])
        build(job, gpu)

    monkeypatch.setattr(Job, "build", build_and_record)
    return found


def install(monkeypatch):
    index = Library.index
    launched.clear()
    released_early.clear()
    monkeypatch.setattr(elementwise, "bind_step", lru_cache(elementwise.bind_step.__wrapped__))
    monkeypatch.setattr(elementwise, "ElementwiseLaunch", prepare_elementwise)
    monkeypatch.setattr(elementwise, "may_convert", lambda tensor: not is_observed(tensor))
    for name, stand_in in (("sm90", prepare), ("sm90_moe", prepare_experts)):
        monkeypatch.setattr(get_backend(name), "build", lambda *_: None)
        monkeypatch.setattr(get_backend(name), "prepare", stand_in)
    monkeypatch.setattr(driver, "gpu", lambda _: CARD)
    monkeypatch.setattr(Library, "index", lambda self, _: index(self, 0))
    monkeypatch.setattr(selection, "_is_gpu", lambda device: device.type == "cpu")
    monkeypatch.setattr(launch_path, "current_gpu", lambda: 0)
    monkeypatch.setattr(launch_path, "raw_stream", lambda _: 0)
    monkeypatch.setattr(
        launch_path, "empty_on_gpu", lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)
    )
