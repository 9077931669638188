"""Memory for the length of one launch, from torch's allocator."""

import torch


def allocate(size: int, index: int, stream: int) -> int:
    """The address of `size` bytes on a GPU, aligned to 256 or more, for use on `stream` alone.

    During graph capture they come from the graph's own pool. This skips the tensor that `torch.empty` would make.
    """
    if torch._C._cuda_getDevice() == index:
        return int(torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream))
    return int(torch.cuda.caching_allocator_alloc(size, index, stream))


def release(address: int) -> None:
    """Safe as soon as the work is queued: the allocator hands the bytes only to later work on the same stream."""
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)
