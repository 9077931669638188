"""Other libraries' kernels, which race beside torch. A row displaces only an engine's kernel that it beat."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

from torch import Tensor

from dispatch.logs import warn_once
from tuning_tables import Problem
from tuning_tables.rivals import OWN_KERNEL_OPS, STAND_IN, raced_rivals

from .case import Capture, Case, Product
from .engines import installed_engines
from .operands import Matrices

_ERROR_OVER_TORCH = 2.0
"""A rival may round more coarsely than our kernels may, since displacing it then loses no precision."""


def rival_products(case: Case, capture: Capture) -> dict[str, Product]:
    """The rivals that run the case and give the right result, by name. Each has already run once."""
    found: dict[str, Product] = {}
    for name, make in case.rival_makers().items():
        try:
            if not (product := make()):
                continue
            product(case.first_step)
            # The stand-in has other scales, and so computes something else.
            fault = None if name == STAND_IN else _fault(case, product, capture)
        except Exception as error:  # another project's kernel may fail in any way
            fault = (str(error).splitlines() or [repr(error)])[0]
        if fault:
            warn_once(f"{name} does not race, so no row will displace it: {fault}")
        elif product:
            found[name] = product
    return found


def _fault(case: Case, product: Product, capture: Capture) -> str | None:
    error, fault = case.check_rival(product, capture)
    return None if error <= _ERROR_OVER_TORCH * case.torch_error else fault


def matrix_rivals(problem: Problem) -> dict[str, Callable[[Matrices], Product | None]]:
    """What makes each rival's GEMM for a problem with one weight, by the rival's name."""
    op, engines = problem.op, installed_engines()
    makers: dict[str, Callable[[Matrices], Product | None]] = {}
    if op in OWN_KERNEL_OPS:
        names = (name for engine in engines for name in raced_rivals(engine, problem.weight, problem.m))
        makers = {name: partial(engine_product, name) for name in names}
    if op in OWN_KERNEL_OPS and not engines:
        makers[STAND_IN] = tensorwise
    if op.is_blockwise and _has_deep_gemm() and "sglang" not in engines:  # whose own kernel it is
        makers["deepgemm"] = _deep_gemm
    return makers


def tensorwise(case: Matrices) -> Product:
    """Torch's call with a single scale on each side, which runs cuBLASLt."""
    return partial(case.with_one_scale().torch_call, out=case.d)


def engine_product(name: str, case: Matrices) -> Product | None:
    """The GEMM of the engine's kernel of that name, or None where it cannot run these matrices."""
    engine, kernel = name.split("/")
    kernels = import_module(f"dispatch.integrations.{engine}.kernels")
    op, weight = case.problem.op, case.weights[0]
    product: Product | None = kernels.product(op, case.a, weight, case.scale_a, case.scale_w, case.d.dtype, kernel)
    return product


@cache
def _has_deep_gemm() -> bool:
    return find_spec("deep_gemm") is not None


def _deep_gemm(case: Matrices) -> Product:
    gemm, d = import_module("deep_gemm").fp8_gemm_nt, case.d
    scale_w = None if case.scale_w is None else case.scale_w.t()

    def product(weight: Tensor) -> Tensor:
        gemm((case.a, case.scale_a), (weight, scale_w), d)
        return d

    return product
