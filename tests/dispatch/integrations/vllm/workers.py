"""Starting a vLLM worker on the CPU, and running its model."""

import threading

import torch

from tests.dispatch.integrations.vllm import vllm_on_cpu  # noqa: F401  # before vLLM chooses a platform

# isort: split
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tests.dispatch.integrations import engine_kernels
from tests.dispatch.integrations.checkpoints import assert_close

EAGER = {"mode": 0, "custom_ops": ["none"]}
COMPILED = {
    "mode": 3,
    "backend": "inductor",
    "compile_sizes": [],
    "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False},  # they match CUDA ops that are not here
}


def start(folder, rank=0, **options):
    """A worker as vLLM's executors make one, with its model loaded."""
    usual = {"skip_tokenizer_init": True, "max_model_len": 256, "max_num_seqs": 8, "compilation_config": EAGER}
    config = EngineArgs(str(folder), **usual | options).create_engine_config()
    place = {"local_rank": 0, "rank": rank, "distributed_init_method": f"file://{folder}/store"}
    wrapper = WorkerWrapperBase()
    wrapper.init_worker([place | {"vllm_config": config, "shared_worker_lock": threading.Lock()}])
    with set_current_vllm_config(config):
        wrapper.worker.init_device()
    wrapper.load_model()
    engine_kernels.ran.clear()
    return wrapper.worker


def check_layers(worker, expected, m=5):
    model = worker.get_model()
    for name, (weight, bias) in expected.items():
        x, layer = torch.randn(m, weight.shape[1]).to(worker.model_config.dtype), model.get_submodule(name)
        out = model.compute_logits(x) if name == "lm_head" else layer(x)[0]
        assert_close(out, x.float() @ weight.T + bias)


def forward(worker, m):
    """The whole model, as in vLLM's profiling run, which skips attention."""
    with set_forward_context(None, worker.vllm_config, num_tokens=m):
        model = worker.get_model()
        return model.compute_logits(model(torch.arange(m), torch.arange(m), None, None))
