"""Random operands for one weight, and their GEMM in float64. Every M uses the first rows of one A."""

from functools import partial
from typing import NamedTuple

import torch

from dispatch import mx
from dispatch.backends import Call
from dispatch.formats.fp8.fallback import adapted_scaled_mm
from tuning_tables import Op, Problem
from tuning_tables.ops import FP8_OPS, scaled_op
from tuning_tables.weight_formats import SCALE_BLOCK, DType, Scaling

from ...cold_l2 import copies_walked

_CHUNK_ELEMENTS = 1 << 25
DTYPES = {DType.BF16: torch.bfloat16, DType.FP16: torch.float16, DType.E4M3: torch.float8_e4m3fn}


class PoolKey(NamedTuple):
    """Problems with one key share their operands and their unscaled GEMM."""

    op: Op
    n: int
    k: int

    @classmethod
    def of(cls, problem: Problem) -> "PoolKey":
        return cls(Op.FP8_ROW if problem.op in FP8_OPS else problem.op, problem.n, problem.k)

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations."""
        return DTYPES[self.op.weight_format.input]


class DenseTensors(NamedTuple):
    """The tensors of one problem, with scales shaped as torch takes them."""

    problem: Problem
    a: torch.Tensor
    weights: list[torch.Tensor]
    scale_a: torch.Tensor | None
    scale_w: torch.Tensor | None
    guarded_d: torch.Tensor
    """D, and one more row that nothing may write."""
    sums: torch.Tensor
    """The GEMM with the first weight, before any scales that apply at the end."""

    @property
    def d(self) -> torch.Tensor:
        return self.guarded_d[:-1]

    def mx_parts(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A copy of an MX weight holds its scales too, so that those are as cold as the elements."""
        op, _, n, k = self.problem
        elements, scales = (part.view(n, -1) for part in weight.split(op.weight_bytes(n * k)))
        return elements.view(torch.float8_e4m3fn) if op is Op.MXFP8 else elements, scales

    def with_one_scale(self) -> "DenseTensors":
        """The same matrices, with a single scale on each side."""
        assert self.scale_a is not None and self.scale_w is not None
        problem = self.problem._replace(op=scaled_op(Scaling.TENSOR, self.problem.op.is_fast))
        scale_a, scale_w = (each[(0,) * each.dim()] for each in (self.scale_a, self.scale_w))
        return self._replace(problem=problem, scale_a=scale_a, scale_w=scale_w)

    def torch_call(self, weight: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        if self.problem.op.is_mx:
            return torch.mm(self.a, mx.dequantize(*self.mx_parts(weight)).t(), out=out)
        if self.scale_a is None or self.scale_w is None:
            return torch.mm(self.a, weight.t(), out=out)
        op, fast = self.problem.op, self.problem.op.is_fast
        if op.is_blockwise:  # torch needs some sizes padded, as a miss would do
            operands = (self.a, weight.t(), self.scale_a, self.scale_w)
            return adapted_scaled_mm(op, operands, None, None, out.dtype, False, out)
        return torch._scaled_mm(
            self.a, weight.t(), self.scale_a, self.scale_w, out_dtype=out.dtype, use_fast_accum=fast, out=out
        )


def blank_blocks(problem: Problem, device: str = "cuda") -> DenseTensors:
    """A block FP8 problem's tensors as a race lays them out, but never filled."""
    _, m, n, k = problem
    empty, (n_blocks, k_blocks) = partial(torch.empty, device=device), (-(-size // SCALE_BLOCK) for size in (n, k))
    a, weight = (empty(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    scales = empty(k_blocks, Call.contiguous(problem).scale_strides.a_k).t()[:m], empty(n_blocks, k_blocks).t()
    return DenseTensors(problem, a, [weight], *scales, empty(m + 1, n, dtype=torch.bfloat16), empty(0))


class TensorPool:
    def __init__(self, key: PoolKey, l2_bytes: int, device: str = "cuda") -> None:
        self._key, self._device = key, device
        self._generator = torch.Generator(device).manual_seed(key.n + key.k)
        self._plain = weight = self._normal(key.n)
        if key.op.is_mx:
            parts = mx.quantize(weight.mul_(self._scales(1, key.n, 1)), key.op)
            self._plain = mx.dequantize_reference(*parts)
            weight = torch.cat([part.view(torch.uint8).flatten() for part in parts])
        self._l2_bytes, copies = l2_bytes, copies_walked(1, weight.nbytes, l2_bytes)
        self._weights = [weight, *(weight.clone() for _ in range(copies - 1))]
        self._k_blocks = -(-key.k // SCALE_BLOCK)
        blocks = (-(-key.n // SCALE_BLOCK), self._k_blocks)
        self._scale_w = self._scales(1.7, *(blocks if key.op.is_blockwise else (key.n, 1)))
        self._grow(1)

    def tensors(self, problem: Problem) -> DenseTensors:
        op, m, _, _ = problem
        if m > len(self._a):
            self._grow(m)
        scale_a: torch.Tensor | None = None
        scale_w: torch.Tensor | None = None
        if op.is_blockwise:
            padded = Call.contiguous(problem).scale_strides.a_k
            scale_a = torch.empty(self._k_blocks, padded, device=self._device).t()[:m].copy_(self._scale_a[:m])
            scale_w = self._scale_w.t()
        elif op.is_rowwise:
            scale_a, scale_w = self._scale_a[:m], self._scale_w.view(1, -1)
        elif op.is_fp8:
            scale_a, scale_w = self._scale_a[0, 0], self._scale_w[0, 0]
        weights = self._weights[: copies_walked(m, self._weights[0].nbytes, self._l2_bytes)]
        return DenseTensors(problem, self._a[:m], weights, scale_a, scale_w, self._d[: m + 1], self._sums[:m])

    def _grow(self, m: int) -> None:
        op, n, k = self._key
        dtype, block_scaled = self._key.dtype, op.is_blockwise
        rows = m if m > 2048 else max(256, 1 << (m - 1).bit_length())
        self._sums = self._d = torch.empty(0)
        if self._device != "cpu":
            torch.cuda.empty_cache()
        self._a = self._normal(rows)
        self._scale_a = self._scales(0.3, rows, self._k_blocks if block_scaled else 1)
        self._d = torch.empty(rows + 1, n, dtype=dtype if dtype.itemsize == 2 else torch.bfloat16, device=self._device)
        self._sums = torch.empty(rows, n, device=self._device)
        step = max(1, min(4096, _CHUNK_ELEMENTS // k // SCALE_BLOCK * SCALE_BLOCK or SCALE_BLOCK))
        for column in range(0, n, step):
            w = self._plain[column : column + step].double()
            if block_scaled:
                scales = self._scale_w[column // SCALE_BLOCK : (column + step) // SCALE_BLOCK]
                w *= scales.repeat_interleave(SCALE_BLOCK, 0)[: len(w)].repeat_interleave(SCALE_BLOCK, 1)[:, :k]
            for row in range(0, rows, step):
                a = self._a[row : row + step].double()
                if block_scaled:
                    a *= self._scale_a[row : row + step].repeat_interleave(SCALE_BLOCK, 1)[:, :k]
                self._sums[row : row + step, column : column + step] = a @ w.t()

    def _normal(self, rows: int) -> torch.Tensor:
        shape = (rows, self._key.k)
        values = torch.randn(shape, generator=self._generator, device=self._device, dtype=torch.float16)
        return values.to(self._key.dtype)

    def _scales(self, size: float, *shape: int) -> torch.Tensor:
        return size * (0.5 + torch.rand(shape, generator=self._generator, device=self._device))
