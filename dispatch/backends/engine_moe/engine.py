"""The interface to an engine's Triton MoE kernel, and the helper that patches an engine's modules temporarily."""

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
"""A config as an engine stores it: the entry for the first GEMM, and any separate one for the second."""


class Engine(ABC):
    """A serving engine's Triton MoE kernel. Its context managers patch the engine's modules, for every thread."""

    @property
    @abstractmethod
    def kernels(self) -> ModuleType:
        """The module that launches `fused_moe_kernel`."""

    @abstractmethod
    def run(self, layer: EngineOperands, out: Tensor) -> None:
        """Run the whole layer as the engine does when it serves. No engine has to be running."""

    @abstractmethod
    def using(self, config: EngineMoeConfig) -> AbstractContextManager[object]:
        """Return a context in which the engine uses this config, whatever its config files say."""

    @abstractmethod
    def own_choice(self, problem: Problem) -> AbstractContextManager[Callable[[int], Entries]]:
        """Return a context that yields a function from M to the config that the engine's shipped files choose."""

    @abstractmethod
    def traced_for(self, limits: DeviceLimits) -> AbstractContextManager[object]:
        """Return a context in which `run` acts as on such a GPU, and its CUDA kernels only allocate their outputs."""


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
    """Do nothing, in place of an engine's function whose effect is not needed."""
