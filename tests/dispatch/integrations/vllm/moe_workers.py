"""A vLLM worker with an MoE model on the CPU. Importing this replaces the CUDA kernels around vLLM's Triton one."""

from functools import partial

import torch

from tests.dispatch.integrations import interpreter  # before Triton

# isort: split
from tests.dispatch.integrations.vllm import vllm_on_cpu  # before vLLM chooses a platform

# isort: split
from vllm import _custom_ops
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.models import ModelRegistry, qwen3_moe
from vllm.v1.worker import workspace

from tests.dispatch.integrations.checkpoints import assert_close
from tests.dispatch.integrations.moe_checkpoints import BLOCK, ROUTING
from tests.dispatch.integrations.vllm.workers import start as start_worker


def align(ids, experts, size, sorted_ids, owners, total, expert_map=None, scatter_idx=None):
    interpreter.align(ids, range(experts), size, sorted_ids, owners, total, expert_map)


def moe_sum(rows, out, ids=None, expert_map=None):
    out.copy_((rows if expert_map is None else torch.where(expert_map[ids][..., None] < 0, 0, rows)).sum(1))


def topk_softmax(weights, ids, _, logits, *__, **___):
    for out, found in zip((weights, ids), logits.float().softmax(1).topk(ids.shape[1]), strict=True):
        out.copy_(found)


_custom_ops.moe_align_block_size, _custom_ops.moe_sum, _custom_ops.topk_softmax = align, moe_sum, topk_softmax
for name in ("silu", "gelu", "gelu_tanh"):
    vllm_on_cpu.define(f"{name}_and_mul(Tensor! out, Tensor x) -> ()", partial(interpreter.gate, name))
triton_moe.TritonExperts._supports_current_device = staticmethod(lambda: True)
ModelRegistry.register_model("Qwen3MoeForCausalLM", qwen3_moe.Qwen3MoeForCausalLM)


def start(folder, rank=0, **options):
    workspace.init_workspace_manager(torch.device("cpu"))
    return start_worker(folder, rank, **options)


def run_block(worker, x):
    with set_forward_context(None, worker.vllm_config, num_tokens=len(x)):
        return worker.get_model().get_submodule(BLOCK)(x.clone())


def kernel_of(worker):
    return worker.get_model().get_submodule(BLOCK).experts.routed_experts.quant_method.moe_kernel


def run_experts(worker, block, x):
    """Check the routed experts alone, since the shared one may be in a dense kernel that has no plain form."""
    layer = worker.get_model().get_submodule(BLOCK).experts.routed_experts
    weights, ids = torch.rand(len(x), ROUTING.experts).topk(ROUTING.top_k)
    with set_forward_context(None, worker.vllm_config, num_tokens=len(x)):
        out = layer.quant_method.apply(layer, x, weights, ids.int(), None, None)
    assert_close(out, block.routed(x, (weights, ids)), 0.01)
