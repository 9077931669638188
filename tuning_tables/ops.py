"""Ops, which fix the numerics of a product, and the problems that are posed in them."""

from enum import StrEnum
from typing import NamedTuple

from .errors import InputError

MAX_DIMENSION = 2**31 - 1
SCALE_BLOCK = 128
"""`fp8_block` has a scale for each 1 x 128 activations and each 128 x 128 weights."""
SCALE_PADDING = 4
"""Each run of block scales is padded to a multiple of this many, as cuBLASLt and bulk copies want."""
MX_BLOCK = 32
"""The MX ops have a scale for each 32 weights of a row."""


class Op(StrEnum):
    """The number format, the scaling and the accumulation of a product."""

    BF16 = "bf16"
    FP16 = "fp16"
    FP8_TENSOR = "fp8_tensor"
    FP8_ROW = "fp8_row"
    FP8_TENSOR_FAST = "fp8_tensor_fast"
    FP8_ROW_FAST = "fp8_row_fast"
    FP8_BLOCK = "fp8_block"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"

    @property
    def is_fp8(self) -> bool:
        """Whether both operands are e4m3."""
        return self.startswith("fp8_")

    @property
    def is_fast(self) -> bool:
        """Whether sums stay in the tensor cores' short accumulator."""
        return self.endswith("_fast")

    @property
    def promotes(self) -> bool:
        """Whether partial sums move to fp32 every 128 K elements."""
        return self.is_fp8 and not self.is_fast

    @property
    def is_rowwise(self) -> bool:
        """Whether there is a scale for each token and each output channel."""
        return self.startswith("fp8_row")

    @property
    def element_bytes(self) -> int:
        """Size of one activation element."""
        return 1 if self.is_fp8 else 2

    @property
    def widening(self) -> int:
        """How many times wider a weight element is when multiplied than when stored. Only MX weights are packed."""
        return 2 if self is Op.MXFP8 else 4 if self is Op.MXFP4 else 1

    @property
    def is_mx(self) -> bool:
        return self.widening > 1

    def weight_bytes(self, elements: int) -> int:
        """Without the scales."""
        return elements * self.element_bytes // self.widening


FP8_OPS = (Op.FP8_TENSOR, Op.FP8_ROW, Op.FP8_TENSOR_FAST, Op.FP8_ROW_FAST)
HALF_OPS = (Op.BF16, Op.FP16)
MX_OPS = (Op.MXFP8, Op.MXFP4)
TUNABLE_OPS = frozenset(Op)
"""Unlike the enumeration, this can be asked whether it holds any text."""


def parse_op(text: str) -> Op:
    """The op that a user named, in any letter case."""
    try:
        return Op(str(text).strip().lower().replace("-", "_"))
    except ValueError:
        raise InputError(f"unknown op {text!r}; choose from {', '.join(Op)}") from None


class Problem(NamedTuple):
    """D[m, n] = A[m, k] . W[n, k]^T in one op."""

    op: Op
    m: int
    n: int
    k: int

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def traffic_bytes(self) -> int:
        """Each operand read once and a 16-bit output written once."""
        weights = self.op.weight_bytes(self.n * self.k) + self.op.is_mx * self.n * self.k // MX_BLOCK
        return self.m * self.k * self.op.element_bytes + weights + 2 * self.m * self.n

    def __str__(self) -> str:
        return f"{self.op} M={self.m} N={self.n} K={self.k}"
