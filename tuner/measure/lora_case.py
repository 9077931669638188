"""The case of a LoRA GEMM. Its "torch" is the fallback, and a rival an engine's GEMM with its LoRA kernels."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

import dispatch
from dispatch.backends.adapters import A_NAMES, B_NAMES, Stack
from dispatch.ops import lora
from dispatch.ops.lora_fallback import Lora
from tuning_tables import Problem
from tuning_tables.ops import product_op
from tuning_tables.rivals import engine_in, raced_rivals

from .case import Capture, Case, Product, Verdict
from .check import Comparison
from .engines import installed_engines
from .operands import Matrices, OperandKey, Operands
from .rivals import engine_product


class Copy(NamedTuple):
    """A copy of the weight has its own of the adapters, so that those are as cold."""

    weight: Tensor
    a: list[Tensor]
    b: list[Tensor]


class LoraOperands:
    def __init__(self, problem: Problem, l2_bytes: int, device: str) -> None:
        self._operands = Operands(OperandKey.of(_product_of(problem)), l2_bytes, device)
        self._generator = torch.Generator(device).manual_seed(problem.n)
        matrices = self._operands.matrices(_product_of(problem)._replace(m=1))
        (slots, rank, _), widths, k = problem.adapters, Stack.usual(problem).widths, problem.k
        a = [self._normal(matrices.d, k**-0.5, slots, rank, k) for _ in widths]
        b = [self._normal(matrices.d, math.sqrt(k / rank) / 2, slots, width, rank) for width in widths]  # as the base
        self._copies = [Copy(each, [*map(torch.clone, a)], [*map(torch.clone, b)]) for each in matrices.weights]

    def case(self, problem: Problem) -> "LoraCase":
        """The adapters have equal shares of the tokens, in a random order. That is the hardest for our epilogue."""
        plain = self._operands.matrices(_product_of(problem))
        x = self._normal(plain.d, 1, problem.m, problem.k) if problem.op.is_fp8 else plain.a
        ids = torch.randperm(problem.m, generator=self._generator, device=x.device) % problem.adapters.loras
        return LoraCase(problem, plain, x, ids, self._copies[: len(plain.weights)])

    def _normal(self, like: Tensor, size: float, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=like.device).mul_(size).to(like.dtype)


class LoraCase(Case):
    """Each of its GEMMs gives its result."""

    slow_torch = True

    def __init__(self, problem: Problem, plain: Matrices, x: Tensor, ids: Tensor, copies: list[Copy]) -> None:
        self.problem, self.walks = problem, {"copies": copies}
        self._plain, self._x, self.ids = plain, x, ids.int()

    @cached_property
    def torch_error(self) -> float:
        return self._compare(self.torch_product()).error

    def torch_product(self) -> Product:
        own = self._plain

        def product(copy: Copy) -> Tensor:
            operands = lora.Operands(own.a, copy.weight.t(), own.scale_a, own.scale_w)
            return lora.unfused(operands, Lora(self._x, copy.a, copy.b, self.ids), self.problem.op.is_fast)

        return product

    def public_call(self, copy: Copy) -> Tensor:
        own, scales = self._plain, dict[str, Any](use_fast_accum=self.problem.op.is_fast)
        if own.scale_w is not None:
            scales |= {"x_quantized": own.a, "x_scale": own.scale_a, "weight_scale": own.scale_w.t()}
        return dispatch.lora_linear(self._x, *copy, self.ids, **scales)

    def kernel_product(self, launch: Callable[..., None], stream: int) -> Product:
        own = self._plain
        fixed = {"a": own.a, "d": own.d, "scale_a": own.scale_a, "scale_w": own.scale_w, "x": self._x, "ids": self.ids}

        def product(copy: Copy) -> Tensor:
            stacks = (*zip(A_NAMES, copy.a, strict=False), *zip(B_NAMES, copy.b, strict=False))
            tensors = (("w", copy.weight), *fixed.items(), *stacks)
            launch(stream, **{name: each.data_ptr() for name, each in tensors if each is not None})
            return own.d

        return product

    def rival_makers(self) -> Mapping[str, Callable[[], Product | None]]:
        """SGLang's are not in its package of kernels, which may be installed alone."""
        engines = filter(find_spec, installed_engines())
        names = (name for engine in engines for name in raced_rivals(engine, self.problem.weight, self.problem.m))
        return {name: partial(self._rival, name) for name in names}

    def check(self, product: Product, capture: Capture) -> Verdict:
        comparison = self._compare(product)
        return Verdict(comparison.error, comparison.fault(self.torch_error, self.problem.m * self.problem.n))

    def _rival(self, name: str) -> Product | None:
        adapters = import_module(f"dispatch.integrations.{engine_in(name)}.lora_kernels")
        own, copies = self._plain, self.walks["copies"]
        base = engine_product(name, own)
        if base is None and self.problem.op.is_fp8:
            return None
        add = adapters.adder(self._x, self.ids, [(copy.a, copy.b) for copy in copies])

        def product(copy: Copy) -> Tensor:
            out = cast(Tensor, base(copy.weight)) if base else torch.nn.functional.linear(own.a, copy.weight)
            add(out, copy.a, copy.b)
            return out

        for copy in copies:  # vLLM uploads a table of each one's addresses at its first call, which no graph may hold
            product(copy)
        return product

    def _exact(self) -> Tensor:
        own, (_, all_a, all_b) = self._plain, self.first_step
        exact = own.sums.clone()
        if self.problem.op.is_rowwise and own.scale_a is not None and own.scale_w is not None:
            exact.mul_(own.scale_a).mul_(own.scale_w)
        for slot in range(min(self.problem.m, self.problem.adapters.loras)):
            x = self._x[tokens := self.ids == slot].double()
            parts = [x @ a[slot].double().t() @ b[slot].double().t() for a, b in zip(all_a, all_b, strict=True)]
            exact[tokens] += torch.cat([each.float() for each in parts], 1)
        return exact

    def _compare(self, product: Callable[[Copy], Any]) -> Comparison:
        guarded = self._plain.guarded_d.fill_(math.nan)
        out, exact = product(self.first_step), self._exact()
        comparison = Comparison.by_row_peak(out.float(), exact, out.dtype, self.problem.op.is_fast)
        return comparison._replace(overrun=int(guarded[-1].isnan().logical_not().sum()))


def _product_of(problem: Problem) -> Problem:
    return problem._replace(op=product_op(problem.op), dims=())
