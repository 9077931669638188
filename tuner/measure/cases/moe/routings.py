"""Random routings of a race's tokens to experts."""

import torch
from torch import Tensor

from tuning_tables.families import Routing

SKEWS = {"uniform": 0.0, "skewed": 0.6}
"""Each routing's exponent s. The r-th most popular expert is drawn in proportion to r ** -s."""


def expert_map(routing: Routing, device: str) -> Tensor | None:
    """Return the map from global to local expert ids. This rank holds the last experts, so that the two differ."""
    elsewhere = routing.global_experts - routing.experts
    if not elsewhere:
        return None
    return (torch.arange(routing.global_experts, dtype=torch.int32, device=device) - elsewhere).clamp(min=-1)


class Router:
    """A source of routings for one layer. Each draw uses the least recently used experts, so their weights are cold."""

    def __init__(self, routing: Routing, skew: float, generator: torch.Generator) -> None:
        experts, self._top_k, everywhere = routing
        self._generator, self._elsewhere = generator, everywhere - experts
        ranks = torch.arange(everywhere, device=generator.device)
        self._popularity = (ranks + 1.0) ** -skew
        # This rank has the busiest expert, since such a rank sets a step's time, and an even share of the rest.
        is_here = ranks * experts % everywhere < experts
        self._here, self._away = ranks[is_here], ranks[~is_here]
        self._rested = self._shuffled(experts)

    def draw(self, m: int) -> tuple[Tensor, Tensor]:
        """Return the top-k weights and ids of `m` tokens. No weight is so small that a check could miss its expert."""
        waits = self._popularity.new_empty(m, len(self._popularity)).exponential_(generator=self._generator)
        ranks = (waits / self._popularity).topk(self._top_k, largest=False).indices
        here = self._here[self._shuffled(len(self._here))]
        used = here[torch.isin(here, ranks)]
        ids = torch.empty_like(self._popularity, dtype=torch.int64)
        ids[self._away] = self._shuffled(self._elsewhere)
        ids[used] = self._elsewhere + self._rested[: len(used)]
        self._rested = self._rested.roll(-len(used))
        weights = 0.5 + torch.rand(ranks.shape, generator=self._generator, device=ranks.device)
        return weights / self._top_k, ids[ranks].int()

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self._generator.device)
