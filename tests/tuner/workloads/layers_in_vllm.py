"""Run by vLLM's Python: builds each model on the meta device as rank 0, and writes down its weights.

Its arguments are a JSON file of cases, each [folder, tp, expert parallelism], and a file for one answer a line.
"""

import json
import re
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class NoGpu(Platform):
    """Nothing runs, so no kernel has to be at hand."""

    _enum = PlatformEnum.UNSPECIFIED
    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def current_device(cls):
        return torch.device("meta")


vllm.platforms._current_platform = NoGpu()

from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.config.lora import LoRAConfig  # noqa: E402
from vllm.distributed import parallel_state  # noqa: E402
from vllm.lora.utils import from_layer  # noqa: E402
from vllm.model_executor.layers.attention import Attention, MLAAttention  # noqa: E402
from vllm.model_executor.layers.fused_moe import config as moe_config  # noqa: E402
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe_method  # noqa: E402
from vllm.model_executor.layers.linear import LinearBase  # noqa: E402
from vllm.model_executor.layers.logits_processor import LogitsProcessor  # noqa: E402
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402
from vllm.model_executor.models import registry, supports_lora  # noqa: E402
from vllm.model_executor.utils import get_packed_modules_mapping  # noqa: E402


def no_weights(self, *_, **__):
    torch.nn.Module.__init__(self)
    self.impl = mock.MagicMock()


Attention.__init__ = MLAAttention.__init__ = no_weights
registry._run_in_subprocess = lambda call: call()
moe_config.current_platform = mock.Mock(wraps=NoGpu(), is_cuda_alike=lambda: True)
moe_method.select_unquantized_moe_backend = lambda **_: (moe_method.UnquantizedMoeBackend.TRITON, None)
torch.cuda.Event = torch.cuda.Stream = torch.Event = mock.MagicMock
torch.set_default_dtype(torch.bfloat16)


def group(size):
    ranks = mock.MagicMock(world_size=size, rank=0, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    ranks.device_group.size.return_value, ranks.device_group.rank.return_value = size, 0
    return ranks


def build(folder, tp, expert_parallel):
    model = ModelConfig(folder, skip_tokenizer_init=True, dtype="bfloat16", max_model_len=128, enforce_eager=True)
    config = VllmConfig(model_config=model)
    config.parallel_config.tensor_parallel_size, config.parallel_config.enable_expert_parallel = tp, expert_parallel
    model.verify_with_parallel_config(config.parallel_config)
    with ExitStack() as stack:
        for name in ("_WORLD", "_TP", "_EP", "_PP", "_DP", "_DCP", "_PCP"):
            size = tp if name in ("_WORLD", "_TP", "_EP") else 1
            stack.enter_context(mock.patch.object(parallel_state, name, group(size), create=True))
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(torch.device("meta"))
        return initialize_model(config)


def lora_slices(layer, parts):
    wrapped = from_layer(layer, 1, LoRAConfig(max_lora_rank=8, lora_dtype=torch.bfloat16), parts)
    return len(getattr(wrapped, "lora_a_stacked", ()))


def weights_of(model):
    """Of the language model, as [name, N, K, slices of LoRA adapters, count]."""
    packed, has_lora = get_packed_modules_mapping(model), supports_lora(model)
    model = getattr(model, "language_model", model)
    found, modules = Counter(), dict(model.named_modules())
    for name, module in modules.items():
        name = re.sub(r".*?\.\d+\.", "", name, count=1)
        if isinstance(module, LinearBase | torch.nn.Linear) and module.weight.dim() == 2:
            slices = has_lora and lora_slices(module, packed.get(name.rpartition(".")[2], []))
            found[name, *module.weight.shape, slices] += 1
        for part in ("w13_weight", "w2_weight"):
            if (stacked := module._parameters.get(part)) is not None:
                found[part, *stacked.shape[1:], 0] += len(stacked)
    if any(isinstance(module, LogitsProcessor) for module in modules.values()):
        kinds = (ParallelLMHead, VocabParallelEmbedding)  # a tied head is the embedding
        head = next(each for kind in kinds for each in modules.values() if isinstance(each, kind))
        found["head", *head.weight.shape, 0] = 1
    return [[*weight, count] for weight, count in found.items()]


with open(sys.argv[2], "w", buffering=1) as answers:
    for case in json.loads(Path(sys.argv[1]).read_text()):
        try:
            answer = weights_of(build(*case))
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        print(json.dumps([case, answer]), file=answers)
