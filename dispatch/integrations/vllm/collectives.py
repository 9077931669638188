"""Finding the collectives of a vLLM worker that are not known to be safe beside our overlapping kernels."""

from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.distributed import parallel_state

from ..collectives import options_in_use, unknown_class, unknown_communicators
from ..worker import modules_of

_PACKAGE = "vllm.distributed.device_communicators"
_DEVICE_COMMUNICATORS = ("CudaCommunicator", "DeviceCommunicatorBase")
"""The classes that choose an all-reduce for each call. The second always calls `torch.distributed`."""
_ALL_REDUCES = ("PyNcclCommunicator", "CustomAllreduce", "SymmMemCommunicator", "FlashInferAllReduce")


def find_unknown(models: Any, config: Any) -> Iterator[str]:
    """Yield the name of each option and communicator of this worker whose kernels are not known."""
    parallel, passes = config.parallel_config, config.compilation_config.pass_config
    yield from options_in_use(
        {
            "data parallelism": parallel.data_parallel_size > 1,
            "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
            "sequence parallelism": getattr(passes, "enable_sp", False) or _shards_tokens(models),
            "fuse_gemm_comms": getattr(passes, "fuse_gemm_comms", False),
            "microbatching": parallel.use_ubatching,
            "VLLM_USE_NCCL_SYMM_MEM": envs.VLLM_USE_NCCL_SYMM_MEM,
        }
    )
    for group in filter(None, (reference() for reference in parallel_state._groups.values())):
        if (communicator := group.device_communicator) is not None:
            yield from unknown_class(communicator, _PACKAGE, _DEVICE_COMMUNICATORS)
            yield from unknown_communicators(communicator, _PACKAGE, _ALL_REDUCES)


def _shards_tokens(models: Any) -> bool:
    """Return whether a model's own code divides a step's tokens among the ranks. Each names its switch differently."""
    switches = (item for module in modules_of(models) for item in vars(module).items() if item[1] is True)
    return any(name.endswith("sequence_parallel") for name, _ in switches)
