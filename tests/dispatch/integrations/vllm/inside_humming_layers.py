"""The dense int4 layers that vLLM gives to Humming: its loader and Humming's converter, with our stand-in launch."""

import sys
from functools import cache

import pytest
import torch

sys.path.append(f"{sys.prefix}/humming")  # where .ci/engines puts it

from tests.dispatch.integrations.vllm.workers import check_layers, forward, start

# isort: split
import vllm.utils.humming
from humming import ops, transform
from vllm.model_executor.kernels.linear.mixed_precision import humming as humming_kernel

import dispatch
from dispatch.integrations import coverage
from dispatch.integrations.vllm import humming
from tests.builders import H100, row, table
from tests.dispatch.integrations import checkpoints, engine_kernels, first_start
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS, LAYERS, assert_close
from tests.dispatch.integrations.int4_checkpoints import GROUPS_OF_32, SCHEMES
from tests.dispatch.integrations.swept_keys import planned_keys, watch_lookups
from tests.dispatch.integrations.vllm import humming_on_cpu
from tests.dispatch.integrations.vllm.inside_compiled_fusion import compiled, gemms
from tests.dispatch.integrations.vllm.inside_eager_fusion import logits, models_on_the_cpu, ran  # noqa: F401
from tests.dispatch.integrations.vllm.inside_int4_layers import INT4_LAYERS, tune_gate, tuned
from tests.tuner.cpu_racer import CpuTimer, compare_in_torch
from tuner.measure.racer import Racer
from tuning_tables import Op, Problem, TorchConfig, merge_table
from tuning_tables.files import user_tables_dir
from tuning_tables.rivals import HUMMING

ALL_HUMMING = ["humming"] * INT4_LAYERS


@pytest.fixture(scope="module")
def repack_weight(tmp_path_factory):
    return humming_on_cpu.build_repack(tmp_path_factory.mktemp("humming"))


@pytest.fixture(autouse=True)
def humming_with_a_plain_gemm(monkeypatch, repack_weight):
    """Its GEMM finds each value by having Humming's own converter move a tensor of indices."""
    humming_on_cpu.install(monkeypatch, repack_weight)

    @cache
    def places_of_codes(n, k):
        indices = torch.arange(n * k).view(n, k)
        digits = (ops.pack_weight(indices >> shift & 15) for shift in range(0, 24, 4))
        moved = (ops.unpack_weight(repack_weight(each[None], None, 4, 16, True, 3)[0]).long() for each in digits)
        return sum(each << 4 * at for at, each in enumerate(moved)).flatten().argsort().view(n, k)

    def gemm(*, inputs, weight, weight_scale, zero_point, bias, locks, **_):
        engine_kernels.ran.append("humming")
        assert locks.dtype == torch.int32
        (groups, n), k = weight_scale.shape, inputs.shape[1]
        places = transform.transform_humming_weight_scale(torch.arange(n)[:, None])[0].argsort()
        centres = 8 if zero_point is None else ops.unpack_weight(zero_point)[:, places].T[..., None]
        codes = ops.unpack_weight(weight).flatten()[places_of_codes(n, k)].view(n, groups, -1)
        out = inputs.float() @ ((codes - centres) * weight_scale[:, places].T[..., None]).flatten(1).float().T
        out += 0 if bias is None else bias[transform.transform_humming_bias(torch.arange(n)).argsort()]
        return out.to(inputs.dtype)

    monkeypatch.setattr(ops, "humming_gemm", gemm)
    monkeypatch.setattr(vllm.utils.humming, "num_compute_units", lambda _: 132)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(humming_kernel, "has_humming", lambda: True)
    monkeypatch.setattr(humming, "_probe", cache(humming._probe.__wrapped__))


def started(folder, **options):
    worker = start(folder, **options)
    engine_kernels.ran.clear()  # the calls that check the layout
    return worker


@pytest.mark.parametrize("form", GROUPS_OF_32)
def test_a_row_that_beat_humming_hits_on_its_tensors_and_a_miss_runs_it(tmp_path, form):
    expected, worker = tuned(tmp_path, form, HUMMING), started(tmp_path)
    check_layers(worker, expected)
    assert (len(gemms()), dispatch.stats().misses, engine_kernels.ran) == (DENSE_LAYERS, 0, [])
    check_layers(worker, expected, m=70)
    assert (len(gemms()), engine_kernels.ran) == (DENSE_LAYERS, ALL_HUMMING)
    assert {miss.rivals for miss in dispatch.stats().by_miss} == {("vllm/torch",), (HUMMING,)}


def test_a_row_that_raced_only_marlin_does_not_displace_humming(tmp_path):
    expected = tuned(tmp_path, "groups-of-32")
    check_layers(started(tmp_path), expected)
    assert engine_kernels.ran == ALL_HUMMING


def test_a_torch_row_dequantises_with_hummings_order_of_zero_points(tmp_path):
    expected, fields = checkpoints.write(tmp_path, "awq-32"), {"rivals_us": {HUMMING: 20.0}}
    weights, dims = checkpoints.weights_of("awq-32")[1:], SCHEMES["awq-32"].dims
    merge_table(
        table(*(row(1, 64, n, k, op, TorchConfig(), dims=dims, **fields) for op, n, k in weights)), user_tables_dir()
    )
    dispatch.reload()
    check_layers(started(tmp_path), expected)
    assert (gemms(), engine_kernels.ran, coverage.report()["hits"]) == ([], [], INT4_LAYERS)


def test_a_release_that_orders_its_scales_otherwise_keeps_its_layers(tmp_path, monkeypatch):
    usual = transform.transform_humming_weight_scale
    monkeypatch.setattr(transform, "transform_humming_weight_scale", lambda scales, *_, **__: usual(scales, True))
    expected = tuned(tmp_path, "groups-of-32", HUMMING)
    check_layers(started(tmp_path), expected)
    assert [count for why, count in coverage.report()["reasons"].items() if "Humming orders" in why] == [INT4_LAYERS]


def test_a_humming_that_fails_in_the_check_costs_only_its_own_layers(tmp_path, monkeypatch):
    tuned(tmp_path, "groups-of-32", HUMMING)
    monkeypatch.setattr(ops, "humming_gemm", None)
    start(tmp_path)
    report = coverage.report()
    assert [count for why, count in report["reasons"].items() if "could not be checked" in why] == [INT4_LAYERS]
    assert [each["ops"] for each in report["weights"]] == [["bf16"]]


def test_fusion_gates_the_gate_up_on_the_rows_that_a_sweep_plans(tmp_path, monkeypatch):
    tuned(tmp_path, "awq-32", HUMMING), tune_gate("awq-32", HUMMING)
    dispatch.configure(fusion=True)
    run = compiled(tmp_path)
    asked, stock = watch_lookups(monkeypatch), ran(run, 70)[0]
    assert engine_kernels.ran == ALL_HUMMING
    hit, fused = ran(run, 7)
    assert (fused.get("product+silu"), engine_kernels.ran) == (LAYERS, [])
    assert_close(hit, stock[:7], 0.03)
    assert asked == planned_keys(tmp_path, engine="vllm")


def test_every_call_hits_after_the_first_start(tmp_path, monkeypatch):
    starts, _ = first_start.install(monkeypatch, tmp_path), checkpoints.write(tmp_path, "groups-of-32")
    worker = start(tmp_path, max_num_batched_tokens=first_start.TOKENS, max_model_len=first_start.TOKENS)
    assert Op.INT4_MARLIN_BF16 in first_start.check_every_call_hits(lambda m: forward(worker, m), starts, fused=False)


def test_humming_races_on_our_tensors_unless_vllm_would_pad_them(monkeypatch):
    def raced(n=256, **dims):
        racer = Racer(0, H100, CpuTimer())
        return list(racer.rivals(racer.case(Problem(Op.INT4_MARLIN_BF16, 20, n, 256, tuple(dims.items())))))

    compare_in_torch(monkeypatch)
    assert raced(group_size=32) == raced(group_size=32, zero_points=1) == [HUMMING, "vllm/marlin"]
    assert raced(n=192) == ["vllm/marlin"]
