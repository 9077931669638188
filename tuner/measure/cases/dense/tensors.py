"""Random operands for one weight in any format, and their GEMM in float64. Every M uses the first rows of one input."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dispatch.backends import Call
from dispatch.formats import format_of
from dispatch.formats.base import Quantized
from dispatch.formats.int4.packing import Int4Weight
from dispatch.formats.int4.tensors import as_int4_weight
from tuning_tables import Op, Problem
from tuning_tables.keys import Dims
from tuning_tables.ops import precise_op, rowwise_op, scaled_op
from tuning_tables.weight_formats import SCALE_BLOCK, Scaling

from ...cold_l2 import copies_walked
from ..tuning import dense_part

_CHUNK_ELEMENTS = 1 << 25


class PoolKey(NamedTuple):
    """The key of a `TensorPool`. Ops that differ only in accumulation, or in per-tensor scales, share a pool."""

    op: Op
    n: int
    k: int
    grouping: Dims = ()

    @classmethod
    def of(cls, problem: Problem) -> "PoolKey":
        return cls(precise_op(rowwise_op(problem.op.dense)), problem.n, problem.k, dense_part(problem).dims)


class DenseTensors(NamedTuple):
    """The tensors of one dense problem. `scale_a` and `scale_w` are shaped as `torch._scaled_mm` takes them."""

    problem: Problem
    a: Tensor
    weights: list[Tensor]
    """Equal copies of the weight's values."""
    scale_a: Tensor | None
    scale_w: Tensor | None
    guarded_d: Tensor
    """The output D, and one more row that nothing may write."""
    accumulator: Tensor
    """The float64 GEMM stored in fp32, before any scales that multiply the finished accumulator."""
    group_scales: Mapping[Tensor, Tensor] = {}
    """In a weight-only format, each copy's own scales. They are large, so they must be as cold as the values."""

    @property
    def d(self) -> Tensor:
        return self.guarded_d[:-1]

    def operands(self, weight: Tensor) -> tuple[Quantized, Quantized]:
        """Return the input and one copy of the weight, as the format's functions take them."""
        scales = self.group_scales.get(weight) if self.scale_w is None else self.scale_w.t()
        return Quantized(self.a, self.scale_a), Quantized(weight, scales)

    def int4_weight(self, weight: Tensor) -> Int4Weight:
        """Return one copy of an int4 weight, given its codes."""
        return as_int4_weight(self.operands(weight)[1])

    def launch_operands(self, weight: Tensor) -> dict[str, Tensor | None]:
        """Return the input and one copy of the weight with their scales, by the names that a launch takes."""
        if self.problem.op.weight_format.repacked:
            return dict(zip(("a", "w", "scale_w", "offset_w"), (self.a, *self.int4_weight(weight)), strict=True))
        (a, scale_a), (w, scale_w) = self.operands(weight)
        return {"a": a, "w": w, "scale_a": scale_a, "scale_w": scale_w}

    def final_scales(self) -> tuple[Tensor, ...]:
        """Return the input's and the weight's scales if they multiply the finished accumulator, or else none."""
        if self.scale_a is None or self.scale_w is None or not format_of(self.problem.op).scales_accumulator:
            return ()
        return self.scale_a, self.scale_w

    def with_one_scale(self) -> "DenseTensors":
        """Return the same FP8 values with a single scale on each side."""
        assert self.scale_a is not None and self.scale_w is not None
        problem = self.problem._replace(op=scaled_op(Scaling.TENSOR, self.problem.op.is_fast))
        scale_a, scale_w = (each[(0,) * each.dim()] for each in (self.scale_a, self.scale_w))
        return self._replace(problem=problem, scale_a=scale_a, scale_w=scale_w)

    def torch_call(self, weight: Tensor, out: Tensor) -> Tensor:
        """Run the format's baseline GEMM on one copy of the weight."""
        return format_of(self.problem.op).torch_gemm(*self.operands(weight), out)


def blank_blocks(problem: Problem, device: str = "cuda") -> DenseTensors:
    """Return a block FP8 problem's tensors, laid out as in a race but uninitialised, so that no kernel runs."""
    _, m, n, k = problem
    empty, (n_blocks, k_blocks) = partial(torch.empty, device=device), (-(-size // SCALE_BLOCK) for size in (n, k))
    a, weight = (empty(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    scales = empty(k_blocks, Call.contiguous(problem).scale_strides.a_k).t()[:m], empty(n_blocks, k_blocks).t()
    return DenseTensors(problem, a, [weight], *scales, empty(m + 1, n, dtype=torch.bfloat16), empty(0))


class TensorPool:
    """The copies of one random weight, with an input, an output and a reference that grow to the largest M so far."""

    def __init__(self, key: PoolKey, l2_bytes: int, device: str = "cuda") -> None:
        self._key, self._device, self._format = key, device, format_of(key.op, key.grouping)
        self._generator = torch.Generator(device).manual_seed(key.n + key.k)
        values, scales = self._weight = self._format.random_weight(key.n, key.k, self._generator)
        weight_bytes = self._format.weight_format.stored_bytes(key.n * key.k)
        self._copies_walked = partial(copies_walked, weight_bytes=weight_bytes, l2_bytes=l2_bytes)
        self._copies = [values, *(values.clone() for _ in range(self._copies_walked(1) - 1))]
        self._scale_w: Tensor | None = None
        self._group_scales: dict[Tensor, Tensor] = {}
        if scales is not None and key.op.is_weight_only:
            self._group_scales = {each: scales.clone() for each in self._copies}
        elif scales is not None:
            self._scale_w = scales.view(1, -1) if key.op.is_rowwise else scales.t()
        self._grow(1)

    def tensors(self, problem: Problem) -> DenseTensors:
        """Return the tensors of a problem that has this pool's key."""
        if (m := problem.m) > len(self._input.values):
            self._grow(m)
        (a, scale_a), weights = self._format.first_rows(self._input, m), self._copies[: self._copies_walked(m)]
        outputs = self._d[: m + 1], self._accumulator[:m]
        tensors = DenseTensors(problem, a, weights, scale_a, self._scale_w, *outputs, self._group_scales)
        return tensors.with_one_scale() if problem.op.weight_format.rowwise else tensors

    def _grow(self, m: int) -> None:
        """Make a new input of at least `m` rows, and compute its reference in chunks."""
        n, k = self._key.n, self._key.k
        rows = m if m > 2048 else max(256, 1 << (m - 1).bit_length())
        self._accumulator = self._d = torch.empty(0)
        if self._device != "cpu":
            torch.cuda.empty_cache()
        self._input = self._format.random_input(rows, k, self._generator)
        self._d = torch.empty(rows + 1, n, dtype=self._format.output_dtype, device=self._device)
        self._accumulator = torch.empty(rows, n, device=self._device)
        step = max(1, min(4096, _CHUNK_ELEMENTS // k // SCALE_BLOCK * SCALE_BLOCK or SCALE_BLOCK))
        for columns in (slice(at, at + step) for at in range(0, n, step)):
            w = self._format.weight_reference(self._weight, columns, scaled=False)[:, :k]
            for tokens in (slice(at, at + step) for at in range(0, rows, step)):
                a = self._format.input_reference(self._input, tokens, scaled=False)
                self._accumulator[tokens, columns] = a @ w.t()
