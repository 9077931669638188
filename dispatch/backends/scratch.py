"""Scratch memory for one launch, from torch's caching allocator.

Torch is imported at the first launch. The tuner's processes that only compile kernels then start seconds sooner.
"""


def allocate(size: int, index: int, stream: int) -> int:
    """Return the address of `size` bytes on GPU `index`, aligned to 256 or more, for use on `stream` alone.

    During graph capture they come from the graph's own pool. This skips the tensor that `torch.empty` would make.
    """
    import torch

    if torch._C._cuda_getDevice() == index:
        return int(torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream))
    return int(torch.cuda.caching_allocator_alloc(size, index, stream))


def release(address: int) -> None:
    """Free scratch memory. That is safe once the launch is queued, since only later work on its stream can reuse it."""
    import torch

    torch._C._cuda_cudaCachingAllocator_raw_delete(address)
