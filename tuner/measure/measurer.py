"""The `Measurer` interface, through which the search times configs, and the outcomes that it returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from dispatch.backends import BACKEND_NAMES, SPACE_SIZE, Candidate, get_backend
from dispatch.cuda.cache import cache_key
from tuning_tables import (
    Bucket,
    Config,
    DeviceLimits,
    GemmDispatchError,
    Op,
    OriginKind,
    Problem,
    Row,
    TorchConfig,
    WeightKey,
)
from tuning_tables.configs import config_from_json
from tuning_tables.rivals import packages_of

FINAL_ROUNDS = 20
"""The rounds of a race that follows the whole timing protocol, control included. Shorter races only screen."""


class MeasureError(GemmDispatchError, RuntimeError):
    """A problem cannot be measured at all, whatever the config."""


class GpuLostError(GemmDispatchError, RuntimeError):
    """A measurer's GPU can no longer be used. Another measurer may take over its work."""


class GpuBusyError(GpuLostError):
    """Another process keeps running kernels on the GPU, so its times would be wrong."""


class RaceOptions(NamedTuple):
    """How races are run for an engine that is starting. The defaults are those of any other sweep."""

    rivals: Mapping[tuple[WeightKey, Bucket], Sequence[str]] | None = None
    """The only engine kernels to race, by `layer_key` and standard bucket. None races all that are installed."""
    alone: bool = False
    """Whether to repeat any race that another process disturbed, and to give up if that goes on."""


USUAL_RACES = RaceOptions()


class Status(StrEnum):
    """How a config's run ended."""

    OK = "ok"
    WRONG = "wrong"
    UNBUILT = "unbuilt"
    """The kernel did not compile, or it spills registers."""
    REFUSED = "refused"
    CRASHED = "crashed"
    HUNG = "hung"


class Outcome(NamedTuple):
    """One config's result in one race. It has times only if its status is OK."""

    config: Config
    status: Status
    time_us: float | None = None
    baseline_us: float | None = None
    """Torch's own call in the same race. For a key that names an engine, that engine's own config."""
    noise: float = 0.0
    """The relative uncertainty of the ratio of the two times."""
    error: float | None = None
    """The output's relative error against float64, in norm."""
    rounds: int = 0
    message: str = ""
    rivals_us: dict[str, float] | None = None
    """The times of other libraries' kernels in the same race, where they are installed."""

    @property
    def speedup(self) -> float:
        return self.baseline_us / self.time_us if self.time_us and self.baseline_us else 0.0

    def for_torch(self) -> "Outcome":
        """Return torch's outcome in the same race."""
        return self._replace(config=TorchConfig(), time_us=self.baseline_us)

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"config": self.config.to_json(), "status": self.status.value}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Outcome":
        config, status, *facts = (stored[name] for name in cls._fields)
        return cls(config_from_json(config), Status(status), *facts)


@dataclass(frozen=True)
class Environment:
    """The GPU and the library versions that times were measured with."""

    device: str
    limits: DeviceLimits
    card: str
    versions: Mapping[str, str]
    kind: OriginKind = OriginKind.MEASURED

    def versions_for(self, op: Op, outcome: Outcome, kernel: Mapping[str, str]) -> dict[str, str]:
        """Return the versions that a row with this outcome depends on.

        `kernel`'s digests replace those of the source.
        """
        names = ["driver", "torch", *packages_of(outcome.rivals_us or ())]
        if outcome.config.backend in BACKEND_NAMES:
            backend = get_backend(outcome.config.backend)
            names += backend.libraries if kernel else backend.version_names(op)
        return {name: value for name, value in self.versions.items() if name in names} | dict(kernel)

    @property
    def fingerprint(self) -> str:
        """A digest of the environment. Stored trials are reused only under the same digest."""
        return cache_key(self.device, self.limits.model_dump(), self.card, dict(self.versions), self.kind)[:12]


class Measurer(ABC):
    """Something that checks and times configs. Its methods may be called from several threads."""

    environment: Environment
    compiles = False
    """Whether the measurer compiles kernels, so that `expect` saves time."""

    @abstractmethod
    def race(self, problem: Problem, configs: Sequence[Config], rounds: int) -> list[Outcome]:
        """Check each config's output, time the correct ones against torch, and return an outcome for each, in order."""

    def space(self, problem: Problem, backend: str, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        """Return the backend's candidates that this measurer can race."""
        return get_backend(backend).space(problem, self.environment.limits, size)

    def knows(self, problem: Problem, config: Config | None = None) -> bool:
        """Return whether the problem, and the config on it, can be raced. A recording holds only some."""
        return True

    def own_configs(self, problem: Problem, bucket: Bucket) -> Sequence[tuple[Bucket, Config]]:
        """Return the default configs, by range of M, of the engine that the problem's key names."""
        raise MeasureError(f"{problem}: an engine's kernel is tuned only on a GPU")

    def kernel_versions(self, problem: Problem, config: Config) -> Mapping[str, str]:
        """Return digests of the kernel and the launch that `race` runs for the config, where they are known."""
        return {}

    def prepare(self, problem: Problem, seconds: float) -> None:  # noqa: B027
        """Set up a problem's baselines, which may take this long to compile. Raise MeasureError if one fails."""

    def use_rows(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """Have the dispatched calls in later baselines run these rows, which no table may hold yet."""

    def expect(self, problem: Problem, configs: Sequence[Config]) -> None:  # noqa: B027
        """Start compiling configs that will be raced later."""

    def close(self) -> None:  # noqa: B027
        """Release the GPU, and end any processes."""
