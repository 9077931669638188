"""The gated family: activation(gate) * up, from one weight whose N rows are the gate's and then up's."""

from typing import TYPE_CHECKING

from ..weight_formats import SCALE_BLOCK
from .base import Family

if TYPE_CHECKING:
    from ..ops import Op


class Gated(Family):
    name = "gated"
    title = "gated ops"
    baseline = "the separate steps"
    fuses = True

    def shape_fault(self, op: "Op", n: int, k: int) -> str | None:
        multiple = 2 * (SCALE_BLOCK if op.is_blockwise else op.weight_format.n_multiple if op.is_weight_only else 8)
        return f"{op} needs N to be a multiple of {multiple}" if n % multiple else None

    def output_width(self, n: int, k: int) -> int:
        return n // 2


GATED = Gated()
