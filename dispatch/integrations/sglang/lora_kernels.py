"""SGLang's default LoRA kernels, chunked SGMV, outside an engine, for the tuner to race."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from itertools import accumulate

import torch
from sglang.srt.lora.backend import chunked_backend
from sglang.srt.lora.utils import LoRABatchInfo
from torch import Tensor

Stacks = Sequence[Tensor]

_CHUNK = chunked_backend.MIN_CHUNK_SIZE
"""The default of `--max-lora-chunk-size`."""


def adder(x: Tensor, ids: Tensor, copies: Sequence[tuple[Stacks, Stacks]]) -> Callable[[Tensor, Stacks, Stacks], None]:
    """Return a function that adds the LoRA updates to a GEMM's output, given the A and B stacks of one of `copies`."""
    packed = {a[0].data_ptr(): (torch.cat(list(a), 1), torch.cat(list(b), 1)) for a, b in copies}
    (slots, _, rank), widths = copies[0][1][0].shape, [each.shape[1] for each in copies[0][1]]
    info, offsets = _batch_info(ids, slots, rank), ids.new_tensor([0, *accumulate(widths)])
    expand = chunked_backend.chunked_sgmv_lora_expand_forward
    if "slice_offsets_cpu" in signature(expand).parameters:  # newer layers pass it, for a smaller grid
        expand = partial(expand, slice_offsets_cpu=offsets.cpu())

    def add(out: Tensor, first: Stacks, _: Stacks) -> None:
        a, b = packed[first[0].data_ptr()]
        shrunk = chunked_backend.chunked_sgmv_lora_shrink_forward(x, a, info, len(widths))
        expand(shrunk, b, info, offsets, max(widths), out)

    return add


def _batch_info(ids: Tensor, slots: int, rank: int) -> LoRABatchInfo:
    """Return SGLang's description of a batch in which every token has an adapter, in segments of one chunk."""
    counts = enumerate(ids.bincount().tolist())
    segments = [(slot, min(_CHUNK, count - at)) for slot, count in counts for at in range(0, count, _CHUNK)]
    return LoRABatchInfo(
        use_cuda_graph=False,
        bs=len(ids),
        num_segments=len(segments),
        seg_indptr=ids.new_tensor([0, *accumulate(size for _, size in segments)]),
        weight_indices=ids.new_tensor([slot for slot, _ in segments]),
        lora_ranks=ids.new_full((slots,), rank),
        scalings=torch.ones(slots, device=ids.device),
        max_len=_CHUNK,
        seg_lens=None,
        permutation=ids.argsort(stable=True).int(),
    )
