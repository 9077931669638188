"""The checkpoint readers, on what AutoAWQ, GPTQModel and llm-compressor saved for a trained layer."""

import pytest
from safetensors.torch import load_file

from dispatch import int4
from tests.quantised_layers import FIXTURE, FIXTURE_SCHEMES, digest, under


@pytest.mark.parametrize(("scheme", "read"), FIXTURE_SCHEMES.items(), ids=FIXTURE_SCHEMES)
def test_a_layer_dequantises_as_its_own_quantiser_does(scheme, read):
    tensors = under(scheme, load_file(FIXTURE))
    expected, weight = tensors.pop("digest"), read(**tensors)
    assert (weight.n, weight.k, weight.has_zero_points) == (16, 576, "=True" not in scheme)
    assert digest(int4.dequantize(weight)).equal(expected)
