"""`tuner estimate`."""

import json
import shlex

import pytest

from tests.builders import row, table
from tests.tuner.workloads.model_configs import BLOCK, EXPERTS, LATENT, saved
from tuning_tables import Entry, InputError, Op, Problem, TorchConfig, write_table
from tuning_tables.configs.sm90_moe import Sm90MoeConfig, Tiling
from tuning_tables.devices import KNOWN_PEAKS
from tuning_tables.estimate import estimate
from tuning_tables.estimate.forecast import shipped_forecast
from tuning_tables.files import user_tables_dir
from tuning_tables.keys import CHAINED
from tuning_tables.models.presets import find_preset
from tuning_tables.models.serving import Serving, preset_workload
from tuning_tables.workload import Shape, Workload

FAST = "fp8_row_fast"


def timings(rows, ms=(64,), device="h100", label="o"):
    workload = Workload("model", (Shape(Op(FAST), 512, 256, count=3, label=label),), engine="vllm")
    result = estimate(workload, [Entry(table(*rows), "user")], device, ms)
    return result.layers[0].timings, result.steps, result.command


def test_a_race_at_the_same_m_is_measured_and_any_other_is_scaled():
    (near, exact), steps, command = timings([row(op=FAST, rivals_us={"vllm": 14.0})], ms=(64, 32))
    assert (exact.status, exact.measured, exact.rival_us, exact.ours_us, exact.table) == ("hit", True, 14, 10, "mine")
    share = (512 * 256 + 32 * (256 + 1024)) / (512 * 256 + 64 * (256 + 1024))
    assert (near.measured, near.ours_us) == (False, pytest.approx(10 * share, abs=0.01))
    assert [(step.saved_measured_us, step.saved_estimated_us) for step in steps] == [
        (0, pytest.approx(12 * share, abs=0.1)),
        (12, 0),
    ]
    assert command is None


@pytest.mark.parametrize(("rivals", "device"), [({"tensorwise": 14.0}, "h100"), ({"vllm": 14.0}, "h200")])
def test_a_stand_in_or_another_gpu_is_no_measurement(rivals, device):
    (timing,), (step,), _ = timings([row(op=FAST, rivals_us=rivals)], device=device)
    assert (timing.status, timing.measured, step.saved_measured_us, step.saved_estimated_us > 0) == (
        "hit",
        False,
        0,
        True,
    )


def test_a_torch_row_is_no_hit_where_the_engine_calls_torch_itself():
    workload = Workload("model", (Shape(Op.BF16, 512, 256),), engine="vllm")
    result = estimate(workload, [Entry(table(row(op="bf16", config=TorchConfig())), "user")], "h100", [64])
    assert (result.layers[0].timings[0].status, result.command) == ("slower", None)


def test_a_row_that_lost_saves_nothing_and_needs_no_sweep():
    (timing,), (step,), command = timings([row(op=FAST, rivals_us={"vllm": 9.0})])
    assert (timing.status, timing.rival_us, timing.ours_us, step.saved_us, command) == ("slower", 9, 9, 0, None)


def test_a_row_that_never_raced_the_engine_is_untuned():
    (timing,), (step,), command = timings([row(op=FAST, rivals_us={"sglang": 20.0})])
    assert (timing.status, timing.source, step.saved_measured_us, step.hits, step.calls) == (
        "untuned",
        "forecast",
        0,
        0,
        3,
    )
    assert step.saved_forecast_us == pytest.approx(3 * (timing.rival_us - timing.ours_us), abs=0.05)
    assert step.saved_forecast_us == step.saved_estimated_us > 0
    assert command == "tuner sweep --weight 512x256 --op fp8_row_fast --name model --engine vllm"


def test_in_prefill_the_head_sees_one_token():
    (timing,), _, _ = timings([row(1, 1, op=FAST, rivals_us={"vllm": 14.0})], ms=(2048,), label="head")
    assert (timing.m, timing.rival_us, timing.measured) == (2048, 14, True)


def gate_up_timing(op, rows, **options):
    workload = Workload("model", (Shape(Op(op), 512, 256, label="gate_up"),), engine="vllm")
    (timing,) = estimate(workload, [Entry(table(*rows), "user")], "h100", [64], **options).layers[0].timings
    return timing.fused, timing.rival_us - timing.ours_us


def test_fusions_rows_come_first_as_in_an_engine():
    plain, chained, gated, lost = (
        row(op=op, dims=dims, rivals_us={"vllm": theirs})
        for op, dims, theirs in (
            (FAST, (), 11.0),
            (FAST, (CHAINED,), 12.0),
            (f"gated_{FAST}", (CHAINED,), 13.0),
            (f"gated_{FAST}", (CHAINED,), 9.0),
        )
    )
    tables = ([plain], [plain, chained], [plain, chained, gated], [plain, lost])
    assert [gate_up_timing(FAST, rows) for rows in tables] == [(False, 1), (True, 2), (True, 3), (False, 1)]
    assert gate_up_timing(FAST, [plain, chained, gated], fusion=False) == (False, 1)


@pytest.mark.parametrize(
    ("model", "tp", "ep", "fused"),
    [
        ("llama-405b-fp8", None, None, False),
        ("llama-405b-fp8", 1, None, True),
        ("qwen3-30b-a3b-fp8", 2, 2, False),
        ("qwen3-30b-a3b-fp8", 1, 2, False),
    ],
)
def test_fusions_rows_count_only_with_one_rank(model, tp, ep, fused):
    workload = preset_workload(find_preset(model), Serving(tp, ep, engine="vllm"))
    first = workload.shapes[0]
    chained = row(op=first.op, n=first.n, k=first.k, dims=(CHAINED,), rivals_us={"vllm": 12.0})
    assert estimate(workload, [Entry(table(chained), "user")], "h100", [64]).layers[0].timings[0].fused == fused


def test_a_16_bit_gated_rows_gain_adds_to_its_gemms():
    plain, gated = row(op="bf16"), row(op="gated_bf16", dims=(CHAINED,))
    saved_us = plain.baseline_us - plain.time_us + gated.baseline_us - gated.time_us
    assert gate_up_timing("bf16", [plain, gated]) == (True, pytest.approx(saved_us))


def small_kernels_us(op=FAST, m=2048, engine="vllm", tp=1, device="h100-sxm", theirs=14.0, dims=(CHAINED,), **options):
    workload = Workload("model", (Shape(Op(op), 512, 256, count=1000),), engine=engine, tp=tp)
    tuned = table(*(row(1, None, op=op, dims=each, rivals_us={engine: theirs}) for each in {(), dims}), device=device)
    (step,) = estimate(workload, [Entry(tuned, "user")], device, [m], **options).steps
    parts = step.saved_measured_us + step.saved_estimated_us + step.saved_small_kernels_us
    assert step.saved_us == pytest.approx(parts, abs=0.2)
    return step.saved_small_kernels_us


def test_small_kernels_save_by_their_bytes_and_by_overlap_with_few_tokens():
    assert small_kernels_us(m=4096) == pytest.approx(2 * small_kernels_us(m=2048), abs=0.2)
    assert small_kernels_us("fp8_block") > small_kernels_us() > 0
    assert small_kernels_us(m=16) - small_kernels_us(m=17) == pytest.approx(1000, abs=1)


@pytest.mark.parametrize("case", [{"fusion": False}, {"tp": 2}, {"ep": 2}, {"device": "l40s"}, {"theirs": 9.0}])
def test_small_kernels_count_only_before_our_gemm_with_fusion(case):
    assert small_kernels_us(**case) == small_kernels_us(m=1, **case) == 0


@pytest.mark.parametrize("case", [{"engine": "sglang"}, {"op": "bf16"}])
def test_outside_vllms_fp8_only_the_overlap_counts(case):
    assert (small_kernels_us(**case), small_kernels_us(m=16, **case)) == (0, 1000)


def test_an_ordinary_row_also_gains_by_early_loads_which_a_chained_row_has_in_its_race():
    early_us = shipped_forecast().early_loads_us.at(Problem(Op(FAST), 64, 512, 256), "h100-sxm")
    assert small_kernels_us(m=64, dims=()) - small_kernels_us(m=64) == pytest.approx(1000 * early_us, abs=0.2)
    assert early_us > 0


def test_an_unknown_device_is_refused():
    with pytest.raises(InputError, match="speed of b300"):
        timings([], device="b300")


def test_the_command_tunes_exactly_the_rest(cli, tmp_path):
    (folder := tmp_path / "my model").mkdir()
    model = saved(folder, quantization_config=BLOCK, **EXPERTS | {"num_experts": 16})
    result = json.loads(cli("estimate", "--model", model, "--tp", 2, "--ep", 2, "--engine", "sglang", "--json").out)
    assert shlex.split(result["command"]) == [
        "tuner",
        "sweep",
        "--model",
        model,
        "--tp",
        "2",
        "--ep",
        "2",
        "--engine",
        "sglang",
    ]
    experts = next(layer for layer in result["layers"] if layer["label"] == "experts")
    assert (experts["calls"], {each["status"] for each in experts["timings"]}) == (3, {"untuned"})

    write_table(table(*(row(1, None, n, k, "bf16") for n, k in ((16, 256), (512, 256)))), user_tables_dir())
    status, out, _ = cli("estimate", "--model", model, "--tp", 2, "--ep", 2, "--engine", "sglang")
    assert (status, "4 of 13" in out) == (0, True)
    assert out.splitlines()[-1].strip().split(" && ") == [
        "tuner sweep --weight 768x256,256x512 --op fp8_block --name my_model --engine sglang",
        "tuner sweep --weight 384x256 --op moe_fp8_block --dims experts=8,global_experts=16,top_k=2"
        " --name my_model --engine sglang",
    ]


def test_latent_attentions_up_projection_runs_only_in_prefill(cli, tmp_path):
    result = json.loads(cli("estimate", "--model", saved(tmp_path, model_type="deepseek_v3", **LATENT), "--json").out)
    assert [each["m"] for layer in result["layers"] if layer["label"] == "kv_b" for each in layer["timings"]] == [2048]


def estimated(cli, *words):
    status, out, err = cli("estimate", *words, "--json")
    assert status == 0, err
    result = json.loads(out)
    return result, {layer["label"]: {each["status"] for each in layer["timings"]} for layer in result["layers"]}


LORA = ("--lora-rank", 16, "--loras", 8)


@pytest.mark.parametrize("words", [LORA, (*LORA, "--engine", "sglang"), ("--tp", 1, "--ep", 2)])
def test_experts_that_the_plugin_leaves_to_the_engine_save_nothing(cli, words):
    result, statuses = estimated(cli, "--model", "qwen3-30b-a3b-fp8", *words)
    assert (statuses["experts"], "moe_" in (result["command"] or "")) == ({"not served"}, False)
    assert any("leaves experts" in note for note in result["notes"])


def test_in_sglang_only_the_modules_that_an_adapter_targets_have_adapters(cli, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 24, "target_modules": ["self_attn.q_proj", "down_proj"]}')

    def adapted(engine, model="llama-8b-fp8"):
        result, statuses = estimated(cli, "--model", model, "--engine", engine, "--lora", tmp_path)
        pools = {each["label"]: each["dims"] for each in result["layers"] if "loras" in each["dims"]}
        return {label: (dims["loras"], dims["lora_rank"]) for label, dims in pools.items()}, statuses

    assert adapted("sglang")[0] == dict.fromkeys(("qkv", "down"), (8, 24))
    assert adapted("vllm")[0] == dict.fromkeys(("qkv", "o", "gate_up", "down"), (1, 32))
    assert adapted("sglang", "qwen3-30b-a3b-fp8")[1]["experts"] != {"not served"}


@pytest.mark.parametrize(
    ("engine", "op", "rivals_us", "status", "rival_us"),
    [
        ("vllm", "fp8_row", {"vllm/cutlass": 14.0}, "hit", 14),
        ("vllm", "fp8_tensor", {"vllm/cutlass": 14.0}, "hit", 14),
        ("vllm", "fp8_tensor", {"vllm/cutlass": 9.0}, "slower", 9),
        ("vllm", "fp8_tensor", {}, "untuned", None),
        ("vllm", "fp8_row", {}, "untuned", None),
        ("sglang", "fp8_row", {}, "untuned", None),
    ],
)
def test_on_ada_a_precise_row_counts_only_against_the_engines_cutlass_kernel(engine, op, rivals_us, status, rival_us):
    workload = Workload("model", (Shape(Op(f"{op}_fast"), 512, 256),), engine=engine)
    tuned = table(row(op=op, config=TorchConfig(), rivals_us=rivals_us), device="l40s")
    (layer,) = estimate(workload, [Entry(tuned, "user")], "l40s", [64]).layers
    (timing,) = layer.timings
    assert (layer.op, timing.status, timing.rival_us if timing.measured else None) == (op, status, rival_us)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_on_ada_adapters_stay_with_the_engine_and_the_advised_sweep_tunes_the_base(cli, monkeypatch, engine):
    op = "fp8_row"
    result, _ = estimated(cli, "--model", "llama-8b-fp8", "--device", "l40s", "--engine", engine, *LORA)
    assert {each["op"] for each in result["layers"]} == {op, "bf16"}
    swept = set()
    monkeypatch.setattr(
        "tuner.cli.commands.sweep._compile", lambda jobs, *_: swept.update(job[0].top.op for job in jobs)
    )
    cli(*shlex.split(result["command"])[1:], "--device", "l40s", "--compile-only")
    assert swept == {op, "bf16"}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_on_ada_block_fp8_is_not_served_but_the_engines_kernel_for_experts_is_tuned(cli, engine):
    _, statuses = estimated(cli, "--model", "qwen3-30b-a3b-fp8", "--device", "l40s", "--engine", engine)
    assert [statuses[label] for label in ("qkv", "o", "experts")] == [{"not served"}, {"not served"}, {"untuned"}]


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("qwen3-30b-a3b-bf16 --op fp16", "untuned"),
        ("qwen3-30b-a3b-fp8 --tp 2 --ep 2", "untuned"),
        ("qwen3-30b-a3b-fp8 --tp 2", "untuned"),
        ("qwen3-30b-a3b-bf16 --op fp8_row", "untuned"),
        ("qwen3-30b-a3b-bf16 --quantization fp8", "untuned"),
        ("qwen3-30b-a3b-bf16 --device l40s", "untuned"),
        ("qwen3-30b-a3b-bf16 --tp 2 --engine sglang", "untuned"),
        ("qwen3-30b-a3b-bf16 --tp 1 --ep 2", "not served"),
    ],
)
def test_experts_are_served_unless_vllms_ranks_exchange_tokens(cli, words, status):
    assert estimated(cli, "--model", *words.split())[1]["experts"] == {status}


@pytest.mark.parametrize(
    ("op", "rival", "hits", "saved_us"),
    [
        (Op.MOE_BF16, "vllm/flashinfer_cutedsl", 3, 12),
        (Op.MOE_BF16, "vllm/triton", 0, 0),
        (Op.MOE_FP8_ROW_FAST, "vllm/cutlass", 3, 12),
    ],
)
def test_a_winning_row_saves_time_only_if_it_beat_vllms_default_kernel(op, rival, hits, saved_us):
    layer, tiling = Shape(op, 512, 256, count=3, experts=8, top_k=2), Tiling(128, 128 // op.element_bytes, 128, 3, 1)
    won = row(op=op, config=Sm90MoeConfig.of(64, tiling, tiling), dims=layer.weight.dims, rivals_us={rival: 14.0})
    result = estimate(Workload("model", (layer,), engine="vllm"), [Entry(table(won), "user")], "h100", [64])
    assert [(step.calls, step.hits, step.saved_us - step.saved_forecast_us) for step in result.steps] == [
        (3, hits, saved_us)
    ]
    assert (result.command is None) == bool(hits)


def test_a_sweep_for_vllm_tunes_the_experts_too(cli, monkeypatch):
    swept = set()
    monkeypatch.setattr(
        "tuner.cli.commands.sweep._compile", lambda jobs, *_: swept.update(job[0].top.op for job in jobs)
    )
    cli("sweep", "--model", "qwen3-30b-a3b-bf16", "--engine", "vllm", "--compile-only")
    assert swept == {"bf16", "moe_bf16"}


def test_layers_in_a_format_that_is_not_served_are_in_the_totals(cli, tmp_path):
    def down_and_calls(**scheme):
        model = saved(tmp_path, hidden_size=4096, intermediate_size=16384, quantization_config=scheme)
        result, _ = estimated(cli, "--model", model, "--m", 1)
        (down,) = (each for each in result["layers"] if each["label"] == "down")
        assert result["skipped"] == {}
        return down["format"], down["timings"][0]["rival_us"] - 3, result["steps"][0]["calls"]

    whole_us, calls = KNOWN_PEAKS["h100-sxm"].floor_us(Problem(Op.BF16, 1, 4096, 16384)) / 0.85, down_and_calls()[2]
    assert down_and_calls(quant_method="hqq", bits=4) == ("HQQ", pytest.approx(whole_us / 4, abs=0.02), calls)
    assert down_and_calls(quant_method="gptq", bits=8) == ("GPTQ", pytest.approx(whole_us / 2, abs=0.02), calls)


def test_an_uneven_split_counts_one_ranks_experts(cli, tmp_path):
    result, _ = estimated(cli, "--model", saved(tmp_path, **EXPERTS), "--tp", 8, "--ep", 8)
    assert [(each["dims"]["experts"], each["calls"]) for each in result["layers"] if each["dims"]] == [(2, 3), (1, 0)]


@pytest.mark.parametrize("model", ["llama-8b-fp8", "qwen3-30b-a3b-fp8", "qwen3-30b-a3b-bf16", "deepseek-v3"])
def test_the_columns_add_up(cli, model):
    result, _ = estimated(cli, "--model", model)
    printed = [line.split()[-7:] for line in cli("estimate", "--model", model).out.splitlines() if ", M=" in line]
    for step, cells in zip(result["steps"], printed, strict=True):
        rival, ours, saved_us, *parts = map(int, cells)
        assert rival - ours == saved_us == sum(parts)
        calls = [(each["calls"], at) for each in result["layers"] for at in each["timings"] if at["m"] == step["m"]]
        of_layers = sum(count * at["rival_us"] for count, at in calls)
        assert step["rival_us"] == pytest.approx(of_layers + step["saved_small_kernels_us"], abs=0.2)
        assert step["rival_us"] - step["ours_us"] == pytest.approx(step["saved_us"])


@pytest.mark.parametrize("name", ["NVIDIA H20-3e", "NVIDIA L20", "NVIDIA L4", "NVIDIA GeForce RTX 4090"])
def test_more_hopper_and_ada_gpus_are_known(cli, name):
    assert estimated(cli, "--model", "llama-8b-fp8", "--device", name)[0]["command"]
    assert "unknown architecture" not in "".join(cli("lookup", 1, 4096, 4096, "--op", "fp8_row", "--device", name)[1:])


def test_the_output_opens_with_the_forecast(cli):
    result, _ = estimated(cli, "--model", "llama-70b-bf16")
    out = cli("estimate", "--model", "llama-70b-bf16").out
    assert out.splitlines()[0] == result["summary"]
    assert result["summary"].startswith(f"Forecast: about {result['steps'][0]['gain'] - 1:.0%} more tokens a second")
    assert f"{result['steps'][0]['gain']:.3f}" in out


def test_tables_chooses_whose_rows_count(cli):
    write_table(table(row(1, 64, 4096, 4096, FAST, dims=(CHAINED,), rivals_us={"vllm": 14.0})), user_tables_dir())

    def table_of_o(tables):
        result, _ = estimated(cli, "--model", "llama-8b-fp8", "--m", 64, "--tables", tables)
        return next(each["timings"][0]["table"] for each in result["layers"] if each["label"] == "o")

    assert (table_of_o("all"), table_of_o("shipped").startswith("llama_8b"), table_of_o("none")) == ("mine", True, None)


@pytest.mark.parametrize("model", ["llama-405b-fp8", None])
def test_layers_cuts_the_model_and_keeps_its_name_and_ranks(cli, tmp_path, model):
    model = model or saved(tmp_path)
    whole, cut = (estimated(cli, "--model", model, *words)[0] for words in ((), ("--layers", 2)))
    assert cut["model"] == whole["model"]
    assert [(each["n"], each["calls"]) for each in cut["layers"]] == [
        (each["n"], 1 if each["label"] == "head" else 2) for each in whole["layers"]
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [("--tables mine", "all, shipped, none"), ("--context 0", "--context"), ("--layers 33", "which is 32")],
)
def test_a_bad_option_is_refused(cli, words, cause):
    status, out, err = cli("estimate", "--model", "llama-8b-fp8", *words.split())
    assert (status, out, cause in err) == (2, "", True)
