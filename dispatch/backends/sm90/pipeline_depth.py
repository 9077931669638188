"""Choosing the pipeline depth of a GEMM that loads its weights while the kernels before it still run."""

from tuning_tables import DeviceLimits, Op, Sm90Config
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.configs.sm90_layout import MAX_STAGES

from ...cuda.launcher import ceil_div
from .estimate import resident_blocks

_LEFT_FOR_ELEMENTWISE = 1536
"""The bytes of an SM's shared memory to leave free, so that a block of the elementwise kernel fits beside ours."""


def with_deepest_pipeline(config: Sm90Config, op: Op, m: int, n: int, limits: DeviceLimits) -> Sm90Config:
    """Return a decode config with as many pipeline stages as fit. Its binary and its result stay the same.

    The stages are filled while memory would otherwise be idle. A config that needs two blocks on an SM, or the room for
    large clusters, is returned unchanged.
    """
    layout, (tile_m, tile_n, _) = config.layout(op), config.block_tile_shape
    blocks = ceil_div(m, tile_m) * ceil_div(n, tile_n) * layout.splits
    shares_sm = blocks > limits.sm_count and resident_blocks(layout, limits) > 1
    if m > DECODE_UP_TO or shares_sm or config.cluster_blocks > 2:
        return config
    limit = limits.shared_bytes
    for stages in range(MAX_STAGES, layout.stages, -1):
        deeper = layout._replace(stages=stages)
        fits = deeper.offsets(limit).end <= limit - _LEFT_FOR_ELEMENTWISE
        if fits and deeper.store_buffers(limit) == layout.store_buffers(limit):
            return config.model_copy(update={"num_pipeline_stages": stages})
    return config
