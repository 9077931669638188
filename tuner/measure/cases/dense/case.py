"""The race case of a dense GEMM, in any weight format. Its one walk cycles through copies of the weight."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from dispatch.ops.dense import dense_gemm
from tuning_tables import Op, Problem
from tuning_tables.ops import HALF_OPS, scaled_op
from tuning_tables.rivals import STAND_IN, cutlass_ops

from ...rivals.dense import dense_rivals, tensorwise
from ..base import Capture, Case, CaseMaker, Gemm, Verdict, addresses
from ..comparison import Comparison, SingleOutputCase
from .check import checker_on
from .tensors import DenseTensors, PoolKey, TensorPool


class DenseCaseMaker(CaseMaker):
    key = staticmethod(PoolKey.of)

    def __init__(self, problem: Problem, l2_bytes: int, device: str) -> None:
        self._pool = TensorPool(PoolKey.of(problem), l2_bytes, device)

    def case(self, problem: Problem) -> Case:
        return DenseCase(self._pool.tensors(problem))


class DenseCase(SingleOutputCase):
    def __init__(self, tensors: DenseTensors) -> None:
        self.tensors, self.problem, self.walks = tensors, tensors.problem, {"copies": tensors.weights}

    def torch_gemm(self) -> Gemm:
        return partial(self.tensors.torch_call, out=self.tensors.d)

    def kernel_gemm(self, launch: Callable[..., None], stream: int) -> Gemm:
        def gemm(weight: Tensor) -> None:
            launch(stream, **addresses(self.tensors.launch_operands(weight) | {"d": self.tensors.d}))

        return gemm

    def public_call(self, step: Tensor) -> Tensor:
        return dense_gemm(self.problem.op, *self.tensors.operands(step), out=self.tensors.d)

    def for_rivals(self, arch: int) -> "DenseCase":
        """Return the case of the fast op, on the same tensors, where this op displaces an engine's CUTLASS kernel.

        On Ada a precise op does so, though vLLM's kernel uses fast accumulation for most values of M.
        """
        if (op := self.problem.op) not in cutlass_ops(arch) or op.is_fast:
            return self
        fast = self.problem._replace(op=scaled_op(op.weight_format.scaling, fast=True))
        return DenseCase(self.tensors._replace(problem=fast))

    def bench_baseline(self) -> Gemm:
        return partial(functional.linear, self.tensors.a) if self.problem.op in HALF_OPS else self.torch_gemm()

    def bench_extras(self, case_of: Callable[[Problem], Case]) -> dict[str, Gemm]:
        """Return the GEMM that a user would otherwise choose: per-tensor FP8, or 16 bits for a weight-only format."""
        if self.problem.op.is_rowwise or self.problem.op.is_blockwise:
            return {STAND_IN: tensorwise(self.tensors)}
        if not self.problem.op.is_weight_only:
            return {}
        half = Problem(Op.FP16 if self.tensors.a.dtype == torch.float16 else Op.BF16, *self.problem[1:])
        wide = itertools.cycle(*case_of(half).walks.values())
        return {half.op.value: lambda _: functional.linear(self.tensors.a, next(wide))}

    def rival_makers(self) -> Mapping[str, Callable[[], Gemm | None]]:
        return {name: partial(make, self.tensors) for name, make in dense_rivals(self.problem).items()}

    def check_returned(self, gemm: Gemm, capture: Capture) -> Verdict:
        return self.check(lambda weight: self.tensors.d.copy_(cast(Tensor, gemm(weight))), capture)

    def compare(self, gemm: Gemm, torch_error: float) -> Comparison:
        run = partial(gemm, self.first_step)
        return checker_on(self.tensors.a.get_device()).compare(self.tensors, run, torch_error)


CASE_MAKER = DenseCaseMaker
