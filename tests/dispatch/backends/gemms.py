"""Operands, a float64 reference and the comparison that every kernel test uses.

GEMM = Gemm(call)                      # random operands on the GPU, D full of NaN inside guard regions
GEMM.run(backend.prepare(config, call, 0, limits))
GEMM.check(config.summary())
"""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from dispatch import int4, mx
from dispatch.backends import Call, get_backend
from dispatch.errors import BuildError
from tuning_tables import Op, Problem

GUARD = 256
"""Elements of NaN on each side of every tensor."""


def make_call(op, m, n, k, *, pad=0, half_out=False, bias=False, scale_strides=None, dims=(), **changes):
    """A dense call, with `pad` more elements in each row's stride and some scale strides or other fields changed."""
    call = Call.contiguous(Problem(Op(op), m, n, k, dims), half_out=half_out, bias=bias)
    changes["scale_strides"] = call.scale_strides._replace(**scale_strides or {})
    return call._replace(**{"stride_a": k + pad, "stride_w": k + 2 * pad, "stride_d": n + pad} | changes)


def guarded(values, dtype, stride, device, offset=0):
    """`values` as rows `stride` apart in a buffer of NaN, so that a stray read spoils the result. Gives both."""
    rows, columns = values.shape
    buffer = torch.full((2 * GUARD + offset + rows * stride,), math.nan, device=device)
    buffer.as_strided((rows, columns), (stride, 1), GUARD + offset).copy_(values)
    buffer = buffer.to(dtype)
    return buffer.as_strided((rows, columns), (stride, 1), GUARD + offset), buffer


def padded(values, stride):
    """Bytes as rows `stride` apart, with the NaN of both e4m3 and E8M0 between them."""
    rows = torch.full((len(values), stride), 255, dtype=torch.uint8, device=values.device)
    return rows[:, : values.shape[1]].copy_(values)


class Gemm:
    """The tensors of one call. `vector_offset` moves the scales and the bias off their 16-byte alignment."""

    def __init__(self, call, device="cuda", seed=0, vector_offset=0):
        self.call = call
        generator = torch.Generator(device).manual_seed(seed)
        out_type = torch.float16 if call.half_out else torch.bfloat16
        in_type = torch.float8_e4m3fn if call.op.is_fp8 else out_type

        def normal(*shape):
            return torch.randn(*shape, generator=generator, device=device)

        def vector(values, dtype):
            return guarded(values[None], dtype, len(values), device, vector_offset)[0][0]

        def scales(count, size):
            return vector(size * (0.5 + torch.rand(count, generator=generator, device=device)), torch.float32)

        def grid(rows, steps, size):
            shape = (rows, -(-call.k // 128))
            return scales(1 + (shape[0] - 1) * steps[0] + (shape[1] - 1) * steps[1], size).as_strided(shape, steps)

        self.a, _ = guarded(normal(call.m, call.k), in_type, call.stride_a, device)
        self.w, _ = guarded(normal(call.n, call.k), in_type, call.stride_w, device)
        self.d, self._d_buffer = guarded(torch.full((call.m, call.n), math.nan), out_type, call.stride_d, device)
        self.scale_a = scales(call.m if call.scale_strides.a else 1, 0.3) if call.op.is_fp8 else None
        self.scale_w = scales(call.n if call.scale_strides.w else 1, 1.7) if call.op.is_fp8 else None
        self.offset_w = None
        if call.op is Op.FP8_BLOCK:
            self.scale_a = grid(call.m, (call.scale_strides.a, call.scale_strides.a_k), 0.3)
            self.scale_w = grid(-(-call.n // 128), (call.scale_strides.w, call.scale_strides.w_k), 1.7)
        if call.op.is_mx:
            elements, exponents = mx.quantize(normal(call.n, call.k) * normal(call.n, 1).exp(), call.op)
            self.plain_w = mx.dequantize_reference(elements, exponents)
            self.w = padded(elements.view(torch.uint8), call.op.weight_bytes(call.stride_w)).view(elements.dtype)
            self.scale_w = padded(exponents, call.scale_strides.w)
        if call.op.weight_format.repacked:
            groups = call.problem.weight_format.groups
            plain = (normal(call.n, call.k) + normal(call.n, 1)) * (normal(call.n, 1) / 2).exp()
            weight = int4.quantize(plain, call.group_size, zero_points=bool(groups.zero_point), dtype=out_type)
            weight = int4.to_marlin(weight) if call.op.weight_format.marlin else weight
            (self.w, self.scale_w, self.offset_w), self.plain_w = weight, int4.dequantize_reference(weight)
        self.bias = vector(normal(call.n) * math.sqrt(call.k) / 2, out_type) if call.bias else None

    @property
    def tensors(self):
        return {name: getattr(self, name) for name in ("a", "w", "d", "scale_a", "scale_w", "offset_w", "bias")}

    @property
    def addresses(self):
        return {name: tensor.data_ptr() for name, tensor in self.tensors.items() if tensor is not None}

    def clear(self):
        self._d_buffer.fill_(math.nan)

    def run(self, launch):
        """Fill D with NaN and launch, both on torch's current stream."""
        self.clear()
        launch(torch.cuda.current_stream().cuda_stream, **self.addresses)
        return self.d

    def reference(self):
        """The float64 result, and the size that each of its sums has when nothing cancels by chance."""
        a, w = self.a.double(), (self.plain_w if self.call.op.is_weight_only else self.w).double()
        if self.call.op is Op.FP8_BLOCK:
            n, k = w.shape
            a = a * self.scale_a.repeat_interleave(128, 1)[:, :k]
            w = w * self.scale_w.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
        elif self.call.op.is_fp8:
            a, w = a * self.scale_a.double()[:, None], w * self.scale_w.double()[:, None]
        exact = a @ w.T
        return exact if self.bias is None else exact + self.bias.double(), (a.square() @ w.square().T).sqrt()

    def check(self, label=""):
        """D is right as a whole and in each element, and nothing around it was written."""
        label = f"{label} {self.call}"
        compare(self.d, *self.reference(), self.call.op, label)
        written = int((~self._d_buffer.isnan()).sum()) - self.d.numel()
        assert not written, f"{written} elements outside D were written: {label}"


def relative_error(out, reference):
    return float((out.double() - reference).norm() / reference.norm())


def compare(out, reference, size, op, label=""):
    """Allows for rounding the output, and for what the op's accumulator loses in proportion to `size`."""
    rounding = torch.finfo(out.dtype).eps / 2
    summing = 2e-2 if op.is_fast else 4e-3 if op.is_fp8 else 2e-4
    wrong = ~((out.double() - reference).abs() <= 1.01 * rounding * reference.abs() + summing * size)
    if wrong.any():
        places = wrong.nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{len(places)} of {out.numel()} wrong ({int(out.isnan().sum())} NaN), from {places.amin(0).tolist()} to "
            f"{places.amax(0).tolist()}; {first} is {float(out[first])}, not {float(reference[first])}: {label}"
        )
    weighty = reference.square().sum().square() / reference.pow(4).sum()  # how many elements the norm averages over
    allowed = (0.55 if weighty > 500 else 1) * rounding + summing / (5 if op.is_fast else 10)
    assert (error := relative_error(out, reference)) <= allowed, f"relative error {error:.5f} > {allowed:.5f}: {label}"


def _build(job):
    config, call, limits = job
    try:
        get_backend(config.backend).build(config, call, limits)
    except BuildError as error:
        return str(error)
    return None


def build_all(jobs):
    """Build (config, call, limits) jobs into the cache on all cores. Gives each one's BuildError text, or None."""
    keys = [(job[0].backend, get_backend(job[0].backend).build_key(*job)) for job in jobs]
    distinct = dict(zip(keys, jobs, strict=True))
    cold = {key: job for key, job in distinct.items() if not get_backend(key[0]).is_built(*job)}
    workers = min(len(cold), len(os.sched_getaffinity(0)), 16)
    if workers > 2:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            for key, job in cold.items():  # the workers import the backend alone: neither this module nor torch
                pool.submit(get_backend(key[0]).build, *job)
    errors = {key: _build(job) for key, job in distinct.items()}
    return [errors[key] for key in keys]
