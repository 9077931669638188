"""Repeating an op's one launch, or its hand-over, for other tensors of the same form, without choosing it again.

Outside CUDA graphs an engine's step is often limited by the host, and its layers all make the same few calls.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, starmap
from operator import is_not, itemgetter
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_dynamo_compiling

from ..backends import ALIGNMENT
from ..errors import CudaError
from ..runtime import route
from ..runtime.state import SHORTCUTS
from ..tensors.observers import PLAIN_TYPES, is_observed
from .constant_weights import is_constant

MAX_SHORTCUTS = 32_768
_PLAIN_OR_ABSENT = PLAIN_TYPES | {type(None)}
_address, _is_given = Tensor.data_ptr, partial(is_not, None)
_FORMS: dict[tuple[Any, ...], int] = {}
"""A number for each op with its fixed arguments, so that layers which are alike share their shortcuts."""


class _Shortcut:
    """A cached launch, or hand-over, for one call signature. It does nothing until it has learnt a call.

    It runs for every kernel of an eager step, so its loops are those of builtins, and none is in Python.
    """

    __slots__ = (
        "_counting",
        "_counts",
        "_fits",
        "_forms",
        "_gpu",
        "_launch",
        "_listed",
        "_names",
        "_other",
        "_pick",
        "failures",
    )

    def __init__(self, failures: int) -> None:
        self._fits: Callable[..., bool] = lambda *_: False
        self._other: Callable[..., Any] | None = None
        self._counting: route.Route | None = None
        self.failures = failures

    def learn(
        self, tensors: Sequence[Tensor], result: Any, taken: route.Launched | route.Route, counts: list[Any]
    ) -> None:
        if isinstance(taken, route.Route):
            if not callable(result):
                return
            self._other, self._counting = result, taken
        elif callable(result) or not self._learn_launch(tensors, result, taken):
            return
        self._counts, self._gpu = counts, max(tensors[0].get_device(), 0)
        # Torch's own check for compiled code: each tensor's type, GPU, dtype, shape, strides and dispatch keys.
        self._fits = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def _learn_launch(self, tensors: Sequence[Tensor], result: Any, launched: route.Launched) -> bool:
        """Only if it wrote every result, and touched nothing else but the op's own tensors."""
        results = result if isinstance(result, list) else [result]
        known, used = [each.data_ptr() for each in (*tensors, *results)], set(launched.addresses.values())
        if len({*known, 0}) <= len(known) or not {*known[len(tensors) :]} <= used <= {*known, 0}:
            return False
        given = {name: known.index(address) for name, address in launched.addresses.items() if address}
        self._names, self._pick = tuple(given), itemgetter(*given.values())
        self._forms = [(tuple(each.shape), each.stride(), each.dtype) for each in results]
        self._launch, self._counting = launched.launch, launched.counting
        self._listed = isinstance(result, list)
        return True

    def run(self, tensors: Sequence[Tensor]) -> Any:
        """The result, or the function that takes the call over. None means that the op must run as usual."""
        if not self._fits(*tensors) or (result := self._other or self._launched(tensors)) is None:
            return None
        if self._counting:
            self._counting.count()
        for counter, key in self._counts:
            counter[key] += 1
        return result

    def _launched(self, tensors: Sequence[Tensor]) -> Any:
        if route.current_gpu() != self._gpu:
            return None
        results = [*starmap(route.empty_on_gpu, self._forms)]
        addresses = [*map(_address, (*tensors, *results))]
        if math.gcd(*addresses) % ALIGNMENT or 0 in addresses:
            return None
        try:
            self._launch(route.raw_stream(self._gpu), **dict(zip(self._names, self._pick(addresses))))  # noqa: B905
        except CudaError:
            return None
        return results if self._listed else results[0]


def with_shortcuts(
    usual: Callable[..., Any], schema: Any, counters: Sequence[Counter[Any]], observed: Callable[..., Any]
) -> Callable[..., Any]:
    """`usual` must do the same for all calls whose tensors differ only in their addresses. It counts in `counters`.

    `observed` takes the calls that autograd or a tracer may have to see.
    The op's first tensor holds the tokens. If its second is not optional, that is the weight.
    """
    kinds = [str(each.type) for each in schema.arguments]
    places = [at for at, kind in enumerate(kinds) if kind in ("Tensor", "Optional[Tensor]")]
    required = sum(not each.has_default_value() for each in schema.arguments)
    others = [at for at in range(required) if at not in places]
    operands_of, options_of = itemgetter(*places), itemgetter(*others) if others else len
    first, has_weight = places[0], kinds[places[1]] == "Tensor"

    def call(*arguments: Any, **named: Any) -> Any:
        x = None if named else arguments[first]
        if type(x) is not Tensor or is_grad_enabled() or is_observed(x, x, None):
            return observed(*arguments, **named)
        operands = operands_of(arguments)
        types, tensors = (*map(type, operands),), [*filter(_is_given, operands)]
        if not _PLAIN_OR_ABSENT.issuperset(types):
            tensors = [each if type(each) in PLAIN_TYPES else each.data for each in tensors]
        weight = has_weight and (tensors[1].shape, is_constant(operands[1], _address(tensors[1])))
        key = (usual, options_of(arguments), arguments[required:], types, x.shape, weight)
        if (shortcut := SHORTCUTS.get(key)) is None or (result := shortcut.run(tensors)) is None:
            result = _run_and_learn(usual, counters, key, arguments, tensors)
        return result(*arguments) if callable(result) else result

    return call


def bound_with_shortcuts(
    usual: Callable[..., Any],
    counters: Sequence[Counter[Any]],
    observed: Callable[..., Any],
    arguments: Sequence[Any],
    on_miss: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Return an op as a function of the tensors that are `...` in `arguments`. The first of those holds the tokens.

    It is `with_shortcuts` for one module, and cheaper, because it looks at the other arguments only once.
    Tensors among those must be plain, and stay where they are. `on_miss` takes the calls that the op hands over.
    """
    fixed = tuple(each for each in arguments if each is not ...)
    held = tuple(each for each in fixed if isinstance(each, Tensor))
    given_at, fixed_at = count(len(fixed)), count()
    order = [next(given_at if each is ... else fixed_at) for each in arguments]
    in_order = itemgetter(*order)
    described = (
        (each.shape, each.dtype, is_constant(each)) if isinstance(each, Tensor) else each for each in arguments
    )
    form = _FORMS.setdefault((usual, *described), len(_FORMS))

    def call(*given: Tensor) -> Any:
        # A tracer or a dispatch mode changes the dispatch keys that a shortcut checks, so `usual` gets those calls.
        if is_dynamo_compiling() or is_grad_enabled():
            return observed(*[(fixed + given)[at] for at in order])
        shortcut = SHORTCUTS.get(key := (form, given[0].shape))
        if shortcut is None or (result := shortcut.run(given + held)) is None:
            result = _run_and_learn(usual, counters, key, in_order(fixed + given), given + held)
        if not callable(result):
            return result
        return on_miss(*given) if on_miss else result(*in_order(fixed + given))

    return call


def _run_and_learn(
    usual: Callable[..., Any],
    counters: Sequence[Counter[Any]],
    key: tuple[Any, ...],
    arguments: Sequence[Any],
    tensors: Sequence[Tensor],
) -> Any:
    """Run a call that no shortcut took, and make a shortcut from what it did."""
    failures = 0
    if (unfit := SHORTCUTS.get(key)) is not None:
        # An engine's warm-up may differ from its steps, so the call is watched again, ever more seldom.
        failures = unfit.failures = unfit.failures + 1
        if failures.bit_count() != 1:
            return usual(*arguments)
    if len(SHORTCUTS) >= MAX_SHORTCUTS:
        SHORTCUTS.clear()
    shortcut = SHORTCUTS[key] = _Shortcut(failures)  # first, so that tables which change during the call drop it
    before, thread = [counter.copy() for counter in counters], threading.get_ident()
    taken = route.WATCHED[thread] = []
    try:
        result = usual(*arguments)
    finally:
        is_outermost = route.WATCHED.pop(thread, None) is taken
    if is_outermost and len(taken) == 1:
        grown = zip(counters, before, strict=True)
        counts = [(now, name) for now, earlier in grown for name in (now - earlier).elements()]
        shortcut.learn(tensors, result, taken[0], counts)
    return result
