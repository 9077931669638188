"""Runs each family of kernels once, for compute-sanitizer:

    compute-sanitizer --tool memcheck --report-api-errors no \\
        --kernel-name regex='^gemm_dispatch_' \\
        python -m benchmarks.sanitize [FAMILY ...]

A FAMILY is a place in the list below.
Set PYTORCH_NO_CUDA_MEMORY_CACHING=1, so that each tensor is an allocation of its own. For --tool racecheck, set
TUNER_TRAP_WAITS=1 too.
"""

import sys

import torch

from dispatch import int4, mx
from dispatch.backends import Call, get_backend
from dispatch.cuda import driver
from dispatch.ops.dense.fp8_input import quantize_activations
from tests.builders import sm90
from tests.dispatch.backends.real_gpu import RealGpu
from tests.dispatch.backends.sm90 import test_chain, test_gated, test_lora
from tests.dispatch.backends.sm90_moe import test_int4 as int4_experts
from tests.dispatch.backends.sm90_moe.launches import mxfp4_config, prepare
from tests.dispatch.experts import make_experts, make_tokens, with_padded_swizzle
from tuning_tables import Config, Op, Problem
from tuning_tables.configs.sm90_moe import Sm90MoeConfig, Tiling
from tuning_tables.configs.triton import TritonConfig

PERSISTENT = {"schedule": "TILE1D", "grid_shape": (2, 1)}
SHARING = {"swap_operands": True, "num_consumer": 2, "consumers_share_k": True}
FEW, MANY = Tiling(64, 128, 8, 3, 2, ping_pong=True), Tiling(256, 128, 128, 3, 2)
FAMILIES = [
    ("fp8_row", sm90(8, 40, swap_operands=True, prefetch_bytes=256)),
    ("fp8_row", sm90(16, 64, swap_operands=True, splits=3, **PERSISTENT)),
    ("fp8_row", sm90(128, 208, num_consumer=2, cluster_shape=(1, 2, 1), partitioned_multicast=True, **PERSISTENT)),
    ("fp8_tensor", sm90(256, 64, num_consumer=2, overlap_promotion=True, cluster_shape=(2, 1, 1))),
    ("fp8_row_fast", sm90(128, 128, num_consumer=2, ping_pong=True, **PERSISTENT)),
    ("bf16", sm90(128, 128, "bf16", num_consumer=2, swap_operands=True, **PERSISTENT)),
    ("fp8_block", sm90(128, 96, num_consumer=2, **PERSISTENT)),
    ("fp8_block", sm90(128, 128, num_consumer=2, **PERSISTENT)),
    ("fp8_block", sm90(144, 64, swap_operands=True, splits=2)),
    ("mxfp4", sm90(16, 64, "mxfp4", **SHARING, splits=2, **PERSISTENT)),
    ("mxfp8", sm90(32, 128, "mxfp8", swap_operands=True, num_consumer=2)),
    ("fp8_row", TritonConfig(block_tile_shape=(16, 64, 128), swap_operands=True, splits=2)),
    ("bf16", TritonConfig(block_tile_shape=(64, 64, 64), persistent_blocks=3)),
    ("moe_fp8_block", Sm90MoeConfig.of(8, FEW, FEW, swap_operands=True, prefetch_bytes=256)),
    ("moe_fp8_block", Sm90MoeConfig.of(8, FEW, FEW, swap_operands=True, fuse_quantize=True, fuse_sum=True)),
    ("moe_fp8_block", Sm90MoeConfig.of(128, MANY._replace(direct_store=True), MANY)),
    ("moe_fp8_row_fast", Sm90MoeConfig.of(128, MANY, MANY._replace(direct_store=True))),
    ("moe_bf16", Sm90MoeConfig.of(64, *[Tiling(128, 64, 128, 3, 2, ping_pong=True)] * 2)),
    ("gated_bf16", sm90(64, 160, "bf16")),
    ("gated_fp8_block", sm90(128, 256, **test_gated.IN_TILE)),
    ("lora_fp8_row", sm90(24, 40, swap_operands=True, **PERSISTENT)),
    ("lora_bf16", sm90(128, 64, "bf16", num_consumer=2, **PERSISTENT)),
    ("int4_bf16", sm90(16, 64, "int4_bf16", **SHARING, splits=2, prefetch_bytes=256, **PERSISTENT)),
    ("int4_fp16", sm90(64, 128, "int4_fp16", swap_operands=True, num_consumer=2, cluster_shape=(2, 1, 1))),
    ("moe_mxfp4", mxfp4_config(8, (192, 3), (128, 2), slices=2, prefetch_bytes=256)),
    ("moe_mxfp4", mxfp4_config(64, (256, 2), (192, 3), fuse_sum=True)),
    ("gated_int4_bf16", sm90(16, 256, "int4_bf16", swap_operands=True, num_consumer=2)),
    ("moe_int4_bf16", int4_experts.DECODE),
    ("moe_int4_bf16", int4_experts.WIDE),
    ("moe_mxfp4_marlin", int4_experts.DECODE),
    ("moe_mxfp4_marlin", int4_experts.ONE_CONSUMER),
    ("moe_mxfp4_marlin", int4_experts.WIDE),
]


def run_experts(op: Op, config: Sm90MoeConfig) -> None:
    """Run an MoE layer with an expert that gets no token, and with ids that are out of range.

    int4 runs with Marlin's zero points too, and swizzled MXFP4 with padded elements.
    """
    k, grouping = 512 if op.has_tiled_experts else 384, {"zero_points": True} if op.is_int4 else {}
    experts, routed = make_experts(op, 5, 256, k, device="cuda", **grouping), make_tokens(150, k, 4, 2, device="cuda")
    routed.topk_ids[:2] = torch.tensor([[-1, 5], [2**31 - 1, -(2**31)]])
    layers = [(experts, False), *[(experts, True)] * op.is_int4]
    if op.has_swizzled_experts:
        layers.append((with_padded_swizzle(experts), False))
    for layer, is_marlins in layers:
        d = torch.empty_like(routed.x)
        launch, operands = prepare(card := RealGpu(), config, layer, routed, d, marlin_zero_points=is_marlins)
        card.run(launch, **operands)


def run_dense(op: Op, config: Config) -> None:
    m, n, k = 136, 320 if op.weight_format.marlin else 208 if op.weight_format.repacked else 216, 1152
    call = Call.contiguous(Problem(op, m, n, k), bias=True)
    scales = (
        4 * m * (k // 128 if op is Op.FP8_BLOCK else 1),
        n * k // (32 if op.is_mx else 64) if op.is_weight_only else 4 * n,
    )
    sizes = (m * k * op.element_bytes, op.weight_bytes(n * k), 2 * m * n, *scales, 2 * n)
    tensors = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in sizes]
    launch = get_backend(config.backend).prepare(config, call, 0, driver.gpu(0).limits)
    addresses = zip(("a", "w", "d", "scale_a", "scale_w", "bias"), map(torch.Tensor.data_ptr, tensors), strict=True)
    launch(torch.cuda.current_stream().cuda_stream, **dict(addresses))
    torch.cuda.synchronize()


def main() -> None:
    for name, config in [FAMILIES[int(at)] for at in sys.argv[1:]] or FAMILIES:
        op = Op(name)
        print(op, config.summary(), flush=True)
        if op.is_moe:
            run_experts(op, config)
        elif op.is_gated:
            test_gated.check(RealGpu(), config, op, 133, 512, 256)
        elif op.is_lora:  # its ids include some that are out of range
            for m, rank in ((5, 16), (270, 16), (270, 40)):
                test_lora.LoraCase(RealGpu(), config, op, m, (56, 24, 24), 2064, rank=rank).check()
        else:
            run_dense(op, config)
    for op in test_chain.SCALES:
        test_chain.check_small_chain(RealGpu(), op, (8, 128), swap_operands=True)
    x = torch.randn(5, 1056).bfloat16()
    for options in ({}, {"groups": True}, {"scale": torch.ones(1).cuda()}):
        quantize_activations(x.cuda(), **options)
    for form in ("mxfp8", "mxfp4"):
        mx.dequantize(*(part.cuda() for part in mx.quantize(x, form)))
    int4.dequantize(int4.quantize(torch.randn(48, 192), 64, zero_points=True).to("cuda"))
    int4.dequantize(int4.to_marlin(int4.quantize(torch.randn(128, 192), 64, zero_points=True)).to("cuda"))
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
