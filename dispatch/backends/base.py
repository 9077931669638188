"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from tuning_tables import Config, DeviceLimits, Op, Problem

from ..cuda.cache import Binary
from ..errors import UnsupportedCallError
from .call import Call

SPACE_SIZE = 400


class Launch(Protocol):
    """A ready kernel. It takes the raw stream, and its operands' addresses by name. A family may add names.

    It is safe from any thread and during graph capture, and never synchronises. Scratch memory, if it needs any,
    comes from torch's allocator at each call. It raises CudaError if the driver refuses.
    """

    def __call__(
        self, stream: int, *, a: int, w: int, d: int, scale_a: int = 0, scale_w: int = 0, bias: int = 0
    ) -> None: ...


def require_op(config: Config, op: Op) -> None:
    """Nothing is built or launched for an op that the config's backend does not list."""
    if op not in config.ops:
        raise UnsupportedCallError(f"the {config.backend} backend has no kernel for {op}")


ConfigT = TypeVar("ConfigT", bound=Config)


class Candidate(NamedTuple):
    """A legal config, as the search sees it."""

    config: Config
    estimate_us: float
    """A guess from waves and the roofline. Only its ratio to the same backend's other guesses matters."""
    axes: Mapping[str, int]
    """Its place in the search space, under the backend's own names. Values twice apart, or 0 and 1, are unlike."""


class Recipe(NamedTuple):
    """Digests of all that decides what one call runs."""

    source: str
    """Of what its kernel is compiled from, without comments."""
    launch: str
    """Of its grid and its arguments."""


class Backend(ABC, Generic[ConfigT]):
    """A family of kernels. Its folder in `dispatch/backends/` has its name and exports an instance as `BACKEND`."""

    libraries: tuple[str, ...]
    """The keys of `versions` for its compiler or library."""
    sources: tuple[str, ...] = ()
    """The keys of `versions` for digests of all its own source."""

    @abstractmethod
    def versions(self) -> Mapping[str, str]:
        """By name. Trials are reused only while they all stay the same."""

    def version_names(self, op: Op) -> tuple[str, ...]:
        """The keys of `versions` that a row of this op depends on, unless it records its own kernel's digests."""
        return (*self.libraries, *self.sources)

    @abstractmethod
    def space(self, problem: Problem, limits: DeviceLimits, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        """Up to `size` configs worth trying, best guess first; none where it cannot run the problem."""

    @abstractmethod
    def assess(self, configs: Sequence[ConfigT], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
        """Any legal configs as the search sees them, with no GPU needed."""

    @abstractmethod
    def build_key(self, config: ConfigT, call: Call, limits: DeviceLimits) -> Hashable:
        """Equal wherever `build` gives the same binary. It does not depend on M."""

    @abstractmethod
    def build(self, config: ConfigT, call: Call, limits: DeviceLimits) -> Binary | None:
        """Compile for a GPU with these limits, through the disk cache, with no GPU needed.

        None where there is nothing to compile. Raises BuildError, also for a kernel that spills.
        """

    @abstractmethod
    def is_built(self, config: ConfigT, call: Call, limits: DeviceLimits) -> bool:
        """Whether `build` would return without compiling."""

    def recipe(self, config: ConfigT, call: Call, limits: DeviceLimits) -> Recipe | None:
        """What a call runs, with no GPU and no compiler. None where the kernel is a library's."""
        return None

    @abstractmethod
    def prepare(self, config: ConfigT, call: Call, index: int, limits: DeviceLimits) -> Launch:
        """A ready launch on GPU `index`, building first if need be. It may be called during graph capture.

        Raises BuildError, CudaError, or UnsupportedCallError.
        """

    def preferred_on(self, limits: DeviceLimits) -> bool:
        """Whether sweeps on such a GPU include this backend without being asked to."""
        return True

    def writes_output_early(self, config: ConfigT) -> bool:
        """Return whether a kernel other than the launch's last one may write the output."""
        return False

    def space_needs_gpu(self) -> bool:
        """Whether `space` asks the GPU that is current, and so must run in the measuring process."""
        return False
