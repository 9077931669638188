"""The race case of a GEMM with LoRA adapters. Its baseline is our unfused fallback."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dispatch
from dispatch.backends.families.lora import A_NAMES, B_NAMES, CALLS
from dispatch.ops.dense.base_gemm import GemmOperands
from dispatch.ops.lora.fallback import LoraInputs
from dispatch.ops.lora.fused import unfused
from tuning_tables import Problem

from ...rivals.lora import LoraCopy, engine_lora, lora_rival_names
from ..base import CaseMaker, Gemm, addresses
from ..comparison import Comparison, SingleOutputCase
from ..dense.tensors import DenseTensors, PoolKey, TensorPool
from ..tuning import dense_part


class LoraCaseMaker(CaseMaker):
    def __init__(self, problem: Problem, l2_bytes: int, device: str) -> None:
        self._pool = TensorPool(PoolKey.of(dense_part(problem)), l2_bytes, device)
        self._generator = torch.Generator(device).manual_seed(problem.n)
        dense = self._pool.tensors(dense_part(problem)._replace(m=1))
        (slots, rank, _), widths, k = problem.adapters, CALLS.default_args(problem).widths, problem.k
        a = [self._normal(dense.d, k**-0.5, slots, rank, k) for _ in widths]
        b_size = math.sqrt(k / rank) / 2  # which makes the adapters' term as large as the base GEMM's
        b = [self._normal(dense.d, b_size, slots, width, rank) for width in widths]
        self._copies = [LoraCopy(each, [*map(torch.clone, a)], [*map(torch.clone, b)]) for each in dense.weights]

    def case(self, problem: Problem) -> "LoraCase":
        """Return a case whose adapters have equal shares of the tokens, shuffled: the worst for our epilogue."""
        dense = self._pool.tensors(dense_part(problem))
        x = self._normal(dense.d, 1, problem.m, problem.k) if problem.op.is_fp8 else dense.a
        ids = torch.randperm(problem.m, generator=self._generator, device=x.device) % problem.adapters.loras
        return LoraCase(problem, dense, x, ids, self._copies[: len(dense.weights)])

    def _normal(self, like: Tensor, size: float, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=like.device).mul_(size).to(like.dtype)


class LoraCase(SingleOutputCase):
    """A LoRA problem. Its contenders return their output."""

    slow_torch = True

    def __init__(self, problem: Problem, dense: DenseTensors, x: Tensor, ids: Tensor, copies: list[LoraCopy]) -> None:
        self.problem, self.walks = problem, {"copies": copies}
        self._dense, self._x, self.ids = dense, x, ids.int()

    def torch_gemm(self) -> Gemm:
        own = self._dense

        def gemm(copy: LoraCopy) -> Tensor:
            operands = GemmOperands(own.a, copy.weight.t(), own.scale_a, own.scale_w)
            return unfused(operands, LoraInputs(self._x, copy.a, copy.b, self.ids), self.problem.op.is_fast)

        return gemm

    def public_call(self, copy: LoraCopy) -> Tensor:
        own, scales = self._dense, dict[str, Any](use_fast_accum=self.problem.op.is_fast)
        if own.scale_w is not None:
            scales |= {"x_quantized": own.a, "x_scale": own.scale_a, "weight_scale": own.scale_w.t()}
        return dispatch.lora_linear(self._x, *copy, self.ids, **scales)

    def kernel_gemm(self, launch: Callable[..., None], stream: int) -> Gemm:
        own = self._dense
        fixed = {"a": own.a, "d": own.d, "scale_a": own.scale_a, "scale_w": own.scale_w, "x": self._x, "ids": self.ids}

        def gemm(copy: LoraCopy) -> Tensor:
            stacks = (*zip(A_NAMES, copy.a, strict=False), *zip(B_NAMES, copy.b, strict=False))
            launch(stream, **addresses({"w": copy.weight, **fixed, **dict(stacks)}))
            return own.d

        return gemm

    def rival_makers(self) -> Mapping[str, Callable[[], Gemm | None]]:
        inputs = (self._dense, self._x, self.ids, self.walks["copies"])
        return {name: partial(engine_lora, name, *inputs) for name in lora_rival_names(self.problem)}

    def _exact(self) -> Tensor:
        own, (_, all_a, all_b) = self._dense, self.first_step
        exact = own.accumulator.clone()
        for scale in own.final_scales():
            exact.mul_(scale)
        for slot in range(min(self.problem.m, self.problem.adapters.loras)):
            x = self._x[tokens := self.ids == slot].double()
            parts = [x @ a[slot].double().t() @ b[slot].double().t() for a, b in zip(all_a, all_b, strict=True)]
            exact[tokens] += torch.cat([each.float() for each in parts], 1)
        return exact

    def compare(self, gemm: Callable[[LoraCopy], Any], torch_error: float) -> Comparison:
        guarded = self._dense.guarded_d.fill_(math.nan)
        out, exact = gemm(self.first_step), self._exact()
        comparison = Comparison.by_row_peak(out.float(), exact, out.dtype, self.problem.op.is_fast)
        return comparison._replace(overrun=int(guarded[-1].isnan().logical_not().sum()))


CASE_MAKER = LoraCaseMaker
