"""The race case of a gated GEMM. Its baseline is the unfused pair: the dispatched GEMM, then our activation kernel."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

from torch import Tensor
from torch.nn import functional

import dispatch
from dispatch.backends import Call
from dispatch.formats.fp8.scales import spread_groups
from dispatch.ops.dense.base_gemm import GemmOperands
from dispatch.ops.elementwise import StepOperands, elementwise, empty_results
from dispatch.ops.gated.fused import GatedOptions, unfused
from dispatch.ops.gated.int4 import unfused_int4
from tuning_tables import Problem
from tuning_tables.keys import is_chained

from ...rivals.dense import dense_rivals
from ..base import Gemm, addresses
from ..comparison import Comparison, SingleOutputCase
from ..dense.case import DenseCaseMaker
from ..dense.tensors import DenseTensors
from ..tuning import dense_part


class GatedCaseMaker(DenseCaseMaker):
    def case(self, problem: Problem) -> "GatedCase":
        return GatedCase(problem, self._pool.tensors(dense_part(problem)))


class GatedCase(SingleOutputCase):
    """A gated problem. Its contenders return a list: the output values, and for FP8 their scales."""

    def __init__(self, problem: Problem, dense: DenseTensors) -> None:
        self._shrink = 2.0 ** -round(math.log2(problem.k) / 2)  # keeps the gate near 0, and within fp16's range
        if dense.scale_w is None:
            self._dense = dense._replace(a=dense.a * self._shrink)
        else:
            self._dense = dense._replace(scale_w=dense.scale_w * self._shrink)
        self.problem, self.walks = problem, {"copies": dense.weights}
        chained, self._quantizing = is_chained(problem.dims), Call.contiguous(problem).family_args.quantization
        self._options = GatedOptions(dense.d.dtype, fast=problem.op.is_fast, dependent=chained, constant=chained)
        self._results = empty_results(dense.d, problem.m, problem.n // 2, self._quantizing)

    def torch_gemm(self) -> Gemm:
        own, options = self._dense, self._options._replace(quantization=self._quantizing)
        if self.problem.op.weight_format.repacked:
            return lambda codes: unfused_int4(own.a, own.int4_weight(codes), None, options.activation, options.constant)
        return lambda weight: unfused(GemmOperands(own.a, weight.t(), own.scale_a, own.scale_w), options)

    def public_call(self, step: Tensor) -> list[Tensor]:
        own, op = self._dense, self.problem.op
        if own.scale_w is None:
            return [dispatch.gated_linear(own.a, own.int4_weight(step) if op.weight_format.repacked else step)]
        scales: dict[str, Any] = {"x_scale": own.scale_a, "weight_scale": own.scale_w.t(), "use_fast_accum": op.is_fast}
        return list(dispatch.gated_linear(own.a, step, quantize="block" if op.is_blockwise else "row", **scales))

    def kernel_gemm(self, launch: Callable[..., None], stream: int) -> Gemm:
        own, results = self._dense, self._results
        outputs = dict(zip(("d", "scale_d"), results, strict=False))

        def gemm(weight: Tensor) -> list[Tensor]:
            launch(stream, **addresses(own.launch_operands(weight) | outputs))
            return results

        return gemm

    def rival_makers(self) -> Mapping[str, Callable[[], Gemm | None]]:
        return {name: partial(self._with_gate, make) for name, make in dense_rivals(self._dense.problem).items()}

    def _with_gate(self, make: Callable[[DenseTensors], Gemm | None]) -> Gemm | None:
        """Return a rival's GEMM followed by our activation kernel, as an engine with the plugin would run them."""
        if not (theirs := make(self._dense)):
            return None
        activation = self._options.activation
        return lambda weight: elementwise(StepOperands(cast(Tensor, theirs(weight))), self._quantizing, activation)

    def compare(self, gemm: Callable[[Tensor], Any], torch_error: float) -> Comparison:
        own, op = self._dense, self.problem.op
        for each in self._results:
            each.fill_(math.nan)
        values, *scales = gemm(self.first_step)
        out = values.float()
        if scales:
            out *= spread_groups(scales[0], out) if op.is_blockwise else scales[0]
        scales_at_end = own.final_scales()
        at_end = scales_at_end[0] * scales_at_end[1] if scales_at_end else self._shrink
        gate, up = (own.accumulator * at_end).chunk(2, 1)
        return Comparison.by_row_peak(out, functional.silu(gate).mul_(up), values.dtype, op.is_fast)


CASE_MAKER = GatedCaseMaker
