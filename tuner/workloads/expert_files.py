"""The layer of experts that an engine's config file is for. Its name lacks the hidden size and top-k."""

from collections.abc import Sequence
from functools import cache

from tuning_tables import InputError, Op, WeightKey
from tuning_tables.configs.engine_moe import with_engine
from tuning_tables.formats.engine_moe import FileName
from tuning_tables.ops import SCALE_BLOCK
from tuning_tables.routing import Routing
from tuning_tables.workload import Shape

from .models import from_model


class Layers:
    """Those of the models that it is asked about. Each model is read once."""

    def __init__(self, engine: str | None, ops: Sequence[Op]) -> None:
        """`engine` is for names that both engines spell alike, and `ops` for names that several ops share."""
        self._engine, self._ops, self._experts_of = engine, ops, cache(_experts_of)

    def find(self, name: FileName, model: str) -> WeightKey:
        """The name gives this rank's share of the layer, so the model's --tp and --ep are not needed."""
        if name.engine and self._engine not in (None, name.engine):
            raise InputError(f"{name} is a file of {name.engine}, and not of {self._engine}")
        if not (engine := name.engine or self._engine):
            raise InputError(f"both engines read a file named {name}; add --engine vllm or --engine sglang")
        # SGLang may run the shared experts as routed ones. It does not always, and vLLM never does.
        whole = [each for each in self._experts_of(model, engine) if each.experts == name.experts]
        spread = [each for each in self._experts_of(model, "vllm") if (each.experts or 0) >= name.experts]
        layer = next((each for each in (*whole, *spread) if name.n < each.n + SCALE_BLOCK), None)
        if layer is None:
            raise InputError(f"{model[:300]} has no layer of experts that {name} could be for")
        experts, top_k, _ = Routing.of(layer.weight.dims)
        op = next(op for op in (*self._ops, layer.op, *name.ops) if op in name.ops)
        return WeightKey(op, name.n, layer.k, dims=with_engine(Routing(name.experts, top_k, experts).dims, engine))


def _experts_of(model: str, engine: str) -> list[Shape]:
    return [shape for shape in from_model(model, engine=engine).shapes if shape.op.is_moe]
