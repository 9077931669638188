"""Real SGLang, told that the CPU is an H100. Importing this replaces its CUDA kernels and its runner's loading."""

import sglang.srt.utils
import torch
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.hardware_backend.gpu.quantization import awq_kernels, gptq_kernels
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.quantization import fp8, fp8_utils, marlin_utils, utils
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16
from sglang.srt.layers.quantization.gptq import gptq
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader import get_model, loader
from sglang.srt.models import llama
from sglang.srt.server_args import ServerArgs
from sglang.test import test_marlin_utils

from dispatch.integrations.block_scales import tma_aligned
from tests.dispatch.integrations import engine_kernels
from tests.dispatch.integrations.checkpoints import FP8
from tests.dispatch.integrations.marlin_kernels import MarlinOnCpu

MARLIN = MarlinOnCpu(marlin_utils, test_marlin_utils)


def fp8_scaled_mm(mat_a, mat_b, scales_a, scales_b, out_dtype, bias=None):
    assert scales_b.numel() == mat_b.shape[1]
    return engine_kernels.scaled_mm("cutlass", mat_a, mat_b.t(), scales_a, scales_b.flatten(), bias).to(out_dtype)


def torch_scaled_mm(a, b, scale_a, scale_b, bias=None, *, out_dtype):
    return engine_kernels.scaled_mm("torch", a, b.t(), scale_a, scale_b, bias).to(out_dtype)


def quantize(x, scale=None, *, repeat_scale=False, **_):
    values = torch.empty_like(x, dtype=FP8)
    if scale is None:
        engine_kernels.quantize(x, values, scale := torch.empty(x.shape[0], 1, dtype=torch.float32))
    else:
        engine_kernels.quantize_by(x, values, scale)
    return values, scale.repeat(x.shape[0], 1) if repeat_scale else scale


def group_quantize(x, size, **_):
    values, scales = torch.empty_like(x, dtype=FP8), tma_aligned(torch.empty(x.shape[0], x.shape[1] // size))
    engine_kernels.quantize(x, values, scales)
    return values, scales


def quantize_rows(x, group_size):
    assert group_size == x.shape[1]
    return quantize(x)


def deep_gemm(a, scale_a, weight, scale_w, out, *_):
    deep_gemm_wrapper.gemm_nt_f8f8bf16((a, scale_a), (weight, scale_w), out)


def marlin_gemm(a, _, packed, scales, __, zero_points, g_idx, order, workspace, code_type, **sizes):
    assert (g_idx.numel(), order.numel(), sizes["size_n"], sizes["size_k"]) == (0, 0, scales.shape[1], a.shape[1])
    return MARLIN.gemm(a, packed, scales, zero_points, code_type.bias, workspace)


def marlin_workspace(device, max_blocks_per_sm=1):
    return torch.zeros(132 * max_blocks_per_sm, dtype=torch.int32)


class Llama(llama.LlamaForCausalLM):
    def named_parameters(self, *arguments, **options):
        """Its loader looks for a block scale without the last part of its name."""
        return ((name.removesuffix("_inv"), each) for name, each in super().named_parameters(*arguments, **options))


def load_model(runner):
    """SGLang's loader, without the parts of the runner that need a GPU."""
    given = runner.server_args
    runner.load_config = LoadConfig(given.load_format)
    runner.model_config = ModelConfig(given.model_path, quantization=given.quantization)
    runner.model = get_model(
        model_config=runner.model_config, load_config=runner.load_config, device_config=DeviceConfig("cpu")
    )


def start(folder, **options):
    return start_runner(folder, **options).model


def start_runner(folder, rank=0, **options):
    runner = ModelRunner.__new__(ModelRunner)
    runner.server_args, runner.is_draft_worker = ServerArgs(str(folder), device="cpu", **options), False
    place = {"ranks": runtime_context.SpawnRanks(world_rank=rank)} if hasattr(runtime_context, "SpawnRanks") else {}
    runtime_context.publish(runner.server_args, role="scheduler", **place)
    if not parallel_state.model_parallel_is_initialized():
        size = runner.server_args.tp_size
        parallel_state.init_distributed_environment(size, rank, f"file://{folder}/store", 0, "gloo")
        parallel_state.initialize_model_parallel(*() if place else (size,))  # newer releases read what was published
    runner.load_model()
    engine_kernels.ran.clear()
    return runner


ModelRunner.load_model = load_model
Scheduler.get_init_info = lambda _: {}
loader.get_model_architecture = lambda _: (Llama, "LlamaForCausalLM")  # or it imports every model
llama.get_rope = lambda *_, **__: None  # attention does not run here
torch.cuda.get_device_capability = sglang.srt.utils.get_device_capability = lambda *_, **__: (9, 0)
deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM = True
deep_gemm_wrapper.gemm_nt_f8f8bf16 = engine_kernels.deep_gemm
torch._scaled_mm = torch_scaled_mm
torch.library.register_kernel("sglang::deep_gemm_fp8_fp8_bf16_nt", "cpu", deep_gemm)
fp8_utils.get_w8a8_channelwise_fp8_config = lambda **_: None  # Triton configs, which it finds by the GPU's name
fp8.cutlass_fp8_supported = fp8_utils.cutlass_fp8_supported = lambda: True
fp8_utils.apply_fp8_linear.__defaults__ = tuple(
    True if at == 3 else default for at, default in enumerate(fp8_utils.apply_fp8_linear.__defaults__)
)  # its cutlass_fp8_supported was fixed at import
fp8_utils.fp8_scaled_mm = fp8_scaled_mm
fp8_utils.scaled_fp8_quant = fp8_utils.static_quant_fp8 = utils.scaled_fp8_quant = quantize
fp8_utils.sglang_per_token_group_quant_fp8 = group_quantize
marlin_utils.gptq_marlin_gemm, marlin_utils.get_device_capability = marlin_gemm, torch.cuda.get_device_capability
marlin_utils._is_cuda = awq._is_cuda = gptq._is_cuda = True
awq_kernels.awq_marlin_repack = MARLIN.awq_repack
gptq_kernels.gptq_marlin_repack = compressed_tensors_wNa16.gptq_marlin_repack = MARLIN.gptq_repack
for module in (marlin_utils, awq_kernels, gptq_kernels, compressed_tensors_wNa16):
    module.marlin_make_workspace = marlin_workspace
