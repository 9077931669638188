"""The filter on a table's weights."""

import pytest

from gemm_dispatch_server.web.weight_labels import weight_filter
from tests.builders import table
from tuning_tables import WeightKey

KEYS = [WeightKey("bf16", *shape) for shape in ((6144, 4096), (4096, 14336), (40960, 128), (-1, -1))]
KEYS.append(WeightKey("moe_bf16", 768, 2048, dims=(("experts", 128), ("top_k", 8))))


@pytest.mark.parametrize(
    ("words", "passing"),
    [
        ("4096", [0, 1, 3]),
        ("N=6144 K=4096", [0]),
        ("n = 4096", [1, 3]),
        ("6144 x 4096", [0]),
        ("6144, 4096", [0]),
        ("experts=128 768", [4]),
        ("K=6144", []),
        ("", [0, 1, 2, 3, 4]),
    ],
)
def test_a_weight_passes_if_it_fits_every_word(words, passing):
    passes = weight_filter(table(shapes=((4096, 1024),)), "", words)
    assert [at for at, key in enumerate(KEYS) if passes(key)] == passing
