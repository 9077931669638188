"""The rules that say whether a config can run an op."""

import pytest

from tests.builders import H100, L40S, sm90
from tuning_tables import Op


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (sm90(mma_shape=(64, 64, 16)), "mma_shape must be"),
        (sm90(64, 72, mma_shape=(64, 48, 32)), "multiple of mma_shape"),
        (sm90(64, 64, num_consumer=2), "no rows"),
        (sm90(256, 256, num_consumer=2), "registers"),
        (sm90(cluster_shape=(2, 2, 1), splits=4), "8 blocks"),
        (sm90(splits=3), "K tiles"),
        (sm90(ping_pong=True), "two consumers"),
        (sm90(64, 40, cluster_shape=(1, 2, 1), partitioned_multicast=True), "multiple of 8 rows"),
    ],
)
def test_legality_names_its_cause(config, cause):
    assert cause in config.illegal_reason(Op.FP8_ROW, H100, 512, 256)


def test_legality_ignores_what_does_not_apply():
    config = sm90(grid_shape=(7, 3), cluster_shape=(2, 1, 1), overlap_promotion=True)
    assert config.illegal_reason(Op.FP8_ROW_FAST, H100, 520, 272) is None
    assert "Hopper" in config.illegal_reason(Op.FP8_ROW, L40S)
