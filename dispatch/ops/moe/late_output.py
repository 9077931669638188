"""Keeping a layer of experts from writing `out` before both of its GEMMs have ended.

SGLang's `out` is the layer's input, which a shared expert may be reading on another stream. A config with `fuse_sum`
writes the result from its routing kernel and from its second GEMM. All other configs write it from their last kernel.
"""

from typing import Any

from torch import Tensor

from tuning_tables import Problem

from ...backends import BACKEND_NAMES, get_backend
from ...runtime import state
from ...runtime.route import Route


def may_write_early(problem: Problem, x: Tensor) -> bool:
    """Return whether a config that writes its output early may run the problem: from a row, or as a guess."""
    now = state.current()
    weight = problem.weight._replace(batch_invariant=now.settings.batch_invariant)
    _, choice = now.choose(x.device.index, weight, problem.m)
    configs = (match.row.config for match in choice.decision.matches)
    early = any(
        get_backend(each.backend).writes_output_early(each) for each in configs if each.backend in BACKEND_NAMES
    )
    return early or choice.guess_m is not None


class CopyingRoute(Route):
    """A route whose kernels write a new tensor, which is then copied to `out`."""

    __slots__ = ("_route",)

    def __init__(self, route: Route) -> None:
        super().__init__(route.tally)
        self._route, self.launch = route, route.launch

    def run(self, a: Tensor, w: Tensor, **others: Any) -> Tensor | None:
        out: Tensor = others.pop("out")
        result = self._route.run(a, w, **others)
        return None if result is None else out.copy_(result)
