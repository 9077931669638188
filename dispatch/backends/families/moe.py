"""What the launches of expert products add to the backend interface.

In their `Call`, N is an expert's intermediate size and K the hidden size, and `dims` give the `Routing`. The weights
and their scales are contiguous. `stride_a` and `stride_d` are those of the tokens and of the result.
"""

from typing import Protocol


class MoeLaunch(Protocol):
    """As `Launch`, for a whole layer. `a` holds 16-bit tokens in every format, and `d` may be `a`.

    `w` is w13. `topk_ids` and the fp32 `topk_weights` are contiguous [M, top_k], and `expert_map` is int32.
    `scale_a` and `scale_a2` are single fixed scales for the two products' inputs; a call has both or neither.
    """

    def __call__(
        self,
        stream: int,
        *,
        a: int,
        w: int,
        w2: int,
        d: int,
        topk_ids: int,
        topk_weights: int,
        expert_map: int = 0,
        scale_w: int = 0,
        scale_w2: int = 0,
        scale_a: int = 0,
        scale_a2: int = 0,
    ) -> None: ...


class GroupedLaunch(Protocol):
    """As `Launch`, for `w` [experts, N, K] and the int32 end of each expert's rows. Later rows are not written."""

    def __call__(self, stream: int, *, a: int, w: int, d: int, offsets: int) -> None: ...
