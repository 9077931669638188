"""The driver of the GPU's two-rank test, on the CPU. TEST_TWO_RANKS names other cases, with commas between them."""

import os

import pytest

from tests.dispatch.integrations import two_ranks


@pytest.mark.parametrize("name", os.environ.get("TEST_TWO_RANKS", "uncompiled").split(","))
def test_two_ranks_agree_with_the_stock_engine(tmp_path, name):
    module = "tests.dispatch.integrations.vllm.two_ranks_on_cpu"
    two_ranks.check(two_ranks.CASES[name], tmp_path, module)
