"""Rows for the engines' own MoE kernels."""

from dataclasses import replace

from tests.builders import row
from tuning_tables import Op, WeightKey
from tuning_tables.configs.engine_moe import ENGINE_CONFIGS
from tuning_tables.families import Routing
from tuning_tables.keys import with_dim

CARD = "NVIDIA H100 80GB HBM3"


def layer(engine, op=Op.MOE_FP8_BLOCK, n=768, k=2048, routing=Routing(128, 8, 128)):  # noqa: B008
    return WeightKey(Op(op), n, k, dims=with_dim(routing.dims, "engine", engine))


def tiles(engine, m=16, n=128, k=128, **fields):
    return ENGINE_CONFIGS[engine](block_tile_shape=(m, n, k), **fields)


def engine_rows(key, configs=None, **origin):
    """`configs` are by the M at which each ends. By default the ranges are of all widths, one M among them."""
    engine = dict(key.dims)["engine"]
    usual = {1: tiles(engine, n=64), 2: tiles(engine), 3: tiles(engine, num_stages=4), 100: tiles(engine, 32)}
    configs = configs or usual | {128: tiles(engine, 32), 999: tiles(engine, 64), None: tiles(engine, 64, group_m=16)}
    origin = {"card": CARD, "versions": {"triton": "3.6.0"}} | origin
    starts = [1, *(end + 1 for end in list(configs)[:-1])]
    rows = (
        row(start, end, key.n, key.k, key.op, configs[end], **origin)
        for start, end in zip(starts, configs, strict=True)
    )
    return [replace(each, dims=key.dims) for each in rows]


def config_at(rows, m):
    return next(each.config for each in rows if each.bucket.holds(m))
