"""The Hopper kernel for gated ops. Its epilogue applies the activation, and quantises where the scales allow."""

import threading
from collections.abc import Callable, Iterable
from functools import partial

from tuning_tables import DeviceLimits, Problem, Sm90Config
from tuning_tables.configs.sm90_layout import Layout
from tuning_tables.ops import shape_fault

from ...cuda.cache import Binary
from .. import scratch
from ..activations import Activation
from ..building import Job
from ..call import Call
from ..elementwise.launch import ElementwiseLaunch, RowLayout
from ..elementwise.program import ElementwiseSpec
from ..quantization import ScaleMode
from .dense import DenseKernels
from .launch import Sm90Launch
from .params import ParamsType, QuantizingParams
from .program import Variant


class GatedKernels(DenseKernels):
    def can_run(self, problem: Problem) -> bool:
        return not shape_fault(problem.op, problem.n, problem.k)

    def layouts(self, dense: Iterable[Layout]) -> Iterable[Layout]:
        """One thread must hold both a gate's accumulator and up's, which rules out most layouts."""
        return (gated for each in dense if not (gated := each._replace(gated=True)).gating_fault)

    def variant(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> Variant:
        dense: Variant = super().variant(config, call, limits)
        activation = list(Activation).index(call.family_args.activation)
        gated = dense._replace(gated_tile=not dense.swapped, gated_bands=dense.swapped, gate_activation=activation)
        return gated._replace(quantizes=True, store_buffers=0) if _epilogue_quantizes(config, call) else gated

    def params_type(self, config: Sm90Config, call: Call) -> ParamsType:
        if not _epilogue_quantizes(config, call):
            return super().params_type(config, call)
        wanted = call.family_args.quantization
        return partial(QuantizingParams, scale_d_step=wanted.column_stride(call.m), power_of_two=wanted.power_of_two)

    def launch(self, gemm: Sm90Launch, binary: Binary, job: Job, index: int) -> Callable[..., None]:
        if job.call.family_args.quantization.scales is ScaleMode.NONE:
            return gemm.run
        if isinstance(gemm.params, QuantizingParams):
            return _with_scale_d(gemm)
        return _then_quantize(gemm, job.call, index)


def _epilogue_quantizes(config: Sm90Config, call: Call) -> bool:
    return call.family_args.quantization.scales is ScaleMode.GROUP and config.layout(call.op).quantizes_in_tile


def _with_scale_d(gemm: Sm90Launch) -> Callable[..., None]:
    """Return the launch of a GEMM whose epilogue quantises, and so needs the address of the output's scales."""
    lock = threading.Lock()

    def launch(stream: int, *, scale_d: int, **addresses: int) -> None:
        with lock:
            gemm.params.scale_d = scale_d
            gemm.run(stream, **addresses)

    return launch


def _then_quantize(gemm: Sm90Launch, call: Call, index: int) -> Callable[..., None]:
    """Return a launch in which the GEMM writes 16 bits to scratch memory, and the elementwise kernel quantises them."""
    rows = RowLayout(call.m, call.n // 2, call.stride_d, releases_early=True)  # nothing else reads the scratch memory
    spec = ElementwiseSpec(call.half_out, quantization=call.family_args.quantization)
    quantize = ElementwiseLaunch(spec, rows, index)

    def launch(stream: int, *, d: int, scale_d: int, **addresses: int) -> None:
        unquantized = scratch.allocate(2 * call.m * call.stride_d, index, stream)
        try:
            gemm.run(stream, d=unquantized, **addresses)
            quantize(stream, x=unquantized, out=d, scales=scale_d)
        finally:
            scratch.release(unquantized)

    return launch


KERNELS = GatedKernels()
