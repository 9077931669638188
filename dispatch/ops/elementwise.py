"""The elementwise steps between two GEMMs: RMS norm with a residual add, a gate's activation, and quantising.

A norm or an activation runs in one kernel with the quantising after it. Where that kernel cannot run, PyTorch does.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tuning_tables import GemmDispatchError
from tuning_tables.weight_formats import SCALE_BLOCK

from ..backends.activations import Activation
from ..backends.elementwise.launch import ElementwiseLaunch, RowLayout
from ..backends.elementwise.program import OLDEST_FP8_ARCH, ElementwiseSpec
from ..backends.quantization import Quantization, ScaleMode
from ..cuda import driver
from ..formats.fp8.quantize import quantize_reference
from ..logs import warn_once
from ..runtime.launch import UNCOUNTED, BoundKernel, Handler
from ..runtime.target import KernelOperands, Output
from ..tensors.layouts import FP8, HALF_OPS, row_stride
from ..tensors.observers import may_convert

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}
_INPUTS = ("x", "residual", "weight", "scales", "earlier")
"""What a launch calls the fields of `StepOperands`."""
_ALIGNED = frozenset({*_INPUTS, "out"}) - {"scales"}


class StepOperands(NamedTuple):
    """The tensors of one elementwise step."""

    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    """The weight of the RMS norm."""
    scale: Tensor | None = None
    """The scale of `ScaleMode.FIXED`."""
    earlier: Tensor | None = None
    """A third term of the residual add, which is added to `residual` first."""

    def spec(self, quantization: Quantization, activation: Activation | None, drops_sum: bool) -> ElementwiseSpec:
        """Return the steps that these tensors and options ask for."""
        norm, residual, earlier = (each is not None for each in (self.weight, self.residual, self.earlier))
        half = self.x.dtype == torch.float16
        return ElementwiseSpec(half, norm, residual, activation, quantization, earlier, drops_sum)


def elementwise(
    operands: StepOperands, quantization: Quantization, activation: Activation | None = None, epsilon: float = 0.0
) -> list[Tensor]:
    """Run one step on a matrix of tokens, and return the results that `result_layouts` lists.

    The step releases the next kernel early. `select_step` says when that is safe.
    """
    spec = operands.spec(quantization, activation, False)
    return select_step(spec, operands, epsilon, True).run(*operands) or step_by_torch(spec, operands, epsilon)


def select_step(spec: ElementwiseSpec, operands: StepOperands, epsilon: float, releases_early: bool) -> Handler:
    """Return the handler of a step, which runs on its operands. Its fallback is `step_by_torch`.

    `releases_early` lets the next kernel start before this one's wait, while the kernel before this one may still run.
    That is safe if the next is a GEMM that reads the result, or if only this kernel reads what the one before wrote.
    """
    x, residual, weight, scale, earlier = operands
    (m, columns), index = x.shape, x.get_device()
    for each, shape in ((x, x.shape), (residual, x.shape), (earlier, x.shape), (weight, (columns,))):
        if each is not None and not (
            may_convert(each)
            and (each.dtype, each.shape, each.get_device(), each.stride(-1)) == (x.dtype, shape, index, 1)
        ):
            return UNCOUNTED
    terms = [each for each in (x, residual, earlier) if each is not None]
    strides = [each.stride(0) if each.is_contiguous() else row_stride(each) or 0 for each in terms]
    suits = x.dtype in HALF_OPS and m and all(strides) and not (spec.activation and columns % 2)
    if not (suits and is_usable_scale(scale, x)):
        return UNCOUNTED
    stride_x, stride_residual, stride_earlier, *_ = *strides, 0, 0
    width = columns // (2 if spec.activation else 1)
    rows = RowLayout(m, width, stride_x, stride_residual, stride_earlier, releases_early)
    return bind_step(spec, rows, index, epsilon)


def is_usable_scale(scale: Tensor | None, x: Tensor) -> bool:
    """Return whether the kernel can read a fixed scale for `x`, or there is none."""
    usable = (torch.float32, 1, x.device)
    return scale is None or (may_convert(scale) and (scale.dtype, scale.numel(), scale.device) == usable)


@lru_cache(16384)
def bind_step(spec: ElementwiseSpec, rows: RowLayout, index: int, epsilon: float, any_gpu: bool = False) -> Handler:
    """Return the handler that launches a step on Hopper, or with `any_gpu` on any GPU that has FP8."""
    try:
        arch = driver.gpu(index).limits.arch
        if not (arch >= OLDEST_FP8_ARCH if any_gpu else arch == 90) or not spec.fits(rows.width):
            return UNCOUNTED
        launch = ElementwiseLaunch(spec, rows, index, epsilon, arch >= 90 if any_gpu else None)
    except GemmDispatchError as error:
        return _give_up(error)
    used = (True, spec.residual, spec.norm, spec.quantization.scales is ScaleMode.FIXED, spec.earlier)
    inputs = tuple(name if is_used else None for name, is_used in zip(_INPUTS, used, strict=True))
    dtype = torch.float16 if spec.half else torch.bfloat16
    outputs = result_layouts(rows.m, rows.width, spec.quantization, dtype, spec.stores_sum)
    operands = KernelOperands(inputs, outputs, _ALIGNED)
    return BoundKernel(UNCOUNTED, launch, operands, index, lambda _: UNCOUNTED, _give_up)


def _give_up(error: Exception) -> Handler:
    warn_once(f"the elementwise kernel cannot be used, so torch does its work: {error}")
    return UNCOUNTED


def result_layouts(
    m: int, width: int, quantization: Quantization, dtype: torch.dtype, with_sum: bool = False
) -> dict[str, Output]:
    """Return the layouts of a step's results: the output, then any dynamic scales, then any sum with the residual."""
    layouts = {"out": Output((m, width), (width, 1), dtype if quantization.scales is ScaleMode.NONE else FP8)}
    if quantization.scales is ScaleMode.TOKEN:
        layouts["scales"] = Output((m, 1), (1, 1), torch.float32)
    elif quantization.scales is ScaleMode.GROUP:
        layouts["scales"] = Output((m, -(-width // SCALE_BLOCK)), (1, quantization.column_stride(m)), torch.float32)
    return layouts | {"sum": Output((m, width), (width, 1), dtype)} if with_sum else layouts


def empty_results(
    like: Tensor,
    m: int,
    width: int,
    quantization: Quantization,
    with_sum: bool = False,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Allocate a step's results. `like` gives the device, and the 16-bit dtype by default."""
    layouts = result_layouts(m, width, quantization, dtype or like.dtype, with_sum).values()
    return [like.new_empty_strided(each.shape, each.strides, dtype=each.dtype) for each in layouts]


def step_by_torch(spec: ElementwiseSpec, operands: StepOperands, epsilon: float) -> list[Tensor]:
    """Run a step's fallback, with results that are laid out as the kernel's are."""
    x, computed = operands.x, elementwise_fallback(spec, operands, epsilon)
    results = empty_results(x, len(x), computed[0].shape[1], spec.quantization, spec.stores_sum)
    return [result.copy_(values) for result, values in zip(results, computed, strict=True)]


def elementwise_fallback(spec: ElementwiseSpec, operands: StepOperands, epsilon: float = 0.0) -> list[Tensor]:
    """Compute a step in PyTorch, on any device. Like the kernel, it keeps every intermediate value in fp32."""
    x, residual, weight, scale, earlier = operands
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
