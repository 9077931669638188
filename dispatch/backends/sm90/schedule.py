"""Planning the order of tiles. Each of the four schedules becomes a `Walk`, which `kernel/scheduler.cuh` follows."""

from typing import NamedTuple

from tuning_tables import RasterOrder, Schedule, Sm90Config

from ...cuda.launcher import ceil_div

DS_GROUP = 16
_DEFAULT_RECTANGLE_WIDTH = 8


class Walk(NamedTuple):
    """An order of tiles, counted in whole clusters. The slow axis is cut into strips, and each strip into groups."""

    slots: int
    clusters: int
    along_m: bool
    fast_tiles: int
    slow_tiles: int
    strip_height: int
    last_group: int
    snake: bool
    strip_slots: int
    group_slots: int
    group_width: int
    last_width: int


def walk(config: Sm90Config, m: int, n: int, resident_clusters: int) -> Walk:
    """Return a config's tile order. `resident_clusters` is how many run at once: the default persistent grid's size."""
    tile_m, tile_n, _ = config.block_tile_shape
    cluster_n, cluster_m, _ = config.cluster_shape
    tiles_m, tiles_n = ceil_div(m, tile_m * cluster_m), ceil_div(n, tile_n * cluster_n)
    if config.grid_shape:
        grid_n, grid_m = ceil_div(config.grid_shape[0], cluster_n), ceil_div(config.grid_shape[1], cluster_m)
    elif config.schedule is Schedule.TILE2D:
        grid_n = min(tiles_n, resident_clusters, max(_DEFAULT_RECTANGLE_WIDTH, resident_clusters // tiles_m))
        grid_m = resident_clusters // grid_n
    else:
        grid_n, grid_m = resident_clusters, 1

    default_order = RasterOrder.AlongM if config.schedule is Schedule.DS_SCHEDULER else RasterOrder.AlongN
    along_m = (config.raster_order or default_order) is RasterOrder.AlongM
    fast, slow = (tiles_m, tiles_n) if along_m else (tiles_n, tiles_m)

    if config.schedule is Schedule.TILE2D:
        width, height = (grid_m, grid_n) if along_m else (grid_n, grid_m)
        width, height = min(width, fast), min(height, slow)
        groups, area = ceil_div(fast, width), width * height
        slots = ceil_div(slow, height) * groups * area
        return Walk(slots, area, along_m, fast, slow, height, groups - 1, False, groups * area, area, width, width)

    group = config.raster_group or (DS_GROUP if config.schedule is Schedule.DS_SCHEDULER else 0)
    width = min(fast, ceil_div(group, cluster_m if along_m else cluster_n) or fast)
    last, slots = (fast - 1) // width, fast * slow
    clusters = slots if config.schedule is Schedule.NONE else min(slots, grid_n * grid_m)
    return Walk(slots, clusters, along_m, fast, slow, slow, last, True, slots, width * slow, width, fast - last * width)
