"""Finding the collectives of an SGLang worker that are not known to be safe beside our overlapping kernels."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.distributed import parallel_state
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec, get_parallel

from ..collectives import options_in_use, unknown_communicators

_PACKAGE = "sglang.srt.distributed.device_communicators"
_ALL_REDUCES = ("PyNcclCommunicator", "CustomAllreduce", "CustomAllReduceV2", "TorchSymmMemCommunicator")
_FLASHINFER_BACKENDS = (None, "auto", "trtllm", "mnnvl")


def find_unknown(server_args: Any) -> Iterator[str]:
    """Yield the name of each option and communicator of this worker whose kernels are not known."""
    parallel, comm = get_parallel(), get_exec().comm
    is_newer = hasattr(server_args, "attn_dp_size")
    has_dp_attention = parallel.attn_dp_size > 1 if is_newer else parallel.enable_dp_attention
    fused = comm.flashinfer_allreduce_fusion_backend
    yield from options_in_use(
        {
            "DP attention": has_dp_attention,
            "context parallelism": parallel.attn_cp_size * server_args.dcp_size > 1,
            "--moe-a2a-backend": not get_moe_a2a_backend().is_none(),
            "--enable-layernorm-sp": getattr(parallel, "enable_layernorm_sp", False),
            "--enable-attn-tp-input-scattered": parallel.enable_attn_tp_input_scattered,
            "--enable-two-batch-overlap": server_args.enable_two_batch_overlap,
            "--enable-symm-mem": comm.enable_symm_mem,
            f"--flashinfer-allreduce-fusion-backend {fused}": fused not in _FLASHINFER_BACKENDS,
        }
    )
    for group in filter(None, (reference() for reference in parallel_state._groups.values())):
        yield from unknown_communicators(group, _PACKAGE, _ALL_REDUCES)
