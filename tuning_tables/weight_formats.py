"""Weight formats: the number types, scales and accumulation of a GEMM, whichever family of ops it is part of."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from .keys import DEFAULT_GROUP_SIZE, Dims

SCALE_BLOCK = 128
"""`fp8_block` has one scale for each 1 x 128 activations and for each 128 x 128 weights."""
SCALE_PADDING = 4
"""Each run of block scales is padded to a multiple of this many, as cuBLASLt and bulk copies require."""
MX_BLOCK = 32
"""The MX formats have one scale for each 32 weights of a row."""
GROUP_SIZES = (32, 64, DEFAULT_GROUP_SIZE)
"""The sizes of an int4 weight's groups."""
GROUP_DIMENSIONS = ("group_size", "zero_points")
ATOM_ROWS, ATOM_K = 16, 64
"""A repacked weight's codes are stored in atoms of this shape. Each is one run of bytes."""
MARLIN_ROWS, MARLIN_K = 64, 16
"""The shape of an atom in Marlin's layout, which Marlin calls a tile."""


class DType(Enum):
    """A number type, with its name in PTX and its width in bits."""

    BF16 = "bf16", 16
    FP16 = "f16", 16
    E4M3 = "e4m3", 8
    E2M1 = "e2m1", 4
    E8M0 = "ue8m0", 8
    INT8 = "s8", 8
    INT4 = "s4", 4

    def __init__(self, ptx: str, bits: int) -> None:
        self.ptx, self.bits = ptx, bits


class Scaling(Enum):
    """Which values share one scale."""

    NONE = auto()
    TENSOR = auto()
    """One scale for all activations, and one for all weights."""
    ROW = auto()
    """One scale for each token, and one for each output channel."""
    BLOCK = auto()
    """One scale for each block of `SCALE_BLOCK` along K, on both sides."""
    GROUP = auto()
    """Only the weights are quantised, with one scale for each group along K."""


class Accumulation(Enum):
    """The precision in which a GEMM accumulates."""

    FP32 = auto()
    """The tensor cores accumulate 16-bit inputs in fp32."""
    PROMOTED = auto()
    """The tensor cores' partial sums are added to an fp32 accumulator every 128 K elements."""
    FAST = auto()
    """The whole sum stays in the tensor cores' reduced-precision accumulator."""


@dataclass(frozen=True)
class Groups:
    """What a weight with `Scaling.GROUP` stores for each group of consecutive values in a row."""

    size: int
    scale: DType
    zero_point: DType | None = None

    @property
    def bits(self) -> int:
        """The bits of one group's scale and zero point."""
        return self.scale.bits + (self.zero_point.bits if self.zero_point else 0)


@dataclass(frozen=True)
class WeightFormat:
    """Everything about a GEMM's numerics. It is also the one source of a weight's size and shape rules."""

    name: str
    """The name of its dense op, and the end of the name of every other op in this format."""
    title: str
    """What messages call it, such as "FP8"."""
    input: DType
    weight: DType
    outputs: tuple[DType, ...]
    """The output types that it allows, with the default first."""
    scaling: Scaling = Scaling.NONE
    accumulation: Accumulation = Accumulation.FP32
    groups: Groups | None = None
    n_multiple: int = 1
    k_multiple: int = 1
    """No kernel, torch's included, runs a weight whose N or K is not a multiple of these."""
    precise: "WeightFormat | None" = None
    """For a format with fast accumulation, the same format with promotion to fp32."""
    rowwise: "WeightFormat | None" = None
    """For a format with per-tensor scales, the row-wise format whose kernels can also run it."""
    backends: tuple[str, ...] = ()
    """Backends that have a kernel for it, besides those whose config type lists it."""
    in_engines: bool = False
    """Whether the engines' plugins run layers in this format. If not, estimates count them as not served."""
    repacked: bool = False
    """Whether a weight is stored in atoms, and not in rows. Its key then says how it is grouped."""
    marlin: bool = False
    """Whether a weight has Marlin's layout, and not Machete's or rows."""
    in_rows: "WeightFormat | None" = None
    """For a layout that only experts have, the format of a dense weight with the same values."""

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the dimensions that this format adds to a key."""
        return GROUP_DIMENSIONS if self.repacked else ()

    def dims_fault(self, dims: Dims) -> str | None:
        """Return why a weight in this format cannot be grouped as these dimensions say, or None."""
        named = dict(dims)
        if stray := next((name for name in GROUP_DIMENSIONS if name in named and name not in self.dimensions), None):
            return f"{self.name} has no {stray}"
        if "group_size" in named and named["group_size"] not in GROUP_SIZES[:-1]:
            return f"group_size must be 32 or 64, or absent for {DEFAULT_GROUP_SIZE}"
        return "zero_points must be 1, or absent" if named.get("zero_points", 1) != 1 else None

    def with_dims(self, dims: Dims) -> "WeightFormat":
        """Return this format with the group size and zero points that a weight's dimensions give."""
        if not (dims and self.repacked and self.groups):
            return self
        named = dict(dims)
        stored = self.weight if self.marlin else self.groups.scale  # Machete stores a zero point times its scale
        offset = stored if "zero_points" in named else None
        return replace(self, groups=Groups(named.get("group_size", DEFAULT_GROUP_SIZE), self.groups.scale, offset))

    def group_size_for(self, k: int) -> int:
        """Return the size of a repacked weight's groups, or K for whole channels if they do not divide it."""
        assert self.groups
        return k if k % self.groups.size else self.groups.size

    def stored_bytes(self, elements: int) -> int:
        """Return the size of this many weights with their groups' scales and zero points. Coarser scales are tiny."""
        group_bits = elements // self.groups.size * self.groups.bits if self.groups else 0
        return (elements * self.weight.bits + group_bits) // 8

    def shape_fault(self, n: int, k: int) -> str | None:
        """Return why a weight of this shape cannot be in this format, or None."""
        if self.n_multiple == self.k_multiple and (n % self.n_multiple or k % self.k_multiple):
            return f"{self.title} needs N and K to be multiples of {self.k_multiple}"
        if n % self.n_multiple:
            return f"{self.title} needs N to be a multiple of {self.n_multiple}"
        return f"{self.title} needs K to be a multiple of {self.k_multiple}" if k % self.k_multiple else None


BF16 = WeightFormat("bf16", "BF16", DType.BF16, DType.BF16, (DType.BF16,), in_engines=True)
FP16 = WeightFormat("fp16", "FP16", DType.FP16, DType.FP16, (DType.FP16,), in_engines=True)

FP8_ROW = WeightFormat(
    "fp8_row",
    "FP8",
    input=DType.E4M3,
    weight=DType.E4M3,
    outputs=(DType.BF16, DType.FP16),
    scaling=Scaling.ROW,
    accumulation=Accumulation.PROMOTED,
    n_multiple=16,
    k_multiple=16,
    in_engines=True,
)
FP8_TENSOR = replace(FP8_ROW, name="fp8_tensor", scaling=Scaling.TENSOR, rowwise=FP8_ROW)
FP8_BLOCK = replace(FP8_ROW, name="fp8_block", scaling=Scaling.BLOCK)
FP8_ROW_FAST = replace(FP8_ROW, name="fp8_row_fast", accumulation=Accumulation.FAST, precise=FP8_ROW)
FP8_TENSOR_FAST = replace(
    FP8_ROW_FAST, name="fp8_tensor_fast", scaling=Scaling.TENSOR, precise=FP8_TENSOR, rowwise=FP8_ROW_FAST
)

MXFP8 = WeightFormat(
    "mxfp8",
    "MX",
    input=DType.BF16,
    weight=DType.E4M3,
    outputs=(DType.BF16,),
    scaling=Scaling.GROUP,
    groups=Groups(MX_BLOCK, DType.E8M0),
    k_multiple=MX_BLOCK,
)
MXFP4 = replace(MXFP8, name="mxfp4", weight=DType.E2M1)
MXFP4_MARLIN = replace(MXFP4, name="mxfp4_marlin", marlin=True, in_rows=MXFP4)

INT4_BF16, INT4_FP16 = (
    WeightFormat(
        f"int4_{half.name}",
        "int4",
        input=half.input,
        weight=DType.INT4,
        outputs=half.outputs,
        scaling=Scaling.GROUP,
        groups=Groups(DEFAULT_GROUP_SIZE, half.input),
        n_multiple=ATOM_ROWS,
        k_multiple=ATOM_K,
        in_engines=True,
        repacked=True,
    )
    for half in (BF16, FP16)
)
INT4_MARLIN_BF16, INT4_MARLIN_FP16 = (
    replace(each, name=each.name.replace("_", "_marlin_"), title="Marlin int4", n_multiple=MARLIN_ROWS, marlin=True)
    for each in (INT4_BF16, INT4_FP16)
)

HALF_FORMATS = (BF16, FP16)
FP8_FORMATS = (FP8_TENSOR, FP8_ROW, FP8_TENSOR_FAST, FP8_ROW_FAST)
"""The FP8 formats with per-tensor or row-wise scales."""
MX_FORMATS = (MXFP8, MXFP4)
INT4_FORMATS = (INT4_BF16, INT4_FP16)
MARLIN_FORMATS = (INT4_MARLIN_BF16, INT4_MARLIN_FP16)
