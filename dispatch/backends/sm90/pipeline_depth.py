"""The ring of a GEMM that loads its weights while the kernels before it still run."""

from tuning_tables import DeviceLimits, Op, Sm90Config
from tuning_tables.buckets import DECODE_UP_TO
from tuning_tables.configs.sm90_layout import MAX_STAGES

from ...cuda.launcher import ceil_div
from .estimate import resident_blocks

_LEFT_FOR_SMALL_KERNEL = 1536
"""Bytes of an SM's shared memory, so that a block of the elementwise kernel before or after fits beside ours."""


def with_deepest_pipeline(config: Sm90Config, op: Op, m: int, n: int, limits: DeviceLimits) -> Sm90Config:
    """In decode, all that the ring holds is read while memory would be idle. The binary and the result are the same.

    A config that counts on two blocks in an SM, or on the room for large clusters, stays as it is.
    """
    layout, (tile_m, tile_n, _) = config.layout(op), config.block_tile_shape
    blocks = ceil_div(m, tile_m) * ceil_div(n, tile_n) * layout.splits
    shares_sm = blocks > limits.sm_count and resident_blocks(layout, limits) > 1
    if m > DECODE_UP_TO or shares_sm or config.cluster_blocks > 2:
        return config
    limit = limits.shared_bytes
    for stages in range(MAX_STAGES, layout.stages, -1):
        deeper = layout._replace(stages=stages)
        fits = deeper.offsets(limit).end <= limit - _LEFT_FOR_SMALL_KERNEL
        if fits and deeper.store_buffers(limit) == layout.store_buffers(limit):
            return config.model_copy(update={"num_pipeline_stages": stages})
    return config
