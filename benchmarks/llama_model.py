"""A Llama-3.1-8B-shaped `transformers` model with random weights, patched and not: `python benchmarks/llama_model.py`.

Each step runs as a CUDA graph. Decoding attends to 512 cached tokens. It needs a tuned GPU with 48 GB.
"""

import copy
import random
import statistics

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig

import dispatch
from tuning_tables.models.presets import PRESETS

CONTEXT, ROUNDS = 512, 15
STEPS = {"decode, batch 1": (1, 1), "decode, batch 16": (16, 1), "decode, batch 64": (64, 1), "prefill 2048": (1, 2048)}
CACHES: dict[tuple[int, int], Tensor] = {}


def cached_attention(module, query: Tensor, key: Tensor, value: Tensor, *_, **__) -> tuple[Tensor, None]:
    """Attention with a cache at fixed addresses and no mask, which a graph can capture."""
    batch, heads, tokens, width = key.shape
    if tokens == 1:
        if (place := (batch, module.layer_idx)) not in CACHES:
            CACHES[place] = torch.randn(2, batch, heads, CONTEXT, width, device=key.device, dtype=key.dtype)
        CACHES[place][0, :, :, -1:], CACHES[place][1, :, :, -1:] = key, value
        key, value = CACHES[place]
    out = functional.scaled_dot_product_attention(query, key, value, is_causal=tokens > 1, enable_gqa=True)
    return out.transpose(1, 2), None


@torch.compile(dynamic=False)
def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


class TorchFp8Linear(torch.nn.Module):
    """The same weights on torch's row-wise `_scaled_mm`, behind a compiled quantise step."""

    def __init__(self, ours: dispatch.nn.Fp8Linear) -> None:
        super().__init__()
        self.weight, self.scales = ours.weight.t(), ours.scales.t()

    def forward(self, x: Tensor) -> Tensor:
        rows, scale = quantize(x.reshape(-1, x.shape[-1]))
        return torch._scaled_mm(rows, self.weight, scale, self.scales, out_dtype=x.dtype).view(*x.shape[:-1], -1)


def twin(model: torch.nn.Module) -> torch.nn.Module:
    """Return a copy of the model that shares its tensors."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def build_models(sizes: dict, device: str) -> dict[str, torch.nn.Module]:
    AttentionInterface.register("cached", cached_attention)
    config = LlamaConfig(**sizes, max_position_embeddings=8192)
    with torch.device(device):
        plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="cached").eval()
    models = {"bf16 torch": plain, "bf16 ours": twin(plain), "fp8 torch": twin(plain), "fp8 ours": twin(plain)}
    dispatch.patch(models["bf16 ours"])
    print(dispatch.patch(models["fp8 ours"], quantize="fp8"))
    for name, layer in models["fp8 ours"].named_modules():
        if isinstance(layer, dispatch.nn.Fp8Linear):
            models["fp8 torch"].set_submodule(name, TorchFp8Linear(layer))
    return models


def step(model: torch.nn.Module, tokens: Tensor) -> Tensor:
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None] + (CONTEXT - 1) * (tokens.shape[1] == 1)
    return model(tokens, position_ids=positions, use_cache=False, logits_to_keep=1).logits


def outside_torch_mb() -> float:
    """Return the GPU memory that torch's allocator does not hold: loaded kernels and library handles."""
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved()) / 2**20


def race(graphs: dict[str, torch.cuda.CUDAGraph]) -> dict[str, float]:
    marks = []
    for name in (name for _ in range(ROUNDS) for name in random.sample(list(graphs), len(graphs))):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graphs[name].replay()
        end.record()
        marks.append((name, start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for who, start, end in marks if who == name) for name in graphs
    }


@torch.no_grad()
def main() -> None:
    models = build_models(PRESETS["llama-8b-bf16"].config, "cuda")
    before = outside_torch_mb()
    for name in ("bf16 ours", "fp8 ours"):
        dispatch.warmup(models[name])
    loaded, most_extra = outside_torch_mb() - before, 0.0
    for title, shape in STEPS.items():
        tokens, graphs, logits, peaks = torch.randint(128256, shape, device="cuda"), {}, {}, {}
        for name, model in models.items():
            step(model, tokens)
            graphs[name], held = torch.cuda.CUDAGraph(), torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            with torch.cuda.graph(graphs[name]):
                logits[name] = step(model, tokens)
            peaks[name] = (torch.cuda.max_memory_allocated() - held) / 2**20
        times = race(graphs)
        for form in ("bf16", "fp8"):
            ours, theirs = f"{form} ours", f"{form} torch"
            likeness = functional.cosine_similarity(logits[ours].flatten().float(), logits[theirs].flatten().float(), 0)
            most_extra = max(most_extra, peaks[ours] - peaks[theirs])
            print(
                f"{title:17} {form:4} {times[ours]:6.2f} ms, torch {times[theirs]:6.2f} ms: "
                f"{times[theirs] / times[ours]:.3f} times; cosine of the logits {likeness:.4f}"
            )
    stats = dispatch.stats()
    print(f"{stats.hits} hits, {stats.torch_hits} of them torch's; {stats.misses} misses")
    print(f"Extra GPU memory: {loaded:.0f} MB of kernels, and {most_extra:.0f} MB of tensors at the peak")


if __name__ == "__main__":
    main()
