"""All that differs between the engines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.engine_moe import EngineMoeConfig

from .operands import Layer

Entries = tuple[Mapping[str, Any], Mapping[str, Any] | None]
"""An engine's own form of a config: for the first product, and for the second if that has one."""


class Engine(ABC):
    """Its context managers change names in the engine's modules, so only one thread may be calling the engine."""

    @property
    @abstractmethod
    def kernels(self) -> ModuleType:
        """The module that launches `fused_moe_kernel`."""

    @abstractmethod
    def run(self, layer: Layer, out: Tensor) -> None:
        """The whole layer, as the engine runs it when it serves. No engine need be running."""

    @abstractmethod
    def using(self, config: EngineMoeConfig) -> AbstractContextManager[object]:
        """Meanwhile the engine takes this config, whatever its files say."""

    @abstractmethod
    def own_choice(self, problem: Problem) -> AbstractContextManager[Callable[[int], Entries]]:
        """Gives what the engine chooses for each M of a layer on this card, from the files that it ships alone."""

    @abstractmethod
    def traced_for(self, limits: DeviceLimits) -> AbstractContextManager[object]:
        """Meanwhile `run` acts as on such a card, and its CUDA kernels only give their results' shapes."""


@contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Names in a module, for a while. One that it lacks is there only meanwhile."""
    names = vars(owner)
    before = {name: names[name] for name in values if name in names}
    names.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del names[name]
        names.update(before)


def nothing(*_: object, **__: object) -> None:
    """Stands in for a kernel that fills its arguments."""
