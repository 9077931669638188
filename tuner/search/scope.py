"""The scope of a sweep: which backends and configs it may use."""

from collections.abc import Sequence
from dataclasses import dataclass

from dispatch.backends import BACKEND_NAMES, SPACE_SIZE, Candidate, get_backend
from tuning_tables import Config, DeviceLimits, Problem, WeightKey
from tuning_tables.configs.engine_moe import ENGINE_CONFIGS
from tuning_tables.fallback_rows import LIBRARY
from tuning_tables.file_formats.mojo import max_can_express
from tuning_tables.keys import engine_of

from ..measure import Measurer
from .max_configs import max_seeds

_ORDER_SETTING_M = 4096


@dataclass(frozen=True)
class Scope:
    """The backends that a sweep searches, and any restriction on their configs."""

    backends: tuple[str, ...]
    batch_invariant: bool = False
    max_compatible: bool = False

    @property
    def label(self) -> str:
        """The scope as text, which keeps the studies of different scopes apart."""
        return "+".join((*self.backends, *["invariant"] * self.batch_invariant, *["max"] * self.max_compatible))

    @property
    def allows_torch(self) -> bool:
        return not (self.batch_invariant or self.max_compatible)

    def of_weight(self, weight: WeightKey) -> "Scope":
        """Return the scope for one weight. A key that names an engine is tuned only with that engine's kernel."""
        engine = engine_of(weight.dims)
        return Scope((ENGINE_CONFIGS[engine].backend,)) if engine else self

    def for_fallbacks(self, limits: DeviceLimits) -> "Scope":
        """Return this scope without cuBLASLt. If that leaves no backend, it has those that suit the GPU."""
        named = tuple(name for name in self.backends if name != LIBRARY)
        usual = (name for name in BACKEND_NAMES if name != LIBRARY and get_backend(name).preferred_on(limits))
        return Scope(named or tuple(usual))

    def pool(
        self, measurer: Measurer, problem: Problem, seeds: Sequence[Config] = (), size: int = SPACE_SIZE
    ) -> list[Candidate]:
        """Return the candidates for a problem: each backend's space, best estimate first, then other legal seeds."""
        limits = measurer.environment.limits
        size = size if self.allows_torch else 4 * SPACE_SIZE
        pool = {each.config: each for backend in self.backends for each in measurer.space(problem, backend, size)}
        if self.max_compatible:
            seeds = [*seeds, *max_seeds(problem, limits, size)]
        if model := self.batch_invariant and self._order_setter(measurer, problem):
            seeds = [config.summing_like(model) for config in (*seeds, *pool)]
        new = (config for config in dict.fromkeys(seeds) if config.backend in self.backends and config not in pool)
        legal = [config for config in new if not config.illegal_reason(problem.op, limits, problem.n, problem.k)]
        for backend in self.backends:
            extra = [config for config in legal if config.backend == backend and measurer.knows(problem, config)]
            pool |= {each.config: each for each in get_backend(backend).assess(extra, problem, limits)}
        order = model.summation_order() if model else None
        kept = (each for each in pool.values() if not self.max_compatible or max_can_express(each.config))
        return [each for each in kept if not self.batch_invariant or (order and each.config.summation_order() == order)]

    def _order_setter(self, measurer: Measurer, problem: Problem) -> Config | None:
        """Return the config whose summation order all batch-invariant rows share: the best estimate for a large M."""
        large = problem._replace(m=_ORDER_SETTING_M)
        backends = (get_backend(name) for name in self.backends)
        spaces = (each.space(large, measurer.environment.limits, 1) for each in backends if not each.space_needs_gpu())
        return next((each.config for space in spaces for each in space), None)
