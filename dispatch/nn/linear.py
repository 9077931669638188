"""The 16-bit layer."""

import torch
from torch import Tensor

from ..ops.dense.half import linear

torch.fx.wrap("linear")


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, through `dispatch.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
