"""Ops, each of which is a family and a weight format, and the problems that are posed in them."""

from collections.abc import Callable, Iterator, Set
from enum import EnumType, StrEnum
from typing import Any, NamedTuple, Self

from . import weight_formats as formats
from .errors import InputError
from .families import DENSE, GATED, GROUPED, LORA, MOE, Adapters, Family, Routing
from .keys import ENGINES, Dims, WeightKey, engine_of, is_chained, with_dim
from .weight_formats import Accumulation, DType, Scaling, WeightFormat

MAX_DIMENSION = 2**31 - 1

_OPS: dict[Any, "Op"] = {}
"""Every op by its name: the members of `Op`, and then those from `register_format`."""


class _OpenEnumType(EnumType):
    """Makes iteration over `Op` include the ops that were registered after the class was made."""

    def __iter__(cls) -> Iterator["Op"]:  # type: ignore[override]
        return iter(_OPS.values())

    def __len__(cls) -> int:
        return len(_OPS)


def _new_op(cls: Any, family: Family, weight_format: WeightFormat) -> "Op":
    """Make an op and add it to the registry."""
    name = family.op_name(weight_format.name)
    op: Op = str.__new__(cls, name)
    op._name_, op._value_, op.family, op.weight_format = name.upper(), name, family, weight_format
    _OPS[op] = op
    return op


class Op(StrEnum, metaclass=_OpenEnumType):
    """A family of calls in one weight format. Its value is the name that tables store, which is never parsed.

    `register_format` adds ops to those named here. They work as members do, and `Op(name)` finds them.
    """

    family: Family
    weight_format: WeightFormat

    def __new__(cls, *family_and_format: Any) -> "Op":
        return _new_op(cls, *family_and_format)

    BF16 = DENSE, formats.BF16
    FP16 = DENSE, formats.FP16
    FP8_TENSOR = DENSE, formats.FP8_TENSOR
    FP8_ROW = DENSE, formats.FP8_ROW
    FP8_TENSOR_FAST = DENSE, formats.FP8_TENSOR_FAST
    FP8_ROW_FAST = DENSE, formats.FP8_ROW_FAST
    FP8_BLOCK = DENSE, formats.FP8_BLOCK
    MXFP8 = DENSE, formats.MXFP8
    MXFP4 = DENSE, formats.MXFP4
    INT4_BF16 = DENSE, formats.INT4_BF16
    INT4_FP16 = DENSE, formats.INT4_FP16
    INT4_MARLIN_BF16 = DENSE, formats.INT4_MARLIN_BF16
    INT4_MARLIN_FP16 = DENSE, formats.INT4_MARLIN_FP16
    MOE_BF16 = MOE, formats.BF16
    MOE_FP16 = MOE, formats.FP16
    MOE_FP8_TENSOR_FAST = MOE, formats.FP8_TENSOR_FAST
    MOE_FP8_ROW_FAST = MOE, formats.FP8_ROW_FAST
    MOE_FP8_BLOCK = MOE, formats.FP8_BLOCK
    MOE_MXFP4 = MOE, formats.MXFP4
    MOE_MXFP4_MARLIN = MOE, formats.MXFP4_MARLIN
    MOE_INT4_BF16 = MOE, formats.INT4_BF16
    MOE_INT4_FP16 = MOE, formats.INT4_FP16
    GROUPED_BF16 = GROUPED, formats.BF16
    GATED_BF16 = GATED, formats.BF16
    GATED_FP16 = GATED, formats.FP16
    GATED_FP8_ROW = GATED, formats.FP8_ROW
    GATED_FP8_ROW_FAST = GATED, formats.FP8_ROW_FAST
    GATED_FP8_BLOCK = GATED, formats.FP8_BLOCK
    GATED_INT4_BF16 = GATED, formats.INT4_BF16
    GATED_INT4_FP16 = GATED, formats.INT4_FP16
    GATED_INT4_MARLIN_BF16 = GATED, formats.INT4_MARLIN_BF16
    GATED_INT4_MARLIN_FP16 = GATED, formats.INT4_MARLIN_FP16
    LORA_BF16 = LORA, formats.BF16
    LORA_FP16 = LORA, formats.FP16
    LORA_FP8_ROW = LORA, formats.FP8_ROW
    LORA_FP8_ROW_FAST = LORA, formats.FP8_ROW_FAST
    LORA_FP8_BLOCK = LORA, formats.FP8_BLOCK

    @classmethod
    def _missing_(cls, value: object) -> "Op | None":
        return _OPS.get(value) if isinstance(value, str) else None

    def __reduce_ex__(self, protocol: object) -> tuple[type["Op"], tuple[str]]:
        return Op, (self.value,)

    def in_family(self, family: Family) -> "Op | None":
        """Return another family's op in this op's weight format, or None if that family lacks the format."""
        return _OPS.get(family.op_name(self.weight_format.name))

    @property
    def dense(self) -> "Op":
        """The op of one plain GEMM in this op's weight format, such as each GEMM inside a gated, LoRA or MoE op."""
        return _OPS[(self.weight_format.in_rows or self.weight_format).name]

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the dimensions that its keys may have: those of its family, and those of its format."""
        return (*self.family.dimensions, *self.weight_format.dimensions)

    # Only a family's own code, such as its kernels, should need the next four. Generic code asks `family`.

    @property
    def is_lora(self) -> bool:
        return self.family is LORA

    @property
    def is_gated(self) -> bool:
        return self.family is GATED

    @property
    def is_moe(self) -> bool:
        return self.family is MOE

    @property
    def has_experts(self) -> bool:
        """Whether the op's keys have a `Routing`."""
        return self.family is MOE or self.family is GROUPED

    @property
    def is_fp8(self) -> bool:
        """Whether both operands are e4m3."""
        return self.weight_format.input is self.weight_format.weight is DType.E4M3

    @property
    def is_fast(self) -> bool:
        return self.weight_format.accumulation is Accumulation.FAST

    @property
    def promotes(self) -> bool:
        return self.weight_format.accumulation is Accumulation.PROMOTED

    @property
    def is_rowwise(self) -> bool:
        return self.weight_format.scaling is Scaling.ROW

    @property
    def is_blockwise(self) -> bool:
        return self.weight_format.scaling is Scaling.BLOCK

    @property
    def is_weight_only(self) -> bool:
        """Whether only the weights are quantised, so that a kernel decodes them to the activations' type."""
        return self.weight_format.scaling is Scaling.GROUP

    @property
    def is_mx(self) -> bool:
        return (groups := self.weight_format.groups) is not None and groups.scale is DType.E8M0

    @property
    def is_int4(self) -> bool:
        return self.weight_format.weight is DType.INT4

    @property
    def has_swizzled_experts(self) -> bool:
        """Whether its weights are MXFP4 experts in the layout of OpenAI's Triton kernels."""
        return self is Op.MOE_MXFP4

    @property
    def has_tiled_experts(self) -> bool:
        """Whether its weights are 4-bit experts in Marlin's tiles, which Humming has too."""
        return self.has_experts and self.is_weight_only and not self.has_swizzled_experts

    @property
    def element_bytes(self) -> int:
        """The size of one activation as the GEMM reads it."""
        return self.weight_format.input.bits // 8

    @property
    def output_bytes(self) -> int:
        """The size of one output value."""
        return self.weight_format.outputs[0].bits // 8

    @property
    def widening(self) -> int:
        """How many times wider a weight is when it is multiplied than when it is stored."""
        return self.weight_format.input.bits // self.weight_format.weight.bits

    def weight_bytes(self, elements: int) -> int:
        """Return the size of this many weights, without their scales."""
        return elements * self.weight_format.weight.bits // 8


def register_format(weight_format: WeightFormat, *families: Family) -> tuple[Op, ...]:
    """Make a weight format's dense op and its op in each of `families`, and return them in that order.

    Call this before any table with these ops is read. A process that has not called it skips their rows.
    """
    wanted = dict.fromkeys((DENSE, *families))
    if taken := next((name for each in wanted if (name := each.op_name(weight_format.name)) in _OPS), None):
        raise InputError(f"there is already an op named {taken}")
    return tuple(_new_op(Op, family, weight_format) for family in wanted)


class OpSet(Set[Op]):
    """The ops that pass a test, including any that are registered later. `in` also takes any text."""

    def __init__(self, test: Callable[[Op], bool]) -> None:
        self._test = test

    def __contains__(self, name: object) -> bool:
        return (op := _OPS.get(name)) is not None and self._test(op)

    def __iter__(self) -> Iterator[Op]:
        return filter(self._test, _OPS.values())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    _from_iterable = frozenset


def ops_of(*families: Family) -> OpSet:
    """Return the ops of these families."""
    return OpSet(lambda op: op.family in families)


TUNABLE_OPS: Set[Op] = _OPS.keys()
"""Every op. Unlike `Op`, this can be asked whether it holds any text, such as the dtype that names a miss."""
FP8_OPS = (Op.FP8_TENSOR, Op.FP8_ROW, Op.FP8_TENSOR_FAST, Op.FP8_ROW_FAST)
HALF_OPS = (Op.BF16, Op.FP16)
MX_OPS = (Op.MXFP8, Op.MXFP4)

_SCALED_OPS = {(op.weight_format.scaling, op.is_fast): op for op in (*FP8_OPS, Op.FP8_BLOCK)}


def scaled_op(scaling: Scaling, fast: bool) -> Op:
    """Return the dense FP8 op with these scales. Block scales always promote, so they have no fast form."""
    return _SCALED_OPS[scaling, fast and scaling is not Scaling.BLOCK]


def _in_format(op: Op, weight_format: WeightFormat | None) -> Op:
    return _OPS[op.family.op_name(weight_format.name)] if weight_format else op


def precise_op(op: Op) -> Op:
    """Return the form of a fast op that promotes to fp32. Any other op is returned as it is. Not for experts."""
    return _in_format(op, op.weight_format.precise)


def rowwise_op(op: Op) -> Op:
    """Return the row-wise op whose kernels also run an op with per-tensor scales, or any other op as it is."""
    return _in_format(op, op.weight_format.rowwise)


def marlin_op(op: Op) -> Op:
    """Return the op for the same weights as a dense or gated int4 op, in Marlin's layout."""
    return _in_format(op, next(each for each in formats.MARLIN_FORMATS if each.input is op.weight_format.input))


def gated_op(op: Op) -> Op | None:
    """Return the op that adds a gate to a dense op, if there is one. Row-wise kernels also run per-tensor scales."""
    return rowwise_op(op).in_family(GATED) if op is op.dense else None


def lora_op(op: Op) -> Op | None:
    """Return the op that adds adapters to a dense op, if there is one. Row-wise kernels also run per-tensor scales."""
    return rowwise_op(op).in_family(LORA) if op is op.dense else None


def parse_op(text: str) -> Op:
    """Return the op that a user named, in any letter case."""
    try:
        return Op(str(text).strip().lower().replace("-", "_"))
    except ValueError:
        raise InputError(f"unknown op {text!r}; choose from {', '.join(Op)}") from None


def dims_fault(op: Op, dims: Dims) -> str | None:
    """Return why a weight of this op cannot have these dimensions, or None."""
    if not dims and not op.family.example_dims:
        return None
    if (engine := engine_of(dims)) and not op.family.takes("engine"):
        return f"{op} has no engine"
    if engine not in (None, *ENGINES):
        return f"this release does not know the engine {engine!r:.40}"
    if "chained" in dict(dims) and not is_chained(dims):
        return "chained must be 1"
    if "fallback" in dict(dims):
        return "fallback is not a dimension of a weight: fallback=1 marks a row that stands in for a cuBLASLt row"
    return op.family.dims_fault(op, dims) or op.weight_format.dims_fault(dims)


def shape_fault(op: Op, n: int, k: int) -> str | None:
    """Return why neither torch nor a kernel of ours can run a weight of this shape, or None."""
    return op.weight_format.shape_fault(n, k) or op.family.shape_fault(op, n, k)


class _Sizes(NamedTuple):
    op: Op
    m: int
    n: int
    k: int


class Problem(_Sizes):
    """D[m, n] = A[m, k] . W[n, k]^T in one op. It unpacks as (op, m, n, k); the weight's `dims` are an attribute."""

    dims: Dims = ()

    def __new__(cls, op: Op, m: int, n: int, k: int, dims: Dims = ()) -> Self:
        problem = super().__new__(cls, op, m, n, k)
        problem.dims = dims
        return problem

    @classmethod
    def of(cls, weight: WeightKey, m: int) -> Self:
        return cls(Op(weight.op), m, weight.n, weight.k, weight.dims)

    def with_dim(self, name: str, value: int | str | None) -> Self:
        """Return this problem with one dimension set, or removed if `value` is None. The others are kept."""
        return self._replace(dims=with_dim(self.dims, name, value))

    @property
    def weight(self) -> WeightKey:
        return WeightKey(self.op, self.n, self.k, dims=self.dims)

    @property
    def weight_format(self) -> WeightFormat:
        """The op's weight format, with this weight's group size and zero points."""
        return self.op.weight_format.with_dims(self.dims)

    @property
    def routing(self) -> Routing:
        return Routing.of(self.dims)

    @property
    def adapters(self) -> Adapters:
        return Adapters.of(self.dims)

    @property
    def output_width(self) -> int:
        """How many output columns each token has."""
        return self.op.family.output_width(self.n, self.k)

    @property
    def weight_elements(self) -> int:
        """The number of values in the weight, or in one expert's weights."""
        return self.op.family.weight_elements(self.n, self.k)

    @property
    def flops(self) -> int:
        return self.op.family.flops(self)

    @property
    def traffic_bytes(self) -> int:
        """The memory traffic of one call that reads each operand once and writes the output once."""
        return self.op.family.weight_traffic(self) + self.op.family.token_traffic(self)

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | dict(self.dims)

    def _replace(self, **changes: Any) -> Self:
        fields: dict[str, Any] = {**self._asdict(), "dims": self.dims, **changes}
        return type(self)(**fields)

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, other) is True and self.dims == getattr(other, "dims", ())

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __str__(self) -> str:
        return f"{self.op} M={self.m} {self.weight.sizes_text}"
