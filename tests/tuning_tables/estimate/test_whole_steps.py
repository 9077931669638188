"""The forecast of whole steps: untuned layers, the rest of a step, the tuning time and the opening sentence."""

from dataclasses import replace

import pytest

from tests.builders import row, table
from tuning_tables import STANDARD_BUCKETS, Entry, Op, Problem, load_catalog
from tuning_tables.devices import KNOWN_PEAKS
from tuning_tables.estimate import estimate
from tuning_tables.estimate.rest_of_step import rest_of_step_us
from tuning_tables.estimate.tuning_time import BUCKET_SECONDS, MOE_BUCKET_SECONDS
from tuning_tables.families import Adapters
from tuning_tables.lora_workload import with_adapters
from tuning_tables.models.presets import PRESETS
from tuning_tables.models.serving import Serving, config_workload, preset_workload
from tuning_tables.workload import Shape, Workload

H100 = KNOWN_PEAKS["h100-sxm"]
LLAMA = PRESETS["llama-8b-bf16"].config


def preset(name, engine="vllm", **serving):
    return preset_workload(PRESETS[name], Serving(engine=engine, **serving))


def listed(*shapes):
    return Workload("model", shapes, engine="vllm")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("name", ["llama-8b-fp8", "llama-70b-fp16", "deepseek-v3", "mixtral-8x7b-fp8"])
def test_every_untuned_layer_has_a_forecast_that_the_roofline_allows(name, engine):
    result = estimate(preset(name, engine), [], ms=(1, 17, 100, 256))
    untuned = [(layer, each) for layer in result.layers for each in layer.timings if each.status == "untuned"]
    assert len(untuned) >= 16
    for layer, each in untuned:
        floor = H100.floor_us(Problem(layer.op, each.m, layer.n, layer.k, tuple(layer.dims.items())))
        assert each.forecast and each.rival_us >= each.ours_us > 0.9 * floor
    for step in result.steps:
        assert step.saved_us >= step.saved_forecast_us > 0 == step.saved_measured_us
        assert step.gain == pytest.approx(step.step_us / (step.step_us - step.saved_us), abs=0.001)


@pytest.mark.parametrize("device", ["l40s", "h20"])
def test_a_gpu_unlike_the_fitted_one_gets_no_forecast(device):
    result = estimate(preset("llama-8b-bf16"), [], device)
    assert (result.summary.startswith(f"No forecast for {device}"), result.tuning_seconds) == (True, None)
    assert {(step.saved_us, step.gain) for step in result.steps} == {(0, None)}


@pytest.mark.parametrize(
    ("workload", "device", "note"),
    [
        (preset("llama-8b-bf16"), "h200", "scaled to h200"),
        (preset("llama-8b-bf16", tp=2), "h100", "all-reduces"),
        (preset("llama-8b-fp16"), "h100", "no shipped fp16 row raced vllm/torch"),
        (preset("mixtral-8x7b-fp8", tp=1), "h100", "raced vllm/flashinfer_cutlass"),
        (listed(Shape(Op.MXFP8, 512, 256)), "h100", "no forecast for mxfp8"),
    ],
)
def test_a_note_says_where_the_forecast_has_no_data(workload, device, note):
    assert [note in each for each in estimate(workload, [], device).notes] == [True]
    assert estimate(preset("llama-8b-bf16"), []).notes == []


@pytest.mark.parametrize("n", [1, 60])
def test_a_router_that_no_kernel_of_ours_can_run_saves_nothing(n):
    result = estimate(listed(Shape(Op.BF16, n, 2048), Shape(Op.BF16, 64, 2048)), [], ms=(1,))
    assert [layer.timings[0].status for layer in result.layers] == ["not served", "untuned"]
    assert result.steps[0].saved_us == estimate(listed(Shape(Op.BF16, 64, 2048)), [], ms=(1,)).steps[0].saved_us > 0


def test_fusion_adds_to_the_forecast_of_dense_layers_but_not_to_the_heads():
    fused, plain = (estimate(preset("llama-8b-bf16"), [], ms=[1], fusion=each).layers for each in (True, False))
    gains = {a.label: a.timings[0].rival_us > b.timings[0].rival_us for a, b in zip(fused, plain, strict=True)}
    assert gains == {"qkv": True, "o": True, "gate_up": True, "down": True, "head": False}


@pytest.mark.parametrize(("engine", "least", "most"), [("vllm", 0.4, 0.5), ("sglang", 0.9, 1)])
def test_a_lone_token_has_one_adapter_and_saves_less_in_vllm(engine, least, most):
    workload = with_adapters(preset("llama-8b-fp8", engine), Adapters(8, 16))
    one, eight = estimate(workload, load_catalog().entries, ms=(1, 8)).steps
    assert least < one.saved_us / eight.saved_us <= most


def test_experts_keep_their_fixed_saving_below_the_m_of_their_race():
    layers = estimate(preset("qwen3-235b-fp8"), load_catalog().entries, ms=(1, 8)).layers
    one, eight = next(each.timings for each in layers if each.label == "experts")
    assert (one.source, eight.source) == ("estimated", "measured")
    assert 0.5 < (one.rival_us - one.ours_us) / (eight.rival_us - eight.ours_us) < 1


def kv_values(workload):
    """The values for each token that the model of attention reads, as a share of those in Llama 8B's cache."""
    ours, llamas = (
        rest_of_step_us(each, 1, 2000, H100) - rest_of_step_us(each, 1, 1000, H100)
        for each in (workload, preset("llama-8b-bf16"))
    )
    return round(ours / llamas * 32 * 2 * 8 * 128)


@pytest.mark.parametrize(
    ("workload", "values"),
    [
        (preset("llama-70b-fp8", tp=4), 80 * 2 * 2 * 128),
        (preset("qwen3-235b-fp8", tp=8, ep=8), 94 * 2 * 1 * 128),
        (preset("deepseek-v3"), 61 * (512 + 64)),
        (config_workload("mha", LLAMA | {"num_key_value_heads": 32}, Serving(engine="vllm")), 32 * 2 * 32 * 128),
        (preset("llama-8b-mx"), 32 * 2 * 8 * 128),
        (listed(Shape(Op.BF16, 2 * 4096 + 1024, 2048, label="qkv"), Shape(Op.BF16, 2048, 4096, label="o")), 1024),
    ],
)
def test_attention_reads_one_ranks_kv_cache(workload, values):
    assert kv_values(workload) == values


@pytest.mark.parametrize(("layers", "is_limited"), [(2, True), (32, False)])
def test_a_step_that_the_cpu_limits_gains_nothing(layers, is_limited):
    workload = config_workload("model", LLAMA | {"num_hidden_layers": layers}, Serving(engine="vllm"))
    (step,) = estimate(workload, [], ms=(16,)).steps
    assert (step.saved_us > 0, step.gain == 1) == (True, is_limited)


def test_several_ranks_add_communication():
    alone = preset("llama-8b-bf16")
    assert rest_of_step_us(replace(alone, tp=2), 1, 700, H100) > rest_of_step_us(alone, 1, 700, H100)


def test_the_tuning_time_counts_each_familys_untuned_buckets():
    gate_up, head = Shape(Op.BF16, 512, 256, label="gate_up"), Shape(Op.BF16, 1024, 256, label="head", m_max=16)
    workload = listed(gate_up, head, Shape(Op.MOE_BF16, 512, 256, experts=8, top_k=2))
    every, tuned = len(STANDARD_BUCKETS), [Entry(table(row(1, 40, op="bf16")), "user")]  # three buckets and a part
    fused, plain = (estimate(workload, tuned, fusion=each) for each in (True, False))
    assert (plain.untuned_buckets, fused.untuned_buckets) == (2 * every - 1, 3 * every - 1)
    assert plain.tuning_seconds == pytest.approx((every - 1) * BUCKET_SECONDS + every * MOE_BUCKET_SECONDS, abs=0.1)
    assert fused.tuning_seconds - plain.tuning_seconds == pytest.approx(every * BUCKET_SECONDS, abs=0.1)


def test_the_sentence_gives_each_decode_gain_the_tuning_time_and_the_sources():
    result = estimate(preset("llama-8b-bf16"), [], ms=(1, 64, 2048), fusion=False)
    one, many, prefill = result.steps
    assert prefill.gain is None
    assert result.summary == (
        f"Forecast: about {one.gain - 1:.0%} more tokens a second at batch 1, {many.gain - 1:.0%} at 64, "
        f"after {-(-result.tuning_seconds // 1):.0f} s of tuning "
        "(of the saving, 0% is measured, 0% estimated and 100% forecast)."
    )


def test_shapes_without_attention_get_a_saving_but_no_gain():
    tuned = [Entry(table(row(op="bf16")), "user")]
    assert estimate(listed(Shape(Op.BF16, 512, 256, count=4)), tuned, ms=[64], fusion=False).summary == (
        "Forecast: about 10 µs saved in a step of 64 tokens, with no tuning "
        "(of the saving, 100% is measured, 0% estimated and 0% forecast)."
    )
