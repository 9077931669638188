"""The one launch path: check a call's tensors, allocate its outputs, launch its kernel and count it."""

from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled  # noqa: F401

from ..cuda import ALIGNMENT, driver  # noqa: F401
from ..errors import CudaError, MissError
from ..telemetry.records import Tally
from ..tensors.observers import is_traced  # noqa: F401
from .target import KernelOperands

# These are what torch.compile's own generated code calls, and each is several µs faster than its public form.
empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
current_gpu = getattr(torch._C, "_cuda_getDevice", lambda: 0)

_RUN = """
def run(self, {parameters}):
    gpu = self.gpu
    if self.has_peers and current_gpu() != gpu:
        with torch.cuda.device(gpu):
            return self.run({arguments})
    if (is_grad_enabled() and ({any_requires_grad})) or is_traced():
        return self.missed("autograd or a tracer must see the call").run()
    {allocate_outputs}
    {read_addresses}
    if not ({all_have_memory}) or {any_is_negated}:
        return self.missed("an operand is a negated view, or has no memory").run()
    if ({aligned_addresses}) % ALIGNMENT:
        return self.missed(f"an operand does not start on a multiple of {{ALIGNMENT}} bytes").run()
    try:
        self.launch(raw_stream(gpu), {addresses_by_name})
    except CudaError as error:
        return self.on_failure(error).run()
    {mark_given_output}
    if self.is_special:
        self.count()
    else:
        self.tally.count += 1
    return [{outputs}]
"""
"""`BoundKernel.run`, which uses this module's names. It is written out for each set of operands, as a dataclass's
methods are. Every hit runs it, and loops over the operands would add a third to a hit's host time.
"""


class Handler:
    """What happens to the calls of one layout. This base class counts them, and leaves them to the fallback."""

    def __init__(self, tally: Tally, *, watches_capture: bool = False, complaint: str = "") -> None:
        """With a `complaint`, each call raises it as a MissError."""
        self.tally, self.watches_capture, self._complaint = tally, watches_capture, complaint
        self.is_special = bool(watches_capture or complaint or tally.on_first)
        self.launch: Callable[..., None] | None = None

    def count(self) -> None:
        """Count one call."""
        tally = self.tally
        tally.count += 1
        if self.is_special:
            if self.watches_capture and torch._C._cuda_isCurrentStreamCapturing():
                tally.captured += 1
            if tell := tally.on_first:
                tally.on_first = None
                tell()
            if self._complaint:
                raise MissError(self._complaint)

    def run(self, *operands: Tensor | None) -> list[Tensor] | None:
        """Count a call, and return its outputs. None means that the caller must run the fallback.

        The operands come in the order that the op gave its `KernelOperands`. Absent ones may be left off the end.
        """
        self.count()
        return None


UNCOUNTED = Handler(Tally())
"""For calls that are neither hits nor misses: torch gives their empty result, or their error."""


class BoundKernel(Handler):
    """A prepared launch, bound to the names of its operands and the layouts of its outputs."""

    def __init__(
        self,
        counted_as: Handler,
        launch: Callable[..., None],
        operands: KernelOperands,
        gpu: int,
        missed: Callable[[str], Handler],
        on_failure: Callable[[CudaError], Handler],
    ) -> None:
        """`missed` and `on_failure` give the handler of a call that the kernel cannot run after all."""
        super().__init__(counted_as.tally, watches_capture=counted_as.watches_capture)
        self.launch, self.gpu, self.has_peers = launch, gpu, driver.gpu_count() > 1
        self.layouts, self.missed, self.on_failure = tuple(operands.outputs.values()), missed, on_failure
        run = _compile_run(operands.inputs, tuple(operands.outputs), operands.aligned)
        self.run = MethodType(run, self)  # type: ignore[method-assign]


@cache
def _compile_run(inputs: tuple[str | None, ...], outputs: tuple[str, ...], aligned: frozenset[str]) -> Any:
    """Return `_RUN` for the operands of one form of call. Their names come from our ops, and never from a user."""
    given = [name for name in inputs if name]
    names, arguments = [*given, *outputs], [name or f"absent_{at}" for at, name in enumerate(inputs)]
    source = _RUN.format(
        parameters=", ".join(f"{name}=None" for name in arguments),
        arguments=", ".join(arguments),
        any_requires_grad=" or ".join(f"{name}.requires_grad" for name in given),
        allocate_outputs="; ".join(f"{name} = empty_on_gpu(*self.layouts[{at}])" for at, name in enumerate(outputs)),
        read_addresses="; ".join(f"at_{name} = {name}.data_ptr()" for name in names),
        all_have_memory=" and ".join(f"at_{name}" for name in names),
        any_is_negated=" or ".join(f"{name}.is_neg()" for name in given),
        aligned_addresses=" | ".join(f"at_{name}" for name in names if name in aligned),
        addresses_by_name=", ".join(f"{name}=at_{name}" for name in names),
        mark_given_output="" if outputs else "torch.autograd.graph.increment_version(d)",
        outputs=", ".join(outputs or "d"),
    )
    exec(compile(source, "<BoundKernel.run>", "exec"), globals(), defined := {})  # type: ignore[var-annotated]
    return defined["run"]
