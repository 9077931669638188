"""Which rows `tuner sweep --model` makes. The plugins' tests compare them with what each engine asks for."""

import json

import pytest

from dispatch.cuda import driver
from tests.builders import H100
from tests.tuner.made_up_gpu import EngineMeasurer, plug_in
from tuner.cli.sweep_plan import SweepPlan
from tuner.cli.workload_options import WorkloadOptions
from tuning_tables import Index, load_catalog, read_table
from tuning_tables.keys import is_chained
from tuning_tables.policy import choose

FUSED = {"chained fp8_row_fast", "chained gated_fp8_row_fast", "chained bf16"}
UNFUSED = {"fp8_row_fast", "bf16"}
DIRECT = {"fp8_row", "fp8_row_fast", "fp8_tensor", "fp8_tensor_fast"}


def kinds(keys):
    return {"chained " * is_chained(key.dims) + key.op for key in keys}


def planned(model, installed=(), **options):
    source = WorkloadOptions(model, **options)
    return [shape.weight for shape in SweepPlan(source, source.load()).on(H100, installed).shapes]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", DIRECT | FUSED),
        ("--engine vllm", FUSED),
        ("--engine vllm --fusion", FUSED),
        ("--engine vllm --no-fusion", UNFUSED),
        ("--engine vllm --tp 2", UNFUSED),
        ("--engine vllm --tp 2 --fusion", FUSED),
        ("--tp 2", DIRECT | UNFUSED),
        ("--engine vllm --device l40s", {"fp8_row", "bf16"}),
        ("--op fp8_row", {"fp8_row"}),
        ("--op fp8_row --engine vllm", {"fp8_row_fast"}),
        ("--op fp8_row --fusion", {"chained fp8_row", "chained gated_fp8_row"}),
        ("--unfused", DIRECT),
        ("--batch-invariant", DIRECT),
        ("--max-compatible", DIRECT),
        ("--engine vllm --backend triton", UNFUSED),
        ("--engine vllm --loras 8 --lora-rank 16", {"lora_fp8_row_fast", "chained fp8_row_fast", "chained bf16"}),
        ("--engine vllm --loras 8 --lora-rank 16 --device l40s", {"fp8_row", "bf16"}),
    ],
)
def test_the_options_choose_the_kinds_of_rows(cli, monkeypatch, options, expected):
    keys = []
    monkeypatch.setattr(
        "tuner.cli.commands.sweep._compile", lambda jobs, *_: keys.extend(task.weight for job in jobs for task in job)
    )
    assert cli("sweep", "--model", "llama-8b-fp8", "--compile-only", *options.split()).status == 0
    assert kinds(keys) == expected


@pytest.mark.parametrize(("installed", "top_k"), [((), {8, 9}), (["vllm"], {8}), (["sglang"], {8, 9})])
def test_with_no_engine_named_the_installed_ones_count(installed, top_k):
    keys = planned("deepseek-v3", installed=installed)
    assert {dict(key.dims)["top_k"] for key in keys if key.op.is_moe} == top_k


def test_an_engine_that_cannot_split_the_model_so_is_passed_over():
    options = {"tp": 8, "ep": 2}
    assert set(planned("qwen3-30b-a3b-bf16", engine="sglang", **options)) <= set(
        planned("qwen3-30b-a3b-bf16", **options)
    )


def test_experts_on_several_ranks_rule_fusion_out():
    assert kinds(planned("qwen3-30b-a3b-bf16", engine="vllm", ep=2)) == {"bf16", "moe_bf16"}


@pytest.mark.parametrize(("target", "gated"), [("q_proj", True), ("up_proj", False), ("down_proj", False)])
def test_sglang_fuses_only_an_mlp_that_has_no_adapters(tmp_path, target, gated):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 16, "target_modules": [target]}))
    assert ("chained gated_bf16" in kinds(planned("llama-8b-bf16", engine="sglang", lora=[tmp_path]))) == gated


def test_after_one_sweep_every_call_of_the_engine_hits(cli, monkeypatch):
    plug_in(monkeypatch, EngineMeasurer(vllm="1"))
    assert cli("sweep", "--model", "llama-70b-fp8", "--engine", "vllm", "--m", 16, "--trials", 2).status == 0
    index, keys = Index(load_catalog().entries, "h100-sxm", rival="vllm"), planned("llama-70b-fp8", engine="vllm")
    assert [choose(index, key, 16).decision.row.key for key in keys] == keys
    assert len(keys) == 6


def test_with_no_gpu_plain_rows_stand_in_for_chained_ones_that_were_not_recorded(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(driver, "gpu_count", lambda: 0)
    status, out, err = cli("sweep", "--model", "llama-8b-fp8", "--engine", "vllm", "--m", 16, "--trials", 2, "--json")
    assert (status, "have no recording" in err) == (0, True)
    assert kinds(row.key for row in read_table(json.loads(out)["path"]).rows) >= UNFUSED | {
        "chained gated_fp8_row_fast"
    }
