"""Quantising the input of an FP8 layer: with the elementwise kernel where it can run, and otherwise in PyTorch."""

from functools import lru_cache

import torch
from torch import Tensor

from tuning_tables import GemmDispatchError
from tuning_tables.weight_formats import SCALE_BLOCK, SCALE_PADDING

from ...backends import ALIGNMENT
from ...backends.elementwise.launch import ElementwiseLaunch, RowLayout
from ...backends.elementwise.program import OLDEST_FP8_ARCH, VECTOR, quantizer_spec
from ...backends.quantization import ScaleMode
from ...cuda import driver
from ...formats.fp8.quantize import quantize_reference
from ...logs import warn_once
from ...tensors.layouts import FP8, HALF_OPS
from ...tensors.observers import may_convert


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
        index = x.get_device()
        usable = scale is None or (scale.dtype == torch.float32 and scale.numel() == 1 and scale.device == x.device)
        usable = usable and (scale is None or may_convert(scale))
        if usable and (launch := _quantizer(mode, x.dtype == torch.float16, index, m, k, x.stride(0))):
            out = x.new_empty((m, k), dtype=FP8)
            if scale is None:
                shape = (m, -(-k // SCALE_BLOCK) if groups else 1)
                scale = x.new_empty_strided(shape, (1, m + -m % SCALE_PADDING if groups else 1), dtype=torch.float32)
            stream = torch._C._cuda_getCurrentRawStream(index)
            launch(stream, x=x.data_ptr(), out=out.data_ptr(), scales=scale.data_ptr())
            return out, scale, True
    return *quantize_reference(x, scale, groups=groups), False


@lru_cache(8192)
def _quantizer(mode: ScaleMode, half: bool, index: int, m: int, k: int, stride: int) -> ElementwiseLaunch | None:
    try:
        if (arch := driver.gpu(index).limits.arch) >= OLDEST_FP8_ARCH:
            return ElementwiseLaunch(quantizer_spec(half, mode), RowLayout(m, k, stride), index, dependent=arch >= 90)
    except GemmDispatchError as error:
        warn_once(f"the quantise kernel cannot be used, so torch does its work: {error}")
    return None
