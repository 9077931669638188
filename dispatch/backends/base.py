"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, Protocol, TypeVar

from tuning_tables import Config, DeviceLimits, Op, Problem

from ..cuda.cache import Binary
from ..errors import UnsupportedCallError
from .call import Call

SPACE_SIZE = 400
"""How many candidate configs a backend offers for one problem by default."""


class Launch(Protocol):
    """A prepared kernel launch. It takes the raw stream, and its operands' addresses by name. A family may add names.

    It is safe from any thread and during graph capture, and never synchronises. Any scratch memory comes from torch's
    allocator at each call. It raises CudaError if the driver refuses the launch.
    """

    def __call__(
        self, stream: int, *, a: int, w: int, d: int, scale_a: int = 0, scale_w: int = 0, bias: int = 0
    ) -> None: ...


def require_op(config: Config, op: Op) -> None:
    """Raise UnsupportedCallError unless the config's backend has a kernel for the op."""
    if op not in config.ops:
        raise UnsupportedCallError(f"the {config.backend} backend has no kernel for {op}")


def require_legal(config: Config, call: Call, limits: DeviceLimits) -> None:
    """Raise UnsupportedCallError unless the config is legal for the call on a GPU with these limits."""
    if reason := _illegal_reason(config, call.op, limits, call.n, call.k):
        raise UnsupportedCallError(reason)


_illegal_reason = lru_cache(4096)(Config.illegal_reason)
"""The legality check, cached since an engine prepares the same config for each new number of tokens."""


ConfigT = TypeVar("ConfigT", bound=Config)


class Candidate(NamedTuple):
    """A legal config, with what the search needs to rank it."""

    config: Config
    estimate_us: float
    """A rough time from waves and the roofline. Only its ratio to the same backend's other estimates matters."""
    axes: Mapping[str, int]
    """Its coordinates in the search space. The search treats values a factor of two apart, or 0 and 1, as different."""


def vary_tiles(candidates: Iterable[Candidate], penalty: float) -> list[Candidate]:
    """Sort candidates by estimate, but make each one look `penalty` times slower than the last with the same tile.

    Estimates are rough, so other tiles are worth trying before one tile's many variations are.
    """
    seen: Counter[tuple[int, int]] = Counter()

    def penalised(candidate: Candidate) -> float:
        seen[tile := (candidate.axes["tile_m"], candidate.axes["tile_n"])] += 1
        return candidate.estimate_us * penalty ** seen[tile]

    return sorted(sorted(candidates, key=lambda each: each.estimate_us), key=penalised)


class Recipe(NamedTuple):
    """Digests of everything that decides what one call runs. A row records them, to tell when it is stale."""

    source: str
    """A digest of the kernel's source and macros, without comments."""
    launch: str
    """A digest of the launch's grid and arguments."""


class Backend(ABC, Generic[ConfigT]):
    """One implementation of some ops. Its folder in `dispatch/backends/` exports an instance as `BACKEND`."""

    libraries: tuple[str, ...]
    """The keys in `versions` of the compiler or library that it uses."""
    sources: tuple[str, ...] = ()
    """The keys in `versions` of the digests of its own source."""

    @abstractmethod
    def versions(self) -> Mapping[str, str]:
        """Return the versions of its libraries and sources, by name. Trials are reused only while they all match."""

    def version_names(self, op: Op) -> tuple[str, ...]:
        """Return the keys in `versions` that a row of this op depends on, unless the row has its kernel's digests."""
        return (*self.libraries, *self.sources)

    @abstractmethod
    def space(self, problem: Problem, limits: DeviceLimits, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        """Return up to `size` configs worth trying, best estimate first. It is empty if the problem cannot run."""

    @abstractmethod
    def assess(self, configs: Sequence[ConfigT], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
        """Return the estimate and the search coordinates of each of these legal configs. No GPU is needed."""

    @abstractmethod
    def build_key(self, config: ConfigT, call: Call, limits: DeviceLimits) -> Hashable:
        """Return a value that is equal for two calls whenever `build` gives them the same binary."""

    @abstractmethod
    def build(self, config: ConfigT, call: Call, limits: DeviceLimits) -> Binary | None:
        """Compile the kernel for a GPU with these limits, through the disk cache. No GPU is needed.

        Returns None if there is nothing to compile. Raises BuildError, also for a kernel that spills registers.
        """

    @abstractmethod
    def is_built(self, config: ConfigT, call: Call, limits: DeviceLimits) -> bool:
        """Return whether `build` would return without compiling."""

    def recipe(self, config: ConfigT, call: Call, limits: DeviceLimits) -> Recipe | None:
        """Return the digests of what a call runs, with no GPU and no compiler. A library's kernel has none."""
        return None

    @abstractmethod
    def prepare(self, config: ConfigT, call: Call, index: int, limits: DeviceLimits) -> Launch:
        """Return the launch of a call on GPU `index`, building first if need be. It is safe during graph capture.

        Raises BuildError, CudaError, or UnsupportedCallError.
        """

    def preferred_on(self, limits: DeviceLimits) -> bool:
        """Return whether sweeps on such a GPU include this backend by default."""
        return True

    def writes_output_early(self, config: ConfigT) -> bool:
        """Return whether a kernel other than the launch's last one may write the output."""
        return False

    def space_needs_gpu(self) -> bool:
        """Return whether `space` queries the current GPU, and so must run in the measuring process."""
        return False
