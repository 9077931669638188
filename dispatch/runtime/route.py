"""One way for calls to go: to a ready kernel, or back to the caller. This runs for every call."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import ALIGNMENT, Launch
from ..backends.families.lora import A_NAMES, B_NAMES
from ..cuda import driver
from ..errors import CudaError, MissError
from ..telemetry.records import Tally
from ..tensors.observers import is_observed
from .target import Target

# These are what torch.compile's own generated code calls, and each is several µs faster than its public form.
empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
current_gpu = getattr(torch._C, "_cuda_getDevice", lambda: 0)

_ALIGNED = frozenset({"a", "w", "d", "w2", "x", *A_NAMES, *B_NAMES})


def raw_stream(gpu: int) -> int:
    """Torch's current stream on a GPU."""
    stream: int = _raw_stream(gpu)
    return stream


class Launched(NamedTuple):
    launch: Callable[..., None]
    addresses: dict[str, int]
    counting: "Route | None" = None


WATCHED: dict[int, list["Launched | Route"]] = {}
"""The launches and final routes of each thread that wants to repeat them. It is nearly always empty."""


def tell_watcher(taken: "Launched | Route") -> None:
    WATCHED.get(threading.get_ident(), []).append(taken)


class Route:
    """It counts its calls, and leaves them to the caller."""

    __slots__ = ("_complaint", "_special", "is_final", "launch", "tally", "watches_capture")

    def __init__(self, tally: Tally, *, watches_capture: bool = False, complaint: str = "") -> None:
        """With a `complaint`, each call raises it."""
        self.tally, self.watches_capture, self._complaint = tally, watches_capture, complaint
        self._special = bool(watches_capture or complaint or tally.on_first)
        self.launch: Launch | None = None
        self.is_final = False
        """Whether every call of its problem takes it, until the tables or the settings change."""

    def count(self) -> Tensor | None:
        """Always None, which is what a `try_` call gives where its caller must run the product."""
        tally = self.tally
        tally.count += 1
        if WATCHED and self.is_final:
            tell_watcher(self)
        if self._special:
            if self.watches_capture and torch._C._cuda_isCurrentStreamCapturing():
                tally.captured += 1
            if tell := tally.on_first:
                tally.on_first = None
                tell()
            if self._complaint:
                raise MissError(self._complaint)
        return None

    def run(self, a: Tensor, w: Tensor, **others: Tensor | None) -> Tensor | None:
        """The result, or None if the caller must run the product. `KernelRoute.run` names the other operands."""
        return self.count()


class KernelRoute(Route):
    """It checks what may differ between calls of one layout, and launches."""

    __slots__ = ("_dtype", "_gpu", "_has_peers", "_on_failure", "_on_refusal", "_shape", "_strides")
    launch: Launch

    def __init__(
        self,
        counting: Route,
        launch: Launch,
        target: Target,
        gpu: int,
        on_refusal: Callable[[str], Route],
        on_failure: Callable[[CudaError], Route],
    ) -> None:
        """It counts where `counting` does. The last two give the route for a call that it cannot run after all."""
        super().__init__(counting.tally, watches_capture=counting.watches_capture)
        self.launch, self._gpu, self._has_peers = launch, gpu, driver.gpu_count() > 1
        self._shape, self._strides, self._dtype = target.shape, target.strides, target.dtype
        self._on_refusal, self._on_failure = on_refusal, on_failure

    def run(  # type: ignore[override]
        self,
        a: Tensor,
        w: Tensor,
        *,
        bias: Tensor | None = None,
        scale_a: Tensor | None = None,
        scale_w: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor | None:
        """Each operand is spelt out, since a loop over them would add a tenth to a hit's host time."""
        gpu = self._gpu
        if self._has_peers and current_gpu() != gpu:
            with torch.cuda.device(gpu):
                return self.run(a, w, bias=bias, scale_a=scale_a, scale_w=scale_w, out=out)
        if is_observed(a, w, bias):
            return self._on_refusal("autograd or a tracer must see the call").count()
        result: Tensor = empty_on_gpu(self._shape, self._strides, self._dtype) if out is None else out
        at_a, at_w, at_d = a.data_ptr(), w.data_ptr(), result.data_ptr()
        at_bias = at_scale_a = at_scale_w = 0
        if (
            not (at_a and at_w and at_d) or a.is_neg() or w.is_neg() or (out is not None and out.is_neg())
            or (bias is not None and (bias.is_neg() or not (at_bias := bias.data_ptr())))
            or (scale_a is not None and (scale_a.is_neg() or not (at_scale_a := scale_a.data_ptr())))
            or (scale_w is not None and (scale_w.is_neg() or not (at_scale_w := scale_w.data_ptr())))
        ):  # fmt: skip
            return self._on_refusal("an operand is a negated view, or has no memory").count()
        if (at_a | at_w | at_d) % ALIGNMENT:
            return self._on_refusal(f"an operand does not start on a multiple of {ALIGNMENT} bytes").count()
        try:
            self.launch(_raw_stream(gpu), a=at_a, w=at_w, d=at_d, scale_a=at_scale_a, scale_w=at_scale_w, bias=at_bias)
        except CudaError as error:
            return self._on_failure(error).count()
        if WATCHED:
            at = {"a": at_a, "w": at_w, "d": at_d, "scale_a": at_scale_a, "scale_w": at_scale_w, "bias": at_bias}
            tell_watcher(Launched(self.launch, at, self))
        if out is not None:
            torch.autograd.graph.increment_version(out)
        if self._special:
            self.count()
        else:
            self.tally.count += 1
        return result


class ExpertRoute(KernelRoute):
    """For the launches of experts, gated ops and adapters. It makes the same checks, over whichever operands it has."""

    __slots__ = ()

    def run(self, a: Tensor, w: Tensor, *, out: Tensor | None = None, **others: Tensor | None) -> Tensor | None:
        """`others` go by the launch's names."""
        gpu = self._gpu
        if self._has_peers and current_gpu() != gpu:
            with torch.cuda.device(gpu):
                return self.run(a, w, out=out, **others)
        given = {name: each for name, each in {"a": a, "w": w, "d": out, **others}.items() if each is not None}
        if is_observed(a, w, next((each for each in given.values() if each.requires_grad), None)):
            return self._on_refusal("autograd or a tracer must see the call").count()
        result = given["d"] = empty_on_gpu(self._shape, self._strides, self._dtype) if out is None else out
        at = {name: 0 if each.is_neg() else each.data_ptr() for name, each in given.items()}
        if not all(at.values()):
            return self._on_refusal("an operand is a negated view, or has no memory").count()
        if any(at[name] % ALIGNMENT for name in at.keys() & _ALIGNED):
            return self._on_refusal(f"an operand does not start on a multiple of {ALIGNMENT} bytes").count()
        try:
            self.launch(_raw_stream(gpu), **at)
        except CudaError as error:
            return self._on_failure(error).count()
        if WATCHED:
            tell_watcher(Launched(self.launch, at, self))
        if out is not None:
            torch.autograd.graph.increment_version(out)
        self.count()
        return result
