"""The experts' kernels on what the engines keep for Marlin, on an emulated GPU and on a real one where there is one."""

import pytest
import torch

from dispatch.backends import Call
from dispatch.formats.int4.marlin import permute_channels
from dispatch.formats.mx import marlin
from tests.builders import H100
from tests.dispatch.backends.real_gpu import RealGpu
from tests.dispatch.backends.sm90_moe.launches import BACKEND, prepare, run_layer
from tests.dispatch.backends.sm90_moe.test_int4 import BF16, DECODE, FP16, WIDE, check_same_bits, qwen
from tests.dispatch.experts import Routed, make_experts, make_tokens, mxfp4_weight, tokens_dtype
from tuning_tables import Op, Problem
from tuning_tables.families import Routing

MXFP4 = Op.MOE_MXFP4_MARLIN


def gpt_oss(m):
    """As SGLang pads it."""
    return Problem(MXFP4, m, 2944, 3072, Routing(32, 4, 32).dims)


def unchecked(gpu, config, experts, routed, **options):
    launch, operands = prepare(gpu, config, experts, routed, d := torch.empty_like(routed.x), **options)
    gpu.run(launch, **operands)
    return d


@pytest.mark.parametrize(("op", "group_size", "config"), [(BF16, 64, WIDE), (FP16, 32, DECODE)])
def test_marlins_zero_points_give_the_same_bits_as_hummings(hopper, op, group_size, config):
    experts = make_experts(op, 2, 128, 256, device=hopper.device, group_size=group_size, zero_points=True)
    routed = make_tokens(5, 256, 2, 2, dtype=tokens_dtype(op), device=hopper.device)
    marlins = unchecked(hopper, config, experts, routed, marlin_zero_points=True)
    assert torch.equal(marlins, run_layer(hopper, config, experts, routed))


def test_every_mxfp4_config_gives_the_same_bits_whatever_the_other_tokens_are(hopper):
    experts = make_experts(MXFP4, 3, 256, 512, device=hopper.device)
    check_same_bits(hopper, experts)


def test_mxfp4_weights_are_exact_over_the_range_of_scales_and_not_finite_above_it(hopper):
    """Expert e has one gated value, in column 2 e + 1, and it is 14. So its output is 14 times that column of w2."""
    count, n, k = 64, 128, 256
    exponents = torch.cat([torch.arange(67, 193), torch.tensor([193, 255]).repeat(65)]).to(torch.uint8)
    elements = torch.randint(256, (1, k, n // 2), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    w2, w2_scale = marlin.pack_experts(elements, exponents.view(1, k, 1).expand(1, k, n // 32))
    w13, w13_scale = marlin.pack_experts(*(torch.zeros(1, 2 * n, k // each, dtype=torch.uint8) for each in (2, 32)))
    parts = {"w13": w13, "w2": w2, "w13_scale": w13_scale.view(torch.uint8), "w2_scale": w2_scale.view(torch.uint8)}
    parts = {name: each.repeat(count, 1, 1) for name, each in parts.items()}
    gates = 7 * torch.eye(n)[1::2]  # sigmoid(1.702 * 7) is too near 1 for bf16 to tell
    parts["w13_bias"] = permute_channels(torch.cat([gates, torch.ones_like(gates)], 1)).bfloat16()
    experts = make_experts(MXFP4, 1, n, k, w2_bias=None, **{name: t.to(hopper.device) for name, t in parts.items()})
    routed = Routed(torch.zeros(count, k).bfloat16(), torch.ones(count, 1), torch.arange(count).int()[:, None])
    d = unchecked(hopper, DECODE, experts, Routed(*(each.to(hopper.device) for each in routed))).cpu()
    assert torch.equal(d[:, :126].double(), 14 * mxfp4_weight(w2[0], w2_scale[0]).T[1::2, :126])
    assert not d[:, 126:].isfinite().any()


@pytest.mark.parametrize("m", [1, 4096])
def test_the_best_guess_for_gpt_oss_compiles_with_no_spill(m):
    assert BACKEND.build(BACKEND.space(gpt_oss(m), H100)[0].config, Call.contiguous(gpt_oss(m)), H100).image


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 64, 2048])
def test_the_best_guesses_are_right_at_gpt_osss_sizes(m):
    gpu, experts = RealGpu(), make_experts(MXFP4, 4, 2944, 3072, device="cuda")
    routed = make_tokens(m, 3072, 4, 2, device="cuda")
    first, *others = (each.config for each in BACKEND.space(gpt_oss(m), gpu.limits)[:40:10])
    expected = run_layer(gpu, first, experts, routed)
    for config in others:
        assert torch.equal(unchecked(gpu, config, experts, routed), expected), config.summary()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 64, 2048])
def test_the_best_guess_reads_marlins_zero_points_at_qwens_sizes(m):
    gpu, routed = RealGpu(), make_tokens(m, 2048, 4, 2, dtype=torch.float16, device="cuda")
    experts = make_experts(FP16, 4, 768, 2048, device="cuda", zero_points=True)
    config = BACKEND.space(qwen(m, FP16, 128, True), gpu.limits)[0].config
    marlins = unchecked(gpu, config, experts, routed, marlin_zero_points=True)
    assert torch.equal(marlins, run_layer(gpu, config, experts, routed))
