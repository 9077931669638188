"""Our Hopper kernel: TMA, `wgmma`, clusters and warp specialisation, compiled by NVRTC."""

from .backend import Sm90Backend

BACKEND = Sm90Backend()
