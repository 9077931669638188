"""Finding the MoE layer that an engine's config file is for. The file's name lacks the hidden size and top-k."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tuning_tables import InputError, Op, WeightKey
from tuning_tables.families import Routing
from tuning_tables.file_formats.engine_moe.names import FileName
from tuning_tables.keys import with_dim
from tuning_tables.weight_formats import SCALE_BLOCK
from tuning_tables.workload import Shape, engine_only_note

from .models import from_model

_UNEVEN = (
    "experts a rank do not divide the model's. They may be redundant experts, or an uneven split. "
    "To be exact, sweep with --model, --ep and --redundant-experts in place of the file"
)


class ExpertCounts(NamedTuple):
    """The number of experts over all ranks, from an engine's log.

    vLLM logs the total, and SGLang the redundant ones.
    """

    total: int | None = None
    redundant: int | None = None


class MoeLayerFinder:
    """A finder of the MoE layers that config files are for. It reads each model once."""

    def __init__(self, engine: str | None, ops: Sequence[Op]) -> None:
        """`engine` decides file names that both engines use, and `ops` decides names that several ops share."""
        self._engine, self._ops, self._experts_of = engine, ops, cache(_experts_of)

    def find(self, name: FileName, model: str, counts: ExpertCounts) -> tuple[WeightKey, list[str]]:
        """Return the layer's key, and what is uncertain about it.

        The name gives this rank's share of the layer, so the model's --tp and --ep are not needed.
        """
        if name.engine and self._engine not in (None, name.engine):
            raise InputError(f"{name} is a file of {name.engine}, and not of {self._engine}")
        if not (engine := name.engine or self._engine):
            raise InputError(f"both engines read a file named {name}; add --engine vllm or --engine sglang")
        layers = (each for each in self._forms(name, model, engine, counts) if name.n < each.n + SCALE_BLOCK)
        if (layer := next(layers, None)) is None:
            raise InputError(f"{model[:300]} has no layer of experts that {name} could be for")
        _, top_k, total = Routing.of(layer.weight.dims)
        doubts = [engine_only_note(layer)] if layer.not_served else []
        if counts.total is not None and counts.total >= max(total, name.experts):
            total = counts.total
        elif counts.redundant is None and total % name.experts:
            total += -total % name.experts
            doubts.append(f"global_experts={total} is a guess, since {name.experts} {_UNEVEN}")
        op = next(op for op in (*self._ops, layer.op, *name.ops) if op in name.ops)
        dims = with_dim(Routing(name.experts, top_k, total).dims, "engine", engine)
        return WeightKey(op, name.n, layer.k, dims=dims), doubts

    def _forms(self, name: FileName, model: str, engine: str, counts: ExpertCounts) -> Iterator[Shape]:
        """Yield the layers that a rank with so many experts may be part of, the likeliest first.

        SGLang may run the shared experts as routed ones. Its options can turn that off, and vLLM never does it.
        """
        own, apart = (self._experts_of(model, each, counts.redundant or 0, 1) for each in (engine, "vllm"))
        yield from (each for each in (*own, *apart) if each.experts == name.experts)
        if own != apart and all((each.experts or 0) % 2 == 0 for each in apart):
            apart = self._experts_of(model, engine, counts.redundant or 0, 2)  # few models keep them under EP
        most = counts.total or (2 if counts.redundant is None else 1) * max(map(_total, apart), default=0)
        yield from apart if name.experts <= most else ()


def _total(layer: Shape) -> int:
    return Routing.of(layer.weight.dims).global_experts


def _experts_of(model: str, engine: str, redundant: int, ep: int) -> list[Shape]:
    workload = from_model(model, engine=engine, ep=ep, redundant_experts=redundant)
    return [shape for shape in (*workload.shapes, *workload.engine_only) if shape.op.family.takes("engine")]
