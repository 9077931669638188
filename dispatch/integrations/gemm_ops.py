"""The products that stand in for an engine's: a tuned row where there is one, and else the engine's own kernel.

Under torch.compile each is an opaque op, so the row is chosen when the graph runs. Eager calls skip the op.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from tuning_tables import Op
from tuning_tables.keys import Dims

from ..ops.dense.half import try_linear
from ..ops.dense.scaled import try_scaled_mm
from ..ops.library import LIBRARY, TORCH_OPS
from ..tensors.observers import PLAIN_TYPES
from .constant_weights import is_constant
from .shortcuts import bound_with_shortcuts, with_shortcuts

_Result = TypeVar("_Result")

Ops = tuple[Op, ...]
"""The ops that one layer may call. Which of them it does can depend on M."""

HALF: dict[torch.dtype, Ops] = {torch.bfloat16: (Op.BF16,), torch.float16: (Op.FP16,)}
FP8_FAST: Ops = (Op.FP8_ROW_FAST, Op.FP8_TENSOR_FAST)
FP8_PRECISE: Ops = (Op.FP8_ROW, Op.FP8_TENSOR)
FP8_BLOCK: Ops = (Op.FP8_BLOCK,)

ScaledProduct = Callable[[Tensor, Tensor, Tensor, Tensor, torch.dtype, Tensor | None], Tensor]
"""Takes a [M, K], b [K, N], their scales, the output's dtype and a bias."""


class Weight(NamedTuple):
    ops: Ops
    n: int
    k: int
    dims: Dims = ()
    """Only a layer of experts has any."""

    def counter(self, hit: bool) -> tuple[object, ...]:
        return self.ops, self.n, self.k, hit, *self.dims


CALLS: Counter[tuple[object, ...]] = Counter()
"""By `Weight.counter`: the weight, and whether it ran a kernel or a config of ours."""
REFUSALS: dict[Weight, str] = {}
"""Why some calls of a served weight never asked for a row."""
TUNED_ENGINE: Counter[Weight] = Counter()
"""Of the hits of experts, those that ran the engine's own kernel with a row's config."""
LORA: Counter[str] = Counter()
"""With LoRA on: the `layers`, the `layers_served`, and the `hits` and `misses` of those."""
UNTUNED_LORA: Counter[str] = Counter()
"""The LoRA layers that lack only a row, by the command that tunes them."""
SCALED_PRODUCTS: dict[str, tuple[Ops, Callable[..., Tensor]]] = {}
"""By the name of each one's op."""
_BINDERS: dict[str, Callable[..., Callable[..., Any]]] = {}


def bind(name: str, *arguments: Any, on_miss: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Return the op of this name as a function of the tensors given as `...`. See `bound_with_shortcuts`."""
    return _BINDERS[name](arguments, on_miss)


def opaque(
    schema: str,
    run: Callable[..., _Result | Callable[..., _Result]],
    fake: Callable[..., _Result],
    counters: Sequence[Counter[Any]] = (),
) -> Callable[..., _Result]:
    """`run`, as one op to the compiler. Its inputs keep their exact strides, and so block scales their padding.

    In place of a result, `run` may hand the call over: it then gives a function of the same arguments.
    An op that names the `counters` which it adds to gets shortcuts.
    """

    def whole(*arguments: Any) -> Any:
        result = run(*arguments)
        return result(*arguments) if callable(result) else result

    name = LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, whole, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{LIBRARY.ns}::{name}", fake, lib=LIBRARY)
    op, eager = getattr(TORCH_OPS, name).default, whole
    if counters:  # compiled code calls `op`, whose way through torch's dispatcher costs as much as a launch
        op._op, eager = (with_shortcuts(run, op._schema, counters, observed) for observed in (op._op, whole))

    def call(*arguments: Any) -> _Result:
        result: _Result = op(*arguments) if is_dynamo_compiling() else eager(*arguments)
        return result

    _BINDERS[name] = partial(bound_with_shortcuts, run, counters, call)
    return call


def scaled_product(name: str, ops: Ops, own: ScaledProduct) -> ScaledProduct:
    """For FP8 layers that the engine gives to `own`. The engine's compile cache refers to the op by `name`."""
    fast = ops[0].is_fast

    def by_engine(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, bias: Any) -> Tensor:
        return own(a, plain(b), plain(scale_a), plain(scale_b), dtype, plain(bias))

    def run(
        a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor | Callable[..., Tensor]:
        b, scale_a, scale_b, bias = plain(b), plain(scale_a), plain(scale_b), plain(bias)
        chained = is_constant(b)
        out = try_scaled_mm(a, b, scale_a, scale_b, bias, dtype, fast, chained, chained)
        k, n = b.shape
        CALLS[ops, n, k, out is not None] += 1
        return by_engine if out is None else out if isinstance(out, Tensor) else partial(_scaled_by_torch, out)

    product = opaque(
        f"{name}(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType dtype, Tensor? bias) -> Tensor",
        run,
        lambda a, b, scale_a, scale_b, dtype, bias: a.new_empty((a.shape[0], b.shape[1]), dtype=dtype),
        [CALLS],
    )
    SCALED_PRODUCTS[name] = ops, product
    return product


def _scaled_by_torch(product: Callable[..., Tensor], *arguments: Any) -> Tensor:
    *operands, dtype, bias = arguments
    return product(tuple(map(plain, operands)), plain(bias), dtype)


def _linear_by_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, plain(weight), plain(bias))


def _run_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | Callable[..., Tensor]:
    weight, bias = plain(weight), plain(bias)
    chained = is_constant(weight)
    out = try_linear(x, weight, bias, dependent=chained, constant=chained)
    n, k = weight.shape
    CALLS[HALF.get(weight.dtype), n, k, out is not None] += 1
    return _linear_by_torch if out is None else out


@cache
def is_alone() -> bool:
    """Whether the engine has a single rank. Only then do our kernels use programmatic dependent launch.

    An engine's fused all-reduce reads its residual before its wait, and so assumes more of the kernels before it.
    """
    return not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1


def plain(tensor: Any) -> Any:
    """The engines' parameter classes only carry a loader, so their data is a plain tensor on the same memory.

    It is taken at each call, since a reload may replace it. A class that overrides dispatch keeps its type, and misses.
    """
    return tensor if tensor is None or type(tensor) in PLAIN_TYPES else tensor.data


linear = opaque(
    "engine_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    _run_linear,
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
    [CALLS],
)
"""For layers that the engine gives to `torch.nn.functional.linear`."""
