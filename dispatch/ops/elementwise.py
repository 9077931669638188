"""The elementwise steps between two GEMMs: RMS norm with a residual add, a gate's activation, and quantising.

A norm or an activation runs in one kernel with the quantising after it. Where that kernel cannot run, PyTorch does.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from tuning_tables import GemmDispatchError
from tuning_tables.weight_formats import SCALE_BLOCK

from ..backends import ALIGNMENT
from ..backends.activations import Activation
from ..backends.elementwise.launch import ElementwiseLaunch, RowLayout
from ..backends.elementwise.program import ElementwiseSpec
from ..backends.quantization import Quantization, ScaleMode
from ..cuda import driver
from ..formats.fp8.quantize import quantize_reference
from ..logs import warn_once
from ..runtime import route
from ..tensors.layouts import FP8, HALF_OPS, row_stride
from ..tensors.observers import may_convert

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}


def elementwise(
    x: Tensor,
    quantization: Quantization,
    scale: Tensor | None = None,
    *,
    activation: Activation | None = None,
    weight: Tensor | None = None,
    epsilon: float = 0.0,
    residual: Tensor | None = None,
    earlier: Tensor | None = None,
    drops_sum: bool = False,
    releases_early: bool = False,
) -> list[Tensor]:
    """Run the steps on a matrix of tokens. Return the output, then any dynamic scales, then any sum with the residual.

    `weight` asks for the norm, and `activation` for the gate. `scale` goes with `ScaleMode.FIXED`.
    `earlier` goes with `residual`, and is added to it first.
    `releases_early` lets the next kernel start before this one's wait, while the kernel before this one may still run.
    That is safe if the next is a GEMM that reads the result, or if only this kernel reads what the one before wrote.
    """
    half, norm = x.dtype == torch.float16, weight is not None
    spec = ElementwiseSpec(half, norm, residual is not None, activation, quantization, earlier is not None, drops_sum)
    results = empty_results(x, x.shape[0], x.shape[1] // (2 if activation else 1), quantization, spec.stores_sum)
    if launch := _launch_for(spec, x, scale, weight, epsilon, residual, earlier, releases_early):
        scales = results[1] if quantization.scales in (ScaleMode.TOKEN, ScaleMode.GROUP) else scale
        operands = {"x": x, "out": results[0], "scales": scales, "weight": weight, "residual": residual}
        operands |= {"earlier": earlier, "sum": results[-1] if spec.stores_sum else None}
        addresses = {name: 0 if each is None else each.data_ptr() for name, each in operands.items()}
        launch(route.raw_stream(x.get_device()), **addresses)
        if route.WATCHED:
            route.tell_watcher(route.Launched(launch, addresses))
        return results
    computed = elementwise_fallback(spec, x, scale, weight, epsilon, residual, earlier)
    return [result.copy_(values) for result, values in zip(results, computed, strict=True)]


def empty_results(
    like: Tensor,
    m: int,
    width: int,
    quantization: Quantization,
    with_sum: bool = False,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Allocate the tensors that `elementwise` returns. `like` gives the device, and the 16-bit dtype by default."""
    results = [like.new_empty((m, width), dtype=dtype if quantization.scales is ScaleMode.NONE else FP8)]
    if quantization.scales is ScaleMode.TOKEN:
        results.append(like.new_empty((m, 1), dtype=torch.float32))
    elif quantization.scales is ScaleMode.GROUP:
        shape = (m, -(-width // SCALE_BLOCK))
        results.append(like.new_empty_strided(shape, (1, quantization.column_stride(m)), dtype=torch.float32))
    return [*results, like.new_empty((m, width))] if with_sum else results


def elementwise_fallback(
    spec: ElementwiseSpec,
    x: Tensor,
    scale: Tensor | None,
    weight: Tensor | None,
    epsilon: float,
    residual: Tensor | None,
    earlier: Tensor | None = None,
) -> list[Tensor]:
    """Compute `elementwise` in PyTorch, on any device. Like the kernel, it keeps every intermediate value in fp32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if residual is not None:
        wide = wide + (residual if earlier is None else residual.to(wide.dtype) + earlier)
    sums = [wide.to(x.dtype)] if spec.stores_sum else []
    if spec.activation:
        gate, up = wide.chunk(2, 1)
        wide = ACTIVATIONS[spec.activation](gate) * up
    if weight is not None:
        wide = wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + epsilon) * weight
    kind, power_of_two, _ = spec.quantization
    if kind is ScaleMode.NONE:
        return [wide.to(x.dtype), *sums]
    values, scales = quantize_reference(wide, scale, groups=kind is ScaleMode.GROUP, power_of_two=power_of_two)
    return [values, *sums] if kind is ScaleMode.FIXED else [values, scales, *sums]


def _launch_for(
    spec: ElementwiseSpec,
    x: Tensor,
    scale: Tensor | None,
    weight: Tensor | None,
    epsilon: float,
    residual: Tensor | None,
    earlier: Tensor | None,
    releases_early: bool,
) -> ElementwiseLaunch | None:
    """Return the kernel's launch for these tensors, or None if their types or layouts need the fallback."""
    (m, columns), index = x.shape, x.get_device()
    for each, shape in ((x, x.shape), (residual, x.shape), (earlier, x.shape), (weight, (columns,))):
        if each is not None and not (
            may_convert(each)
            and (each.dtype, each.shape, each.get_device(), each.stride(-1)) == (x.dtype, shape, index, 1)
            and not each.data_ptr() % ALIGNMENT
        ):
            return None
    if scale is not None and not (
        may_convert(scale) and (scale.dtype, scale.numel(), scale.get_device()) == (torch.float32, 1, index)
    ):
        return None
    terms = [each for each in (x, residual, earlier) if each is not None]
    strides = [each.stride(0) if each.is_contiguous() else row_stride(each) or 0 for each in terms]
    if x.dtype not in HALF_OPS or not m or not all(strides) or (spec.activation and columns % 2):
        return None
    stride_x, stride_residual, stride_earlier, *_ = *strides, 0, 0
    rows = RowLayout(
        m, columns // (2 if spec.activation else 1), stride_x, stride_residual, stride_earlier, releases_early
    )
    return _prepared(spec, rows, index, epsilon)


@lru_cache(16384)
def _prepared(spec: ElementwiseSpec, rows: RowLayout, index: int, epsilon: float) -> ElementwiseLaunch | None:
    try:
        if spec.fits(rows.width) and driver.gpu(index).limits.arch == 90:
            return ElementwiseLaunch(spec, rows, index, epsilon)
    except GemmDispatchError as error:
        warn_once(f"the elementwise kernel cannot be used, so torch does its work: {error}")
    return None
