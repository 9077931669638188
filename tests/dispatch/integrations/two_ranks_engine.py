"""One process of `two_ranks.check`: a vLLM rank that shares its GPU with the other, or the stock engine."""

import json
import os

import dispatch
from dispatch.integrations import vllm as plugin
from tests.dispatch.integrations.two_ranks import STEP_TOKENS, Case
from tuner.engines import adapters
from tuner.engines.vllm import ENVIRONMENT, VllmEngine

QUICK_START = {
    "DISPATCH_TUNE": "0",
    "DISPATCH_FUSION": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_USE_DEEP_GEMM": "0",  # this and FlashInfer compile for minutes
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
    "FLASHINFER_NO_DOWNLOAD": "1",
}
ONE_GPU = {
    "WORLD_SIZE": "2",
    "LOCAL_RANK": "0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",  # or each rank listens on one port
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # it needs multicast between GPUs
    "VLLM_FLASHINFER_ALLREDUCE_BACKEND": "trtllm",  # so does the other backend
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
}
NO_WARM_UP = {"enable_flashinfer_autotune": False, "enable_jit_warmup": False, "enable_cutedsl_warmup": False}


class Engine(VllmEngine):
    """The bench's engine. Its setup's only flag is the JSON of its rank, or of null, and of its case."""

    def __init__(self, setup):
        rank, fields = json.loads(*setup.flags)
        case, folder = Case(*fields), setup.folder.parent
        os.environ.update(ENVIRONMENT | QUICK_START, VLLM_CACHE_ROOT=str(folder / "cache"))
        if rank is not None:
            # NCCL refuses two ranks on one GPU, unless they seem to be on two hosts.
            os.environ.update(ONE_GPU, RANK=str(rank), NCCL_HOSTID=f"host-{rank}")
            os.environ["VLLM_ALLREDUCE_USE_FLASHINFER"] = str(int(case.all_reduce == "flashinfer"))
        self.prepare()
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda call: call()  # which would import vLLM again
        adapters._SIZE = 0.1  # so that wrong adapters show
        if rank is not None:
            share_one_gpu(rank, folder)
        os.environ["TUNER_VLLM_OPTIONS"] = json.dumps(self.options(case, rank))
        super().__init__(setup._replace(flags=()))

    def prepare(self):
        """Change vLLM before the plugin and the engine start."""

    def options(self, case, rank):
        from vllm.config import KernelConfig

        options = {"max_num_seqs": 64, "max_num_batched_tokens": STEP_TOKENS, "moe_backend": "triton"}
        options["kernel_config"] = {name: off for name, off in NO_WARM_UP.items() if hasattr(KernelConfig, name)}
        if rank is None:
            return options | {"enforce_eager": True}
        compilation = {"mode": 3} if case.compiled else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        compilation["cudagraph_capture_sizes"] = [1, 16, 64]
        compilation["pass_config"] = {"fuse_allreduce_rms": case.all_reduce == "flashinfer"}
        return options | {
            "compilation_config": compilation,
            "distributed_executor_backend": "external_launcher",
            "disable_custom_all_reduce": case.all_reduce != "custom",
            "enable_expert_parallel": case.experts == "ep",
        }

    def all_reduce(self):
        """Return the name of the all-reduce that vLLM has set up for small tensors."""
        from vllm.distributed import get_tp_group
        from vllm.distributed.device_communicators import flashinfer_all_reduce

        custom = getattr(get_tp_group().device_communicator, "ca_comm", None)
        if flashinfer_all_reduce._fi_ar_workspace is not None:
            return "flashinfer"
        return "nccl" if custom is None or custom.disabled else "custom"

    def rows_and_misses(self):
        """Return the rows that this rank has run, and the misses that a row could have cured."""
        stats = dispatch.stats()
        rows = sorted(f"{use.row.weight} M={use.row.bucket} {use.row.config!r}" for use in stats.by_row)
        return rows, [f"{miss.weight}: {miss.reason}" for miss in stats.by_miss if miss.curable]


def share_one_gpu(rank, folder):
    """Let this rank start beside the other, with the plugin."""
    from vllm.distributed.device_communicators import custom_all_reduce
    from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

    from dispatch.integrations.vllm import graph_sizes

    # The launcher's own rendezvous is torch's TCP store, which listens on every interface.
    ExecutorWithExternalLauncher._distributed_args = lambda _: (f"file://{folder}/store", rank, 0)
    # The peer's buffers are on this GPU, and there is no multicast.
    vars(custom_all_reduce).update(_can_p2p=lambda *_: True, torch_symm_mem=None)
    graph_sizes._HOST_BOUND_BELOW = 0  # so that steps outside the few CUDA graphs run our kernels too
    plugin.register()


start = Engine
