"""Quantising the input of an FP8 layer: with the elementwise kernel where it can run, and otherwise in PyTorch."""

import torch
from torch import Tensor

from ...backends.elementwise.launch import RowLayout
from ...backends.elementwise.program import VECTOR, quantizer_spec
from ...backends.quantization import ScaleMode
from ...cuda import ALIGNMENT
from ...formats.fp8.quantize import quantize_reference
from ...runtime.launch import UNCOUNTED
from ...tensors.layouts import HALF_OPS
from ...tensors.observers import may_convert
from ..elementwise import StepOperands, bind_step, is_usable_scale


def quantize_activations(
    x: Tensor, scale: Tensor | None = None, *, groups: bool = False
) -> tuple[Tensor, Tensor, bool]:
    """Return a matrix in e4m3, its scales, and whether our kernel made them. Both ways give the same bits.

    The scales are `scale` if that is given, or else one for each row, or with `groups` for each 128 elements of a row.
    """
    m, k = x.shape
    mode = ScaleMode.FIXED if scale is not None else ScaleMode.GROUP if groups else ScaleMode.TOKEN
    if may_convert(x) and x.dtype in HALF_OPS and m and k and not k % VECTOR:
        if x.stride(1) != 1 or (x.stride(0) * 2 | x.data_ptr()) % ALIGNMENT:
            x = x.clone(memory_format=torch.contiguous_format)
        spec, rows = quantizer_spec(x.dtype == torch.float16, mode), RowLayout(m, k, x.stride(0))
        handler = bind_step(spec, rows, x.get_device(), 0.0, True) if is_usable_scale(scale, x) else UNCOUNTED
        if outputs := handler.run(*StepOperands(x, scale=scale)):
            return outputs[0], outputs[1] if scale is None else scale, True
    return *quantize_reference(x, scale, groups=groups), False
