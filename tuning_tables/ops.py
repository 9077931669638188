"""Ops, which fix the numerics of a product, and the problems that are posed in them."""

from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple, Self

from .adapters import Adapters
from .errors import InputError
from .keys import Dims, WeightKey, dims_text, is_chained
from .routing import Routing

MAX_DIMENSION = 2**31 - 1
SCALE_BLOCK = 128
"""`fp8_block` has a scale for each 1 x 128 activations and each 128 x 128 weights."""
SCALE_PADDING = 4
"""Each run of block scales is padded to a multiple of this many, as cuBLASLt and bulk copies want."""
MX_BLOCK = 32
"""The MX ops have a scale for each 32 weights of a row."""


class Family(Enum):
    """The ops of one family share a public call, and a file in `dispatch/ops/`."""

    DENSE = auto()
    SCALED = auto()
    MX = auto()
    MOE = auto()
    """A whole layer of gated experts. N is an expert's intermediate size, and K the hidden size."""
    GROUPED = auto()
    """One product, whose rows are cut into groups that each have a weight."""
    GATED = auto()
    """A product by a gate's rows and then up's, N in all, that gives the gate's activation times up."""
    LORA = auto()
    """A product plus each token's own low-rank adapter, which reads the tokens in the output's type."""


class DType(Enum):
    """A number format, by its name in PTX and its bits."""

    BF16 = "bf16", 16
    FP16 = "f16", 16
    E4M3 = "e4m3", 8
    E2M1 = "e2m1", 4

    def __init__(self, ptx: str, bits: int) -> None:
        self.ptx, self.bits = ptx, bits


class Scaling(Enum):
    """What shares a scale."""

    NONE = auto()
    TENSOR = auto()
    ROW = auto()
    """A token, and an output channel."""
    BLOCK = auto()
    MX = auto()


class Accumulation(Enum):
    FP32 = auto()
    """The tensor cores add 16-bit products in fp32."""
    PROMOTED = auto()
    """Partial sums move to fp32 every 128 K elements."""
    FAST = auto()
    """Sums stay in the tensor cores' short accumulator."""


@dataclass(frozen=True)
class Numerics:
    """All that an op fixes."""

    family: Family
    input: DType
    weight: DType
    outputs: tuple[DType, ...]
    """The usual one first."""
    scaling: Scaling
    accumulation: Accumulation


def _dense(dtype: DType) -> Numerics:
    return Numerics(Family.DENSE, dtype, dtype, (dtype,), Scaling.NONE, Accumulation.FP32)


def _scaled(scaling: Scaling, accumulation: Accumulation) -> Numerics:
    return Numerics(Family.SCALED, DType.E4M3, DType.E4M3, (DType.BF16, DType.FP16), scaling, accumulation)


def _mx(weight: DType) -> Numerics:
    return Numerics(Family.MX, DType.BF16, weight, (DType.BF16,), Scaling.MX, Accumulation.FP32)


def _moe(products: Numerics) -> Numerics:
    """Its tokens come in the output's type, and are quantised before each of its two products."""
    return replace(products, family=Family.MOE)


def _gated(product: Numerics) -> Numerics:
    return replace(product, family=Family.GATED)


def _lora(product: Numerics) -> Numerics:
    return replace(product, family=Family.LORA)


class Op(StrEnum):
    """The stored name of some `Numerics`. Nothing is ever read out of the name itself."""

    numerics: Numerics

    def __new__(cls, name: str, *numerics: Numerics) -> Self:
        op = str.__new__(cls, name)
        op._value_, (op.numerics,) = name, numerics
        return op

    BF16 = "bf16", _dense(DType.BF16)
    FP16 = "fp16", _dense(DType.FP16)
    FP8_TENSOR = "fp8_tensor", _scaled(Scaling.TENSOR, Accumulation.PROMOTED)
    FP8_ROW = "fp8_row", _scaled(Scaling.ROW, Accumulation.PROMOTED)
    FP8_TENSOR_FAST = "fp8_tensor_fast", _scaled(Scaling.TENSOR, Accumulation.FAST)
    FP8_ROW_FAST = "fp8_row_fast", _scaled(Scaling.ROW, Accumulation.FAST)
    FP8_BLOCK = "fp8_block", _scaled(Scaling.BLOCK, Accumulation.PROMOTED)
    MXFP8 = "mxfp8", _mx(DType.E4M3)
    MXFP4 = "mxfp4", _mx(DType.E2M1)
    MOE_BF16 = "moe_bf16", _moe(_dense(DType.BF16))
    MOE_FP16 = "moe_fp16", _moe(_dense(DType.FP16))
    MOE_FP8_TENSOR_FAST = "moe_fp8_tensor_fast", _moe(_scaled(Scaling.TENSOR, Accumulation.FAST))
    MOE_FP8_ROW_FAST = "moe_fp8_row_fast", _moe(_scaled(Scaling.ROW, Accumulation.FAST))
    MOE_FP8_BLOCK = "moe_fp8_block", _moe(_scaled(Scaling.BLOCK, Accumulation.PROMOTED))
    GROUPED_BF16 = "grouped_bf16", replace(_dense(DType.BF16), family=Family.GROUPED)
    GATED_BF16 = "gated_bf16", _gated(_dense(DType.BF16))
    GATED_FP16 = "gated_fp16", _gated(_dense(DType.FP16))
    GATED_FP8_ROW = "gated_fp8_row", _gated(_scaled(Scaling.ROW, Accumulation.PROMOTED))
    GATED_FP8_ROW_FAST = "gated_fp8_row_fast", _gated(_scaled(Scaling.ROW, Accumulation.FAST))
    GATED_FP8_BLOCK = "gated_fp8_block", _gated(_scaled(Scaling.BLOCK, Accumulation.PROMOTED))
    LORA_BF16 = "lora_bf16", _lora(_dense(DType.BF16))
    LORA_FP16 = "lora_fp16", _lora(_dense(DType.FP16))
    LORA_FP8_ROW = "lora_fp8_row", _lora(_scaled(Scaling.ROW, Accumulation.PROMOTED))
    LORA_FP8_ROW_FAST = "lora_fp8_row_fast", _lora(_scaled(Scaling.ROW, Accumulation.FAST))
    LORA_FP8_BLOCK = "lora_fp8_block", _lora(_scaled(Scaling.BLOCK, Accumulation.PROMOTED))

    @property
    def is_lora(self) -> bool:
        return self.numerics.family is Family.LORA

    @property
    def is_gated(self) -> bool:
        return self.numerics.family is Family.GATED

    @property
    def is_moe(self) -> bool:
        return self.numerics.family is Family.MOE

    @property
    def has_experts(self) -> bool:
        """Whether its key has a `Routing`."""
        return self.numerics.family in (Family.MOE, Family.GROUPED)

    @property
    def is_fp8(self) -> bool:
        """Whether both operands are e4m3."""
        return self.numerics.input is self.numerics.weight is DType.E4M3

    @property
    def is_fast(self) -> bool:
        return self.numerics.accumulation is Accumulation.FAST

    @property
    def promotes(self) -> bool:
        return self.numerics.accumulation is Accumulation.PROMOTED

    @property
    def is_rowwise(self) -> bool:
        return self.numerics.scaling is Scaling.ROW

    @property
    def is_blockwise(self) -> bool:
        return self.numerics.scaling is Scaling.BLOCK

    @property
    def is_mx(self) -> bool:
        return self.numerics.scaling is Scaling.MX

    @property
    def element_bytes(self) -> int:
        """Size of one activation element."""
        return self.numerics.input.bits // 8

    @property
    def widening(self) -> int:
        """How many times wider a weight element is when multiplied than when stored."""
        return self.numerics.input.bits // self.numerics.weight.bits

    def weight_bytes(self, elements: int) -> int:
        """Without the scales."""
        return elements * self.numerics.weight.bits // 8


FP8_OPS = (Op.FP8_TENSOR, Op.FP8_ROW, Op.FP8_TENSOR_FAST, Op.FP8_ROW_FAST)
HALF_OPS = (Op.BF16, Op.FP16)
MX_OPS = (Op.MXFP8, Op.MXFP4)
MOE_OPS = tuple(op for op in Op if op.is_moe)
EXPERT_OPS = tuple(op for op in Op if op.has_experts)
GATED_OPS = tuple(op for op in Op if op.is_gated)
LORA_OPS = tuple(op for op in Op if op.is_lora)
SINGLE_WEIGHT_OPS = tuple(op for op in Op if not (op.has_experts or op.is_gated or op.is_lora))
TUNABLE_OPS = frozenset(Op)
"""Unlike the enumeration, this can be asked whether it holds any text."""

_BY_NUMERICS = {op.numerics: op for op in Op}


def scaled_op(scaling: Scaling, fast: bool) -> Op:
    """The FP8 op with these scales. Block scales always promote, so they have no fast form."""
    accumulation = Accumulation.FAST if fast and scaling is not Scaling.BLOCK else Accumulation.PROMOTED
    return _BY_NUMERICS[_scaled(scaling, accumulation)]


def precise_op(op: Op) -> Op:
    """Return the form of a fast op that promotes to fp32. Any other op is returned as it is. Not for experts."""
    return _BY_NUMERICS[replace(op.numerics, accumulation=Accumulation.PROMOTED)] if op.is_fast else op


def rowwise_twin(op: Op) -> Op:
    """One scale for a tensor runs the kernels of row-wise scales. Any other op is its own twin."""
    return _BY_NUMERICS[replace(op.numerics, scaling=Scaling.ROW)] if op.numerics.scaling is Scaling.TENSOR else op


def product_op(op: Op) -> Op:
    """The op in which each of an expert's products is made, or that of a gated or LoRA op."""
    return _BY_NUMERICS[replace(op.numerics, family=Family.SCALED if op.is_fp8 else Family.DENSE)]


def gated_op(op: Op) -> Op | None:
    """The op that adds a gate to this product, if there is one. Row-wise rows also serve one scale for a tensor."""
    return _BY_NUMERICS.get(_gated(rowwise_twin(op).numerics)) if op in SINGLE_WEIGHT_OPS else None


def lora_op(op: Op) -> Op | None:
    """Likewise, the op that adds adapters to it."""
    return _BY_NUMERICS.get(_lora(rowwise_twin(op).numerics)) if op in SINGLE_WEIGHT_OPS else None


def parse_op(text: str) -> Op:
    """The op that a user named, in any letter case."""
    try:
        return Op(str(text).strip().lower().replace("-", "_"))
    except ValueError:
        raise InputError(f"unknown op {text!r}; choose from {', '.join(Op)}") from None


def dimensions_of(op: Op) -> tuple[str, ...]:
    """The names of those that the op's keys may have."""
    if op.has_experts:
        return (*Routing._fields, "engine") if op.is_moe else Routing._fields
    return Adapters._fields if op.is_lora else ("chained",)


def routing_fault(op: Op, dims: Dims) -> str | None:
    """Why these are not the dimensions that the op's keys have, or None."""
    if "chained" in dict(dims) and (op.has_experts or not is_chained(dims)):
        return "chained must be 1, and does not go with experts"
    if "fallback" in dict(dims):
        return "fallback is not a dimension of a weight: fallback=1 marks a row that stands in for a cuBLASLt row"
    if op.is_lora:
        adapters = Adapters.of(dims)
        needs = f"{op} needs loras and lora_rank, lora_slices only above 1, and no other dimension"
        return adapters.fault if dims == adapters.dims else needs
    if stray := next((name for name, _ in dims if name in Adapters._fields), None):
        return f"{op} has no {stray}"
    given = tuple(each for each in dims if each[0] in Routing._fields)
    if not op.has_experts:
        return f"{op} has no {given[0][0]}" if given else None
    routing = Routing.of(dims)
    if op.is_moe and given != routing.dims:
        return f"{op} needs experts and top_k, and global_experts only where that is another number"
    if not op.is_moe and given != routing.dims[:1]:
        return f"{op} needs experts, and has no top_k or global_experts"
    return routing.fault


def shape_fault(op: Op, n: int, k: int) -> str | None:
    """Why neither torch nor a kernel of ours can run this weight, or None."""
    if op.is_mx and k % MX_BLOCK:
        return f"MX needs K to be a multiple of {MX_BLOCK}"
    if op.is_fp8 and (n % 16 or k % 16):
        return "FP8 needs N and K to be multiples of 16"
    if op.is_lora and (n % 8 or k % 8):
        return "LoRA needs N and K to be multiples of 8"
    if op.is_gated and n % (multiple := 2 * SCALE_BLOCK if op.is_blockwise else 16):
        return f"{op} needs N to be a multiple of {multiple}"
    return None


class _Sizes(NamedTuple):
    op: Op
    m: int
    n: int
    k: int


class Problem(_Sizes):
    """D[m, n] = A[m, k] . W[n, k]^T in one op. It unpacks as those four; the weight's `dims` go by name only."""

    dims: Dims = ()

    def __new__(cls, op: Op, m: int, n: int, k: int, dims: Dims = ()) -> Self:
        problem = super().__new__(cls, op, m, n, k)
        problem.dims = dims
        return problem

    @classmethod
    def of(cls, weight: WeightKey, m: int) -> Self:
        return cls(Op(weight.op), m, weight.n, weight.k, weight.dims)

    @property
    def weight(self) -> WeightKey:
        return WeightKey(self.op, self.n, self.k, dims=self.dims)

    @property
    def routing(self) -> Routing:
        return Routing.of(self.dims)

    @property
    def adapters(self) -> Adapters:
        return Adapters.of(self.dims)

    @property
    def expert_elements(self) -> int:
        """Of one expert's weights, or of the one weight."""
        return self.n * self.k * (3 if self.op.is_moe else 1)

    @property
    def flops(self) -> int:
        adapter = self.adapters.elements(self.n, self.k) if self.op.is_lora else 0
        return round(2 * self.routing.rows(self.m) * (self.expert_elements + adapter))

    @property
    def traffic_bytes(self) -> int:
        """Each operand read once and the output written once. Of experts, only those that are likely to be used."""
        op, m, n, k = self
        weights = op.weight_bytes(self.expert_elements) + op.is_mx * n * k // MX_BLOCK
        weights = round(weights * self.routing.used_experts(m)) if op.has_experts else weights
        if op.is_moe:
            return weights + 2 * m * k * op.numerics.outputs[0].bits // 8
        if op.is_lora:  # in FP8 the adapters read a 16-bit input of their own
            weights += 2 * min(m, self.adapters.loras) * self.adapters.elements(n, k) + 2 * m * k * op.is_fp8
        return m * k * op.element_bytes + weights + m * (n >> op.is_gated) * op.numerics.outputs[0].bits // 8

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
        return f"{self.op} M={self.m} N={self.n} K={self.k}{dims_text(self.dims)}"
