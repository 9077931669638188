"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from tuning_tables import Config, DeviceLimits, Op, Problem
from tuning_tables.keys import Dims, is_chained
from tuning_tables.weight_formats import MX_BLOCK, SCALE_BLOCK, SCALE_PADDING, DType

from ..cuda.cache import Binary
from ..errors import UnsupportedCallError
from .activations import Activation
from .families.lora import LoraLayout
from .quantization import UNQUANTIZED, Quantization, ScaleMode

ALIGNMENT = 16
"""A, W and D start on a multiple of this many bytes. The caller checks that at each call."""

SPACE_SIZE = 400


class Call(NamedTuple):
    """All that a launch needs besides addresses. Rows of A, W and D are contiguous; strides count elements."""

    op: Op
    m: int
    n: int
    k: int
    stride_a: int
    stride_w: int
    stride_d: int
    half_out: bool = False
    """D and the bias are fp16 rather than bf16. For a 16-bit op they have the operands' type."""
    scale_a_step: int = 0
    """1 for a contiguous fp32 scale per token, 0 for a single one. The 16-bit ops have no scales."""
    scale_w_step: int = 0
    """Likewise. For an MX op, the bytes from one row of scales to the next."""
    bias: bool = False
    """Whether a contiguous bias of D's type is added."""
    scale_a_k_step: int = 0
    """With block scales, the steps are strides: from one token or block of weights to the next, and these along K."""
    scale_w_k_step: int = 0
    dependent: bool = False
    """It may set itself up while the kernel before ends, and waits before it reads. A backend may ignore it."""
    dims: Dims = ()
    activation: Activation = Activation.SILU
    wide_ids: bool = False
    """Whether the ids of experts or adapters are int64 rather than int32."""
    constant_weights: bool = False
    """No kernel that may still be running writes W, so a dependent launch may read it before its wait."""
    quantizing: Quantization = UNQUANTIZED
    """How a gated op rounds its result. That is N / 2 wide and contiguous, and its scales are the operand `scale_d`."""
    stack: LoraLayout = LoraLayout()

    @classmethod
    def contiguous(cls, problem: Problem, *, half_out: bool = False, bias: bool = False) -> "Call":
        """The call for contiguous operands, with the scales that the op is named for."""
        op, m, n, k = problem
        half_out = op.weight_format.outputs[0] is DType.FP16 or (half_out and DType.FP16 in op.weight_format.outputs)
        plain = cls(op, m, n, k, k, k, n, half_out, bias=bias, dims=problem.dims)
        if is_chained(problem.dims):
            plain = plain._replace(dependent=True, constant_weights=True)
        if op.is_gated:  # FP8 is tuned with the quantising that the next product needs
            scales = ScaleMode.GROUP if op.is_blockwise else ScaleMode.TOKEN if op.is_fp8 else ScaleMode.NONE
            plain = plain._replace(stride_d=n // 2, quantizing=Quantization(scales))
        if op.is_lora:
            plain = plain._replace(stack=LoraLayout.usual(problem), dependent=True)
        if op.is_moe:
            return plain._replace(stride_d=k)
        if op.is_blockwise:  # the layouts that torch asks for, with M padded as torch and our layer pad it
            padded, blocks = m + -m % SCALE_PADDING, -(-k // SCALE_BLOCK)
            return plain._replace(scale_a_step=1, scale_a_k_step=padded, scale_w_step=blocks, scale_w_k_step=1)
        if op.is_mx:
            return plain._replace(scale_w_step=k // MX_BLOCK)
        return plain._replace(scale_a_step=int(op.is_rowwise), scale_w_step=int(op.is_rowwise))

    @property
    def problem(self) -> Problem:
        return Problem(self.op, self.m, self.n, self.k, self.dims)


class Launch(Protocol):
    """A ready kernel. It takes the raw stream, and its operands' addresses by name. A family may add names.

    It is safe from any thread and during graph capture, and never synchronises. Scratch memory, if it needs any,
    comes from torch's allocator at each call. It raises CudaError if the driver refuses.
    """

    def __call__(
        self, stream: int, *, a: int, w: int, d: int, scale_a: int = 0, scale_w: int = 0, bias: int = 0
    ) -> None: ...


def require_op(config: Config, op: Op) -> None:
    """Nothing is built or launched for an op that the config's backend does not list."""
    if op not in config.ops:
        raise UnsupportedCallError(f"the {config.backend} backend has no kernel for {op}")


ConfigT = TypeVar("ConfigT", bound=Config)


class Candidate(NamedTuple):
    """A legal config, as the search sees it."""

    config: Config
    estimate_us: float
    """A guess from waves and the roofline. Only its ratio to the same backend's other guesses matters."""
    axes: Mapping[str, int]
    """Its place in the search space, under the backend's own names. Values twice apart, or 0 and 1, are unlike."""


class Recipe(NamedTuple):
    """Digests of all that decides what one call runs."""

    source: str
    """Of what its kernel is compiled from, without comments."""
    launch: str
    """Of its grid and its arguments."""


class Backend(ABC, Generic[ConfigT]):
    """A family of kernels. Its folder in `dispatch/backends/` has its name and exports an instance as `BACKEND`."""

    libraries: tuple[str, ...]
    """The keys of `versions` for its compiler or library."""
    sources: tuple[str, ...] = ()
    """The keys of `versions` for digests of all its own source."""

    @abstractmethod
    def versions(self) -> Mapping[str, str]:
        """By name. Trials are reused only while they all stay the same."""

    def version_names(self, op: Op) -> tuple[str, ...]:
        """The keys of `versions` that a row of this op depends on, unless it records its own kernel's digests."""
        return (*self.libraries, *self.sources)

    @abstractmethod
    def space(self, problem: Problem, limits: DeviceLimits, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        """Up to `size` configs worth trying, best guess first; none where it cannot run the problem."""

    @abstractmethod
    def assess(self, configs: Sequence[ConfigT], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
        """Any legal configs as the search sees them, with no GPU needed."""

    @abstractmethod
    def build_key(self, config: ConfigT, call: Call, limits: DeviceLimits) -> Hashable:
        """Equal wherever `build` gives the same binary. It does not depend on M."""

    @abstractmethod
    def build(self, config: ConfigT, call: Call, limits: DeviceLimits) -> Binary | None:
        """Compile for a GPU with these limits, through the disk cache, with no GPU needed.

        None where there is nothing to compile. Raises BuildError, also for a kernel that spills.
        """

    @abstractmethod
    def is_built(self, config: ConfigT, call: Call, limits: DeviceLimits) -> bool:
        """Whether `build` would return without compiling."""

    def recipe(self, config: ConfigT, call: Call, limits: DeviceLimits) -> Recipe | None:
        """What a call runs, with no GPU and no compiler. None where the kernel is a library's."""
        return None

    @abstractmethod
    def prepare(self, config: ConfigT, call: Call, index: int, limits: DeviceLimits) -> Launch:
        """A ready launch on GPU `index`, building first if need be. It may be called during graph capture.

        Raises BuildError, CudaError, or UnsupportedCallError.
        """

    def preferred_on(self, limits: DeviceLimits) -> bool:
        """Whether sweeps on such a GPU include this backend without being asked to."""
        return True

    def space_needs_gpu(self) -> bool:
        """Whether `space` asks the GPU that is current, and so must run in the measuring process."""
        return False


Call.dense = Call.contiguous  # type: ignore[attr-defined]  # TEMPORARY
Backend.space_needs_card = lambda self: self.space_needs_gpu()  # type: ignore[attr-defined]  # TEMPORARY
