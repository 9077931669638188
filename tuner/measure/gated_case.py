"""The case of a gated GEMM. Its "torch" is the unfused pair: the dispatched GEMM, and our small kernel."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, cast

from torch import Tensor
from torch.nn import functional

import dispatch
from dispatch.backends import Call
from dispatch.ops import gated
from dispatch.ops.tokenwise import empty_results, tokenwise
from dispatch.quantize.block_scales import spread_groups
from tuning_tables import Problem
from tuning_tables.keys import is_chained
from tuning_tables.ops import product_op

from .case import Capture, Case, Product, Verdict
from .check import Comparison
from .operands import Matrices, OperandKey, Operands
from .rivals import matrix_rivals


class GatedOperands:
    def __init__(self, problem: Problem, l2_bytes: int, device: str) -> None:
        self._operands = Operands(OperandKey.of(_product_of(problem)), l2_bytes, device)

    def case(self, problem: Problem) -> "GatedCase":
        return GatedCase(problem, self._operands.matrices(_product_of(problem)))


class GatedCase(Case):
    """Each of its GEMMs gives its results: the values, and for FP8 their scales."""

    def __init__(self, problem: Problem, plain: Matrices) -> None:
        self._shrink = 2.0 ** -round(math.log2(problem.k) / 2)  # to where the activation bends, and fp16 has room
        if plain.scale_w is None:
            self._plain = plain._replace(a=plain.a * self._shrink)
        else:
            self._plain = plain._replace(scale_w=plain.scale_w * self._shrink)
        self.problem, self.walks = problem, {"copies": plain.weights}
        chained, self._quantizing = is_chained(problem.dims), Call.dense(problem).quantizing
        self._options = gated.Options(plain.d.dtype, fast=problem.op.is_fast, dependent=chained, constant=chained)
        self._results = empty_results(plain.d, problem.m, problem.n // 2, self._quantizing)

    @cached_property
    def torch_error(self) -> float:
        return self._compare(self.torch_product()).error

    def torch_product(self) -> Product:
        own, options = self._plain, self._options._replace(quantizing=self._quantizing)
        return lambda weight: gated.unfused(gated.Operands(own.a, weight.t(), own.scale_a, own.scale_w), options)

    def public_call(self, weight: Tensor) -> list[Tensor]:
        own, op = self._plain, self.problem.op
        if own.scale_w is None:
            return [dispatch.gated_linear(own.a, weight)]
        scales: dict[str, Any] = {"x_scale": own.scale_a, "weight_scale": own.scale_w.t(), "use_fast_accum": op.is_fast}
        return list(dispatch.gated_linear(own.a, weight, quantize="block" if op.is_blockwise else "row", **scales))

    def kernel_product(self, launch: Callable[..., None], stream: int) -> Product:
        own, results = self._plain, self._results
        tensors = {"a": own.a, "scale_a": own.scale_a, "scale_w": own.scale_w}
        tensors |= zip(("d", "scale_d"), results, strict=False)
        addresses = {name: each.data_ptr() for name, each in tensors.items() if each is not None}

        def product(weight: Tensor) -> list[Tensor]:
            launch(stream, w=weight.data_ptr(), **addresses)
            return results

        return product

    def rival_makers(self) -> Mapping[str, Callable[[], Product | None]]:
        return {name: partial(self._with_gate, make) for name, make in matrix_rivals(self._plain.problem).items()}

    def check(self, product: Product, capture: Capture) -> Verdict:
        comparison = self._compare(product)
        return Verdict(comparison.error, comparison.fault(self.torch_error, self._results[0].numel()))

    def _with_gate(self, make: Callable[[Matrices], Product | None]) -> Product | None:
        """Another library's GEMM, and then our small kernel, as in an engine."""
        if not (theirs := make(self._plain)):
            return None

        def pair(weight: Tensor) -> list[Tensor]:
            both = cast(Tensor, theirs(weight))
            return tokenwise(both, self._quantizing, activation=self._options.activation, releases_early=True)

        return pair

    def _compare(self, product: Callable[[Tensor], Any]) -> Comparison:
        own, op = self._plain, self.problem.op
        for each in self._results:
            each.fill_(math.nan)
        values, *scales = product(self.first_step)
        out = values.float()
        if scales:
            out *= spread_groups(scales[0], out) if op.is_blockwise else scales[0]
        at_end: Tensor | float = self._shrink
        if op.is_rowwise and own.scale_a is not None and own.scale_w is not None:
            at_end = own.scale_a * own.scale_w
        gate, up = (own.sums * at_end).chunk(2, 1)
        return Comparison.by_row_peak(out, functional.silu(gate).mul_(up), values.dtype, op.is_fast)


def _product_of(problem: Problem) -> Problem:
    return problem._replace(op=product_op(problem.op))
