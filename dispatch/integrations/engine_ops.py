"""The custom ops that the plugins put into an engine's model, and how each call finds its launch.

Under torch.compile an op is opaque, so its row is chosen when the graph runs. Eager calls skip torch's dispatcher.
Outside CUDA graphs the CPU is often the bottleneck, and all layers make the same few calls. So each form of call (its
options, and its tensors' shapes, dtypes and strides) is bound once to a handler. Later calls only check that their
tensors still have that form.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_not, itemgetter
from typing import Any

from torch import Tag, Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_dynamo_compiling

from ..ops.library import TORCH_OPS, define
from ..runtime.launch import Handler
from ..runtime.state import BINDINGS
from ..tensors.observers import PLAIN_TYPES, is_observed
from .worker import WORKER

MAX_BINDINGS = 32_768
Counts = Sequence[tuple[Counter[Any], Hashable]]
"""The counters that a call adds one to, each with its key."""

_PLAIN_OR_ABSENT = PLAIN_TYPES | {type(None)}
_is_given = partial(is_not, None)


def plain_tensor(tensor: Any) -> Any:
    """Return a `Tensor` on the memory of an engine's parameter subclass. Return any other value as it is.

    Call this at each use, since reloading weights may replace the memory. A subclass that overrides torch's dispatch
    keeps its type, and so misses.
    """
    return tensor.data if isinstance(tensor, Tensor) and type(tensor) not in PLAIN_TYPES else tensor


def opaque_op(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register `run` as a custom op, and return a function that calls it. Inputs keep their strides and padding."""
    op = getattr(TORCH_OPS, define(schema, run, fake, Tag.needs_exact_strides)).default

    def call(*arguments: Any) -> Any:
        return op(*arguments) if is_dynamo_compiling() else run(*arguments)

    return call


@dataclass(slots=True)
class Binding:
    """The cached handler, fallback and counters for one form of call to an `EngineOp`."""

    handler: Handler
    fallback: Callable[..., Any]
    """Runs on the op's arguments whenever the handler launches nothing."""
    on_launch: Counts = ()
    on_fallback: Counts = ()
    fits: Callable[..., bool] | None = None
    """Torch's guard, which compares each tensor's type, GPU, dtype, shape, strides and dispatch keys."""

    def run(self, operands: Sequence[Tensor | None]) -> list[Tensor] | None:
        """Launch the kernel, count the call and return its outputs. None means the caller must run the fallback."""
        outputs = self.handler.run(*operands)
        for counter, key in self.on_launch if outputs else self.on_fallback:
            counter[key] += 1
        return outputs


class EngineOp:
    """A custom op whose every call is one launch or one fallback. Run it with `call`, in compiled code too."""

    def __init__(
        self, schema: str, select: Callable[..., Binding], fake: Callable[..., Any], operands: str, weights: str = ""
    ) -> None:
        """Register the op. `select` takes its arguments and returns their `Binding`.

        The result of `select` must depend only on the form of the call, and on whether the arguments that `weights`
        names are constant. `operands` names the tensor arguments in the order that the handler takes them, activations
        first.
        """
        self.name, self._select, self._returns_list = schema.partition("(")[0], select, schema.endswith("[]")
        self.call = opaque_op(schema, self._run, fake)
        self.overload = getattr(TORCH_OPS, self.name).default
        self.argument_names = names = [each.name for each in self.overload._schema.arguments]
        self._places = [names.index(name) for name in operands.split()]
        self._required = sum(not each.has_default_value() for each in self.overload._schema.arguments)
        options = [at for at in range(self._required) if at not in self._places]
        self.operands_of, self._options_of = itemgetter(*self._places), itemgetter(*options) if options else len
        self._weight_places = [names.index(name) for name in weights.split()]
        self._forms: dict[Hashable, object] = {}
        ENGINE_OPS[self.name] = self

    def bind(self, *arguments: Any, on_miss: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """Return the op as a function of the tensors that are `...` in `arguments`, for one layer.

        That is cheaper than `call`, since it reads the other arguments only once. Tensors among those must be plain
        tensors that keep their address. `on_miss` replaces the op's fallback, and takes the same tensors as the result.
        """
        open_places = [at for at, each in enumerate(arguments) if each is ...]
        sources = [open_places.index(at) - len(open_places) if each is ... else at for at, each in enumerate(arguments)]
        arguments_of = itemgetter(*sources)
        operands_of = itemgetter(*(sources[at] for at in self._places))
        described = (self._describe(each) if isinstance(each, Tensor) else each for each in arguments)
        form = self._forms.setdefault(tuple(described), object())  # so that alike layers share their bindings

        def call(*given: Tensor) -> Any:
            both = arguments + given
            if is_dynamo_compiling() or type(given[0]) is not Tensor:
                return self.call(*[both[at] for at in sources])  # Dynamo cannot trace an `itemgetter`
            operands, key = operands_of(both), (form, given[0].shape)
            if not ((binding := BINDINGS.get(key)) and binding.fits(*filter(_is_given, operands))):
                binding = self._bind(key, [*map(plain_tensor, arguments_of(both))], operands)
            if outputs := binding.run(operands):
                return outputs if self._returns_list else outputs[0]
            return on_miss(*given) if on_miss else binding.fallback(*arguments_of(both))

        return call

    def _run(self, *arguments: Any) -> Any:
        operands = self.operands_of(arguments)
        if not _PLAIN_OR_ABSENT.issuperset(types := (*map(type, operands),)):
            operands = self.operands_of(arguments := (*map(plain_tensor, arguments),))
            if not _PLAIN_OR_ABSENT.issuperset(map(type, operands)):  # such as a tracer's, whose sizes are symbols
                return (missed := self._select(*arguments)).run(operands) or missed.fallback(*arguments)
        weights = (*[self._describe(arguments[at]) for at in places],) if (places := self._weight_places) else ()
        key = (self, self._options_of(arguments), arguments[self._required :], types, operands[0].shape, weights)
        if not ((binding := BINDINGS.get(key)) and binding.fits(*filter(_is_given, operands))):
            binding = self._bind(key, arguments, operands)
        if outputs := binding.run(operands):
            return outputs if self._returns_list else outputs[0]
        return binding.fallback(*arguments)

    def _bind(self, key: Hashable, arguments: Sequence[Any], operands: Sequence[Tensor | None]) -> Binding:
        """Select the binding for a call, and cache it for later calls of the same form."""
        if len(BINDINGS) >= MAX_BINDINGS:
            BINDINGS.clear()
        BINDINGS[key] = None  # tables that change meanwhile remove this, and so keep an outdated binding out
        binding, tensors = self._select(*arguments), filter(_is_given, operands)
        binding.fits = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if key in BINDINGS and not is_observed(*operands):
            BINDINGS[key] = binding
        return binding

    @staticmethod
    def _describe(tensor: Tensor | None) -> Hashable:
        return None if tensor is None else (tensor.shape, tensor.dtype, WORKER.is_constant(tensor))


ENGINE_OPS: dict[str, EngineOp] = {}
"""Every `EngineOp`, by the name that compiled graphs refer to it by."""
