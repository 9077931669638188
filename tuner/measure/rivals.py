"""Other libraries' kernels, which race beside torch. A row serves inside an engine only if it beat the engine's."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

from dispatch.logs import warn_once
from tuning_tables.rivals import OWN_KERNEL_OPS, STAND_IN

from .engines import installed_engines
from .operands import Case
from .timer import Product


def rival_products(case: Case) -> dict[str, Product]:
    """Those that can run the case, each already run once."""
    op, found = case.problem.op, {}
    makers: dict[str, Callable[[Case], Product | None]] = {}
    if op in OWN_KERNEL_OPS:
        makers = {engine: partial(_engine, engine) for engine in installed_engines()} or {STAND_IN: tensorwise}
    if op.is_blockwise and _has_deep_gemm() and "sglang" not in makers:  # whose own kernel it is
        makers["deepgemm"] = _deep_gemm
    for name, make in makers.items():
        try:
            if product := make(case):
                product(case.weights[0])
                found[name] = product
        except Exception as error:  # another project's kernel may fail in any way
            warn_once(f"{name} does not race: {(str(error).splitlines() or [repr(error)])[0]}")
    return found


def tensorwise(case: Case) -> Product:
    """Torch's call with a single scale on each side, which runs cuBLASLt."""
    return partial(case.with_one_scale().torch_call, out=case.d)


def _engine(engine: str, case: Case) -> Product | None:
    kernels = import_module(f"dispatch.integrations.{engine}.kernels")
    op, weight = case.problem.op, case.weights[0]
    product: Product | None = kernels.product(op, case.a, weight, case.scale_a, case.scale_w, case.d.dtype)
    return product


@cache
def _has_deep_gemm() -> bool:
    return find_spec("deep_gemm") is not None


def _deep_gemm(case: Case) -> Product:
    product, d = import_module("deep_gemm").fp8_gemm_nt, case.d
    scale_w = None if case.scale_w is None else case.scale_w.t()
    return lambda weight: product((case.a, case.scale_a), (weight, scale_w), d)
