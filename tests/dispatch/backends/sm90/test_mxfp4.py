"""The dense kernel's decode step for MXFP4, in the emulator and on a GPU."""

import pytest
import torch

from dispatch import mx
from dispatch.backends import get_backend
from tests.builders import sm90
from tests.dispatch.backends.gemms import Gemm, make_call
from tuning_tables import Op

K = 512
CONFIG = sm90(
    64, 64, Op.MXFP4, swap_operands=True, block_tile_shape=(64, 64, 256), num_consumer=2, consumers_share_k=True
)


@pytest.mark.parametrize(
    ("exponents", "token"),
    [(range(128), 2.0**60), (range(128, 256), 1.0), ([0, 1, 126, 127, 128, 129, 2, 3] * 2, 2.0**60)],
    ids=["common scales", "rare scales", "both in one warp"],
)
def test_every_byte_is_decoded_exactly_with_every_scale(hopper, exponents, token):
    """Each row has all 256 bytes. Token i picks out element i, and its size keeps the outputs normal numbers."""
    scales = torch.tensor(exponents, dtype=torch.uint8)[:, None].expand(-1, K // 32)
    codes = ((torch.arange(K // 2) + torch.arange(len(scales))[:, None]) % 256).to(torch.uint8)
    codes[scales[:, 0] == 253] &= 0xDD  # larger elements would overflow, and infinity times a zero token is NaN
    codes[scales[:, 0] == 254] &= 0xBB
    gemm = Gemm(make_call(Op.MXFP4, K, len(scales), K), hopper.device)
    gemm.a.copy_(token * torch.eye(K))
    gemm.w.copy_(codes)
    gemm.scale_w.copy_(scales)
    hopper.run(get_backend("sm90").prepare(CONFIG, gemm.call, 0, hopper.limits), **gemm.tensors)
    expected = token * mx.dequantize_reference(codes, scales, torch.float64)
    assert expected[scales[:, 0] != 255].isfinite().all()
    torch.testing.assert_close(gemm.d.T.double().cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_each_block_has_its_own_scale(hopper):
    gemm = Gemm(make_call(Op.MXFP4, 70, 136, 640, bias=True), hopper.device)
    hopper.run(get_backend("sm90").prepare(CONFIG, gemm.call, 0, hopper.limits), **gemm.tensors)
    gemm.check()
