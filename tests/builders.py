"""Small configs, rows and tables for tests."""

from dataclasses import replace

from tuning_tables import KNOWN_LIMITS, Op, Origin, Row, Sm90Config, Table
from tuning_tables.configs.cublaslt import CublasLtConfig

H100, L40S = KNOWN_LIMITS["h100-sxm"], KNOWN_LIMITS["l40s"]
CUBLASLT_13_1_0 = CublasLtConfig(library_version=130100, algorithm=66)


def sm90(tile_m=64, tile_n=64, op=Op.FP8_ROW, **fields):
    op = Op(op)
    usual = {
        "mma_shape": (64, tile_m if fields.get("swap_operands") else tile_n, 32 // op.element_bytes),
        "block_tile_shape": (tile_m, tile_n, 128 * op.widening // op.element_bytes),
        "num_pipeline_stages": 4,
    }
    return Sm90Config(**usual | fields)


def row(m_min=1, m=64, n=512, k=256, op="fp8_row", config=None, speedup=1.25, invariant=False, dims=(), **origin):
    origin = Origin(**{"kind": "measured", "m": m or m_min, "date": "2026-01-01T00:00:00+00:00"} | origin)
    config = config or (sm90(64, 128, op, swap_operands=True) if Op(op).weight_format.repacked else sm90(op=op))
    return Row(Op(op), m_min, m, n, k, config, 10.0, 10.0 * speedup, origin, invariant, dims)


def raced(m_min=1, m=64, n=512, config=None, time_us=10.0, **engines_us):
    """A row of an op that both engines call, with the time of each engine's kernel that it raced."""
    rivals_us = {f"{engine}/cutlass": float(time) for engine, time in engines_us.items()}
    return replace(row(m_min, m, n, op="fp8_row_fast", config=config, rivals_us=rivals_us), time_us=float(time_us))


def table(*rows, name="mine", device="h100-sxm", **fields):
    return Table(name, device, fields.pop("limits", None) or KNOWN_LIMITS[device], tuple(rows), **fields)
