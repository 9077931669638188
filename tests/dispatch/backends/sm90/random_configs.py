"""Legal Hopper configs and calls drawn at random, far beyond what the search proposes."""

from dispatch.backends import ScaleStrides
from tests.dispatch.backends.gemms import make_call
from tuning_tables import KNOWN_LIMITS, Op, RasterOrder, Schedule, Sm90Config
from tuning_tables.configs.sm90 import size_multiples
from tuning_tables.configs.sm90_layout import slice_elements
from tuning_tables.families import DENSE
from tuning_tables.ops import ops_of

H100 = KNOWN_LIMITS["h100-sxm"]
OPS = list(ops_of(DENSE))


def _until_legal(draw, op, n=None, k=None):
    while (config := draw()).illegal_reason(op, H100, n, k):
        pass
    return config


def random_kernel(rng, op):
    """The fields that are compiled in."""

    def draw():
        swap, mma_n = rng.random() < 0.5, rng.choice([8, 16, 24, 32, 40, 48, 64, 64, 72, 96, 128, 128, 144, 192, 256])
        tile_p, tile_q = rng.choice([16, 48, 64, 64, 104, 128, 128, 192, 224, 256]), mma_n * rng.choice([1, 1, 1, 2, 3])
        tile_k = rng.choice([1, 1, 2, 3, 4]) * slice_elements(op)
        return Sm90Config(
            mma_shape=(64, mma_n, 32 // op.element_bytes),
            block_tile_shape=(*((tile_q, tile_p) if swap else (tile_p, tile_q)), tile_k),
            num_pipeline_stages=rng.choice([2, 3, 4, 5, 8]),
            num_consumer=rng.choice([1, 1, 2, 2, 2, 3, 4]),
            splits=rng.choice([None, None, 2]),
            swap_operands=swap,
            ping_pong=rng.random() < 0.4,
            overlap_promotion=rng.random() < 0.5,
            direct_store=rng.random() < 0.2,
            consumers_share_k=rng.random() < 0.4,
        )

    return _until_legal(draw, op)


def random_use(rng, kernel, op, half_out, dims=()):
    """A call, and `kernel` with new launch-time fields."""
    m = rng.choice([1, rng.randint(2, 70), rng.randint(2, 400), rng.randint(400, 2100)])
    n = 8 * rng.choice([rng.randint(1, 20), rng.randint(20, 400)])
    k = 16 * rng.choice([rng.randint(1, 30), rng.randint(30, 200)]) + (kernel.splits or 0) * kernel.block_tile_shape[2]
    n, k = (size + -size % multiple for size, multiple in zip((n, k), size_multiples(op), strict=True))

    def draw():
        changes = {
            "cluster_shape": (rng.choice([1, 1, 2, 3, 4]), rng.choice([1, 1, 2, 3]), 1),
            "partitioned_multicast": rng.random() < 0.5,
            "schedule": rng.choice(list(Schedule)),
            "grid_shape": rng.choice([None, (rng.randint(1, 9), rng.randint(1, 5))]),
            "splits": kernel.splits and rng.randint(2, 8),
            "raster_order": rng.choice([None, *RasterOrder]),
            "raster_group": rng.choice([0, 1, 3, 8]),
            "evict_weights_first": rng.random() < 0.5,
            "prefetch_bytes": rng.choice([0, 128, 1024]),
        }
        return kernel.model_copy(update=changes)

    call = make_call(op, m, n, k, pad=rng.choice([0, 0, 16]), half_out=half_out, bias=rng.random() < 0.5, dims=dims)
    call = call._replace(dependent=rng.random() < 0.5 or call.dependent)
    if op.is_rowwise and rng.random() < 0.3:
        call = call._replace(scale_strides=call.scale_strides._replace(**{rng.choice("aw"): 0}))
    if op is Op.FP8_BLOCK and rng.random() < 0.5:
        call = call._replace(scale_strides=ScaleStrides(a=-(-k // 128), a_k=1, w=1, w_k=-(-n // 128)))
    return _until_legal(draw, op, n, k), call


def random_cases(rng, kernels, uses):
    cases = []
    for _ in range(kernels):
        op, half_out = rng.choice(OPS), rng.random() < 0.3
        kernel = random_kernel(rng, op)
        cases += [random_use(rng, kernel, op, half_out and op.is_fp8) for _ in range(uses)]
    return cases
