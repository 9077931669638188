"""All that the racer knows of a family of ops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tuning_tables import Problem

Product = Callable[[Any], object]
"""Runs one GEMM on the current stream, given a step of a walk: a copy of the weight, or a draw of the routing."""

Capture = Callable[[Product, Any], Callable[[], object]]
"""Records a GEMM with one step in a graph, and gives what replays it."""


class Verdict(NamedTuple):
    error: float
    """Against float64, relative and in norm."""
    fault: str | None


class Case(ABC):
    """One problem's tensors, and how each contender is run and checked on them."""

    problem: Problem
    walks: Mapping[str, Sequence[Any]]
    """The steps of each graph that a contender is timed by. A config must win on every walk."""
    slow_torch = False
    """Whether torch's call is too slow to run in every race."""

    @property
    def first_step(self) -> Any:
        return next(iter(self.walks.values()))[0]

    @property
    @abstractmethod
    def torch_error(self) -> float:
        """That of `torch_product`, as in a `Verdict`."""

    @abstractmethod
    def torch_product(self) -> Product:
        """What the `torch` config runs."""

    @abstractmethod
    def kernel_product(self, launch: Callable[..., None], stream: int) -> Product:
        """A backend's launch, on these tensors."""

    @abstractmethod
    def rival_makers(self) -> Mapping[str, Callable[[], Product | None]]:
        """By the name of each rival that is installed, what makes its GEMM, or None if it has none."""

    @abstractmethod
    def check(self, product: Product, capture: Capture) -> Verdict:
        """Run the GEMM, and judge what it writes."""

    def check_rival(self, product: Product, capture: Capture) -> Verdict:
        """Judge a rival's GEMM as `check` does. It returns a tensor of its own, and writes none of ours."""
        return self.check(product, capture)
