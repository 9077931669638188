"""Compiling the Triton kernel for any GPU, with none present."""

import hashlib
import re
import subprocess
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from tuning_tables import DeviceLimits, Op
from tuning_tables.configs.triton import PROMOTION_INTERVAL, TritonConfig
from tuning_tables.weight_formats import DType

from ...cuda.cache import Binary, cache_key
from ...errors import BuildError
from ..base import require_op

POINTERS = ("a", "w", "d", "scale_a", "scale_w", "bias", "partials")
_TYPES = {DType.BF16: "bf16", DType.FP16: "fp16", DType.E4M3: "fp8e4nv"}
_ALIGNED = ("a", "w", "d", "partials")


class Variant(NamedTuple):
    """Everything that a binary of the Triton kernel depends on."""

    operand_type: str
    out_type: str
    constants: tuple[tuple[str, int], ...]
    warps: int
    stages: int
    arch: int
    host_arch: int
    """The architecture of the GPU that runs it, which differs from `arch` when a sweep emulates another GPU."""

    @classmethod
    def of(cls, config: TritonConfig, op: Op, half_out: bool, limits: DeviceLimits) -> "Variant":
        require_op(config, op)
        tile_m, tile_n, tile_k = config.block_tile_shape
        out_type = "fp16" if half_out else "bf16"
        constants = {
            "TILE_M": tile_m,
            "TILE_N": tile_n,
            "TILE_K": tile_k,
            "STEP_K": PROMOTION_INTERVAL if op.promotes else tile_k,
            "UNIT": 16 // op.element_bytes,
            "SWAPPED": config.swap_operands,
            "PROMOTES": op.promotes,
            "BLOCK_SCALED": op.is_blockwise,
            "SPLIT": config.splits > 1,
            "EVICT_FIRST": config.evict_weights_first,
        }
        archs = (limits.arch, int(getattr(limits, "host_arch", limits.arch)))
        operand_type = _TYPES[op.weight_format.input]
        return cls(operand_type, out_type, tuple(constants.items()), config.num_warps, config.num_stages, *archs)

    @property
    def key(self) -> str:
        return cache_key("triton", triton_version(), kernel_version(), self)


@cache
def triton_version() -> str:
    """Return the installed Triton's version. Torch's builds bring it under several package names."""
    for name in ("triton", "pytorch-triton"):
        for distribution in metadata.distributions(name=name):
            return distribution.version
    raise BuildError("Triton is not installed; it comes with a CUDA build of torch")


@cache
def kernel_version() -> str:
    """Return a digest of the kernel's source, which comments and layout do not change."""
    code = re.sub(r'(?s:""".*?""")|#.*|\s', "", Path(__file__).with_name("kernel.py").read_text())
    return hashlib.sha256(code.encode()).hexdigest()[:10]


def compile_kernel(variant: Variant) -> Any:
    """Compile a variant, and return Triton's own kernel object, which has its PTX."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from .kernel import gemm_dispatch_triton_gemm as gemm

    constants = dict(variant.constants)
    pointed = dict.fromkeys(POINTERS, "fp32") | dict.fromkeys("aw", variant.operand_type)
    pointed |= dict.fromkeys(("d", "bias"), variant.out_type)
    signature = {
        name: f"*{pointed[name]}" if name in pointed else "constexpr" if name in constants else "i32"
        for name in gemm.arg_names
    }
    aligned = {(POINTERS.index(name),): [["tt.divisibility", 16]] for name in _ALIGNED}
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": True}
    return triton.compile(ASTSource(gemm, signature, constants, aligned), GPUTarget("cuda", variant.arch, 32), options)


def compile_binary(variant: Variant) -> Binary:
    """Compile a variant to a cubin, with its register and spill counts. Raises BuildError."""
    try:
        from triton import knobs

        kernel = compile_kernel(variant)
        with tempfile.TemporaryDirectory() as folder:
            cubin, ptx = Path(folder, "kernel.cubin"), Path(folder, "kernel.ptx")
            cubin.write_bytes(kernel.asm["cubin"])
            usage = _run(knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin)
            if variant.host_arch != variant.arch:
                ptx.write_text(kernel.asm["ptx"])
                _run(knobs.nvidia.ptxas.path, f"--gpu-name=sm_{variant.host_arch}", ptx, "-o", cubin)
            image = cubin.read_bytes()
        registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    except Exception as error:  # Triton's passes and tools fail in many ways
        raise BuildError(f"Triton failed: {type(error).__name__}: {str(error).strip()[-400:]}") from error
    return Binary(image, kernel.metadata.name, kernel.metadata.shared, registers, stack)


def _run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, timeout=120).stdout
