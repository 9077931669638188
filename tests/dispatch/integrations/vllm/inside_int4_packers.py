"""`dispatch.int4` reads what vLLM's packers and compressed-tensors write, to the bit.

TEST_INT4_WEIGHTS may name a safetensors file, whose linear layers then take the place of a random weight.
"""

import os
from functools import cache

import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.scalar_type import scalar_types

from dispatch import int4

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
each_group = pytest.mark.parametrize("group_size", [32, 64, 128, -1])


@cache
def all_weights():
    if path := os.environ.get("TEST_INT4_WEIGHTS"):
        return [weight for name, weight in load_file(path).items() if name.endswith("proj.weight")]
    return [torch.randn(48, 384, generator=torch.Generator().manual_seed(0)) + 0.5]


def weights(dtype, group_size):
    """These quantisers need whole groups."""
    found = [each.to(dtype) for each in all_weights() if each.shape[1] % group_size == 0]
    assert found
    return found


@each_dtype
@each_group
def test_awq(dtype, group_size):
    for weight in weights(dtype, group_size):
        n, k = weight.shape
        expected, codes, scales, zeros = quant_utils.quantize_weights(weight.T, scalar_types.uint4, group_size, True)
        qweight, qzeros = quant_utils.awq_pack(codes, 4, k, n), quant_utils.awq_pack(zeros, 4, len(zeros), n)
        assert torch.equal(int4.dequantize(int4.from_awq(qweight, qzeros, scales)), expected.T)


@each_dtype
@each_group
def test_gptq(dtype, group_size):
    for weight in weights(dtype, group_size):
        n, k = weight.shape
        expected, codes, scales, _ = quant_utils.quantize_weights(weight.T, scalar_types.uint4b8, group_size)
        qzeros = torch.full((len(scales), n // 8), 0x77777777, dtype=torch.int32)
        read = int4.from_gptq(quant_utils.gptq_pack(codes, 4, k, n), qzeros, scales, torch.arange(k) * len(scales) // k)
        assert not read.has_zero_points
        assert torch.equal(int4.dequantize(read), expected.T)


@each_dtype
@each_group
@pytest.mark.parametrize("symmetric", [True, False])
def test_compressed_tensors(dtype, group_size, symmetric):
    grouping = {"strategy": "channel"} if group_size < 0 else {"strategy": "group", "group_size": group_size}
    arguments = quantization.QuantizationArgs(num_bits=4, type="int", symmetric=symmetric, **grouping)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    for weight in weights(dtype, group_size):
        groups = weight.unflatten(1, (-1, weight.shape[1] if group_size < 0 else group_size))
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), arguments)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        stored = PackedQuantizationCompressor.compress(state, scheme)
        read = int4.from_compressed_tensors(**stored)
        assert read.has_zero_points != symmetric
        assert torch.equal(int4.dequantize(read), PackedQuantizationCompressor.decompress(stored, scheme)["weight"])
