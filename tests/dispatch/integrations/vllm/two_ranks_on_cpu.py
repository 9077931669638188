"""`two_ranks_engine` on the CPU: the ranks all-reduce through gloo, and the kernels are stand-ins."""

import pytest

from tests.dispatch.integrations.vllm import moe_workers  # before Triton, and before vLLM chooses a platform

# isort: split
import torch
from vllm.lora.layers import LoRAMapping
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from tests.dispatch import stand_in
from tests.dispatch.integrations import engine_kernels, interpreter, two_ranks_engine
from tests.dispatch.integrations.vllm import lora_on_cpu, vllm_served_on_cpu
from tests.dispatch.integrations.vllm.workers import COMPILED, EAGER


class Worker(vllm_served_on_cpu.Worker):
    """It also takes adapters, and attends inside vLLM's opaque op, so that the model can be compiled."""

    def init_device(self):
        forward, self.adapters = Attention.forward, {}
        super().init_device()
        Attention.forward, TritonAttentionImpl.forward = forward, staticmethod(self.attend_into)
        self.with_lora_layers = self.lora_config is not None

    def load_model(self):
        super().load_model()
        self.model.model.embed_tokens.use_fused_embedding = False  # a CUDA kernel

    def attend_into(self, layer, query, key, value, *_, output, **__):
        output.copy_(self.attend(layer, query.flatten(1), key.flatten(1), value.flatten(1)).view_as(output))

    def add_lora(self, request):
        return self.loras.add_adapter(request)

    def execute_model(self, scheduled):
        self.adapters |= {new.req_id: new.lora_request for new in scheduled.scheduled_new_reqs}
        if self.with_lora_layers and (counts := scheduled.num_scheduled_tokens):
            ids = tuple(self.adapters[name].lora_int_id for name, count in counts.items() for _ in range(count))
            self.loras.set_active_adapters(set(map(self.adapters.get, counts)), LoRAMapping(ids, ids, is_prefill=True))
        return super().execute_model(scheduled)


def add_lora_linear(self, y, x, lora_a_stacked, lora_b_stacked, scale, output_slices, **_):
    """vLLM's two LoRA kernels, which would take many minutes in Triton's interpreter."""
    ids, stacks = self._token_lora_indices[: len(x)], [*zip(lora_a_stacked, lora_b_stacked, strict=True)]
    for slot in ids.unique():
        parts = [(x.float() @ a[slot, 0].float().T).to(x.dtype) @ b[slot, 0].T for a, b in stacks]
        y += scale * (ids == slot)[:, None] * torch.cat(parts, 1)


def gate_and_quantize(values, x, scales, *_):
    interpreter.gate("silu", gated := torch.empty(values.shape, dtype=x.dtype), x)
    engine_kernels.quantize(gated, values, scales)


class Engine(two_ranks_engine.Engine):
    def prepare(self):
        vllm_served_on_cpu.install(monkeypatch := pytest.MonkeyPatch(), f"{__name__}.Worker")
        stand_in.install(monkeypatch)
        lora_on_cpu.install(monkeypatch)
        monkeypatch.setattr(lora_on_cpu.punica_gpu.PunicaWrapperGPU, "add_lora_linear", add_lora_linear)
        monkeypatch.setattr(torch.ops._C, "silu_and_mul_per_block_quant", gate_and_quantize, raising=False)
        moe_workers.workspace.init_workspace_manager(torch.device("cpu"))

    def options(self, case, rank):
        compilation = COMPILED if case.compiled and rank is not None else EAGER
        return super().options(case, rank) | {"compilation_config": compilation}


start = Engine
