"""Tuning an engine's own kernel for experts, from a model or a log to the files. The GPU is a made-up one."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest

from tests.builders import H100, L40S, table
from tests.engine_rows import CARD, config_at, engine_rows, layer, tiles
from tests.tuner.synthetic import ENVIRONMENT, SyntheticMeasurer, true_us
from tuner.sweep import hardware
from tuner.sweep.moe_backends import for_backends
from tuner.workloads import from_file, from_model
from tuning_tables import Bucket, Op, Problem, load_catalog, merge_table
from tuning_tables.families import Routing
from tuning_tables.files import user_tables_dir

QWEN = "qwen3-30b-a3b-fp8"
BLOCKS = "device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,{}128]"
VLLM_LOG = f"""\
INFO 01-01 10:00:00 [core.py:116] Initializing a V1 LLM engine (v0.26.0) with config: model='{QWEN}', tokenizer='x'
INFO 01-01 10:00:08 [fused_moe.py:1] Using configuration from /v/fused_moe/configs/E=128,N=768,{BLOCKS.format("")}.json
WARNING 01-01 10:00:09 Config file not found at /v/fused_moe/configs/E=128,N=384,{BLOCKS.format("")}.json
"""
SGLANG_LOG = f"""\
[2026-01-01 10:00:00] server_args=ServerArgs(model_path='deepseek-v3', tokenizer_path='x')
[2026-01-01 10:00:09 TP0] Config file not found at /s/configs/triton_3_6_0/E=257,N=256,{BLOCKS.format(" ")}.json, so
[2026-01-01 10:00:09 TP1] Config file not found at /s/configs/triton_3_6_0/E=257,N=256,{BLOCKS.format(" ")}_down.json
"""


def own_choice(engine, m):
    """It is poor for few tokens, and for many it is made out to be unbeatable."""
    return tiles(engine, 64 if m <= 300 else 128, 128, num_stages=3)


class EngineGpu(SyntheticMeasurer):
    def __init__(self, engine, device="h100-sxm", limits=H100):
        versions = {engine: "9.0.0", "triton": "3.6.0"}
        super().__init__(self.own_us, environment=replace(ENVIRONMENT, card=CARD, versions=versions))
        self.engine, self.environment = engine, replace(self.environment, device=device, limits=limits)

    def own_us(self, problem):
        return true_us(problem, own_choice(self.engine, problem.m)) / (1 if problem.m <= 300 else 9)

    def own_configs(self, problem, bucket):
        pieces = [Bucket(bucket.m_min, min(bucket.m or 300, 300))] if bucket.m_min <= 300 else []
        pieces += [Bucket(max(bucket.m_min, 301), bucket.m)] if (bucket.m or 301) > 300 else []
        return [(piece, own_choice(self.engine, piece.m_min)) for piece in pieces]


def lend(monkeypatch, gpu):
    monkeypatch.setattr(hardware, "open_hardware", lambda *_, **__: nullcontext(hardware.Hardware([gpu])))
    return gpu


def own_rows(name):
    return next(each.table.rows for each in load_catalog().entries if each.table.name == name)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_sweep_covers_every_m_is_never_slower_than_the_engine_and_exports(cli, monkeypatch, tmp_path, engine):
    gpu = lend(monkeypatch, EngineGpu(engine))
    status, out, err = cli("sweep", "--model", QWEN, "--backend", f"{engine}_moe", "--trials", 6)
    assert (status, "the baseline is the config that the engine would choose" in out) == (0, True), err
    rows = own_rows("qwen3_30b_a3b_fp8")
    assert {each.key for each in rows} == {layer(engine)}
    for problem in (Problem.of(layer(engine), m) for m in range(1, 301)):
        assert true_us(problem, config_at(rows, problem.m)) <= 1.001 * gpu.own_us(problem)
    assert config_at(rows, 1).block_tile_shape[0] == 16
    assert {config_at(rows, m) for m in (301, 512, 10**6)} == {own_choice(engine, 301)}
    assert all(each.origin.versions == {engine: "9.0.0", "triton": "3.6.0"} for each in rows)

    status, out, _ = cli("export", "qwen3_30b_a3b_fp8", "--format", f"{engine}-moe", "--out", tmp_path / "a b")
    assert (status, out.endswith(f"='{tmp_path}/a b'\n")) == (0, True)
    assert len(list(tmp_path.rglob("E=128,N=768,*.json"))) == (1 if engine == "vllm" else 2)


@pytest.mark.parametrize(
    ("op", "dims", "subject", "rival"),
    [
        ("moe_fp8_block", "experts=8,top_k=2", "our kernels for experts", "vllm/triton"),
        ("lora_bf16", "loras=2,lora_rank=16", "LoRA ops", "vllm/torch"),
    ],
)
@pytest.mark.parametrize("has_engine", [False, True])
def test_a_sweep_ends_by_naming_the_engines_kernel_that_it_raced(
    cli, monkeypatch, op, dims, subject, rival, has_engine
):
    gpu = lend(monkeypatch, SyntheticMeasurer(lambda _: 500.0))
    gpu.vllm_us = (lambda _: 200.0) if has_engine else None
    weight = ("--weight", "256x1024", "--op", op, "--dims", dims)
    status, out, err = cli("sweep", *weight, "--m", 16, "--trials", 2, "--name", "mine")
    (tuned,) = own_rows("mine")
    raced = f"Over {rival}: {200 / tuned.time_us:.2f}x" if has_engine else "No engine's kernel raced them."
    assert (status, f"For {subject}, the baseline is the PyTorch fallback. {raced}" in out) == (0, True), out + err


def test_on_ada_an_engines_kernel_is_tuned_by_default_and_within_the_gpus_limits(cli, monkeypatch):
    gpu = lend(monkeypatch, EngineGpu("vllm", "l40s", L40S))
    assert cli("sweep", "--model", QWEN, "--engine", "vllm", "--op", "moe_bf16", "--m", "4,256").status == 0
    tried = [(problem, config) for problem, config, _ in gpu.raced if config.backend != "torch"]
    assert {problem.weight for problem, _ in tried} == {layer("vllm", Op.MOE_BF16)}
    assert 64 << 10 < max(config.shared_bytes(Op.MOE_BF16, L40S) for _, config in tried) <= L40S.shared_bytes


@pytest.mark.parametrize(
    ("backends", "limits", "dense", "engines"),
    [
        ([], H100, True, [None]),
        ([], L40S, True, ["vllm"]),
        (["vllm_moe"], H100, False, ["vllm"]),
        (["sm90", "sm90_moe", "vllm_moe", "sglang_moe"], H100, True, [None, "vllm", "sglang"]),
    ],
)
def test_the_backends_choose_whose_kernel_is_tuned(backends, limits, dense, engines):
    shapes = for_backends(from_model(QWEN, engine="vllm"), backends, limits).shapes
    assert [each.engine for each in shapes if each.op.is_moe] == engines
    assert any(not each.op.is_moe for each in shapes) == dense


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (f"sweep --model {QWEN} --backend sglang_moe", "sglang is not installed here"),
        (f"sweep --model {QWEN} --backend vllm_moe --engine sglang", "does not go with --backend vllm_moe"),
        (f"sweep --model {QWEN} --backend vllm_moe --batch-invariant", "neither --batch-invariant"),
        ("sweep --model llama-8b-fp8 --backend vllm_moe", "needs a workload with a layer of experts"),
        ("bench --weight 128x256 --op moe_bf16 --dims experts=8,top_k=2,engine=vllm", "tuner verify"),
    ],
)
def test_what_cannot_be_tuned_gets_one_error(cli, monkeypatch, words, cause):
    lend(monkeypatch, EngineGpu("vllm"))
    status, _, err = cli(*words.split())
    assert (status, cause in err) == (2, True), err


@pytest.mark.parametrize(
    ("log", "options", "expected"),
    [
        (VLLM_LOG, {}, layer("vllm", n=384)),
        (VLLM_LOG, {"model": "qwen3-235b-fp8"}, layer("vllm", n=384, k=4096)),
        (VLLM_LOG.replace("E=128,N=384", "E=32,N=768"), {}, layer("vllm", routing=Routing(32, 8, 128))),
        (VLLM_LOG.replace(",dtype=fp8_w8a8,block_shape=[128,128]", ""), {}, layer("vllm", Op.MOE_BF16, 384)),
        (
            VLLM_LOG.replace(",block_shape=[128,128]", ""),
            {"ops": [Op.MOE_FP8_ROW_FAST]},
            layer("vllm", Op.MOE_FP8_ROW_FAST, 384),
        ),
        (SGLANG_LOG, {}, layer("sglang", n=256, k=7168, routing=Routing(257, 9, 257))),
        (
            SGLANG_LOG.replace("ServerArgs(model_path=", "{'draft_model_path': 'x', 'model_path': "),
            {},
            layer("sglang", n=256, k=7168, routing=Routing(257, 9, 257)),
        ),
        (SGLANG_LOG.replace("257", "256"), {}, layer("sglang", n=256, k=7168, routing=Routing(256, 8, 256))),
    ],
)
@pytest.mark.parametrize("filler", [0, 200])
def test_a_log_gives_just_the_layers_whose_files_are_missing(tmp_path, log, options, expected, filler):
    (path := tmp_path / "engine.log").write_text(log.replace("\n", "\n" + "loading\n" * filler, 1))
    workload = from_file(path, **options)
    assert [(each.weight, each.m, each.count) for each in workload.shapes] == [(expected, None, 1)]
    assert len(workload.notes) == ("model" not in options)


def test_a_log_is_swept_as_it_is(cli, monkeypatch, tmp_path):
    lend(monkeypatch, EngineGpu("vllm"))
    (path := tmp_path / "engine.log").write_text(VLLM_LOG)
    assert cli("sweep", "--shapes", path, "--m", 4, "--trials", 4).status == 0
    assert {each.key for each in own_rows("engine")} == {layer("vllm", n=384)}


@pytest.mark.parametrize(
    ("log", "words", "cause"),
    [
        (VLLM_LOG.partition("\n")[2], "", "add --model"),
        (VLLM_LOG.replace(QWEN, "/on/another/host"), "", "needs --model: /on/another/host"),
        (VLLM_LOG, "--model llama-8b-fp8", "has no layer of experts"),
        (VLLM_LOG.replace("N=384", "N=7168"), f"--model {QWEN}", "has no layer of experts"),
        (VLLM_LOG, "--engine sglang", "is a file of vllm"),
        (VLLM_LOG, f"--model {QWEN} --tp 2", "not with a shape list"),
        (VLLM_LOG.replace("fp8_w8a8", "int4_w4a16"), "", "number format"),
        ("M,N,K,op\n1,64,64,bf16\n", f"--model {QWEN}", "name one workload"),
    ],
)
def test_a_log_that_cannot_be_tuned_says_why(cli, tmp_path, log, words, cause):
    (path := tmp_path / "engine.log").write_text(log)
    status, _, err = cli("sweep", "--shapes", path, *words.split())
    assert (status, cause in err) == (2, True), err


def test_an_imported_file_is_the_first_thing_that_a_sweep_tries(cli, monkeypatch, tmp_path):
    unusual = tiles("vllm", 8, 16, group_m=7)
    (path := tmp_path / "E=128,N=768,device_name=NVIDIA_H200.json").write_text(json.dumps({1: unusual.entry()}))
    assert "add --model" in cli("import", path).err
    assert "add --engine" in cli("import", path, "--model", QWEN).err
    assert cli("import", path, "--model", QWEN, "--engine", "vllm").status == 0
    gpu = lend(monkeypatch, EngineGpu("vllm"))
    assert cli("sweep", "--shapes", path, "--model", QWEN, "--engine", "vllm", "--m", 8, "--trials", 4).status == 0
    assert unusual in [config for _, config, _ in gpu.raced[:2]]


def test_an_estimate_counts_the_gain_of_an_engines_tuned_kernel(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("tuning_tables.catalog.SHIPPED_TABLES", tmp_path)  # which have rows of our kernel for it

    def experts():
        layers = json.loads(cli("estimate", "--model", QWEN, "--m", 100, "--json").out)["layers"]
        return next(each["timings"][0] for each in layers if each["op"] == "moe_fp8_block")

    assert experts()["status"] == "untuned"
    merge_table(table(*engine_rows(layer("vllm"))), user_tables_dir())
    assert [experts()[name] for name in ("status", "rival_us", "ours_us", "measured")] == ["hit", 12.5, 10, True]
