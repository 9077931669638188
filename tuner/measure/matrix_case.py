"""The case of a GEMM with one weight."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import cast

from torch import Tensor

from tuning_tables import Problem
from tuning_tables.ops import scaled_op

from .case import Capture, Case, Product, Verdict
from .check import checker_on
from .operands import Matrices, OperandKey, Operands
from .rivals import matrix_rivals


class MatrixOperands:
    def __init__(self, problem: Problem, l2_bytes: int, device: str) -> None:
        self._operands = Operands(OperandKey.of(problem), l2_bytes, device)

    def case(self, problem: Problem) -> "MatrixCase":
        return MatrixCase(self._operands.matrices(problem))


class MatrixCase(Case):
    def __init__(self, matrices: Matrices) -> None:
        self.matrices, self.problem, self.walks = matrices, matrices.problem, {"copies": matrices.weights}

    def with_fast_accumulation(self) -> "MatrixCase":
        """Return the case of this FP8 op's fast form, on the same tensors."""
        fast = self.problem._replace(op=scaled_op(self.problem.op.numerics.scaling, fast=True))
        return self if fast == self.problem else MatrixCase(self.matrices._replace(problem=fast))

    @cached_property
    def torch_error(self) -> float:
        run = partial(self.torch_product(), self.first_step)
        return checker_on(self.matrices.a.get_device()).compare(self.matrices, run).error

    def torch_product(self) -> Product:
        return partial(self.matrices.torch_call, out=self.matrices.d)

    def kernel_product(self, launch: Callable[..., None], stream: int) -> Product:
        own = self.matrices
        a, d = own.a.data_ptr(), own.d.data_ptr()
        scale_a, scale_w = (0 if scale is None else scale.data_ptr() for scale in (own.scale_a, own.scale_w))
        if self.problem.op.is_mx:
            to_scales = own.mx_parts(own.weights[0])[0].nbytes
            return lambda weight: launch(stream, a=a, w=weight.data_ptr(), d=d, scale_w=weight.data_ptr() + to_scales)
        return lambda weight: launch(stream, a=a, w=weight.data_ptr(), d=d, scale_a=scale_a, scale_w=scale_w)

    def rival_makers(self) -> Mapping[str, Callable[[], Product | None]]:
        return {name: partial(make, self.matrices) for name, make in matrix_rivals(self.problem).items()}

    def check_rival(self, product: Product, capture: Capture) -> Verdict:
        return self.check(lambda weight: self.matrices.d.copy_(cast(Tensor, product(weight))), capture)

    def check(self, product: Product, capture: Capture) -> Verdict:
        run = partial(product, self.first_step)
        comparison = checker_on(self.matrices.a.get_device()).compare(self.matrices, run, self.torch_error)
        return Verdict(comparison.error, comparison.fault(self.torch_error, self.problem.m * self.problem.n))
