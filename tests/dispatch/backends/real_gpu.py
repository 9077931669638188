"""A real Hopper GPU behind the emulator's interface, so that one kernel test runs on both."""

import pytest
import torch

from dispatch.cuda import driver


class RealGpu:
    device = "cuda"

    def __init__(self):
        self.limits = driver.gpu(0).limits
        if self.limits.arch != 90:
            pytest.skip("needs a Hopper GPU")

    def run(self, launch, *, seed=0, **tensors):
        launch(torch.cuda.current_stream().cuda_stream, **addresses(tensors))
        torch.cuda.synchronize()


def addresses(tensors):
    return {name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None}
