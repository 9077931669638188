"""Our kernel for Marlin's layout and vLLM's Humming kernel run on the same tensors."""

import pytest
import torch

from dispatch import int4
from dispatch.backends import best_guess, get_backend
from dispatch.formats.int4.packing import grouping_dims
from dispatch.formats.int4.reordering import to_orders
from dispatch.integrations.vllm import humming
from tests.dispatch.backends.gemms import Gemm, make_call, relative_error
from tests.dispatch.backends.sm90.test_machete import SUMMATION_ORDER
from tuning_tables import Op


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
@pytest.mark.parametrize(("op", "zero_points"), [(Op.INT4_MARLIN_BF16, False), (Op.INT4_MARLIN_FP16, True)])
def test_both_kernels_run_on_the_same_tensors(hopper, op, zero_points):
    pytest.importorskip("humming")
    for m in (1, 16, 300):
        call = make_call(op, m, 512, 1024, dims=grouping_dims(32, zero_points), bias=True, orders=humming.ORDERS)
        gemm = Gemm(call)
        plain = int4.Int4Weight(gemm.w, gemm.scale_w, gemm.offset_w)
        exact = gemm.a.double() @ int4.dequantize(plain, torch.float64).T + gemm.bias
        weight, gemm.bias = to_orders(humming.ORDERS, plain, gemm.bias)
        gemm.offset_w = weight.offsets
        ours = gemm.run(get_backend("sm90").prepare(best_guess(call.problem, hopper.limits), call, 0, hopper.limits))
        theirs = humming.gemm(gemm.a.contiguous(), *weight, gemm.bias)
        assert relative_error(theirs, ours.double()) < 2 * torch.finfo(ours.dtype).eps
        assert relative_error(ours, exact) <= SUMMATION_ORDER * relative_error(theirs, exact)
