"""The case of a layer of experts. Its walks are draws of a uniform routing, and of a skewed one."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor

from tuning_tables import Problem
from tuning_tables.rivals import raced_rivals

from ..case import Capture, Case, Product, Verdict
from ..cold_l2 import draws_walked, layers_walked
from ..engines import installed_engines
from ..operands import DTYPES
from .check import Reference
from .layers import Draw, GroupedLayer, Layer, MoeLayer
from .rivals import EngineProduct, engine_product
from .routings import SKEWS, Router


class ExpertOperands:
    """One layer's weights. Only a layer so small that L2 could keep it has copies."""

    def __init__(self, problem: Problem, l2_bytes: int, device: str) -> None:
        layer = (MoeLayer if problem.op.is_moe else GroupedLayer)(problem, device)
        self._layers = [layer, *(copy.deepcopy(layer) for _ in range(layers_walked(problem, l2_bytes) - 1))]
        self._l2_bytes, self._device = l2_bytes, device

    def case(self, problem: Problem) -> "ExpertCase":
        draws = draws_walked(problem, self._l2_bytes)
        return ExpertCase(problem, self._layers, draws, torch.Generator(self._device).manual_seed(problem.m))


class ExpertCase(Case):
    walks: Mapping[str, Sequence[Draw]]
    slow_torch = True

    def __init__(self, problem: Problem, layers: Sequence[Layer], draws: int, generator: torch.Generator) -> None:
        op, m, _, k = problem
        self.problem, self.walks, device = problem, {}, generator.device
        sizes = 0.5 + torch.rand(m, 1, generator=generator, device=device)
        self.x = (sizes * torch.randn(m, k, generator=generator, device=device)).to(DTYPES[op.numerics.outputs[0]])
        self.guarded_d = self.x.new_empty(m + 1, layers[0].width)
        self.d = self.guarded_d[:-1]
        for name, skew in SKEWS.items():
            routers = [(layer, Router(problem.routing, skew, generator)) for layer in layers[:draws]]
            turns = (routers[at % len(routers)] for at in range(draws))
            self.walks[name] = [Draw(layer, layer.routed(*router.draw(m))) for layer, router in turns]

    @cached_property
    def _references(self) -> dict[str, Reference]:
        layer, terms = self.first_step.layer, min(self.problem.n, self.problem.k)
        results = (layer.results(self.x, [draw.routed for draw in walk]) for walk in self.walks.values())
        return {name: Reference(exact, plain, terms) for name, (exact, plain) in zip(self.walks, results, strict=True)}

    @property
    def torch_error(self) -> float:
        return max(reference.plain_error for reference in self._references.values())

    def torch_product(self) -> Product:
        return lambda draw: self.d.copy_(draw.layer.plain(self.x, *draw.routed))

    def kernel_product(self, launch: Callable[..., None], stream: int) -> Product:
        a, d = self.x.data_ptr(), self.d.data_ptr()
        return lambda draw: launch(stream, a=a, d=d, **draw.layer.addresses(*draw.routed))

    def rival_makers(self) -> Mapping[str, Callable[[], Product | None]]:
        if not self.problem.op.is_moe:
            return {"grouped_mm": lambda: self._grouped_mm}
        weight, m = self.problem.weight, self.problem.m
        names = (name for engine in installed_engines() for name in raced_rivals(engine, weight, m))
        return {name: partial(self._engine_product, name) for name in names}

    def check(self, product: Product, capture: Capture) -> Verdict:
        return self._check(product, capture, _routed)

    def check_rival(self, product: Product, capture: Capture) -> Verdict:
        run, inputs = (product.run, product.inputs) if isinstance(product, EngineProduct) else (product, _routed)
        return self._check(lambda draw: self.d.copy_(cast(Tensor, run(draw))), capture, inputs)

    def _check(self, product: Product, capture: Capture, inputs: Callable[[Draw], tuple[Tensor, ...]]) -> Verdict:
        """Replay one graph for every draw, with the routing changed under it. `inputs` gives a draw's tensors.

        The error is the largest of any walk, since a rival is judged by that alone.
        """
        fixed = Draw(self.first_step.layer, tuple(each.clone() for each in inputs(self.first_step)))
        product(fixed)
        replay, errors, faults = capture(product, fixed), [], []
        for name, walk in self.walks.items():
            outputs = self.guarded_d.new_empty(len(walk), *self.guarded_d.shape)
            for draw, output in zip(walk, outputs, strict=True):
                for place, values in zip(fixed.routed, inputs(draw), strict=True):
                    place.copy_(values)
                self.guarded_d.fill_(math.nan)
                replay()
                output.copy_(self.guarded_d)
            error, fault = self._references[name].judge(outputs)
            errors.append(error)
            faults += [f"with {name} routing, {fault}"] if fault else []
        return Verdict(float(torch.tensor(errors, dtype=torch.float64).max()), next(iter(faults), None))  # keeps NaN

    def _grouped_mm(self, draw: Draw) -> Tensor:
        assert isinstance(draw.layer, GroupedLayer)
        return torch._grouped_mm(self.x, draw.layer.weights.mT, draw.routed[0])

    def _engine_product(self, name: str) -> Product | None:
        draws = [draw for walk in self.walks.values() for draw in walk]
        return engine_product(name, self.x, self.problem.routing.top_k, draws)


def _routed(draw: Draw) -> tuple[Tensor, ...]:
    return draw.routed
