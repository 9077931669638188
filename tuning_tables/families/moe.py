"""The families with experts: a whole mixture-of-experts layer, and one grouped GEMM."""

from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ..keys import Dims, WeightKey, dims_of, engine_of
from .base import Family

if TYPE_CHECKING:
    from ..ops import Op, Problem

MAX_EXPERTS = 4096
MAX_TOP_K = 32
SWIZZLED_MULTIPLE = 64
"""The swizzled layout of MXFP4 experts needs N and K to be multiples of this."""
TILED_N_MULTIPLE, TILED_K_MULTIPLE = 128, 256
"""Experts in Marlin's tiles need N and K to be multiples of these. vLLM pads int4 to them, and SGLang MXFP4."""


class Routing(NamedTuple):
    """The dimensions in the key of an op with experts, which say how tokens are spread over them."""

    experts: int
    """How many experts this rank holds."""
    top_k: int
    global_experts: int
    """How many experts the router chooses among. With expert parallelism this is more than `experts`."""

    @classmethod
    def of(cls, dims: Dims) -> "Routing":
        """Read a key's dimensions. A grouped GEMM has only `experts`, and each of its rows goes to one of them."""
        named = dict(dims)
        experts = named.get("experts", 1)
        return cls(experts, named.get("top_k", 1), named.get("global_experts", experts))

    @property
    def dims(self) -> Dims:
        spread = (("global_experts", self.global_experts),) if self.global_experts != self.experts else ()
        return (("experts", self.experts), *spread, ("top_k", self.top_k))

    def dims_with(self, grouping: Dims) -> Dims:
        """Return the dimensions of a layer's key: these, and those that say how int4 weights are grouped."""
        return tuple(sorted((*self.dims, *grouping)))

    @property
    def fault(self) -> str | None:
        """Why these values are out of range, or None."""
        if not 1 <= self.experts <= self.global_experts <= MAX_EXPERTS:
            return f"experts must be 1 to {MAX_EXPERTS}, and no more than global_experts"
        if not 1 <= self.top_k <= min(MAX_TOP_K, self.global_experts):
            return f"top_k must be 1 to {MAX_TOP_K}, and no more than the experts"
        return None

    def rows(self, m: int) -> float:
        """Return how many rows this rank's experts multiply for `m` tokens, if all experts are equally likely."""
        return m * self.top_k * self.experts / self.global_experts

    def used_experts(self, m: int) -> float:
        """Return how many of this rank's experts get at least one of `m` tokens, if all are equally likely."""
        return self.experts * (1 - max(0.0, 1 - self.top_k / self.global_experts) ** m)


class _Experts(Family):
    """The checks and costs that both families share. Costs count only the experts that are likely to get a token."""

    title = "our kernels for experts"
    dimensions: ClassVar[tuple[str, ...]] = Routing._fields

    def dims_fault(self, op: "Op", dims: Dims) -> str | None:
        routing, given = Routing.of(dims), tuple(each for each in dims if each[0] in Routing._fields)
        return super().dims_fault(op, dims) or self._missing_fault(op, given, routing) or routing.fault

    def _missing_fault(self, op: "Op", given: Dims, routing: Routing) -> str | None:
        """Return why `given` are not exactly the routing dimensions that this family's keys have, or None."""
        raise NotImplementedError

    def flops(self, problem: "Problem") -> int:
        return round(2 * problem.routing.rows(problem.m) * problem.weight_elements)

    def weight_traffic(self, problem: "Problem") -> int:
        return round(super().weight_traffic(problem) * problem.routing.used_experts(problem.m))


class Grouped(_Experts):
    """One GEMM whose rows are cut into groups, each with its own weight."""

    name = "grouped"
    example_dims = "experts=8"

    def _missing_fault(self, op: "Op", given: Dims, routing: Routing) -> str | None:
        return None if given == routing.dims[:1] else f"{op} needs experts, and has no top_k or global_experts"

    def layer_key(self, op: "Op", key: WeightKey) -> WeightKey:
        return WeightKey(op, key.n, key.k)


class Moe(_Experts):
    """A whole layer of gated experts. N is an expert's intermediate size, and K is the hidden size.

    Its tokens arrive in the output's type, and are quantised before each of its two GEMMs if it is FP8. In MXFP4 it
    is gpt-oss's layer, with biases and a clamped SwiGLU.
    """

    name = "moe"
    dimensions = (*Routing._fields, "engine")
    example_dims = "experts=8,top_k=2"
    baseline = "the PyTorch fallback"
    engine_kernel = "triton"

    def _missing_fault(self, op: "Op", given: Dims, routing: Routing) -> str | None:
        needs = f"{op} needs experts and top_k, and global_experts only where that is another number"
        return None if given == routing.dims else needs

    def dims_fault(self, op: "Op", dims: Dims) -> str | None:
        if op.is_weight_only and engine_of(dims):
            return f"{op} has no engine, since their kernels for it take no config"
        return super().dims_fault(op, dims)

    def shape_fault(self, op: "Op", n: int, k: int) -> str | None:
        if op.has_swizzled_experts and (n % SWIZZLED_MULTIPLE or k % SWIZZLED_MULTIPLE):
            return f"MXFP4 experts need N and K to be multiples of {SWIZZLED_MULTIPLE}"
        if op.has_tiled_experts and (n % TILED_N_MULTIPLE or k % TILED_K_MULTIPLE):
            kind = "int4" if op.is_int4 else "Marlin's MXFP4"
            return f"{kind} experts need N to be a multiple of {TILED_N_MULTIPLE}, and K of {TILED_K_MULTIPLE}"
        return None

    def output_width(self, n: int, k: int) -> int:
        return k

    def weight_elements(self, n: int, k: int) -> int:
        return 3 * n * k

    def token_traffic(self, problem: "Problem") -> int:
        return 2 * problem.m * problem.k * problem.op.output_bytes

    def layer_key(self, op: "Op", key: WeightKey) -> WeightKey:
        grouping = dims_of(dict(key.dims), op.weight_format.dimensions)
        return WeightKey(op, key.n, key.k, dims=Routing.of(key.dims).dims_with(grouping))

    def vllm_hopper_kernel(self, op: "Op", dims: Dims) -> str:
        if op.is_mx:
            return "triton" if op.has_swizzled_experts else "marlin"
        if op.is_int4:
            return "humming"
        if not op.is_fp8:
            return "flashinfer_cutedsl"
        if op.is_rowwise:
            return "cutlass"
        # Per-tensor FP8 is taken to have fixed input scales, as in the tuner's races. Without them vLLM runs Triton.
        routing = Routing.of(dims)
        return "triton" if op.is_blockwise and routing.experts == routing.global_experts else "flashinfer_cutlass"


GROUPED, MOE = Grouped(), Moe()
