"""The `sm90` backend: our Hopper GEMM, with TMA, `wgmma`, clusters and warp specialisation, compiled by NVRTC.

`dense.py`, `gated.py` and `lora/` hold what differs between the families of ops. The other files serve them all.
"""

from .backend import Sm90Backend

BACKEND = Sm90Backend()
