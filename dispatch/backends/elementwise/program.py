"""The elementwise kernel's variants: what each computes, how it splits rows among threads, and its source."""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tuning_tables import Op
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.weight_formats import SCALE_BLOCK

from ...cuda.launcher import ceil_div
from ...cuda.nvrtc import Program, shared_headers
from ...cuda.structs import declaration, host_fields
from ..activations import Activation
from ..quantization import UNQUANTIZED, Quantization, ScaleMode

VECTOR = 8
"""How many values a thread loads at once. Widths and strides reach the kernel in these units."""
SHARED_BYTES = 256
OLDEST_FP8_ARCH = 89
_MOST_THREADS = 1024
_MOST_STEPS = 4
_SIZE_FOR_EACH_SPLIT = (*((1, 4096 * steps) for steps in range(1, _MOST_STEPS + 1)), (DECODE_UP_TO + 1, 1 << 16))
"""Rows and widths that between them need every variant of the kernel that only quantises."""
_FIELDS = (
    ("const uint4*", "x residual weight"),
    ("void*", "out"),
    ("float*", "scales"),
    ("uint4*", "sum"),
    ("i64", "stride_x stride_residual stride_scales"),
    ("int", "width pieces prefetches releases_at_once power_of_two"),
    ("float", "epsilon"),
    ("const uint4*", "earlier"),
    ("i64", "stride_earlier"),
)


class Arguments(ctypes.Structure):
    """The kernel's argument struct."""

    _fields_ = host_fields(_FIELDS)


class ElementwiseSpec(NamedTuple):
    """The steps of one elementwise kernel: a norm, a gate's activation or neither, and then any quantising."""

    half: bool = False
    """Whether the 16-bit values are fp16 rather than bf16."""
    norm: bool = False
    residual: bool = False
    """Whether a residual is added before the norm."""
    activation: Activation | None = None
    """The gate's activation, if each input row holds a gate and then up."""
    quantization: Quantization = UNQUANTIZED
    earlier: bool = False
    """Whether a term that an earlier step left out is added to the residual first."""
    drops_sum: bool = False
    """Whether the sum with the residual is used by the norm alone, and not stored."""
    any_width: bool = False
    """For quantising alone: whether to accept a partial last group, and rows too wide for one block."""

    @property
    def stores_sum(self) -> bool:
        return self.residual and not self.drops_sum

    @property
    def needs_whole_rows(self) -> bool:
        """Whether the kernel reduces over a row, for the norm or for a per-token scale."""
        return self.norm or self.quantization.scales is ScaleMode.TOKEN

    def fits(self, width: int) -> bool:
        """Return whether there is a kernel for outputs this wide."""
        if self.any_width:
            return width > 0 and not width % VECTOR
        multiple = SCALE_BLOCK if self.quantization.scales is ScaleMode.GROUP else VECTOR
        most = VECTOR * _MOST_THREADS * _MOST_STEPS // (1 + self.norm) if self.needs_whole_rows else 1 << 24
        return 0 < width <= most and not width % multiple


class RowSplit(NamedTuple):
    """How one row is split: into `pieces` blocks of `threads` threads, each of which takes `steps` vectors."""

    pieces: int
    threads: int
    steps: int

    @classmethod
    def of(cls, spec: ElementwiseSpec, rows: int, width: int) -> "RowSplit":
        """Choose the split. Few rows are spread over many threads; with many, each thread keeps several loads going."""
        vectors, few = width // VECTOR, rows <= DECODE_UP_TO
        if not spec.needs_whole_rows:
            steps = 1 if few else 2
            return cls(ceil_div(vectors, 128 * steps), 128, steps)
        steps = min(ceil_div(vectors, 512 if few else 256), _MOST_STEPS // (1 + spec.norm))
        pieces = ceil_div(vectors, _MOST_THREADS * steps)
        return cls(pieces, ceil_div(vectors, 32 * steps * pieces) * 32, steps)


@cache
def _program(spec: ElementwiseSpec, steps: int, scans_row: bool, arch: int) -> Program:
    macros = {
        "FP16": spec.half,
        "NORM": spec.norm,
        "RESIDUAL": spec.residual,
        "EARLIER": spec.earlier,
        "STORES_SUM": spec.stores_sum,
        "GATED": spec.activation is not None,
        "ACTIVATION": list(Activation).index(spec.activation or Activation.SILU),
        "SCALES": list(ScaleMode).index(spec.quantization.scales),
        "STEPS": steps,
        "SCANS_ROW": scans_row,
        "HAS_PDL": arch >= 90,
        "MOST_THREADS": _MOST_THREADS,
    }
    headers = {**shared_headers(), "argument_fields.cuh": declaration("Arguments", _FIELDS, Arguments)}
    source, target = Path(__file__).with_name("elementwise.cu").read_text(), "sm_90a" if arch == 90 else f"sm_{arch}"
    return Program(source, "gemm_dispatch_elementwise", target, macros, headers)


def quantizer_spec(half: bool, mode: ScaleMode) -> ElementwiseSpec:
    """Return the spec that only quantises an FP8 layer's input."""
    return ElementwiseSpec(half, quantization=Quantization(mode), any_width=True)


@cache
def quantizer_programs(op: Op, half: bool, arch: int) -> list[Program]:
    """Return every kernel that may quantise the input of an FP8 GEMM, whatever its M and K."""
    modes = (ScaleMode.GROUP,) if op.is_blockwise else (ScaleMode.TOKEN, ScaleMode.FIXED)
    specs = [quantizer_spec(half, mode) for mode in modes if arch >= OLDEST_FP8_ARCH]
    splits = ((spec, RowSplit.of(spec, *size)) for spec in specs for size in _SIZE_FOR_EACH_SPLIT)
    return [program_for(spec, split, arch) for spec, split in splits]


def program_for(spec: ElementwiseSpec, split: RowSplit, arch: int = 90) -> Program:
    """Return the kernel that runs a spec with this split of its rows."""
    return _program(spec, split.steps, spec.needs_whole_rows and split.pieces > 1, arch)
