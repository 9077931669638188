"""`Call`: everything that a backend needs to prepare a launch, except the operands' addresses."""

from typing import Any, NamedTuple

from tuning_tables import Op, Problem
from tuning_tables.keys import Dims, is_chained
from tuning_tables.weight_formats import SCALE_BLOCK, SCALE_PADDING, DType

from ..formats.int4.orders import USUAL_ORDERS, Int4Orders
from .families import calls_of


class ScaleStrides(NamedTuple):
    """The strides of the activations' and the weight's scales. A stride of 0 means one scale for the whole tensor."""

    a: int = 0
    """From one token's scale to the next, in fp32 elements."""
    w: int = 0
    """From one weight row's or block's scale to the next. For a weight-only format it counts bytes."""
    a_k: int = 0
    w_k: int = 0
    """With block scales, these two are the strides along K."""

    @classmethod
    def contiguous(cls, op: Op, m: int, k: int) -> "ScaleStrides":
        """Return the strides that the tuner measures with. Block scales lie as torch's GEMM requires."""
        if op.is_blockwise:
            return cls(a=1, w=-(-k // SCALE_BLOCK), a_k=m + -m % SCALE_PADDING, w_k=1)
        if (groups := op.weight_format.groups) and not op.weight_format.repacked:
            return cls(w=k // groups.size * groups.bits // 8)
        return cls(1, 1) if op.is_rowwise else cls()


class Call(NamedTuple):
    """The sizes, strides and options of one GEMM call. Each row of A, W and D is contiguous; strides count elements.

    A repacked weight's tensors are contiguous, so `stride_w` and `scale_strides` do not apply to it.
    """

    op: Op
    m: int
    n: int
    k: int
    stride_a: int
    stride_w: int
    stride_d: int
    half_out: bool = False
    """Whether D and the bias are fp16 rather than bf16."""
    bias: bool = False
    """Whether a contiguous bias of D's type is added."""
    dims: Dims = ()
    scale_strides: ScaleStrides = ScaleStrides()
    dependent: bool = False
    """Whether to use programmatic dependent launch (PDL), which a backend may ignore."""
    constant_weights: bool = False
    """Whether no kernel that may still be running writes W, so that a dependent launch may load W before its wait."""
    family_args: Any = None
    """The fields that only the op's family has: a NamedTuple from its module in `families/`."""
    group_size: int = 0
    """How many elements of K share a scale in a repacked weight. It can exceed the size that `dims` gives."""
    orders: Int4Orders = USUAL_ORDERS
    """The orders of the bias and the zero points. Only a weight in Marlin's layout may have unusual ones."""

    @classmethod
    def contiguous(cls, problem: Problem, *, half_out: bool = False, bias: bool = False) -> "Call":
        """Return the call that the tuner measures for a problem: contiguous operands, and the family's defaults."""
        (op, m, n, k), dims = problem, problem.dims
        outputs, family, chained = op.weight_format.outputs, calls_of(op.family), is_chained(dims)
        half_out = outputs[0] is DType.FP16 or (half_out and DType.FP16 in outputs)
        packed = cls(op, m, n, k, k, k, problem.output_width, half_out, bias, dims, ScaleStrides.contiguous(op, m, k))
        if op.weight_format.repacked:
            packed = packed._replace(group_size=problem.weight_format.group_size_for(k))
        dependent = chained or family.dependent
        return packed._replace(dependent=dependent, constant_weights=chained, family_args=family.default_args(problem))

    @property
    def problem(self) -> Problem:
        return Problem(self.op, self.m, self.n, self.k, self.dims)

    def with_args(self, **changes: Any) -> "Call":
        """Return this call with some of its `family_args` changed."""
        return self._replace(family_args=self.family_args._replace(**changes))
