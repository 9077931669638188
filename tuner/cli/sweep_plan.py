"""Deciding which weights and ops a sweep tunes on a GPU, from the options that name its workload."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tuning_tables import DeviceLimits, InputError
from tuning_tables.keys import ENGINES
from tuning_tables.plugin_support import as_looked_up_on, as_served_on
from tuning_tables.workload import Shape, Workload, tunable, weights_only, with_fusion

from ..sweep.moe_backends import for_backends
from .workload_options import WorkloadOptions


@dataclass
class SweepPlan:
    """A sweep's workload and the options that change its keys."""

    source: WorkloadOptions
    workload: Workload
    """What `source` names, or else the misses."""
    fusion: bool | None = None
    """True for only chained and gated rows, False for none of them, and None for those that a plugin would use."""
    backends: Sequence[str] = ()
    ms: Sequence[int] = ()
    restricted: bool = False
    """Whether the rows are batch-invariant or for MAX. No plugin uses the first kind, and neither kind is chained."""
    _in_engines: dict[str, Workload] = field(default_factory=dict)

    def on(self, limits: DeviceLimits, installed: Collection[str]) -> Workload:
        """Return what to tune on this GPU. Raise InputError if that is nothing.

        A whole model with no engine named also gets the rows of each engine among `installed`, or with none, of both.
        """
        if not self._is_whole_model:
            served = as_served_on(self.workload, limits)
            return self._tunable(with_fusion(served) if self.fusion else served, limits)
        own = self._for_plugin(self.workload, limits)
        engines = () if own.engine else [engine for engine in ENGINES if engine in installed] or ENGINES
        return replace(own, shapes=(*own.shapes, *self._shapes_in(engines, limits)))

    @property
    def _is_whole_model(self) -> bool:
        """Whether the options name a model, and leave the choice of its ops and kernels to the sweep."""
        source = self.source
        narrowed = source.shapes or source.ops or source.unfused or self.backends or self.restricted or self.fusion
        return source.model is not None and not narrowed

    def _shapes_in(self, engines: Sequence[str], limits: DeviceLimits) -> Iterator[Shape]:
        for engine in engines:
            with suppress(InputError):  # this engine cannot split the model so, or serves none of its layers
                if engine not in self._in_engines:
                    self._in_engines[engine] = replace(self.source, engine=engine).load(quiet=True)
                yield from self._for_plugin(self._in_engines[engine], limits).shapes

    def _for_plugin(self, workload: Workload, limits: DeviceLimits) -> Workload:
        return self._tunable(as_looked_up_on(workload, limits, fusion=self.fusion is None), limits)

    def _tunable(self, workload: Workload, limits: DeviceLimits) -> Workload:
        return tunable(for_backends(weights_only(workload) if self.ms else workload, self.backends, limits))
