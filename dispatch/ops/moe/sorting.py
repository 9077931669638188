"""Sorting the MoE fallback's rows into blocks, each of which belongs to one expert."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ...tensors.observers import is_traced

_WEIGHTS_AT_ONCE = 1 << 26
"""Each block of a batch gets a copy of its expert's weight, so this bounds the memory."""


class Blocks(NamedTuple):
    """Rows in blocks. The blocks of a batch have one size, and are multiplied together."""

    batches: list[tuple[Tensor, Tensor]]
    """For each batch, its blocks' experts, and the row that fills each place [blocks, rows]. Unused places hold 0."""
    places: Tensor
    """The place of each row, counted through all blocks. A row with no expert gets place 0."""


def sort_rows(ids: Tensor, weights: Tensor, global_experts: int) -> Blocks:
    """Sort rows by `ids`, which has each row's place in `weights`, or `len(weights)` for none."""
    if ids.is_cpu and type(ids) is Tensor and not (is_compiling() or is_traced()):
        return _for_this_routing(ids, len(weights))
    values = weights[0].numel() * (8 if weights.dtype == torch.int32 else 1)
    return _for_any_routing(ids, len(weights), global_experts, max(1, _WEIGHTS_AT_ONCE // max(1, values)))


def _for_this_routing(ids: Tensor, experts: int) -> Blocks:
    """Return one block for each expert that has rows, so that its weight is dequantised once. This reads the ids."""
    order, counts = ids.argsort(stable=True), ids.bincount(minlength=experts + 1).tolist()
    shares = enumerate(order.split(counts)[:experts])
    batches = [(ids.new_tensor([expert]), rows[None]) for expert, rows in shares if len(rows)]
    return Blocks(batches or [(ids.new_zeros(1), ids.new_zeros(1, 1))], order.argsort() * (ids < experts))


def _for_any_routing(ids: Tensor, experts: int, global_experts: int, batch_size: int) -> Blocks:
    """Return as many equal blocks as any routing could need. Every shape follows from that of `ids`."""
    rows = len(ids)
    size = max(1, rows // global_experts)
    count = min(rows, (rows + experts * (size - 1)) // size)
    by_expert, order = ids.sort(stable=True)
    starts = torch.searchsorted(by_expert, torch.arange(experts + 1, device=ids.device))
    block_ends = ((starts.diff() + size - 1) // size).cumsum(0)
    first_places = functional.pad(block_ends, (1, 0)) * size
    sorted_places = first_places[by_expert] + torch.arange(rows, device=ids.device) - starts[by_expert]
    places = torch.empty_like(ids).scatter(0, order, torch.where(by_expert < experts, sorted_places, count * size))
    sources = ids.new_zeros(count * size + 1).scatter(0, places, torch.arange(rows, device=ids.device))
    owners = torch.searchsorted(block_ends, torch.arange(count, device=ids.device), right=True).clamp(max=experts - 1)
    batches = zip(owners.split(batch_size), sources[:-1].view(count, size).split(batch_size), strict=True)
    return Blocks(list(batches), places % (count * size))
