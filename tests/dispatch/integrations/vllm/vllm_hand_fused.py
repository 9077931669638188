"""CPU stand-ins for the Triton and CUDA kernels that Qwen3.5 and DeepSeek-V3.2 call from their own code in vLLM."""

from importlib.util import find_spec

import pytest
import torch
from torch.nn import functional
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.platforms import current_platform

from tests.dispatch.integrations import engine_kernels
from tests.dispatch.integrations.checkpoints import FP8

IS_PRESENT = find_spec("vllm.models.qwen3_5") is not None


def quantized(x, key):
    """Block scales are token-fastest and not padded, as the real kernels leave them."""
    (m, k), values = x.shape, torch.empty_like(x, dtype=FP8)
    scales = torch.empty(k // 128, m).t() if key == quant_utils.kFp8Dynamic128Sym else torch.empty(m, 1)
    engine_kernels.quantize(x, values, scales)
    return values, scales


def split_gates_from_quantizing(monkeypatch):
    """vLLM's kernels that do both at once are not here."""
    if IS_PRESENT:
        monkeypatch.setattr("vllm.model_executor.layers.fusion.fused_act_quant._FUSED_ACT_QUANT", {})


def gemma_norm(x, residual, weight, epsilon):
    """Like the real one, it adds into `residual`."""
    total = x if residual is None else residual.add_(x)
    return functional.rms_norm(total.float(), weight.shape, 1 + weight.float(), epsilon).to(x.dtype)


def gemma_norm_and_quantize(x, residual, weight, epsilon, scale, key, write_y):
    out = gemma_norm(x, residual, weight, epsilon)
    return *quantized(out, key), out if write_y else None


def output_gate(x, gate, scale=None, key=None):
    out = x * gate.sigmoid()
    return (out, None) if key is None else quantized(out, key)


def linear_attention(qkv, b, a, out, layer_name):
    """It needs no state, and depends on all of its inputs."""
    out.copy_(qkv[:, -out[0].numel() :].view_as(out) * (a + b).sigmoid()[..., None])


def install_qwen3_5(monkeypatch):
    _require_release(monkeypatch)
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
    from vllm.model_executor.models import qwen3_next
    from vllm.models.qwen3_5.nvidia import model

    monkeypatch.setattr(qwen_gdn_linear_attn, "aux_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "Event", object)
    monkeypatch.setattr(torch.ops.vllm, "qwen_gdn_attention_core", linear_attention)
    monkeypatch.setattr(model, "gemma_add_rms_norm", gemma_norm)
    monkeypatch.setattr(model, "gemma_add_rms_norm_quant", gemma_norm_and_quantize)
    monkeypatch.setattr(model, "fused_gdn_gated_rms_norm", lambda x, z, out, **_: out.copy_(x * z.sigmoid()))
    monkeypatch.setattr(qwen3_next, "fused_sigmoid_gate_mul", output_gate)

    def split(q_gate, k, *_, **__):
        q, gate = q_gate.chunk(2, -1)
        return q.contiguous(), k, gate

    monkeypatch.setattr(qwen3_next, "fused_qk_rmsnorm_rope_gate", split)


class LatentAttention(torch.nn.Module):
    """DeepSeek's three projections with nothing between them, since its sparse attention cannot be built on a CPU."""

    def __init__(self, vllm_config, config, prefix, **_):
        from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
        from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear

        super().__init__()
        named, heads = {"quant_config": vllm_config.quant_config, "prefix": prefix}, config.num_attention_heads
        self.rank, self.width = config.q_lora_rank, heads * config.v_head_dim
        latent = [self.rank, config.kv_lora_rank + config.qk_rope_head_dim]
        self.fused_qkv_a_proj = DeepSeekV2FusedQkvAProjLinear(config.hidden_size, latent, **named)
        self.q_b_proj = ColumnParallelLinear(self.rank, heads * config.qk_head_dim, bias=False, **named)
        self.o_proj = RowParallelLinear(self.width, config.hidden_size, bias=False, reduce_results=False, **named)

    def forward(self, positions, hidden_states):
        q = self.q_b_proj(self.fused_qkv_a_proj(hidden_states)[0][:, : self.rank].contiguous())[0]
        return self.o_proj(q[:, : self.width].contiguous())[0]


def install_deepseek_v3_2(monkeypatch):
    """Its routed experts, which have tests of their own, add nothing."""
    _require_release(monkeypatch)
    from vllm.models.deepseek_v32.nvidia import model

    def embed_and_norm(ids, table, chain_weight, eps):
        return table[ids], functional.rms_norm(table[ids], chain_weight.shape, chain_weight, eps)

    monkeypatch.setattr(model, "fused_embed_norm", embed_and_norm)
    monkeypatch.setattr(model, "DeepseekV32Attention", LatentAttention)
    monkeypatch.setattr(model.DeepseekV2MoE, "forward", lambda moe, x: moe.shared_experts(x))


def _require_release(monkeypatch):
    if not IS_PRESENT:
        pytest.skip("this release compiles these models")
    monkeypatch.setattr(type(current_platform), "current_device", lambda _: "cpu", raising=False)
