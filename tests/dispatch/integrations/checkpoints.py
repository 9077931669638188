"""A tiny Llama on disk in each format that the plugins serve, and what its layers should compute."""

import json

import torch
from safetensors.torch import save_file

from tests.dispatch.integrations.int4_checkpoints import SCHEMES

FP8 = torch.float8_e4m3fn
HIDDEN, INTERMEDIATE, VOCABULARY, LAYERS = 256, 1280, 1024, 2
SHAPES = {
    "self_attn.q_proj": (512, HIDDEN),
    "self_attn.k_proj": (512, HIDDEN),
    "self_attn.v_proj": (512, HIDDEN),
    "self_attn.o_proj": (HIDDEN, 512),
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}
FUSED = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj": ("self_attn.o_proj",),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj": ("mlp.down_proj",),
}
DENSE_LAYERS = LAYERS * len(FUSED) + 1
FORMATS = ("bf16", "fp16", "row", "tensor", "compressed-tensor", "block")

_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}


def compressed(weights, inputs):
    scheme = {
        "targets": ["Linear"],
        "weights": _E4M3 | {"strategy": weights, "dynamic": False},
        "input_activations": _E4M3 | {"strategy": inputs, "dynamic": inputs == "token"},
    }
    groups = {"format": "float-quantized", "config_groups": {"all": scheme}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors"} | groups


QUANTIZATION = {
    "row": compressed("channel", "token"),
    "compressed-tensor": compressed("tensor", "tensor"),
    "tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


def dtype_of(form):
    return SCHEMES[form].dtype if form in SCHEMES else torch.float16 if form == "fp16" else torch.bfloat16


def write(folder, form, seed=0):
    """Gives each layer's weight and bias in fp32, by the name that the engines use. Attention has biases."""
    torch.manual_seed(seed)
    dtype = dtype_of(form)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 256,
        "attention_bias": True,
        "tie_word_embeddings": False,
        "dtype": str(dtype).removeprefix("torch."),
    }
    if form in QUANTIZATION or form in SCHEMES:
        config["quantization_config"] = QUANTIZATION.get(form) or SCHEMES[form].config
    stored = {f"{name}.weight": torch.randn(VOCABULARY, HIDDEN).to(dtype) for name in ("model.embed_tokens", "lm_head")}
    stored["model.norm.weight"] = torch.ones(HIDDEN, dtype=dtype)
    expected = {"lm_head": (stored["lm_head.weight"].float(), 0)}
    for prefix in (f"model.layers.{index}" for index in range(LAYERS)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            stored[f"{prefix}.{norm}.weight"] = torch.ones(HIDDEN, dtype=dtype)
        for fused, parts in FUSED.items():
            weights, biases = [], []
            for part in parts:
                tensors, weight = layer_tensors(form, dtype, *SHAPES[part])
                if part.startswith("self_attn"):
                    tensors["bias"] = torch.randn(len(weight)).to(dtype)
                    biases.append(tensors["bias"].float())
                stored |= {f"{prefix}.{part}.{name}": tensor for name, tensor in tensors.items()}
                weights.append(weight)
            expected[f"{prefix}.{fused}"] = torch.cat(weights), torch.cat(biases) if biases else 0
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    return expected


def layer_tensors(form, dtype, n, k):
    if form in SCHEMES:
        return SCHEMES[form].layer_tensors(n, k)
    if form not in QUANTIZATION:
        weight = (torch.randn(n, k) / 16).to(dtype)
        return {"weight": weight}, weight.float()
    values = torch.randn(n, k).to(FP8)
    scales = (0.25 + torch.rand({"row": (n, 1), "block": (n // 128, k // 128)}.get(form, ()))) / 16
    tensors = {"weight": values, "weight_scale_inv" if form == "block" else "weight_scale": scales}
    if not scales.dim():
        tensors["input_scale"] = torch.tensor(0.05)
    return tensors, values.float() * spread(scales, n, k)


def spread(scales, rows, columns):
    """A scale for each element."""
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    return scales.repeat_interleave(rows // len(scales), 0).repeat_interleave(columns // scales.shape[1], 1)


def weights_of(form, shards=1, fp8_op=None):
    """The op, N and K of each distinct layer on one of `shards` workers. The usual FP8 op is vLLM's."""
    half = "fp16" if dtype_of(form) == torch.float16 else "bf16"
    usual = {"row": "fp8_row_fast", "block": "fp8_block"}.get(form, "fp8_tensor_fast")
    op = (fp8_op or usual) if form in QUANTIZATION else SCHEMES[form].op if form in SCHEMES else half
    found = [(half, VOCABULARY // shards, HIDDEN)]
    for parts in FUSED.values():
        n, k = sum(SHAPES[part][0] for part in parts), SHAPES[parts[0]][1]
        found.append((op, n // shards, k) if len(parts) > 1 else (op, n, k // shards))
    return found


def assert_close(out, expected, tolerance=0.06):
    assert out.shape == expected.shape
    assert (out.float() - expected.float()).norm() <= tolerance * expected.float().norm()
