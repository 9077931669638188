"""One way for calls to go: to a ready kernel, or back to the caller. This runs for every call."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..backends import ALIGNMENT, Launch
from ..errors import CudaError, MissError
from ..telemetry.records import Tally
from ..tensors.layouts import Target
from ..tensors.observers import is_observed

# These are what torch.compile's own generated code calls, and each is several µs faster than its public form.
_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
_current_card = getattr(torch._C, "_cuda_getDevice", lambda: 0)

_NOT_AS_STORED = "an operand is a negated view, or has no memory"


class Route:
    """It counts its calls, and leaves them to the caller."""

    __slots__ = ("_complaint", "_special", "launch", "tally", "watches_capture")

    def __init__(self, tally: Tally, *, watches_capture: bool = False, complaint: str = "") -> None:
        """With a `complaint`, each call raises it."""
        self.tally, self.watches_capture, self._complaint = tally, watches_capture, complaint
        self._special = bool(watches_capture or complaint or tally.on_first)
        self.launch: Launch | None = None

    def count(self) -> Tensor | None:
        """Always None, which is what a `try_` call gives where its caller must run the product."""
        tally = self.tally
        tally.count += 1
        if self._special:
            if self.watches_capture and torch._C._cuda_isCurrentStreamCapturing():
                tally.captured += 1
            if tell := tally.on_first:
                tally.on_first = None
                tell()
            if self._complaint:
                raise MissError(self._complaint)
        return None

    def run(self, a: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None, **others: Tensor) -> Tensor | None:
        """`others` are the family's further operands, by the names that its launches take."""
        return self.count()


class KernelRoute(Route):
    """It checks what may differ between calls of one layout, and launches."""

    __slots__ = ("_card", "_on_failure", "_on_refusal", "_output")
    launch: Launch

    def __init__(
        self,
        counting: Route,
        launch: Launch,
        target: Target,
        card: int,
        on_refusal: Callable[[str], Route],
        on_failure: Callable[[CudaError], Route],
    ) -> None:
        """It counts where `counting` does. The last two give the route for a call that it cannot run after all."""
        super().__init__(counting.tally, watches_capture=counting.watches_capture)
        self.launch, self._card, self._output = launch, card, (target.shape, target.strides, target.dtype)
        self._on_refusal, self._on_failure = on_refusal, on_failure

    def run(self, a: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None, **others: Tensor) -> Tensor | None:
        if _current_card() != self._card:
            with torch.cuda.device(self._card):
                return self.run(a, w, bias, out, **others)
        if is_observed(a, w, bias):
            return self._on_refusal("autograd or a tracer must see the call").count()
        if bias is not None:
            others["bias"] = bias
        addresses = {}
        for name, tensor in others.items():
            addresses[name] = address = tensor.data_ptr()
            if not address or tensor.is_neg():
                return self._on_refusal(_NOT_AS_STORED).count()
        result: Tensor = _empty(*self._output) if out is None else out
        at_a, at_w, at_d = a.data_ptr(), w.data_ptr(), result.data_ptr()
        if not (at_a and at_w and at_d) or a.is_neg() or w.is_neg() or (out is not None and out.is_neg()):
            return self._on_refusal(_NOT_AS_STORED).count()
        if (at_a | at_w | at_d) % ALIGNMENT:
            return self._on_refusal(f"an operand does not start on a multiple of {ALIGNMENT} bytes").count()
        try:
            if addresses:
                self.launch(_raw_stream(self._card), a=at_a, w=at_w, d=at_d, **addresses)
            else:  # which spares a dictionary
                self.launch(_raw_stream(self._card), a=at_a, w=at_w, d=at_d)
        except CudaError as error:
            return self._on_failure(error).count()
        if out is not None:
            torch.autograd.graph.increment_version(out)
        self.count()
        return result
