"""All that differs between the engines."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from torch import Tensor

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.engine_moe import EngineMoeConfig

from .operands import EngineOperands

Entries = tuple[Mapping[str, Any], Mapping[str, Any] | None]
"""An engine's own form of a config: for the first GEMM, and for the second if that has one."""


class Engine(ABC):
    """A serving engine's Triton kernel for experts. The context managers change its modules, for every thread."""

    @property
    @abstractmethod
    def kernels(self) -> ModuleType:
        """The module that launches `fused_moe_kernel`."""

    @abstractmethod
    def run(self, layer: EngineOperands, out: Tensor) -> None:
        """The whole layer, as the engine runs it when it serves. No engine need be running."""

    @abstractmethod
    def using(self, config: EngineMoeConfig) -> AbstractContextManager[object]:
        """Meanwhile the engine takes this config, whatever its files say."""

    @abstractmethod
    def own_choice(self, problem: Problem) -> AbstractContextManager[Callable[[int], Entries]]:
        """Gives what the engine chooses for each M of a layer on this GPU, from the files that it ships alone."""

    @abstractmethod
    def traced_for(self, limits: DeviceLimits) -> AbstractContextManager[object]:
        """Meanwhile `run` acts as on such a GPU, and its CUDA kernels only give their results' shapes."""


_ABSENT = object()
_lock = threading.Lock()
_histories: dict[tuple[int, str], dict[object, object]] = {}
"""For each replaced name of a module: its original value, and then the value of each open `replaced`, oldest first."""


class replaced:
    """A context that sets names in a module, or adds them, and restores the module at its end.

    Uses may overlap, and end in any order. The newest one that is still open gives a name its value.
    """

    __slots__ = ("_names", "_values")

    def __init__(self, owner: object, **values: object) -> None:
        self._names, self._values = vars(owner), values

    def __enter__(self) -> None:
        names = self._names
        with _lock:
            for name, value in self._values.items():
                history = _histories.setdefault((id(names), name), {None: names.get(name, _ABSENT)})
                names[name] = history[self] = value

    def __exit__(self, *_: object) -> None:
        names = self._names
        with _lock:
            for name in self._values:
                history = _histories[key := (id(names), name)]
                del history[self]
                if len(history) == 1:
                    del _histories[key]
                if (value := next(reversed(history.values()))) is _ABSENT:
                    del names[name]
                else:
                    names[name] = value


def nothing(*_: object, **__: object) -> None:
    """Stands in for a kernel that fills its arguments."""
