"""What vLLM's LoRA layers need to run their Triton kernels in the interpreter."""

import torch
from vllm.lora.ops.triton_ops import lora_shrink_op
from vllm.lora.punica_wrapper import punica_gpu
from vllm.utils import torch_utils

from tests.dispatch.integrations.vllm import vllm_on_cpu


def install(monkeypatch):
    wrapper = f"{punica_gpu.__name__}.PunicaWrapperGPU"
    monkeypatch.setattr(vllm_on_cpu.StandInPlatform, "get_punica_wrapper", lambda _: wrapper)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch_utils, "PIN_MEMORY", False)
    configs = lora_shrink_op.get_lora_op_configs  # the interpreter would take seconds over 64 splits of K
    monkeypatch.setattr(
        lora_shrink_op, "get_lora_op_configs", lambda *given, **named: configs(*given, **named) | {"split_k": 1}
    )
