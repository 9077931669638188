"""Checks the int4 checkpoint readers against the quantisers' own code, on the CPU.

    python -m tools.check_quantisers autoawq|gptqmodel|llmcompressor FOLDER [--model NAME] [--scheme NAME] [--fixture]

It quantises the first layers of a trained model in several schemes, and saves each checkpoint in FOLDER. For each:
- every weight that we read must equal the one that the quantiser dequantises, bit for bit;
- a model of `Int4Linear` layers must give the logits of the quantiser's own model, to within fp16's rounding;
- `tuner shapes` must list the keys of those weights.

The quantisers pin different releases of transformers, so give each a virtual environment that also has this project.
Only the model is downloaded: the calibration text is this project's docs.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from dispatch import int4
from dispatch.nn import Int4Linear
from tests.quantised_layers import FIXTURE, FIXTURE_SCHEMES, digest, under
from tuning_tables import InputError

LAYERS, SAMPLES, SAMPLE_TOKENS = 2, 16, 128
FIXTURE_LAYER, FIXTURE_ROWS = "model.layers.0.self_attn.k_proj", 16
_LOGIT_TOLERANCE = 4 * torch.finfo(torch.float16).eps
"""As a share of the largest logit. The same weights, transposed, may be added up in another order."""
_FUSED = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",))
_Grouping = tuple[int, int, int, int]
"""A weight's N, K, group size and zero points, as its key has them."""


class Quantized(NamedTuple):
    """A quantised model, as its own quantiser runs it."""

    model: Callable[[Tensor], Any]
    weights: dict[str, Tensor]
    """Each quantised layer's matrix [N, K], by the quantiser's own dequantising."""


def autoawq(base: Path, out: Path, samples: list[list[int]], scheme: dict[str, Any]) -> Quantized:
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import WQLinear_GEMM, gemm
    from awq.utils.packing_utils import dequantize_gemm

    gemm.TRITON_AVAILABLE = False  # or its layers would use Triton on the CPU too
    model = AutoAWQForCausalLM.from_pretrained(str(base), device_map="cpu")
    config = {"w_bit": 4, "version": "GEMM", **scheme}
    model.quantize(AutoTokenizer.from_pretrained(base), config, samples[:2], max_calib_seq_len=SAMPLE_TOKENS)
    model.save_quantized(str(out))
    for parameter in model.model.parameters():
        parameter.data = parameter.data.half()  # as its scales are
    layers = {name: each for name, each in model.model.named_modules() if isinstance(each, WQLinear_GEMM)}
    weights = {
        name: dequantize_gemm(each.qweight, each.qzeros, each.scales, 4, each.group_size).t()
        for name, each in layers.items()
    }
    return Quantized(model.model.cpu(), weights)


def gptqmodel(base: Path, out: Path, samples: list[list[int]], scheme: dict[str, Any]) -> Quantized:
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # its default is too few to import it on two cores
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    os.chdir(out.parent)  # it writes logs to the working folder
    model = GPTQModel.load(str(base), QuantizeConfig(bits=4, offload_to_disk=False, **scheme), device="cpu")
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples], backend=BACKEND.TORCH)
    model.save(str(out))
    loaded = GPTQModel.load(str(out), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    layers = {name: each for name, each in loaded.named_modules() if hasattr(each, "qweight")}
    return Quantized(loaded, {name: each.dequantize_weight().t() for name, each in layers.items()})


def llmcompressor(base: Path, out: Path, samples: list[list[int]], scheme: dict[str, Any]) -> Quantized:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier
    from transformers import CompressedTensorsConfig

    groups = {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", **scheme}}}
    recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"], actorder=scheme.get("actorder"))
    dataset = Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * len(ids) for ids in samples]})
    oneshot(model=str(base), dataset=dataset, recipe=recipe, num_calibration_samples=len(samples), output_dir=str(out))
    decompress = CompressedTensorsConfig(run_compressed=False)
    loaded = AutoModelForCausalLM.from_pretrained(out, quantization_config=decompress)
    layers = {name: each for name, each in loaded.named_modules() if hasattr(each, "weight_scale")}
    return Quantized(loaded, {name: each.weight.detach() for name, each in layers.items()})


SCHEMES: dict[Callable[..., Quantized], list[dict[str, Any]]] = {
    autoawq: [{"q_group_size": size} for size in (32, 64)],
    gptqmodel: [
        *({"group_size": 32, "sym": sym, "format": form} for form in ("gptq", "gptq_v2") for sym in (True, False)),
        *({"group_size": size, "sym": sym} for size, sym in ((64, False), (128, True), (128, False))),
        {"group_size": -1, "act_group_aware": False},
        {"group_size": 64, "desc_act": True},
        {"group_size": -1, "desc_act": True},
    ],
    llmcompressor: [
        *({"group_size": size, "symmetric": sym} for size in (32, 64) for sym in (True, False)),
        *({"strategy": "channel", "symmetric": sym} for sym in (True, False)),
        {"group_size": 64, "actorder": "weight"},
    ],
}


def read_layer(config: dict[str, Any], tensors: dict[str, Tensor]) -> int4.Int4Weight:
    """Return one layer's weight, given its checkpoint's `quantization_config` and all of the layer's tensors."""
    if config["quant_method"] == "gptq":
        return int4.from_gptq(**tensors, checkpoint_format=config["checkpoint_format"])
    return (int4.from_awq if config["quant_method"] == "awq" else int4.from_compressed_tensors)(**tensors)


def rebuild(base: Path, stored: dict[str, Tensor], weights: dict[str, int4.Int4Weight]) -> nn.Module:
    """Return the model with `Int4Linear` layers. Its other tensors are the checkpoint's, since AWQ changes norms."""
    model = AutoModelForCausalLM.from_pretrained(base, torch_dtype=next(iter(weights.values())).dtype)
    model.load_state_dict(stored, strict=False)
    for name, weight in weights.items():
        model.set_submodule(name, Int4Linear.from_weight(weight))
    return model


def listed_groupings(folder: Path, *options: str) -> set[_Grouping]:
    """Return the int4 weights that `tuner shapes` lists for a checkpoint."""
    command = [sys.executable, "-m", "tuner", "shapes", "--model", str(folder), "--json", *options]
    shapes = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return {grouping(each) for each in shapes if each["op"].startswith("int4")}


def check(base: Path, folder: Path, theirs: Quantized, tokens: Tensor) -> tuple[str, list[str]]:
    """Return a summary of one saved checkpoint, and its faults."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    stored = load_file(folder / "model.safetensors")
    try:
        weights = {name: read_layer(config, under(name, stored)) for name in theirs.weights}
    except InputError as error:
        reorders = config.get("desc_act") and config["group_size"] != -1
        return f"refused: {error}", shape_faults(folder, config, set()) if reorders else ["it has no act-order"]
    faults = [f"{name} differs" for name in weights if not int4.dequantize(weights[name]).equal(theirs.weights[name])]
    with torch.no_grad():
        ours, expected = (model(tokens).logits.float() for model in (rebuild(base, stored, weights), theirs.model))
    difference = float((ours - expected).abs().max() / expected.abs().max())
    if not difference <= _LOGIT_TOLERANCE:
        faults.append("the logits differ")
    summary = f"{len(weights)} weights; the logits' error is {difference:.2g} of the largest logit"
    return summary, faults + shape_faults(folder, config, fused_groupings(weights))


def shape_faults(folder: Path, config: dict[str, Any], ours: set[_Grouping]) -> list[str]:
    """Return how `tuner shapes` departs from the weights that were read, with no engine and for vLLM."""
    in_vllm = ours if config.get("sym", True) else set()  # the plugin serves no asymmetric GPTQ
    return [
        f"{' '.join(['tuner shapes', *options])} lists {sorted(found - expected)} for {sorted(expected - found)}"
        for options, expected in (((), ours), (("--engine", "vllm"), in_vllm))
        if (found := listed_groupings(folder, *options)) != expected
    ]


def grouping(shape: dict[str, Any]) -> _Grouping:
    return shape["n"], shape["k"], shape.get("group_size", 128), shape.get("zero_points", 0)


def fused_groupings(weights: dict[str, int4.Int4Weight]) -> set[_Grouping]:
    """Return the groupings of the first layer's weights, joined as an engine joins them."""
    first = {name.rpartition(".")[2]: each for name, each in weights.items() if ".layers.0." in name}
    keys = (int4.concatenate([first[name] for name in names]).key for names in _FUSED)
    return {grouping({"n": key.n, "k": key.k, **dict(key.dims)}) for key in keys}


def add_to_fixture(folder: Path, theirs: Quantized) -> None:
    """Store the first output channels of one layer for the tests, with a digest of their dequantised weights."""
    weight, layer = theirs.weights[FIXTURE_LAYER], under(FIXTURE_LAYER, load_file(folder / "model.safetensors"))
    axis, tensors = int("qweight" in layer), load_file(FIXTURE) if FIXTURE.exists() else {}
    layer.pop("weight_shape", None)
    for name, each in layer.items():
        cut = each.chunk(len(weight) // FIXTURE_ROWS, axis)[0] if each.dim() == 2 else each
        tensors[f"{folder.name}.{name}"] = cut.contiguous()
    tensors[f"{folder.name}.digest"] = digest(weight[:FIXTURE_ROWS])
    save_file({name: each.clone() for name, each in tensors.items()}, FIXTURE)


def save_first_layers(model: str, folder: Path) -> None:
    config = AutoConfig.from_pretrained(model, num_hidden_layers=LAYERS)
    AutoModelForCausalLM.from_pretrained(model, config=config, torch_dtype="auto").save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def main() -> None:
    quantisers = {each.__name__: each for each in SCHEMES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("quantiser", choices=quantisers)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model of Llama's form")
    parser.add_argument("--scheme", default="", help="run only the schemes whose names contain this")
    parser.add_argument("--fixture", action="store_true", help=f"renew this quantiser's layers in {FIXTURE.name}")
    options = parser.parse_args()
    quantise, base = quantisers[options.quantiser], options.folder / f"{options.quantiser}-base"
    save_first_layers(options.model, base)
    ids = AutoTokenizer.from_pretrained(base).encode((Path(__file__).parents[1] / "docs" / "tuning.md").read_text())
    *samples, unseen = (ids[at * SAMPLE_TOKENS :][:SAMPLE_TOKENS] for at in range(SAMPLES + 1))
    results = {}
    for scheme in SCHEMES[quantise]:
        name = "-".join([options.quantiser, *(f"{key}={value}" for key, value in scheme.items())])
        if options.scheme in name:
            theirs = quantise(base, options.folder / name, samples, scheme)
            results[name] = check(base, options.folder / name, theirs, torch.tensor([unseen]))
            if options.fixture and name in FIXTURE_SCHEMES:
                add_to_fixture(options.folder / name, theirs)
    for name, (summary, faults) in results.items():
        print(f"{'FAILED' if faults else 'passed'} {name}: {summary}", *faults, sep="\n    ")
    sys.exit(not results or any(faults for _, faults in results.values()))


if __name__ == "__main__":
    main()
