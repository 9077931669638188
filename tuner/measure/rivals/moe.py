"""The rivals of an MoE layer: the serving engines' own MoE kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor

from dispatch.ops.moe.fallback import ExpertWeights

from ..cases.moe.random_layers import Draw, MoeLayer

_NEVER_CHOSEN = -1e4


@dataclass(frozen=True)
class EngineLayerCall:
    """A contender that runs an engine's MoE layer on one draw of the routing."""

    inputs: Callable[[Draw], tuple[Tensor, ...]]
    """Returns a draw's routing in the form that the engine's layer takes. This is not timed, for us or for it."""
    run: Callable[[Draw], Tensor]
    """Runs the layer on a draw whose routing is already in that form."""
    before_hit: Callable[[], object] | None = None
    """Runs the kernels that the plugin must add to ours to do all that this layer does. They count in our time."""

    def __call__(self, draw: Draw) -> Tensor:
        return self.run(Draw(draw.layer, self.inputs(draw)))


def engine_layer_call(name: str, x: Tensor, top_k: int, draws: Sequence[Draw]) -> EngineLayerCall | None:
    """Return the engine's kernel of that name for these draws, or None where this install cannot run their layers."""
    engine, kernel = name.split("/")
    kernels, loaded = import_module(f"dispatch.integrations.{engine}.experts_kernel"), {}
    inputs: dict[int, tuple[Tensor, ...]] = {}
    for draw in draws:
        layer, (topk_weights, topk_ids) = cast(MoeLayer, draw.layer), draw.routed
        if name not in layer.in_engines:
            layer.in_engines[name] = kernels.load_layer(layer.experts, x.dtype, top_k, kernel)
        if not (run := layer.in_engines[name]):
            return None
        loaded[draw.layer] = run
        if layer.experts.op.has_swizzled_experts:
            inputs[id(draw)] = (router_logits(layer.experts, topk_weights, topk_ids),)
        else:
            inputs[id(draw)] = (topk_weights, kernels.router_ids(layer.experts, topk_ids))
    before_hit = _top_k_kernel(run, draws[0], *inputs[id(draws[0])]) if layer.experts.op.has_swizzled_experts else None
    return EngineLayerCall(lambda draw: inputs[id(draw)], lambda draw: loaded[draw.layer](x, *draw.routed), before_hit)


def _top_k_kernel(engine_layer: Any, draw: Draw, logits: Tensor) -> Callable[[], object]:
    """Return the plugin's choice of the top k, on outputs of its own. It has run once, so a fault drops the rival."""
    choose = partial(engine_layer.before_hit, logits, *map(torch.empty_like, draw.routed))
    choose()
    return choose


def router_logits(experts: ExpertWeights, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """Return logits whose top-k and its softmax are this routing, whose weights must add up to 1."""
    count = len(experts.w13 if experts.expert_map is None else experts.expert_map)
    return topk_weights.new_full((len(topk_ids), count), _NEVER_CHOSEN).scatter(1, topk_ids.long(), topk_weights.log())
