"""Real vLLM, told that the CPU is an H100. Importing this replaces its platform and its CUDA kernels."""
# ruff: noqa: E402

from types import SimpleNamespace

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum
from vllm.scalar_type import ScalarType

from tests.dispatch.integrations import engine_kernels
from tests.dispatch.integrations.marlin_kernels import MarlinOnCpu


class StandInPlatform(Platform):
    _enum = PlatformEnum.UNSPECIFIED
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "A stand-in"

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = f"{__name__}.Worker"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def supports_fp8(cls):
        return True

    @classmethod
    def support_deep_gemm(cls):
        return True

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def use_custom_op_collectives(cls):
        return True

    def is_cuda_alike(self):
        """It would make vLLM put tensors on a GPU."""
        return False


vllm.platforms._current_platform = StandInPlatform()
library = torch.library.Library("_C", "FRAGMENT")


def define(schema, run):
    name = library.define(schema)
    library.impl(name, run, "CPU")
    library.impl(name, lambda *_: None, "Meta")


def cutlass(out, a, b, scale_a, scale_b, bias):
    scale_w = scale_b.flatten() if scale_b.numel() in (1, b.shape[1]) else scale_b.t()
    out.copy_(engine_kernels.scaled_mm("cutlass", a, b.t(), scale_a, scale_w, bias))


def group_quantize(x, values, scales, group, eps, low, high, e8m0, *_):
    engine_kernels.quantize(x, values, scales, e8m0=e8m0)


def flashinfer(input, weight, weight_scale, out_dtype, input_scale=None):
    """Like the real one, it reads the token scales from their address: token-fastest, with M padded to 4."""
    m, k = input.shape
    scales = torch.ones(1) if input_scale is None else input_scale.as_strided((m, k // 128), (1, m + -m % 4))
    assert input.is_contiguous() and weight.is_contiguous() and weight_scale.is_contiguous()
    return engine_kernels.scaled_mm("flashinfer", input, weight, scales, weight_scale).to(out_dtype)


define("cutlass_scaled_mm(Tensor! out, Tensor a, Tensor b, Tensor sa, Tensor sb, Tensor? bias) -> ()", cutlass)
define(
    "static_scaled_fp8_quant(Tensor! q, Tensor x, Tensor scale, int[]? group) -> ()",
    lambda values, x, scale, _: engine_kernels.quantize_by(x, values, scale),
)
for name in ("dynamic_scaled_fp8_quant", "dynamic_per_token_scaled_fp8_quant"):
    define(
        f"{name}(Tensor! q, Tensor x, Tensor! scale, Tensor? most=None) -> ()",
        lambda values, x, scales, _=None: engine_kernels.quantize(x, values, scales),
    )
for query in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
    library.impl(library.define(f"{query}(int capability) -> bool"), lambda _: True, "CompositeExplicitAutograd")
define(
    "per_token_group_fp8_quant(Tensor x, Tensor! q, Tensor! s, int group, float eps, float low, float high, bool e8m0,"
    " bool column_major, bool tma_aligned) -> ()",
    group_quantize,
)
library.impl(
    library.define("machete_prepack_B(Tensor B, ScalarType a_type, int b_type, ScalarType? scales_type) -> Tensor"),
    lambda words, *_: engine_kernels.machete_prepack(words),
    "CPU",
)
library.impl(
    library.define(
        "machete_mm(Tensor A, Tensor B, int b_type, ScalarType? out_type, Tensor? group_scales, Tensor? group_zeros,"
        " int? group_size, Tensor? channel_scales, Tensor? token_scales, str? schedule) -> Tensor"
    ),
    lambda a, b, b_type, _, *groups: engine_kernels.machete(a, b, ScalarType.from_id(b_type).bias, *groups[:3]),
    "CPU",
)

# These choose their imports by platform, and would load CUDA's libraries.
import vllm.compilation.backends
from vllm import _custom_ops, distributed
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import set_current_vllm_config
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization import auto_awq
from vllm.model_executor.layers.quantization.utils import fp8_utils, marlin_utils, marlin_utils_test
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import ModelRegistry, llama
from vllm.utils import deep_gemm
from vllm.utils import flashinfer as vllm_flashinfer
from vllm.v1.worker.worker_base import WorkerBase

StandInPlatform._enum = PlatformEnum.CUDA
ModelRegistry.register_model("LlamaForCausalLM", llama.LlamaForCausalLM)  # or a new process would inspect it
FixFunctionalizationPass.__call__ = lambda *_: None  # it names CUDA ops that are not here
torch._inductor.config.cpp.vec_isa_ok = False  # vector code takes minutes to compile
# As on a GPU, the result is a new tensor. The compiler relies on that, and reuses the input's memory.
DeviceCommunicatorBase.all_reduce = lambda self, x, reduce=DeviceCommunicatorBase.all_reduce: reduce(self, x.clone())
deep_gemm.has_deep_gemm = lambda: True
deep_gemm._import_deep_gemm = lambda: SimpleNamespace(
    fp8_gemm_nt=engine_kernels.deep_gemm,
    transform_sf_into_required_layout=lambda sf, **_: sf,
    get_mk_alignment_for_contiguous_layout=lambda: 128,
)
fp8_kernels = getattr(linear, "scaled_mm", None) or linear.fp8  # by release
fp8_kernels.cutlass.CUTLASS_BLOCK_FP8_SUPPORTED = True
fp8_kernels.flashinfer.flashinfer_fp8_blockscale_gemm = vllm_flashinfer.flashinfer_fp8_blockscale_gemm = flashinfer
for module in (fp8_utils, fp8_kernels.pytorch, auto_awq):
    module.current_platform = type("OnGpu", (StandInPlatform,), {"is_cuda_alike": lambda _: True})()


MARLIN = MarlinOnCpu(marlin_utils, marlin_utils_test)
_custom_ops.gptq_marlin_repack = MARLIN.gptq_repack
marlin_utils.num_compute_units = lambda _: 132


def marlin_gemm(a, _, packed, bias, scales, *others):
    """Releases differ in the tensors for quantised activations and for act-order."""
    at = next(at for at, each in enumerate(others) if isinstance(each, int))
    zero_points, *act_order, workspace = (each for each in others[:at] if each is not None)
    assert not any(each.numel() for each in act_order)
    assert others[at + 1 : at + 4] == (len(a), scales.shape[1], a.shape[1])
    return MARLIN.gemm(a, packed, scales, zero_points, ScalarType.from_id(others[at]).bias, workspace, bias)


torch.ops._C.marlin_gemm = marlin_gemm
if hasattr(marlin_utils, "_marlin_gemm"):
    torch.library.register_kernel("vllm::marlin_gemm", "cpu", marlin_utils._marlin_gemm)


class Worker(WorkerBase):
    """vLLM's loader without its model runner, which needs a GPU."""

    with_lora_layers = False

    def init_device(self):
        size = self.parallel_config.tensor_parallel_size
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(size, self.rank, self.distributed_init_method, 0, "gloo")
            distributed.initialize_model_parallel(size)

    def load_model(self):
        with set_current_vllm_config(self.vllm_config), torch.compiler.set_stance("force_eager"):
            self.model = get_model(vllm_config=self.vllm_config)
            if self.with_lora_layers:
                from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

                self.loras = LRUCacheWorkerLoRAManager(self.vllm_config, torch.device("cpu"), {})
                self.model = self.loras.create_lora_manager(self.model, self.vllm_config)

    def get_model(self):
        return self.model

    def determine_available_memory(self):
        return 10 << 30

    def compile_or_warm_up_model(self):
        """Tests make their own calls first."""
