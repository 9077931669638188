"""`Linear`, the layer with bf16 or fp16 weights."""

import torch
from torch import Tensor

from ..ops.dense.half import linear

torch.fx.wrap("linear")


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` that calls `dispatch.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
