"""The questions that generic code asks a family of ops. The default answers are those of one plain GEMM."""

from typing import TYPE_CHECKING, ClassVar

from ..keys import Dims, WeightKey, dims_of

if TYPE_CHECKING:
    from ..ops import Op, Problem

_CLAIMED_DIMENSIONS: set[str] = set()
"""The dimensions that some family lists. Each is refused in the keys of the families that do not."""


class Family:
    """What the ops of one family share: their dimensions, shape rules and cost. Each subclass has one instance."""

    name: ClassVar[str]
    """The name of its folder in `dispatch/ops/`. In capitals, it is the name of the instance in its module."""
    title: ClassVar[str]
    """What reports call its ops, in the plural."""
    dimensions: ClassVar[tuple[str, ...]] = ("chained",)
    """The names of the dimensions that its keys may have, besides N and K."""
    example_dims: ClassVar[str] = ""
    """A valid `--dims` for messages. It is empty if the family requires no dimension."""
    baseline: ClassVar[str] = "torch"
    """What its rows' `baseline_us` is the time of. The same code is the fallback of a miss."""
    fuses: ClassVar[bool] = False
    """Whether its ops add a step to a dense GEMM, so that the dense op and that step are their fallback."""
    engine_kernel: ClassVar[str | None] = None
    """The kernel that both engines have for a whole call of this family. None if they run the format's own GEMM."""
    needs_hopper: ClassVar[str] = ""
    """Why the plugins leave its layers to the engine on any other GPU than Hopper. It is empty if they do not."""

    def __init__(self) -> None:
        _CLAIMED_DIMENSIONS.update(self.dimensions)

    def op_name(self, format_name: str) -> str:
        """Return the stored name of this family's op in a weight format."""
        return f"{self.name}_{format_name}"

    def takes(self, dimension: str) -> bool:
        """Return whether this family's keys may have the named dimension."""
        return dimension in self.dimensions

    def dims_fault(self, op: "Op", dims: Dims) -> str | None:
        """Return why a weight of this op cannot have these dimensions, or None."""
        stray = next((name for name, _ in dims if name in _CLAIMED_DIMENSIONS and not self.takes(name)), None)
        return stray and f"{op} has no {stray}"

    def shape_fault(self, op: "Op", n: int, k: int) -> str | None:
        """Return why this family cannot run a weight of this shape, or None. The format has its own rules too."""
        return None

    def output_width(self, n: int, k: int) -> int:
        """Return how many output columns each token has."""
        return n

    def weight_elements(self, n: int, k: int) -> int:
        """Return how many weights one token is multiplied by. With experts, the count is for one expert."""
        return n * k

    def flops(self, problem: "Problem") -> int:
        """Return the floating-point operations of one call."""
        return 2 * problem.m * problem.weight_elements

    def weight_traffic(self, problem: "Problem") -> int:
        """Return the bytes of weights that one call reads."""
        return problem.weight_format.stored_bytes(problem.weight_elements)

    def token_traffic(self, problem: "Problem") -> int:
        """Return the bytes of activations that one call reads and writes."""
        op, m, n, k = problem
        return m * (k * op.element_bytes + self.output_width(n, k) * op.output_bytes)

    def layer_key(self, op: "Op", key: WeightKey) -> WeightKey:
        """Return the key of the layer that a serving engine has for this weight: by default, the dense GEMM."""
        return WeightKey(op.dense, key.n, key.k, dims=dims_of(dict(key.dims), op.weight_format.dimensions))

    def vllm_hopper_kernel(self, op: "Op", dims: Dims) -> str | None:
        """Return the kernel that vLLM prefers to `engine_kernel` on Hopper, by its name in vLLM's flags, or None."""
        return None

    def __repr__(self) -> str:
        return self.name.upper()

    def __reduce__(self) -> str:
        return repr(self)
