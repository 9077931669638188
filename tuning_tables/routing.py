"""How a layer's tokens are spread over its experts: the dimensions that the key of an expert product gains."""

from typing import NamedTuple

from .keys import Dims

MAX_EXPERTS = 4096
MAX_TOP_K = 32


class Routing(NamedTuple):
    experts: int
    """Those that this rank holds."""
    top_k: int
    global_experts: int
    """Those that the router chooses among. With expert parallelism they are more than `experts`."""

    @classmethod
    def of(cls, dims: Dims) -> "Routing":
        """A grouped product has only `experts`, and each of its rows goes to one."""
        named = dict(dims)
        experts = named.get("experts", 1)
        return cls(experts, named.get("top_k", 1), named.get("global_experts", experts))

    @property
    def dims(self) -> Dims:
        spread = (("global_experts", self.global_experts),) if self.global_experts != self.experts else ()
        return (("experts", self.experts), *spread, ("top_k", self.top_k))

    @property
    def fault(self) -> str | None:
        if not 1 <= self.experts <= self.global_experts <= MAX_EXPERTS:
            return f"experts must be 1 to {MAX_EXPERTS}, and no more than global_experts"
        if not 1 <= self.top_k <= min(MAX_TOP_K, self.global_experts):
            return f"top_k must be 1 to {MAX_TOP_K}, and no more than the experts"
        return None

    def rows(self, m: int) -> float:
        """How many rows this rank's experts multiply for `m` tokens, if all experts are equally likely."""
        return m * self.top_k * self.experts / self.global_experts

    def used_experts(self, m: int) -> float:
        """How many of this rank's experts then get a token."""
        return self.experts * (1 - max(0.0, 1 - self.top_k / self.global_experts) ** m)
