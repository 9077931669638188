"""The experts' kernels. What takes `hopper` runs on an emulated GPU, and on a real one where there is one."""

import os
import random
from functools import partial

import pytest
import torch

from dispatch.backends import Call
from dispatch.backends.activations import Activation
from dispatch.backends.families.moe import W13Order
from dispatch.backends.sm90_moe import programs
from dispatch.errors import ResourceError, UnsupportedCallError
from tests.builders import H100
from tests.dispatch.backends.real_gpu import RealGpu, addresses
from tests.dispatch.backends.sm90_moe.launches import BACKEND, prepare, random_config, run_layer
from tests.dispatch.experts import assert_right, make_experts, make_tokens, tokens_dtype
from tuning_tables import KNOWN_LIMITS, Op, Problem
from tuning_tables.configs import config_from_json
from tuning_tables.configs.sm90_moe import Sm90MoeConfig, Tiling
from tuning_tables.families import GROUPED, MOE, Routing
from tuning_tables.ops import ops_of

RANDOM_CASES = int(os.environ.get("TEST_RANDOM_LAYERS", "12"))


def decode(op, *, fused=True):
    tiling = Tiling(64, 128 // op.element_bytes, 8, 3, 1)
    return Sm90MoeConfig.of(
        8, tiling, tiling, swap_operands=True, fuse_quantize=fused, fuse_sum=fused, prefetch_bytes=256
    )


def prefill(op, *, direct=False):
    gate_up, down = Tiling(256, 128 // op.element_bytes, 128, 3, 2), Tiling(64, 128 // op.element_bytes, 64, 4, 2, True)
    return Sm90MoeConfig.of(128, *(each._replace(direct_store=direct) for each in (gate_up, down)))


def narrow(op):
    return Sm90MoeConfig.of(64, *[Tiling(32, 128 // op.element_bytes, 32, 3, 1)] * 2)


def layer(op, m, n, k, experts, top_k):
    return Problem(op, m, n, k, Routing(experts, top_k, experts).dims if op.is_moe else (("experts", experts),))


@pytest.mark.parametrize("op", list(ops_of(MOE, GROUPED)))
def test_a_space_is_legal_distinct_ordered_and_storable(op):
    least_k = 256 if op.has_tiled_experts else 128
    for sizes in [(1, 768, 2048, 128, 8), (100, 256, 7168, 256, 8), (9000, 7168, 4096, 8, 2), (3, 128, least_k, 1, 1)]:
        problem = layer(op, *sizes)
        space = BACKEND.space(problem, H100)
        configs = [each.config for each in space]
        assert len(set(configs)) == len(configs) > 0
        assert not any(config.illegal_reason(op, H100, problem.n, problem.k) for config in configs)
        assert [each.estimate_us for each in space] == sorted(each.estimate_us for each in space)
        assert all(config_from_json(config.to_json()) == config for config in configs[:5])
        assert BACKEND.assess(configs[:5], problem, H100) == list(space[:5])
    assert not BACKEND.space(problem, KNOWN_LIMITS["l40s"])
    assert not BACKEND.space(problem._replace(k=1001), H100)


@pytest.mark.parametrize("op", list(ops_of(MOE, GROUPED)))
@pytest.mark.parametrize("m", [1, 4096])
def test_the_best_guesses_compile_within_the_gpus_limits(op, m):
    call = Call.contiguous(layer(op, m, 768, 2048, 128, 8))
    space = BACKEND.space(call.problem, H100)
    config = space[0].config
    chain = BACKEND.build(config, call, H100)
    assert 0 < chain.shared_bytes <= H100.shared_bytes
    assert not any(each.notes["serialized_wgmma"] for each in chain.kernels)
    assert BACKEND.is_built(config, call, H100)
    assert m > 1 or any(len(BACKEND.build_key(each.config, call, H100)) <= 3 + op.is_fp8 for each in space)


def test_calls_that_would_overflow_a_count_are_refused():
    config = decode(Op.MOE_BF16)
    for sizes in [(2**28, 128, 128, 8, 8), (1, 2**20, 128, 4096, 1), (1, 128, 128, 5000, 1)]:
        with pytest.raises(UnsupportedCallError):
            BACKEND.prepare(config, Call.contiguous(layer(Op.MOE_BF16, *sizes)), 0, H100)


@pytest.mark.parametrize("op", [Op.MOE_BF16, Op.MOE_FP8_BLOCK, Op.MOE_FP8_ROW_FAST])
def test_every_config_gives_the_same_bits_on_every_run(hopper, op):
    experts = make_experts(op, 3, 256, 384, device=hopper.device)
    routed = make_tokens(21, 384, 3, 2, device=hopper.device)
    configs = [decode(op), decode(op), decode(op, fused=False), prefill(op), prefill(op, direct=True)]
    first, *others = (run_layer(hopper, config, experts, routed, seed) for seed, config in enumerate(configs))
    assert all(torch.equal(first, other) for other in others)
    alone = type(routed)(*(each[5:6] for each in routed))
    assert torch.equal(run_layer(hopper, decode(op), experts, alone), first[5:6])


@pytest.mark.parametrize(
    ("op", "n", "order"),
    [
        (Op.MOE_BF16, 256, W13Order.INTERLEAVED),
        (Op.MOE_BF16, 128, W13Order.UP_FIRST),
        (Op.MOE_FP8_BLOCK, 256, W13Order.UP_FIRST),
        (Op.MOE_FP8_ROW_FAST, 128, W13Order.UP_FIRST),
        (Op.MOE_FP8_TENSOR_FAST, 128, W13Order.UP_FIRST),
    ],
)
def test_flashinfers_orders_of_gate_and_up_give_the_same_bits(hopper, op, n, order):
    experts = make_experts(op, 3, n, 128, device=hopper.device)
    routed = make_tokens(11, 128, 3, 2, device=hopper.device)
    for config in (decode(op), prefill(op), narrow(op)):
        usual = run_layer(hopper, config, experts, routed)
        assert torch.equal(run_layer(hopper, config, experts, routed, order=order), usual)


@pytest.mark.parametrize(("op", "n"), [(Op.MOE_BF16, 48), (Op.MOE_FP8_BLOCK, 128)])
def test_interleaved_rows_that_the_kernel_cannot_read_are_refused(op, n):
    call = Call.contiguous(layer(op, 1, n, 128, 4, 2)).with_args(w13_order=W13Order.INTERLEAVED)
    with pytest.raises(UnsupportedCallError, match="interleaved"):
        BACKEND.prepare(narrow(op), call, 0, H100)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("routing", ["all to one", "none here", "out of range", "repeated"])
def test_any_routing_is_right(hopper, routing, fused):
    op, places = Op.MOE_FP8_BLOCK, torch.tensor([2, -1, 0, 1, 7, -5], dtype=torch.int32, device=hopper.device)
    experts = make_experts(op, 3, 128, 128, device=hopper.device, expert_map=places)
    routed = make_tokens(140 if routing == "all to one" else 9, 128, 6, 2, device=hopper.device)
    ids = {"all to one": [[3, -1]], "none here": [[1, -1]], "repeated": [[0, 0]]}.get(routing)
    wild = [[2**31 - 1, 0], [-(2**31), 6], [4, 5], [2, 1 << 20]]
    routed.topk_ids[: None if ids else 4] = torch.tensor(ids or wild)
    routed.x[2], routed.topk_weights[1] = torch.nan, torch.nan if routing == "out of range" else 1
    run_layer(hopper, decode(op, fused=fused), experts, routed)


def test_several_blocks_sort_the_pairs_between_them(hopper):
    experts = make_experts(Op.MOE_BF16, 40, 32, 8, device=hopper.device)
    run_layer(hopper, decode(Op.MOE_BF16, fused=False), experts, make_tokens(70, 8, 40, 9, device=hopper.device))


def test_wide_ids_are_not_cut_to_32_bits_and_many_experts_are_shared_among_threads(hopper):
    experts = make_experts(Op.MOE_BF16, 700, 32, 8, device=hopper.device)
    routed = make_tokens(3, 8, 700, 10, device=hopper.device)
    routed = routed._replace(topk_ids=routed.topk_ids.long())
    routed.topk_ids[0, :3] = torch.tensor([2**32 + 1, -1, 699])
    run_layer(hopper, decode(Op.MOE_BF16), experts, routed)


@pytest.mark.parametrize("fused", [True, False])
def test_fixed_scales_saturate_as_in_the_fallback_and_the_result_may_replace_the_tokens(hopper, fused):
    op, scales = Op.MOE_FP8_TENSOR_FAST, torch.tensor([0.02, 0.1], device=hopper.device)
    experts = make_experts(op, 2, 96, 144, device=hopper.device, a1_scale=scales[:1], a2_scale=scales[1:])
    routed = make_tokens(11, 144, 2, 1, device=hopper.device)
    expected = run_layer(hopper, decode(op, fused=fused), experts, routed)
    assert not torch.equal(
        expected, run_layer(hopper, decode(op, fused=fused), experts._replace(a1_scale=None, a2_scale=None), routed)
    )
    direct = Sm90MoeConfig.of(64, *[Tiling(64, 128, 64, 3, 1, direct_store=True)] * 2, fuse_sum=fused)
    assert torch.equal(expected, run_layer(hopper, direct, experts, routed))
    launch, operands = prepare(hopper, decode(op, fused=fused), experts, routed, routed.x)
    hopper.run(launch, **operands)
    assert torch.equal(routed.x, expected)


@pytest.mark.parametrize("case", range(RANDOM_CASES))
def test_random_configs_are_right(hopper, case):
    rng = random.Random(case)
    op = list(ops_of(MOE))[case % len(ops_of(MOE))]
    n, k = (rng.choice([128, 256, 384] if op.is_blockwise else [48, 128, 160, 272]) for _ in "nk")
    n, k = (size + -size % 64 * op.is_mx for size in (n, k))
    grouping = {}
    if op.has_tiled_experts:
        n, k = n + -n % 128, k + -k % 256
        grouping = {"group_size": rng.choice([32, 64, 128]), "zero_points": rng.random() < 0.5}
    count, dtype = rng.choice([1, 2, 5]), tokens_dtype(op)
    dtype = rng.choice([torch.float16, dtype]) if op.is_fp8 else dtype
    activation = rng.choice(list(Activation))
    experts = make_experts(op, count, n, k, dtype=dtype, device=hopper.device, activation=activation, **grouping)
    config = random_config(rng, op, n, k)
    m = rng.choice([1, config.tile_m - 1, config.tile_m + 5])
    routed = make_tokens(m, k, count, min(count, rng.choice([1, 3])), dtype=dtype, device=hopper.device)
    try:
        run_layer(hopper, config, experts, routed, case)
    except ResourceError:
        pytest.skip(f"{config.summary()} spills")


@pytest.mark.parametrize("ends", [[5, 5, 40, 41], [0, 0, 0, 50], [30, 10, -4, 99]])
def test_a_grouped_gemm_writes_just_its_groups_rows(hopper, ends):
    config = Sm90MoeConfig.of(16, Tiling(64, 64, 16, 3, 1), swap_operands=True)
    normal = partial(torch.randn, device=hopper.device, dtype=torch.bfloat16)
    a, w, d = normal(50, 88)[:, :72], normal(4, 104, 72), normal(50, 104).fill_(7)
    launch = BACKEND.prepare(
        config, Call.contiguous(layer(Op.GROUPED_BF16, 50, 104, 72, 4, 1))._replace(stride_a=88), 0, hopper.limits
    )
    hopper.run(launch, a=a, w=w, d=d, offsets=torch.tensor(ends, dtype=torch.int32, device=hopper.device))
    expected, start = torch.full_like(d, 7), 0
    for group, end in enumerate(ends):
        end = min(max(start, end), 50)
        expected[start:end], start = a[start:end].double() @ w[group].double().T, end
    torch.testing.assert_close(d, expected)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("loaders.cuh", "  grid_dependency_wait();\n", ""),
        ("gemm.cu", "if constexpr (GATED || GROUPED) grid_dependency_wait();", ""),
        ("expert_epilogues.cuh", "left == 1 ? token", "left == 2 ? token"),
    ],
)
def test_the_emulator_sees_a_missing_wait(emulated, monkeypatch, name, old, new):
    sources = programs._sources()
    assert old in sources[name]
    monkeypatch.setitem(sources, name, sources[name].replace(old, new))
    monkeypatch.setattr("dispatch.backends.sm90_moe.backend.program", programs.program.__wrapped__)
    experts, routed = make_experts(Op.MOE_BF16, 3, 64, 128), make_tokens(9, 128, 3, 2)
    with pytest.raises(AssertionError):
        for seed in range(8):
            run_layer(emulated, decode(Op.MOE_BF16), experts, routed, seed)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "m", "config"),
    [
        *(
            (op, m, None)
            for op in (Op.MOE_BF16, Op.MOE_FP8_BLOCK, Op.MOE_FP8_ROW_FAST, Op.MOE_MXFP4)
            for m in (1, 40, 3000)
        ),
        # Here a stage that is called full before its tokens have come shows in one replay of thirty.
        (Op.MOE_BF16, 3000, Sm90MoeConfig.of(192, Tiling(128, 64, 128, 4, 3), Tiling(192, 64, 192, 3, 3))),
    ],
)
def test_a_replayed_graph_follows_its_routing_and_never_races(op, m, config):
    """Layers follow each other directly and reuse one scratch memory, which is where a missing wait would show."""
    gpu, experts = RealGpu(), make_experts(op, 32, 256, 1024, device="cuda")
    batches = [make_tokens(m, 1024, 32, 4, device="cuda", seed=seed) for seed in range(3)]
    routed, results = type(batches[0])(*map(torch.clone, batches[0])), torch.empty(4, m, 1024).to(batches[0].x)
    config = config or BACKEND.space(layer(op, m, 256, 1024, 32, 4), gpu.limits)[0].config
    launch, operands = prepare(gpu, config, experts, routed, results[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for d in results:
            launch(torch.cuda.current_stream().cuda_stream, **addresses(operands | {"d": d}))
    expected = [run_layer(gpu, config, experts, batch) for batch in batches]
    for turn in range(600):
        torch._foreach_copy_(routed, batches[turn % 3])
        graph.replay()
        assert (results == expected[turn % 3]).all()


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    """In the weights, and in the down GEMM's rows."""
    gpu, op, count, m, k = RealGpu(), Op.MOE_FP8_BLOCK, 1200, 36_000, 8192
    small = make_experts(op, 8, 256, k, device="cuda")
    large = small._replace(
        **{
            name: torch.cat([part.new_empty(count - 8, *part.shape[1:]), part])
            for name, part in zip(small._fields[1:5], small[1:5], strict=True)
        }
    )
    routed = make_tokens(m, k, 8, 8, device="cuda")
    moved, d = routed._replace(topk_ids=routed.topk_ids + count - 8), torch.empty_like(routed.x)
    launch, operands = prepare(gpu, prefill(op), large, moved, d)
    gpu.run(launch, **operands)
    assert_right(d[::500], small, type(routed)(*(each[::500] for each in routed)))


@pytest.mark.parametrize("op", [Op.MOE_FP16, Op.MOE_FP8_ROW_FAST, Op.MOE_FP8_BLOCK])
@pytest.mark.parametrize("config", [decode, partial(decode, fused=False), prefill, partial(prefill, direct=True)])
def test_an_output_past_the_range_of_fp16_is_weighted_before_it_is_rounded(hopper, op, config):
    experts = make_experts(op, 3, 128, 128, device=hopper.device)
    routed = make_tokens(20, 128, 3, 2, dtype=torch.float16, device=hopper.device)
    routed = routed._replace(x=routed.x * 10, topk_weights=routed.topk_weights / 4096)
    larger = {"w2_scale": experts.w2_scale * 4096} if op.is_fp8 else {"w2": experts.w2 * 4096}
    result = run_layer(hopper, config(op), experts._replace(**larger), routed)
    assert 65504 / 4096 < result.abs().max() < 65504
