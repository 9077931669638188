"""The interface between the racer and a family of ops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tuning_tables import Problem

Gemm = Callable[[Any], object]
"""Runs a contender on the current stream, given one step of a walk: a copy of the weight, or a draw of the routing."""

Capture = Callable[[Gemm, Any], Callable[[], object]]
"""Captures a contender on one step in a CUDA graph, and returns the function that replays it."""


def addresses(tensors: Mapping[str, Any]) -> dict[str, int]:
    """Return a launch's keyword arguments: the address of each tensor that is not None."""
    return {name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None}


class Verdict(NamedTuple):
    """The result of checking one output."""

    error: float
    """The relative error against float64, in norm."""
    fault: str | None


class Case(ABC):
    """One problem's tensors, and how each contender is run and checked on them."""

    problem: Problem
    walks: Mapping[str, Sequence[Any]]
    """The walks by name. A walk is the steps that one timed graph runs in turn. A config must win on every walk."""
    slow_torch = False
    """Whether the baseline is too slow to run in every race, so that it is timed only once."""

    @property
    def first_step(self) -> Any:
        return next(iter(self.walks.values()))[0]

    @property
    @abstractmethod
    def torch_error(self) -> float:
        """The relative error of `torch_gemm` against float64, in norm."""

    @abstractmethod
    def torch_gemm(self) -> Gemm:
        """Return the baseline, which is what a `torch` row runs."""

    @abstractmethod
    def kernel_gemm(self, launch: Callable[..., None], stream: int) -> Gemm:
        """Return a contender that runs a backend's launch on these tensors."""

    @abstractmethod
    def public_call(self, step: Any) -> object:
        """Run the family's public `dispatch` call on one step, and return its result. `tuner bench` times this."""

    @abstractmethod
    def rival_makers(self) -> Mapping[str, Callable[[], Gemm | None]]:
        """Return a function for each installed rival, which makes its contender, or None if it cannot run the case."""

    @abstractmethod
    def check(self, gemm: Gemm, capture: Capture) -> Verdict:
        """Run a contender that writes this case's output, and check that against float64."""

    def check_returned(self, gemm: Gemm, capture: Capture) -> Verdict:
        """Check a contender that returns a tensor of its own, as a rival and the public call do."""
        return self.check(gemm, capture)

    def for_rivals(self, arch: int) -> "Case":
        """Return the case on which the rivals are found and checked, on a GPU of this architecture."""
        return self

    def bench_baseline(self) -> Gemm:
        """Return what `tuner bench` calls torch."""
        return self.torch_gemm()

    def bench_extras(self, case_of: Callable[[Problem], "Case"]) -> dict[str, Gemm]:
        """Return further contenders for `tuner bench`, by name. `case_of` gives the case of another problem."""
        return {}


class CaseMaker(ABC):
    """The tensors of one weight, which the cases for all values of M share."""

    @abstractmethod
    def __init__(self, problem: Problem, l2_bytes: int, device: str) -> None: ...

    @staticmethod
    def key(problem: Problem) -> Hashable:
        """Return a key that is equal for problems whose cases one maker can make."""
        return problem.weight

    @abstractmethod
    def case(self, problem: Problem) -> Case:
        """Return the case of one problem with this maker's key."""
