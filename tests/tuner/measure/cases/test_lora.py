"""Racing LoRA GEMMs, and the options that name adapters."""

import gc
import json
import weakref

import pytest
import torch

import dispatch
from dispatch.backends import get_backend
from dispatch.cuda import driver
from tests.builders import H100, row, sm90, table
from tests.tuner.cpu_racer import Graph
from tests.tuner.synthetic import SyntheticMeasurer, usual_torch_us
from tuner.measure import Status
from tuner.measure.cases import tuning_of
from tuner.measure.cases.lora.case import LoraCase
from tuner.measure.racer import Racer
from tuner.reports.bench import bench_case
from tuner.search.scope import Scope
from tuner.sweep.hardware import Hardware
from tuner.sweep.job_runner import SweepSettings
from tuner.sweep.jobs import plan_jobs
from tuner.sweep.sweep import Sweep
from tuner.workloads import from_model
from tuning_tables import STANDARD_BUCKETS, Op, Problem, TorchConfig, merge_table
from tuning_tables.families import LORA, Adapters
from tuning_tables.files import user_tables_dir
from tuning_tables.lora_workload import with_adapters
from tuning_tables.ops import ops_of
from tuning_tables.workload import Shape, Workload

DIMS = Adapters(4, 16, 2).dims
LLAMA = ("--model", "llama-8b-fp8", "--engine", "vllm")
FAULTS = {
    "no adapters": lambda run, copy: run(copy._replace(b=[0 * each for each in copy.b])),
    "another slice's A": lambda run, copy: run(copy._replace(a=copy.a[::-1])),
    "a slight error everywhere": lambda run, copy: run(copy).mul_(1.01),
}


@pytest.mark.parametrize(
    ("op", "fault"), [*((op, None) for op in ops_of(LORA)), *((Op.LORA_FP8_ROW_FAST, each) for each in FAULTS)]
)
def test_a_kernel_is_timed_only_if_it_is_right(racer, monkeypatch, op, fault):
    if fault:
        right = racer.gemm
        monkeypatch.setattr(racer, "gemm", lambda *given: lambda copy: FAULTS[fault](right(*given), copy))
    (outcome,) = racer.race(Problem(op, 20, 512, 384, DIMS), [sm90(op=op)], 2)
    assert outcome.status is (Status.WRONG if fault else Status.OK), outcome.message


@pytest.mark.parametrize("op", [Op.LORA_BF16, Op.LORA_FP8_BLOCK])
def test_bench_races_the_public_call(racer, op):
    merge_table(table(row(op=op, dims=DIMS)), user_tables_dir())
    dispatch.reload()
    (result,) = bench_case(racer, Problem(op, 20, 512, 256, DIMS))
    assert (result.choice, result.fault) == (sm90(op=op).summary(), None)


def test_a_rivals_own_tensors_last_as_long_as_its_graph(racer, monkeypatch):
    """A CUDA graph holds only addresses. With its routing tables freed, a rival would skip its work or crash."""
    tables = weakref.WeakSet()

    def make(case):
        tables.add(table := torch.zeros(1))
        return lambda copy: case.torch_gemm()(copy) + table.bfloat16()

    monkeypatch.setattr(LoraCase, "rival_makers", lambda case: {"vllm": lambda: make(case)})
    monkeypatch.setattr(racer.timer, "capture", lambda _, steps: Graph(lambda _: None, steps))
    (outcome,) = racer.race(Problem(Op.LORA_BF16, 20, 512, 384, DIMS), [TorchConfig()], 2)
    gc.collect()
    assert (list(outcome.rivals_us), len(tables)) == (["vllm"], 1)


@pytest.mark.parametrize(("factor", "races"), [(1, True), (1.1, False), (torch.nan, False)])
def test_a_rival_races_only_if_its_result_is_right(racer, monkeypatch, caplog, factor, races):
    def makers(case):
        return {"vllm/torch": lambda: lambda copy: case.torch_gemm()(copy) * factor}

    monkeypatch.setattr(LoraCase, "rival_makers", makers)
    (outcome,) = racer.race(Problem(Op.LORA_BF16, 20, 512, 384, DIMS), [TorchConfig()], 2)
    assert (outcome.rivals_us is not None, "vllm/torch does not race" in caplog.text) == (races, not races)


def always_searched(bucket, top):
    return [m for m, always in tuning_of(top.op).inner_edges(bucket, top, H100.l2_bytes).items() if always]


def test_both_sides_of_each_knee_are_timed():
    problem = Problem(Op.LORA_FP8_ROW_FAST, 1, 6144, 4096, DIMS)
    tops = [(bucket, problem._replace(m=bucket.m or 16384)) for bucket in STANDARD_BUCKETS]
    timed = sorted(m for bucket, top in tops for m in (*always_searched(bucket, top), top.m))
    for size in (lambda m: problem._replace(m=m).traffic_bytes, lambda m: 2 * m * problem.n):
        below, above = (
            max(m for m in timed if size(m) <= H100.l2_bytes),
            min(m for m in timed if size(m) > H100.l2_bytes),
        )
        assert above - below <= 256
    dense = Problem(Op.FP8_ROW_FAST, 16384, 6144, 4096)
    assert not any(tuning_of(dense.op).inner_edges(tops[-1][0], dense, H100.l2_bytes).values())


def test_a_sweep_ends_a_row_at_a_knee_that_shows_and_its_rows_serve_the_engine():
    """On this made-up GPU, vLLM is the faster only once the output outgrows L2."""
    measurer, knee = SyntheticMeasurer(lambda problem: 9 * usual_torch_us(problem)), H100.l2_bytes // (2 * 28672)
    measurer.vllm_us = lambda problem: usual_torch_us(problem) * (3 if problem.m <= knee else 0.1)
    shape = Shape(Op.LORA_FP8_ROW_FAST, 28672, 4096, **dict(DIMS))
    settings = SweepSettings("mine", Scope(("sm90", "triton")), 4)
    Sweep(plan_jobs([shape], [1024]), Hardware([measurer]), settings, user_tables_dir()).run(None)
    dispatch.configure(rival="vllm")
    decisions = (dispatch.lookup(m, 28672, 4096, shape.op, "h100", **dict(DIMS)) for m in (knee - 32, knee + 1))
    assert [(each.hit, each.lost) for each in decisions] == [(True, False), (False, True)]


def test_a_models_weights_get_adapters_from_numbers_or_folders_and_can_be_listed_again(cli, tmp_path):
    pytest.importorskip("peft").LoraConfig(r=4, rank_pattern={"q_proj": 12}).save_pretrained(tmp_path / "one")
    listed = cli("shapes", *LLAMA, "--lora-rank", 16, "--loras", 2, "--json").out
    assert cli("shapes", *LLAMA, *("--lora", tmp_path / "one") * 2, "--json").out == listed
    (tmp_path / "list.json").write_text(listed)
    for text in (listed, cli("shapes", tmp_path / "list.json", "--json").out):
        found = [(each["n"], each.get("lora_slices"), each["count"]) for each in json.loads(text) if "loras" in each]
        assert found == [(6144, 3, 32), (4096, None, 32), (28672, 2, 32), (4096, None, 32)]


def test_naming_the_lora_op_keeps_the_adapters(cli):
    def listed(op):
        return json.loads(cli("shapes", *LLAMA, "--lora-rank", 16, "--loras", 2, "--op", op, "--json").out)

    assert listed("lora_fp8_row_fast") == listed("fp8_row_fast")
    assert {each["loras"] for each in listed("lora_fp8_row_fast")} == {2}


def test_each_layer_with_adapters_counts_once():
    counts = [each.count for each in with_adapters(from_model("llama-8b-fp8"), Adapters(2, 16)).shapes]
    assert counts == [32] * 8
    alike = Workload("", (Shape(Op.BF16, 512, 256, count=61, label="o, down"),), engine="vllm")
    assert [each.count for each in with_adapters(alike, Adapters(2, 16)).shapes] == [61]


@pytest.mark.parametrize(
    ("model", "engine", "tp", "plain"),
    [
        ("llama-8b-bf16", "vllm", 2, {"head"}),
        ("llama-8b-bf16", "sglang", 1, {"head"}),
        ("llama-8b-bf16", "sglang", 2, {"o", "down", "head"}),
        ("qwen3-30b-a3b-bf16", "sglang", 1, {"router", "head", "experts"}),
    ],
)
def test_a_layer_whose_adapters_stay_with_the_engine_keeps_its_plain_op(model, engine, tp, plain):
    shapes = with_adapters(from_model(model, engine=engine, tp=tp), Adapters(2, 16)).shapes
    assert {each.label for each in shapes if not each.op.is_lora} == plain


def test_a_list_gets_one_slice_and_is_told_so(cli, tmp_path):
    (path := tmp_path / "list.csv").write_text("op,M,N,K,chained\nbf16,16,6144,4096,1\n")
    listed = cli("shapes", path, "--lora-rank", 16, "--loras", 2, "--json")
    sizes = {"m": 16, "n": 6144, "k": 4096, "count": 1}
    assert json.loads(listed.out) == [sizes | {"op": "lora_bf16", "loras": 2, "lora_rank": 16}]
    assert "one slice" in listed.err
    assert cli("shapes", *LLAMA, "--lora-rank", 16, "--loras", 2).err == ""


def test_an_estimate_uses_the_rows_of_these_adapters(cli):
    dims, op = Adapters(5, 16, 3).dims, Op.LORA_FP8_ROW_FAST
    merge_table(table(row(1, 16, 6144, 4096, op, dims=dims, rivals_us={"vllm": 25.0})), user_tables_dir())
    found = json.loads(cli("estimate", *LLAMA, "--lora-rank", 16, "--loras", 5, "--m", 16, "--json").out)
    statuses = [each["timings"][0] for each in found["layers"] if each["op"] == op]
    assert [each["status"] for each in statuses] == ["hit", "untuned", "untuned", "untuned"]
    assert (statuses[0]["rival_us"], statuses[0]["ours_us"]) == (25, 10)
    assert "loras" in found["command"]


def test_a_sweep_builds_the_kernels_with_no_gpu(cli):
    weight = ("--weight", "4096x4096", "--op", "fp8_row_fast", "--lora-rank", 16, "--loras", 8)
    assert json.loads(cli("sweep", *weight, "--m", 16, "--trials", 1, "--compile-only", "--json").out)["compiled"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep --loras 8", "go together"),
        ("sweep --loras 8 --lora-rank 12", "--lora-rank must be a multiple of 8"),
        ("sweep --loras 8 --lora-rank 16 --fusion", "--fusion"),
        ("estimate --loras 0 --lora-rank 16", "--loras must be 1 to"),
        ("estimate --lora nowhere", "not a PEFT adapter's folder"),
        ("estimate --lora ~adapters/sql", "not a PEFT adapter's folder"),
    ],
)
def test_bad_options_are_refused(cli, command, message):
    refused = cli(*command.split(), "--model", "llama-8b-fp8")
    assert refused.status == 2
    assert message in refused.err


@pytest.mark.gpu
def test_races_on_a_gpu():
    problem = Problem(Op.LORA_FP8_ROW_FAST, 16, 4096, 4096, DIMS)
    if not (space := get_backend("sm90").space(problem, driver.gpu(0).limits, 1)):
        pytest.skip("needs a Hopper GPU")
    (outcome,) = Racer(0).race(problem, [space[0].config], 3)
    assert outcome.status is Status.OK, outcome.message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"r": 16,}', "line 1 column"),
        ('{"r": "16"}', "not '16'"),
        ('{"r": 16, "peft_type": "IA3"}', "peft_type is 'IA3'"),
        ('{"r": 16, "use_dora": true}', "use_dora"),
    ],
)
def test_a_bad_adapter_config_is_refused_with_its_cause(cli, tmp_path, text, cause):
    (tmp_path / "adapter_config.json").write_text(text)
    refused = cli("shapes", "--model", "llama-8b-bf16", "--lora", tmp_path)
    assert (refused.status, cause in refused.err) == (2, True)
