"""Other libraries' kernels, which join each final race where they are installed. Nothing depends on them."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from dispatch.logs import warn_once
from tuning_tables import Op

from .operands import Case
from .stopwatch import Product


def rival_products(case: Case) -> dict[str, Product]:
    """Those that can run the case, each already run once."""
    op, found = case.problem.op, {}
    makers: dict[str, Callable[[Case], Product]] = {}
    if op.is_fast and _is_installed("vllm"):
        makers["vllm"] = _vllm
    if op is Op.FP8_BLOCK and _is_installed("deep_gemm"):
        makers["deepgemm"] = _deep_gemm
    for name, make in makers.items():
        try:
            product = make(case)
            product(case.weights[0])
            found[name] = product
        except Exception as error:  # another project's kernel may fail in any way
            warn_once(f"{name} is installed but does not race: {(str(error).splitlines() or [repr(error)])[0]}")
    return found


@cache
def _is_installed(module: str) -> bool:
    return find_spec(module) is not None


def _vllm(case: Case) -> Product:
    from dispatch.vllm_plugin import engine_product

    product = engine_product()
    return lambda weight: product(case.a, weight.t(), case.scale_a, case.scale_w, case.d.dtype)


def _deep_gemm(case: Case) -> Product:
    product, d = import_module("deep_gemm").fp8_gemm_nt, case.d
    scale_w = None if case.scale_w is None else case.scale_w.t()
    return lambda weight: product((case.a, case.scale_a), (weight, scale_w), d)
