"""The rivals of a dense GEMM: the engines' kernels, DeepGEMM, and cuBLASLt as a stand-in for CUTLASS."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

from torch import Tensor

from dispatch.formats.int4.orders import USUAL_ORDERS
from dispatch.formats.int4.reordering import to_orders
from tuning_tables import Problem
from tuning_tables.rivals import OWN_KERNEL_OPS, STAND_IN

from ..cases.base import Gemm
from ..cases.dense.tensors import DenseTensors
from . import installed


def dense_rivals(problem: Problem) -> dict[str, Callable[[DenseTensors], Gemm | None]]:
    """Return a function for each rival, by name, that makes its contender from a problem's tensors."""
    op, engines = problem.op, installed.installed_engines()
    makers: dict[str, Callable[[DenseTensors], Gemm | None]] = {}
    if op in OWN_KERNEL_OPS:
        makers = {name: partial(engine_gemm, name) for name in installed.rival_names(problem)}
    if op in OWN_KERNEL_OPS and op.is_fp8 and not engines:
        makers[STAND_IN] = tensorwise
    if op.is_blockwise and _has_deep_gemm() and "sglang" not in engines:  # whose own kernel it is
        makers["deepgemm"] = _deep_gemm
    return makers


def tensorwise(case: DenseTensors) -> Gemm:
    """Return torch's GEMM with a single scale on each side, which runs cuBLASLt."""
    return partial(case.with_one_scale().torch_call, out=case.d)


def engine_gemm(name: str, case: DenseTensors) -> Gemm | None:
    """Return the engine's GEMM kernel of that name as a contender, or None if it cannot run these tensors."""
    engine, kernel = name.split("/")
    if case.problem.op.weight_format.repacked:
        return _int4_gemm(engine, kernel, case)
    kernels = import_module(f"dispatch.integrations.{engine}.fp8_kernels")
    op, weight = case.problem.op, case.weights[0]
    gemm: Gemm | None = kernels.rival_gemm(op, case.a, weight, case.scale_a, case.scale_w, case.d.dtype, kernel)
    return gemm


def _int4_gemm(engine: str, kernel: str, case: DenseTensors) -> Gemm | None:
    """Return an int4 kernel on our own codes. So its check also proves that this release has our layout."""
    module = import_module(f"dispatch.integrations.{engine}.{kernel}")
    if not (gemm := getattr(module, "MARLIN", module).rival_gemm(case.a)):
        return None
    orders = getattr(module, "ORDERS", USUAL_ORDERS)
    stored = {codes.data_ptr(): to_orders(orders, case.int4_weight(codes))[0] for codes in case.weights}
    return lambda codes: gemm(stored[codes.data_ptr()])


@cache
def _has_deep_gemm() -> bool:
    return find_spec("deep_gemm") is not None


def _deep_gemm(case: DenseTensors) -> Gemm:
    fp8_gemm, d = import_module("deep_gemm").fp8_gemm_nt, case.d
    scale_w = None if case.scale_w is None else case.scale_w.t()

    def gemm(weight: Tensor) -> Tensor:
        fp8_gemm((case.a, case.scale_a), (weight, scale_w), d)
        return d

    return gemm
