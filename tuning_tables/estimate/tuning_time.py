"""How long it takes to tune what a model lacks."""

from collections.abc import Iterable

from ..families import MOE
from ..keys import WeightKey
from ..ops import Op

BUCKET_SECONDS = 0.9
"""The mean of the dense and gated buckets in first starts of vLLM, on an H100 with 16 cores."""
MOE_BUCKET_SECONDS = 2.5
"""This is assumed."""


def tuning_seconds(buckets: Iterable[WeightKey]) -> float:
    """Return the seconds that tuning takes on an H100. `buckets` has a weight once for each of its untuned buckets."""
    return round(sum(MOE_BUCKET_SECONDS if Op(each.op).family is MOE else BUCKET_SECONDS for each in buckets), 1)
