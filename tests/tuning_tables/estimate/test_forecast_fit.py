"""The fit behind the forecast, and its error on what it never saw."""

import pytest

from benchmarks.forecast_error import compare, fit_without, held_out, live_steps
from tools.fit_forecast import GROUPS, Race, fit, forecast_text
from tuner.cli.commands.estimate import named_tables
from tuning_tables import Op, Problem
from tuning_tables.estimate.forecast import FORECAST_FILE, TERMS


def test_the_shipped_forecast_is_what_the_tool_makes():
    assert FORECAST_FILE.read_text() == forecast_text(), "run python tools/fit_forecast.py"


def test_the_fit_finds_planted_coefficients_in_each_range_of_m():
    def race(m, n):
        problem = Problem(Op.FP8_BLOCK, m, n, 4096)
        roofline, idle = (TERMS[name](problem, "h100-sxm") for name in ("roofline", "idle"))
        launch = 3 if m <= 16 else 5
        return Race("planted", "vllm", "vllm/deep_gemm", problem, launch + 1.2 * roofline + idle / 4, roofline / 10)

    (kernel,) = fit([race(m, n) for m in (8, 16, 64) for n in (512, 4096, 6144, 28672)]).kernels
    assert [kernel.engine_us.up_to[m] for m in (16, 64)] == [
        {"launch": launch, "roofline": 1.2, "idle": 0.25} for launch in (3, 5)
    ]
    unseen = race(3, 10240)
    assert kernel.times(unseen.problem, "h100-sxm") == pytest.approx((unseen.engine_us, unseen.saved_us))


def test_a_model_that_is_left_out_leaves_no_race_in_the_fit():
    assert fit_without("llama_8b").fit_for("vllm", Op.LORA_FP8_ROW_FAST) is None
    assert fit_without("qwen3_32b").fit_for("vllm", Op.LORA_FP8_ROW_FAST)


@pytest.mark.parametrize("group", [name for name in GROUPS if name != "LoRA"])
def test_a_model_that_the_fit_never_saw_gets_its_decode_saving_in_vllm_within_a_third(group):
    errors = held_out(GROUPS[group], "vllm", 1, 64)
    assert errors.engine_time < 0.1
    assert len(errors.totals) >= 3
    assert errors.totals == pytest.approx([1] * len(errors.totals), abs=1 / 3)


def test_estimates_are_within_a_third_of_the_live_savings_in_vllms_newest_release():
    shipped = named_tables("shipped")
    found = [compare(live, shipped) for live in live_steps() if (live["release"], live["use"]) == ("0.36", "fitted")]
    assert len(found) >= 4
    assert [each.saving_ratio for each in found] == pytest.approx([1] * len(found), abs=1 / 3)
    assert [each.step_ratio for each in found] == pytest.approx([1] * len(found), abs=0.1)
