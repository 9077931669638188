"""The Hopper GEMM's source and macros for a config."""

import os
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from tuning_tables import DeviceLimits, Op, Sm90Config
from tuning_tables.configs.sm90_layout import Layout
from tuning_tables.keys import Dims
from tuning_tables.weight_formats import DType

from ...cuda.cache import digest
from ...cuda.nvrtc import Program, read_sources, shared_headers, without_comments
from ...formats import decode_step
from . import params

_MAIN, _WEIGHT_ONLY, _QUANTIZING = "gemm.cu", "weight_only_mainloop.cuh", "quantizing_epilogue.cuh"
_ROW_MAJOR, _GATED_BANDS = "row_major_weights.cuh", "gated_bands_epilogue.cuh"
_REPACKED = ("repacked_weights.cuh", "repacked_loader.cuh")
_MARLIN = ("marlin_rows.cuh", "marlin_parts.cuh")
_FROM_LAYOUT: tuple[str, ...] = ("bands", "tile_q", "slices", "mma_n", "consumers", "consumer_registers")
_FROM_LAYOUT += ("k_sharers", "swapped", "ping_pong", "partial_sums", "scale_span", "widening")
"""The fields of `Variant` that are copies of the `Layout`'s."""


class Variant(NamedTuple):
    """Everything that a binary depends on. Each number is a macro; stages, schedule and cluster come at launch."""

    input: DType
    decoded_format: str
    """The name of a weight-only format, whose decode step the kernel includes. It is empty for other formats."""
    half_out: bool
    bands: int
    tile_q: int
    slices: int
    mma_n: int
    consumers: int
    consumer_registers: int
    k_sharers: int
    swapped: bool
    ping_pong: bool
    partial_sums: int
    split: bool
    store_buffers: int
    scale_span: int
    widening: int
    trap_waits: bool
    early_weights: bool = False
    gated_tile: bool = False
    gate_activation: int = 0
    quantizes: bool = False
    repacked: bool = False
    """Whether the weight is stored in atoms. If not, the next two fields are 0."""
    group_size: int = 0
    zero_points: bool = False
    gated_bands: bool = False
    """As `gated_tile`, for swapped operands."""
    marlin: bool = False
    """Whether a repacked weight has Marlin's layout."""

    @classmethod
    def of(
        cls,
        config: Sm90Config,
        op: Op,
        half_out: bool,
        limits: DeviceLimits,
        early_weights: bool = False,
        dims: Dims = (),
    ) -> "Variant":
        trap_waits = os.environ.get("TUNER_TRAP_WAITS") == "1"
        return cls._of(config.layout(op), op, half_out, limits.shared_bytes, early_weights, trap_waits, dims)

    @classmethod
    @lru_cache(4096)
    def _of(
        cls,
        layout: Layout,
        op: Op,
        half_out: bool,
        shared_bytes: int,
        early_weights: bool,
        trap_waits: bool,
        dims: Dims,
    ) -> "Variant":
        weight_format = op.weight_format.with_dims(dims)
        groups = weight_format.groups if weight_format.repacked else None
        return cls(
            input=op.weight_format.input,
            decoded_format=op.weight_format.name if op.is_weight_only else "",
            half_out=half_out,
            split=layout.splits > 1,
            store_buffers=layout.store_buffers(shared_bytes),
            trap_waits=trap_waits,
            early_weights=early_weights,
            repacked=weight_format.repacked,
            marlin=weight_format.marlin,
            group_size=groups.size if groups else 0,
            zero_points=bool(groups and groups.zero_point),
            **{name: getattr(layout, name) for name in _FROM_LAYOUT},
        )


@cache
def program(variant: Variant) -> Program:
    """Return a variant's source, headers and macros. It has only the headers that the variant uses."""
    weight_only = bool(variant.decoded_format)
    used = {_MAIN: False, _WEIGHT_ONLY: weight_only, _QUANTIZING: variant.quantizes, _GATED_BANDS: variant.gated_bands}
    used |= {_ROW_MAJOR: weight_only and not variant.repacked, **dict.fromkeys(_REPACKED, variant.repacked)}
    used |= dict.fromkeys(_MARLIN, variant.marlin)
    headers = shared_headers() | {name: text for name, text in sources().items() if used.get(name, True)}
    fields = params.QUANTIZING_HEADER if variant.quantizes else params.params_header()
    fields = params.MARLIN_HEADER if variant.marlin else params.REPACKED_HEADER if variant.repacked else fields
    headers |= {"wgmma_instruction.cuh": _wgmma_instruction(variant), "param_fields.cuh": fields}
    macros = {name.upper(): int(value) for name, value in variant._asdict().items() if isinstance(value, int)}
    if weight_only:
        headers["decode.cuh"] = decode_step(variant.decoded_format)
    macros |= {"WEIGHT_ONLY": weight_only, "FP16": variant.half_out, "FP8": variant.input is DType.E4M3}
    entry = "gemm_dispatch_sm90_gated_gemm" if variant.gated_tile or variant.gated_bands else "gemm_dispatch_sm90_gemm"
    return Program(sources()[_MAIN], entry, "sm_90a", macros, headers)


@cache
def kernel_version() -> str:
    """Return a digest of all the kernel's source, which comments and layout do not change."""
    decode_steps = dict.fromkeys(decode_step(op.weight_format.name) for op in Sm90Config.ops if op.is_weight_only)
    texts = (*sources().values(), *shared_headers().values(), *decode_steps)
    return digest(*map(without_comments, texts), params.params_header())


def sources() -> dict[str, str]:
    """Return the files in `kernel/`, by name."""
    return read_sources(Path(__file__).with_name("kernel"))


def _wgmma_instruction(variant: Variant) -> str:
    """Generate the `wgmma` wrappers, since inline PTX needs each register spelled out, which no template can do."""
    count, kind, bits = variant.mma_n // 2, variant.input.ptx, variant.input.bits
    name = f"wgmma.mma_async.sync.aligned.m64n{variant.mma_n}k{256 // bits}.f32.{kind}.{kind}"
    registers = ", ".join(f"%{index}" for index in range(count))
    bindings = ", ".join(f'"+f"(accum[{index}])' for index in range(count))

    def overload(parameter: str, operand: str, inputs: str, untransposed: int) -> str:
        flags = "1, 1" + ", 0" * (untransposed if bits == 16 else 0)
        return f"""
DEVICE void wgmma(float* accum, {parameter}, u64 q, int accumulate) {{
  asm volatile("{{.reg .pred keep; setp.ne.b32 keep, %{count + 1}, 0;"
               "{name} {{{registers}}}, {operand}, %{count}, keep, {flags};}}"
               : {bindings} : "l"(q), "r"(accumulate), {inputs});
}}
"""

    four = ", ".join(f"%{count + 2 + index}" for index in range(4))
    in_registers = overload("const u32 (&p)[4]", f"{{{four}}}", ", ".join(f'"r"(p[{at}])' for at in range(4)), 1)
    return overload("u64 p", f"%{count + 2}", '"l"(p)', 2) + in_registers
