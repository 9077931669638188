"""vLLM's `lora_shrink` and `lora_expand` outside an engine, for the tuner to race."""

from collections.abc import Callable, Sequence

from torch import Tensor
from vllm.config.lora import LoRAConfig
from vllm.lora.ops.triton_ops import utils
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

Stacks = Sequence[Tensor]

_displaced: list[object] = []
"""vLLM's outdated tables of stack addresses, kept alive because an earlier CUDA graph may still read them."""


def adder(x: Tensor, ids: Tensor, copies: Sequence[tuple[Stacks, Stacks]]) -> Callable[[Tensor, Stacks, Stacks], None]:
    """Return a function that adds the LoRA updates to a GEMM's output, given the A and B stacks of one of `copies`."""
    for copy in copies:  # vLLM caches a stack's sizes by its address, where another stack may have been before
        for known, stacks in zip((utils._LORA_A_PTR_DICT, utils._LORA_B_PTR_DICT), copy, strict=True):
            _displaced.append(known.pop(tuple(each.data_ptr() for each in stacks), None))
    config = LoRAConfig(max_loras=len(copies[0][0][0]))
    wrapper = PunicaWrapperGPU(len(x), len(x), x.device, lora_config=config)
    wrapper.token_mapping_meta.prepare_tensors(ids)
    return lambda out, a, b: wrapper.add_lora_linear(out, x, a, b, 1.0, tuple(each.shape[1] for each in b))
