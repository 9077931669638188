"""An `Int4Weight` is the tensors that vLLM's Machete kernel keeps, so each kernel runs on the other's."""

import pytest
import torch

from dispatch import int4
from dispatch.backends import best_guess, get_backend
from dispatch.formats.int4.packing import OPS_BY_DTYPE
from tests.dispatch.backends.gemms import Gemm, make_call, relative_error

N, K = 384, 1024
SUMMATION_ORDER = 1.001
"""Without zero points both kernels round the weights alike, and their errors differ only by the order of the sum."""


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
@pytest.mark.parametrize("dtype", OPS_BY_DTYPE, ids=str)
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("group_size", [64, 128, -1])
def test_both_kernels_run_on_the_same_tensors(hopper, dtype, group_size, zero_points):
    ops = pytest.importorskip("vllm._custom_ops")
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.scalar_type import scalar_types

    kind = scalar_types.uint4 if zero_points else scalar_types.uint4b8
    plain = torch.randn(K, N, generator=torch.Generator().manual_seed(0)).to("cuda", dtype) + 0.5
    _, codes, scales, zeros = quant_utils.quantize_weights(plain, kind, group_size, zero_points)
    weight = int4.pack(codes.T, scales.T, zeros.T if zero_points else None)

    checkpoint = quant_utils.pack_quantized_values_into_int32(codes.int(), kind, 0)
    prepacked = ops.machete_prepack_B(checkpoint.T.contiguous().T, dtype, kind, dtype)
    assert torch.equal(prepacked.view_as(weight.codes), weight.codes)
    assert torch.equal(weight.scales, scales)
    assert not zero_points or torch.equal(weight.offsets, -scales * zeros.to(dtype))

    for m in (1, 16, 300):
        gemm = Gemm(call := make_call(weight.key.op, m, N, K, dims=weight.key.dims, group_size=weight.group_size))
        gemm.w, gemm.scale_w, gemm.offset_w = weight
        config, x = best_guess(call.problem, hopper.limits), gemm.a.contiguous()
        ours = gemm.run(get_backend("sm90").prepare(config, call, 0, hopper.limits))
        of_groups = {"b_group_scales": weight.scales, "b_group_zeros": weight.offsets, "b_group_size": group_size}
        theirs = ops.machete_mm(x, weight.codes.view_as(prepacked), kind, **of_groups)
        exact = x.double() @ int4.dequantize(weight, torch.float64).T
        assert relative_error(theirs, ours.double()) < 2 * torch.finfo(dtype).eps
        assert relative_error(ours, exact) <= SUMMATION_ORDER * relative_error(theirs, exact)
