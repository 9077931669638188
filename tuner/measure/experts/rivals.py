"""The serving engines' kernels for a layer of experts, as contenders in a race."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import cast

from torch import Tensor

from .layers import Draw, MoeLayer


@dataclass(frozen=True)
class EngineProduct:
    """Runs an engine's layer on a draw of the case's walks."""

    inputs: Callable[[Draw], tuple[Tensor, ...]]
    """Gives a draw's routing as the engine hands it to its layer. That step is not timed: our kernel follows it too."""
    run: Callable[[Draw], Tensor]
    """Runs the layer on any draw whose routing is in that form."""

    def __call__(self, draw: Draw) -> Tensor:
        return self.run(Draw(draw.layer, self.inputs(draw)))


def engine_product(name: str, x: Tensor, top_k: int, draws: Sequence[Draw]) -> EngineProduct | None:
    """Return the engine's kernel of that name for these draws, or None where this install cannot run their layers."""
    engine, kernel = name.split("/")
    kernels, inputs, loaded = import_module(f"dispatch.integrations.{engine}.experts_kernel"), {}, {}
    for draw in draws:
        layer, (topk_weights, topk_ids) = cast(MoeLayer, draw.layer), draw.routed
        if name not in layer.in_engines:
            layer.in_engines[name] = kernels.load_layer(layer.experts, x.dtype, top_k, kernel)
        if not (run := layer.in_engines[name]):
            return None
        loaded[draw.layer], inputs[id(draw)] = run, (topk_weights, kernels.router_ids(layer.experts, topk_ids))
    return EngineProduct(lambda draw: inputs[id(draw)], lambda draw: loaded[draw.layer](x, *draw.routed))
