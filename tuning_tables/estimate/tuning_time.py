"""How long it takes to tune what a model lacks."""

from collections.abc import Iterable

from ..keys import WeightKey
from ..ops import Op

BUCKET_SECONDS = 0.9
"""The mean of the dense and gated buckets in two first starts of vLLM, on an H100 with 16 cores."""
MOE_BUCKET_SECONDS = 2.5
"""This is assumed."""

_BY_FAMILY = {"moe": MOE_BUCKET_SECONDS}


def tuning_seconds(buckets: Iterable[WeightKey]) -> float:
    """Return the seconds that tuning takes on an H100. `buckets` has a weight once for each of its untuned buckets."""
    return round(sum(_BY_FAMILY.get(Op(weight.op).family.name, BUCKET_SECONDS) for weight in buckets), 1)
