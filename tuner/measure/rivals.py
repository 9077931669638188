"""Other libraries' kernels, which race beside torch. A row serves inside an engine only if it beat the engine's."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

from dispatch.logs import warn_once
from tuning_tables import Op
from tuning_tables.rivals import OWN_KERNEL_OPS, STAND_IN

from .case import Case, Product
from .engines import installed_engines
from .operands import Matrices


def rival_products(case: Case) -> dict[str, Product]:
    """Those that can run the case, each already run once."""
    found = {}
    for name, make in case.rival_makers().items():
        try:
            if product := make():
                product(case.first_step)
                found[name] = product
        except Exception as error:  # another project's kernel may fail in any way
            warn_once(f"{name} does not race: {(str(error).splitlines() or [repr(error)])[0]}")
    return found


def matrix_rivals(op: Op) -> dict[str, Callable[[Matrices], Product | None]]:
    makers: dict[str, Callable[[Matrices], Product | None]] = {}
    if op in OWN_KERNEL_OPS:
        makers = {engine: partial(_engine, engine) for engine in installed_engines()} or {STAND_IN: tensorwise}
    if op.is_blockwise and _has_deep_gemm() and "sglang" not in makers:  # whose own kernel it is
        makers["deepgemm"] = _deep_gemm
    return makers


def tensorwise(case: Matrices) -> Product:
    """Torch's call with a single scale on each side, which runs cuBLASLt."""
    return partial(case.with_one_scale().torch_call, out=case.d)


def _engine(engine: str, case: Matrices) -> Product | None:
    kernels = import_module(f"dispatch.integrations.{engine}.kernels")
    op, weight = case.problem.op, case.weights[0]
    product: Product | None = kernels.product(op, case.a, weight, case.scale_a, case.scale_w, case.d.dtype)
    return product


@cache
def _has_deep_gemm() -> bool:
    return find_spec("deep_gemm") is not None


def _deep_gemm(case: Matrices) -> Product:
    product, d = import_module("deep_gemm").fp8_gemm_nt, case.d
    scale_w = None if case.scale_w is None else case.scale_w.t()
    return lambda weight: product((case.a, case.scale_a), (weight, scale_w), d)
