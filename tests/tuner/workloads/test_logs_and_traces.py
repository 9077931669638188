"""Engines' logs and profiler traces: their wrappers, their sizes, and their layers of experts."""

import gzip
import json
import tracemalloc

import pytest
import torch

import dispatch
from tests.builders import H100
from tests.tuner.workloads.model_configs import EXPERTS, saved
from tests.tuner.workloads.sample_lists import call, read
from tuner.sweep.moe_backends import for_backends
from tuner.workloads import from_file, from_model
from tuning_tables import InputError
from tuning_tables.workload import tunable

DENSE = "Config file not found at /x/N=576,K=1024,device_name=H100,dtype=fp8_w8a8,block_shape=[128,128].json\n"
DENSE_SHAPE = ("fp8_block", None, 576, 1024, 1)
VLLM, SGLANG = "Initializing with config: model='{}', seed=0\n", "server_args=ServerArgs(model_path='{}', {})\n"
MISSING = "Config file not found at /x/E={},N={},device_name=NVIDIA_L40S.json\n"
UNGATED = {"model_type": "nemotron_h", "hybrid_override_pattern": "E*E", "moe_shared_expert_intermediate_size": 64}
MM = {"ph": "X", "name": "aten::mm", "args": {"Input Dims": [[4, 64], [64, 32]], "Input type": ["c10::Half"] * 2}}


def layer_in(tmp_path, log):
    (path := tmp_path / "engine.log").write_text(log)
    workload = from_file(path)
    return [str(each.weight) for each in workload.shapes], " ".join(workload.notes)


@pytest.mark.parametrize(("field", "others"), [("log", {"stream": "stderr"}), ("MESSAGE", {}), ("message", {"at": 1})])
@pytest.mark.parametrize("text", [DENSE, call("R_16BF", 64, 2)])
def test_a_json_log_reads_as_the_text_in_it(tmp_path, field, others, text):
    lines = ["starting\n", text[:50], text[50:]] if field == "log" else ["starting", text.strip()]
    wrapped = "".join(json.dumps(others | {field: line}).replace("=", "\\u003d") + "\n" for line in lines)
    assert read(tmp_path, wrapped) == read(tmp_path, text)
    assert len(read(tmp_path, wrapped)[0]) == 1


def test_a_table_with_a_column_of_messages_is_no_log(tmp_path):
    assert read(tmp_path, '{"n": 8, "k": 16, "op": "bf16", "message": "hot"}\n' * 2)[0] == [("bf16", None, 8, 16, 2)]


@pytest.mark.parametrize("noise", ["x" * (3 << 20) + "\n", ("x" * 9999 + "\n") * 7000], ids=["line", "70 MB"])
def test_a_log_may_have_long_lines_and_much_before_its_warning(tmp_path, noise):
    assert read(tmp_path, noise + DENSE + noise[: 2 << 20])[0] == [DENSE_SHAPE]


def test_a_log_with_too_much_before_its_warning_names_the_limit_and_the_way_round(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.workloads.lists.formats.MAX_PREAMBLE", 99)
    with pytest.raises(InputError, match=r"limit of .*--format engine-log"):
        read(tmp_path, "loading\n" * 99 + DENSE)
    (path := tmp_path / "engine.log").write_text("loading\n" * 99 + DENSE)
    assert [each.n for each in from_file(path, format="engine-log").shapes] == [576]


@pytest.mark.parametrize(
    ("start", "total", "guessed"),
    [
        (VLLM, 15, True),
        (VLLM + "Local/global number of experts: 5/20. Experts local to global\n", 20, False),
        (VLLM + "Local/global number of experts: 5/13.\n" + "loading\n" * 99, 13, False),
        (SGLANG.format("{}", "ep_num_redundant_experts=8"), 20, False),
    ],
)
def test_a_log_gives_the_total_of_experts_or_it_is_called_a_guess(tmp_path, start, total, guessed):
    (key,), notes = layer_in(tmp_path, start.format(saved(tmp_path, **EXPERTS)) + MISSING.format(5, 384))
    assert (f"experts=5 global_experts={total} top_k=2" in key, "is a guess" in notes) == (True, guessed)


def test_sglang_adds_redundant_experts_to_a_layer_with_its_shared_one(tmp_path):
    log = SGLANG.format("deepseek-v3", "ep_num_redundant_experts=32") + MISSING.format(289, 256)
    assert layer_in(tmp_path, log)[0] == ["moe_bf16 N=256 K=7168 engine=sglang experts=289 top_k=9"]


@pytest.mark.parametrize("config", [UNGATED, {"model_type": "gpt_oss", "intermediate_size": 384}, {"swiglu_limit": 7}])
def test_the_engines_kernel_is_tuned_for_experts_that_ours_cannot_run(tmp_path, config):
    model, key = saved(tmp_path, **EXPERTS | config), "moe_bf16 N=384 K=256 engine=vllm experts=12 top_k=2"
    keys, notes = layer_in(tmp_path, VLLM.format(model) + MISSING.format(12, 384))
    assert (keys, "exported files" in notes) == ([key], True)
    swept = tunable(for_backends(from_model(model, engine="vllm"), ["vllm_moe"], H100))
    assert [str(each.weight) for each in swept.shapes] == [key]


def experts_event(name, dtype="c10::BFloat16", w13_rows=512, **others):
    """`others` are further arguments, as at15=[8] for a tensor and at25="True" for a scalar."""
    dims = [[16, 1024], [8, w13_rows, 1024], [8, 1024, 256], [16, 2], [16, 2], *[[]] * 24]
    types, values = ["c10::BFloat16", dtype, dtype, "float", "int", *[""] * 24], [""] * 29
    for place, value in others.items():
        at, is_tensor = int(place[2:]), isinstance(value, list)
        (dims if is_tensor else values)[at], types[at] = value, "float" if is_tensor else "Scalar"
    return {"args": {"Input Dims": dims, "Input type": types, "Concrete Inputs": values}, "name": name, "ph": "X"}


def traced(tmp_path, *events):
    (path := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    workload = from_file(path)
    return [(str(each.weight), each.m, each.count) for each in workload.shapes], dict(workload.skipped)


@pytest.mark.parametrize(
    "name", ["vllm::fused_experts", "sglang::inplace_fused_experts", "sglang::outplace_fused_experts"]
)
@pytest.mark.parametrize(
    ("scale", "op"),
    [(None, "moe_bf16"), ([8], "moe_fp8_tensor_fast"), ([8, 512, 1], "moe_fp8_row_fast"), ([8, 4, 8], "moe_fp8_block")],
)
def test_a_trace_gives_its_layers_of_experts(tmp_path, name, scale, op):
    event = experts_event(name, "c10::Float8_e4m3fn", at15=scale) if scale else experts_event(name)
    assert traced(tmp_path, event, event) == ([(f"{op} N=256 K=1024 experts=8 top_k=2", 16, 2)], {})


def test_an_expert_map_in_a_trace_gives_the_total(tmp_path):
    assert "global_experts=32" in traced(tmp_path, experts_event("vllm::fused_experts", at14=[32]))[0][0][0]


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ({"ph": "X", "name": "vllm::moe_forward_shared"}, "sizes the trace does not give"),
        ({"ph": "X", "name": "vllm::lora_shrink"}, "LoRA adapters"),
        (experts_event("vllm::fused_experts", w13_rows=256), "no gate"),
        (experts_event("vllm::fused_experts", at22=[8, 512]), "biases"),
        (experts_event("vllm::fused_experts", "unsigned char"), "experts in unsigned char"),
        (experts_event("sglang::inplace_fused_experts", at25="True"), "expert parallelism"),
    ],
)
def test_what_a_trace_cannot_give_is_named(tmp_path, event, cause):
    shapes, skipped = traced(tmp_path, MM, event)
    assert (len(shapes), [cause in each for each in skipped]) == (1, [True])


def test_the_profilers_own_record_of_a_layer_of_experts_is_read(tmp_path):
    x, w13, w2 = (torch.ones(size).bfloat16() for size in ((3, 64), (4, 64, 64), (4, 64, 32)))
    routing = torch.ones(3, 2), torch.zeros(3, 2, dtype=torch.int32)
    assert dispatch.moe(x, w13, w2, *routing).shape == x.shape  # which also defines the op
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        torch.ops.gemm_dispatch.moe(x, w13, w2, *routing, *[None] * 5, "silu", False, -1, None)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    layers = [(str(each.weight), each.m) for each in from_file(tmp_path / "trace.json").shapes if each.op.is_moe]
    assert layers == [("moe_bf16 N=32 K=64 experts=4 top_k=2", 3)]


def test_a_trace_is_never_held_in_memory(tmp_path):
    other = {"ph": "X", "name": "kernel", "args": {"text": "x" * 10_000}}
    assert traced(tmp_path, *[other] * 4000, MM)[0] == [("fp16 N=32 K=64", 4, 1)]
    tracemalloc.start()
    from_file(tmp_path / "trace.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "trace.json").stat().st_size / 4


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ("[" * 100_000, "nesting than the limit"),
        ('[{"name": "' + "x" * (17 << 20), "an event is larger than the limit"),
        ("[" + json.dumps(MM)[:-9], "cut short"),
        ("[" + json.dumps(MM | {"args": {"Input Dims": 3}}) + "]}", "cannot be read"),
    ],
    ids=["deep", "huge event", "cut", "odd"],
)
def test_a_bad_trace_gets_one_error(tmp_path, events, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, '{"traceEvents": ' + events)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_past_the_limit_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr("tuner.workloads.lists.trace_events.MAX_BYTES", 2000)
    with pytest.raises(InputError, match="for a trace; profile fewer steps"):
        read(tmp_path, pack(json.dumps({"traceEvents": [MM] * 99}).encode()))
