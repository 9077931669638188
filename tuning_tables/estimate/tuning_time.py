"""How long it takes to tune what a model lacks."""

from collections.abc import Iterable

from ..keys import WeightKey
from ..ops import Op

DENSE_BUCKET_SECONDS = 0.6
GATED_BUCKET_SECONDS = 0.6
LORA_BUCKET_SECONDS = 0.6
MOE_BUCKET_SECONDS = 2.5

_BY_FAMILY = {"gated": GATED_BUCKET_SECONDS, "lora": LORA_BUCKET_SECONDS, "moe": MOE_BUCKET_SECONDS}


def tuning_seconds(buckets: Iterable[WeightKey]) -> float:
    """Return the seconds that tuning takes on an H100. `buckets` has a weight once for each of its untuned buckets."""
    return round(sum(_BY_FAMILY.get(Op(weight.op).family.name, DENSE_BUCKET_SECONDS) for weight in buckets), 1)
