"""Which kernels an MoE call launches, and the source and macros of each."""

from dataclasses import replace
from functools import cache
from math import gcd
from pathlib import Path
from typing import NamedTuple

from tuning_tables import DeviceLimits
from tuning_tables.configs.sm90_moe import Sm90MoeConfig, main_loop_op
from tuning_tables.weight_formats import MX_BLOCK

from ...cuda.cache import digest
from ...cuda.nvrtc import Program, read_sources, shared_headers, without_comments
from ..activations import Activation
from ..base import require_op
from ..call import Call
from ..families.moe import INTERLEAVED_ROWS
from ..sm90 import program as dense
from . import params

_MARLIN_ROWS = "marlin_rows.cuh"


class KernelSpec(NamedTuple):
    """All that one kernel's binary depends on. Its source is `name`.cu in the folder `kernel/`."""

    name: str
    macros: tuple[tuple[str, int], ...]
    main_loop: dense.Variant | None = None


def kernels(config: Sm90MoeConfig, call: Call, limits: DeviceLimits) -> tuple[KernelSpec, ...]:
    """Return the kernels of a call, in launch order."""
    op = call.op
    require_op(config, op)
    values = {"FP16": call.half_out, "BY_BLOCKS": op.is_blockwise}

    def spec(name: str, **macros: int) -> KernelSpec:
        return KernelSpec(name, tuple((values | macros).items()))

    def gemm(at: int, *, gated: bool, fused: bool) -> KernelSpec:
        variant = dense.Variant.of(
            config.dense_configs(op)[at], main_loop_op(op), call.half_out, limits, dims=call.dims
        )
        if op.is_mx:
            is_tiled = op.has_tiled_experts
            variant = variant._replace(decoded_format=op.dense.value, repacked=is_tiled, group_size=MX_BLOCK * is_tiled)
        if gated and op.is_blockwise:
            variant = variant._replace(scale_span=gcd(variant.scale_span, config.tile_n[at] // 2))
        macros = {"GATED": gated, "FUSED": fused, "GROUPED": not op.is_moe, "WEIGHT_ROWS": config.tile_n[at]}
        macros["DIRECT"] = config.tilings[at].direct_store
        macros |= {"W13_ORDER": int(call.family_args.w13_order) * gated, "INTERLEAVED_ROWS": INTERLEAVED_ROWS}
        macros |= {"MXFP4": op.is_mx, "MARLIN_ZERO_POINTS": variant.zero_points and call.family_args.marlin_zero_points}
        macros["PADDED_SWIZZLE"] = call.family_args.padded_swizzle
        activation = list(Activation).index(call.family_args.activation) if gated and not op.is_mx else 0
        return spec("gemm", ACTIVATION=activation, **macros)._replace(main_loop=variant)

    route = spec("route", FP8=op.is_fp8, GROUPED=not op.is_moe, WIDE_IDS=call.family_args.wide_ids)
    if not op.is_moe:
        return route, gemm(0, gated=False, fused=False)
    crosses_tiles = op.is_fp8 and not config.quantizes_in_tile(op)
    return (
        route,
        gemm(0, gated=True, fused=crosses_tiles and config.fuse_quantize),
        *[spec("quantize")] * (crosses_tiles and not config.fuse_quantize),
        gemm(1, gated=False, fused=config.fuse_sum),
        *[spec("sum", SUM_PIECES=4 if call.problem.routing.top_k <= 2 else 1)] * (not config.fuse_sum),
    )


@cache
def program(kernel: KernelSpec) -> Program:
    """Return the source, headers and macros that NVRTC compiles for a kernel."""
    own = {name: text for name, text in _sources().items() if name.endswith(".cuh")}
    headers = {**own, **shared_headers(), "moe_param_fields.cuh": params.declaration()}
    entry = f"gemm_dispatch_sm90_moe_{kernel.name}"
    built = Program(_sources()[f"{kernel.name}.cu"], entry, "sm_90a", dict(kernel.macros), headers)
    if kernel.main_loop is None:
        return built
    main_loop = dense.program(kernel.main_loop)
    if kernel.main_loop.repacked:
        headers[_MARLIN_ROWS] = dense.sources()[_MARLIN_ROWS]
    return replace(built, macros={**main_loop.macros, **built.macros}, headers={**main_loop.headers, **headers})


@cache
def kernel_version() -> str:
    """Return a digest of all the kernels' source, which ignores comments and whitespace."""
    texts = (*_sources().values(), *shared_headers().values())
    return digest(*map(without_comments, texts), params.declaration(), dense.kernel_version())


def _sources() -> dict[str, str]:
    return read_sources(Path(__file__).with_name("kernel"))
