"""Two real vLLM ranks on one H100. Run this in vLLM's Python. Each case may run in a process of its own."""

from importlib.util import find_spec

import pytest

from dispatch.cuda import driver
from tests.dispatch.integrations import two_ranks


@pytest.mark.gpu
@pytest.mark.timeout(1200)
@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM in this Python")
@pytest.mark.parametrize("name", two_ranks.CASES)
def test_two_ranks_agree_with_the_stock_engine(tmp_path, name):
    if driver.gpu(0).limits.arch != 90:
        pytest.skip("needs a Hopper GPU")
    module = "tests.dispatch.integrations.two_ranks_engine"
    two_ranks.check(two_ranks.CASES[name], tmp_path, module)
