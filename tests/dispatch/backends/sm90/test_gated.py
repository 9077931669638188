"""The gated epilogues against float64, on the emulator and on a GPU."""

import math

import pytest
import torch

from dispatch.backends import Call, get_backend
from dispatch.backends.activations import Activation
from dispatch.backends.elementwise.program import ElementwiseSpec
from dispatch.backends.quantization import Quantization, ScaleMode
from dispatch.ops.elementwise import ACTIVATIONS, StepOperands, elementwise_fallback, empty_results
from tests.builders import H100, sm90
from tests.dispatch.backends.gemms import Gemm, build_all, make_call, relative_error
from tests.dispatch.tensors import dequantized
from tuning_tables import Op, Problem
from tuning_tables.families import GATED
from tuning_tables.keys import CHAINED
from tuning_tables.ops import ops_of

SM90 = get_backend("sm90")
NONE, FIXED, TOKEN, GROUP = map(Quantization, ScaleMode)
TWO = {"num_consumer": 2}
SWAPPED = {"swap_operands": True, "prefetch_bytes": 128}
IN_TILE = {"mma_shape": (64, 128, 32), "num_pipeline_stages": 3, **TWO}
PAIRED = {"cluster_shape": (1, 2, 1), "partitioned_multicast": True}


def check(gpu, config, op, m, n, k, **fields):
    """The unfused path rounds the GEMM to 16 bits, and from there on is as exact as ours."""
    usual = {name: fields.pop(name, False) for name in ("bias", "half_out")}
    gemm = Gemm(make_call(op.dense, m, n, k, pad=16, dims=fields.pop("dims", ()), **usual), gpu.device)
    linear_in = gemm.scale_w if op.is_fp8 else gemm.a if op.is_weight_only else gemm.w
    for each in filter(lambda each: each is not None, (linear_in, gemm.bias)):
        each.mul_(2 ** -round(math.log2(k) / 2))  # to where the activations bend
    args = Call.contiguous(Problem(op, m, n, k)).family_args
    args = args._replace(**{name: fields.pop(name) for name in args._fields if name in fields})
    call = gemm.call._replace(op=op, stride_d=n // 2, family_args=args, **fields)
    results = empty_results(gemm.d, m, n // 2, args.quantization)
    fixed = torch.full((1,), 0.05, device=gpu.device) if args.quantization.scales is ScaleMode.FIXED else None
    for each in results:
        each.copy_(torch.full(each.shape, math.nan))
    scale_d = [*results, fixed][1]
    operands = {name: getattr(gemm, name) for name in gemm.addresses} | {"d": results[0], "scale_d": scale_d}
    launches = gpu.run(SM90.prepare(config, call, 0, gpu.limits), **operands)

    sums, size = gemm.reference()
    (gate, up), slack = sums.chunk(2, 1), (2e-2 if op.is_fast else 4e-3 if op.is_fp8 else 2e-4) * size.max()
    exact, ours = ACTIVATIONS[args.activation](gate) * up, dequantized(results[0], scale_d)
    allowed = 0.54 * torch.finfo(results[0].dtype).eps * exact.abs() + slack * (1 + gate.abs() + up.abs())
    assert ((ours - exact).abs() <= allowed).all(), config
    if not op.is_fp8 or args.quantization != NONE:  # or the tensor cores' own rounding would decide
        work = ElementwiseSpec(activation=args.activation, quantization=args.quantization)
        theirs = dequantized(
            *[*elementwise_fallback(work, StepOperands(sums.to(gemm.d.dtype), scale=fixed)), fixed][:2]
        )
        assert relative_error(ours, exact) <= relative_error(theirs, exact) * (1.01 + 3 / math.sqrt(m * n)), config
    if args.quantization.power_of_two:
        assert (scale_d.frexp().mantissa == 0.5).all()
    return launches


@pytest.mark.parametrize(
    ("op", "tile", "config", "size", "fields", "launches"),
    [
        (Op.GATED_BF16, (64, 160), {}, (70, 400, 136), {"bias": True}, 1),
        (Op.GATED_FP16, (64, 48), {"ping_pong": True, **TWO}, (70, 208, 72), {"activation": Activation.GELU}, 1),
        (Op.GATED_BF16, (64, 128), {}, (3, 48, 64), {"activation": Activation.GELU_TANH, "constant_weights": True}, 1),
        (Op.GATED_FP8_ROW_FAST, (128, 128), TWO, (130, 288, 144), {"bias": True}, 2),
        (Op.GATED_FP8_ROW, (64, 32), {}, (5, 96, 272), {"quantization": FIXED, "half_out": True}, 2),
        (Op.GATED_FP8_BLOCK, (64, 96), {}, (9, 512, 272), {}, 2),
        (Op.GATED_FP8_BLOCK, (128, 256), IN_TILE, (133, 512, 256), {"constant_weights": True}, 1),
        (
            Op.GATED_FP8_BLOCK,
            (128, 256),
            IN_TILE,
            (3, 256, 128),
            {"quantization": Quantization(ScaleMode.GROUP, True, 1), "bias": True},
            1,
        ),
        (Op.GATED_FP8_BLOCK, (128, 256), IN_TILE, (3, 512, 128), {"quantization": NONE}, 1),
        (Op.GATED_INT4_BF16, (16, 224), {**SWAPPED, **TWO}, (13, 544, 640), {"bias": True, "dims": (CHAINED,)}, 1),
        (Op.GATED_INT4_BF16, (8, 96), {**SWAPPED, **TWO, "consumers_share_k": True}, (3, 32, 192), {}, 1),
        (
            Op.GATED_INT4_FP16,
            (64, 256),
            {**SWAPPED, **TWO, "num_pipeline_stages": 2},
            (70, 352, 192),
            {"bias": True, "activation": Activation.GELU, "dims": (("group_size", 64), ("zero_points", 1))},
            1,
        ),
    ],
)
def test_the_result_is_right_and_no_worse_than_the_unfused_pairs(hopper, op, tile, config, size, fields, launches):
    assert check(hopper, sm90(*tile, op, schedule="TILE1D", **config), op, *size, **fields) in (launches, None)


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
@pytest.mark.parametrize("op", [Op.GATED_BF16, Op.GATED_FP8_ROW_FAST, Op.GATED_FP8_BLOCK])
def test_large_gemms_and_clusters(hopper, op):
    wide = IN_TILE if op.is_blockwise else TWO
    clustered = [
        sm90(128, 256, op, schedule="TILE1D", **wide, **each) for each in (PAIRED, {"cluster_shape": (2, 1, 1)})
    ]
    jobs = [(config, 1100) for config in clustered]
    jobs += [(SM90.space(Problem(op, m, 7424, 2048), hopper.limits, 1)[0].config, m) for m in (7, 1100)]
    for config, m in jobs:
        check(hopper, config, op, m, 7424, 2048, dependent=True, constant_weights=True)


@pytest.mark.parametrize("op", list(ops_of(GATED)))
def test_the_search_space_is_legal_and_its_best_guesses_compile(op):
    for m in (16, 2048):
        call = Call.contiguous(Problem(op, m, 28672, 4096))
        configs = [each.config for each in SM90.space(call.problem, H100)]
        assert {config.illegal_reason(op, H100, call.n, call.k) for config in configs} == {None}
        assert build_all([(configs[0], call, H100)]) == [None]
    assert not SM90.space(Problem(op, 16, 4104, 4096), H100)
    assert not get_backend("triton").space(call.problem, H100)


@pytest.mark.parametrize(
    ("fields", "n", "reason"),
    [
        ({"swap_operands": True}, 512, "swap_operands"),
        ({"splits": 2}, 512, "splits"),
        ({"cluster_shape": (1, 2, 1)}, 512, "partitioned_multicast"),
        ({}, 384, "multiple of 256"),
    ],
)
def test_a_config_that_cannot_gate_is_illegal(fields, n, reason):
    assert reason in sm90(**fields).illegal_reason(Op.GATED_FP8_BLOCK, H100, n, 512)


@pytest.mark.parametrize(
    ("tile_n", "splits", "n", "reason"),
    [(64, 1, 512, "two bands"), (112, 1, 512, "multiple of 32"), (128, 2, 512, "no splits"), (128, 1, 48, "needs N")],
)
def test_an_int4_config_that_cannot_gate_is_illegal(tile_n, splits, n, reason):
    config = sm90(8, tile_n, Op.INT4_BF16, splits=splits, **SWAPPED)
    assert reason in config.illegal_reason(Op.GATED_INT4_BF16, H100, n, 512)
