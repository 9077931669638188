"""A checkpoint's experts as whole layers, which is how engines and `dispatch.moe` run them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ops import MOE_OPS, Op
from ..routing import Routing
from ..workload import EXPERTS, Shape
from .config import EXPERT_COUNT, ModelConfig
from .quantisation import Format
from .roles import Layer
from .sharding import Ranks

_GATED = ({"expert gate", "expert up", "expert down"}, {"expert gate_up", "expert down"})
_ACTIVATIONS = ("silu", "swish", "swiglu", "gelu", "gelu_new", "gelu_tanh", "gelu_pytorch_tanh")
_SHARED_JOINS_IN_SGLANG = {"DeepseekV3ForCausalLM": 256, "GlmMoeDsaForCausalLM": 256, "Glm4MoeForCausalLM": None}
"""By architecture, and the count of experts that it takes, if only one."""


class Mixture(NamedTuple):
    """One layer's experts."""

    shape: Shape | None
    fault: str
    """Why it has no shape."""
    layers: Sequence[Layer]
    """The weights that an engine runs in it."""


def moe_op(form: Format) -> Op | None:
    """Both engines keep a checkpoint's own weight scales in their experts, also a single one."""
    wanted = [(op.numerics.weight, op.numerics.scaling) for op in form.own[:1]]
    return next((op for op in MOE_OPS if (op.numerics.weight, op.numerics.scaling) in wanted), None)


def mixtures(layers: Sequence[Layer], ranks: Ranks) -> Iterator[Mixture]:
    """One for each layer that has experts, in each op."""
    by_parent: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.ops and Op.GROUPED_BF16 not in layer.ops:
            by_parent[layer.weight.name.rpartition(".")[0]].append(layer)
    for parent, siblings in by_parent.items():
        by_op: dict[Op | None, list[Layer]] = defaultdict(list)
        for layer in (layer for layer in siblings if layer.weight.experts):
            by_op[moe_op(layer.format)].append(layer)
        gated = {layer.role.label for parts in by_op.values() for layer in parts} in _GATED
        for op, parts in by_op.items():
            if fault := _config_fault(ranks.config) or _weights_fault(op, parts, gated):
                yield Mixture(None, fault, parts)
            elif op:
                shared = by_parent.get(f"{parent.rpartition('.')[0]}.shared_experts", ())
                yield _mixture(op, parts, [each for each in shared if moe_op(each.format) is op], ranks)


def _mixture(op: Op, parts: list[Layer], shared: list[Layer], ranks: Ranks) -> Mixture:
    down = next(layer for layer in parts if layer.role.label == "expert down")
    (hidden,), width, held = ranks.share(down.weight, down.role, (op,))
    joined = ranks.config.size("n_shared_experts", default=1) if shared and _shared_joins(ranks) else 0
    routing = Routing(held + joined, (ranks.config.top_k or 0) + joined, down.weight.experts + joined)
    if routing.fault:
        return Mixture(None, routing.fault, parts)
    shape = Shape(op, width, hidden, label=EXPERTS, **dict(routing.dims))
    return Mixture(shape, "", parts + shared if joined else parts)


def _shared_joins(ranks: Ranks) -> bool:
    """Whether the shared experts run as routed ones that every token goes to."""
    count = ranks.config.size(*EXPERT_COUNT, default=0, least=0)
    fits = _SHARED_JOINS_IN_SGLANG.get(ranks.config.architecture, -1) in (None, count)
    return fits and ranks.engine == "sglang" and ranks.ep == 1


def _weights_fault(op: Op | None, parts: Sequence[Layer], gated: bool) -> str | None:
    if op is None:
        return f"they are in {parts[0].format.name}"
    if {layer.role.label for layer in parts} in _GATED:
        return None
    return "their weights are in different formats" if gated else "they have no gate"


def _config_fault(config: ModelConfig) -> str | None:
    fields = config.fields
    if config.kind == "gpt_oss":
        return "they have biases and a clamped SwiGLU"
    limits = (value for name, value in fields.items() if "swiglu_limit" in name)
    if any(any(value) if isinstance(value, list) else value for value in limits):
        return "their SwiGLU is clamped"
    activation = fields.get("hidden_activation") or fields.get("hidden_act") or "silu"
    if str(activation).lower() not in _ACTIVATIONS:
        return f"their activation is {activation!r:.40}"
    return None if config.top_k else "the config has no num_experts_per_tok"
