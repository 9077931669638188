"""An engine's gated, chained and LoRA misses, from their report to their cure, in a miss file and on a server."""

import html
import json
import shlex

import httpx
import pytest

from tests.serving import HOST_TOKEN, TOKEN, bearer, running_server
from tests.tuner.made_up_gpu import EngineMeasurer, plug_in
from tuning_tables import Index, Op, WeightKey, load_catalog
from tuning_tables.families import Adapters
from tuning_tables.keys import CHAINED, ENGINES
from tuning_tables.miss_file import append_misses
from tuning_tables.misses import Miss
from tuning_tables.policy import covers, displaced, has_kernel_row
from tuning_tables.remote import Client

KINDS = {
    "gated_bf16": (CHAINED,),
    "gated_fp8_block": (CHAINED,),
    "fp8_row_fast": (CHAINED,),
    "lora_bf16": Adapters(4, 16, 2).dims,
    "lora_fp8_row_fast": Adapters(4, 16, 3).dims,
}


def misses_of(engine, k=256):
    """As the engine's plugin reports them, with the kernels that ran in their place."""
    index = Index((), "h100-sxm", rival=engine)
    weights = [WeightKey(Op(op), 1536, k, dims=dims) for op, dims in KINDS.items()]
    return [Miss.of(each, device="h100", m=13, rivals=displaced(index, each, 13)) for each in weights]


def is_cured(miss, weight=None):
    index = Index(load_catalog().entries, miss.device).against(miss.caller, miss.rivals)
    return covers(index, weight or miss.weight, miss.seen) and has_kernel_row(index, weight or miss.weight)


@pytest.fixture
def gpu(monkeypatch):
    return plug_in(monkeypatch, EngineMeasurer())


@pytest.mark.parametrize("by_command", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_files_misses_are_cured_for_their_engine(cli, gpu, tmp_path, engine, by_command):
    gpu.install(**{engine: "1"})
    (other,) = set(ENGINES) - {engine}
    append_misses(path := tmp_path / "misses.jsonl", [*(misses := misses_of(engine)), *misses_of(other, 512)])
    listed = json.loads(cli("misses", path, "--engine", engine, "--json").out)
    assert {Miss.model_validate(each) for each in listed} == set(misses)
    assert not any(map(is_cured, misses))
    whole = [["sweep", "--from-misses", path, "--engine", engine]]
    for command in [shlex.split(each["cure"])[1:] for each in listed] if by_command else whole:
        assert cli(*command, "--trials", 2).status == 0
    assert all(map(is_cured, misses))
    assert all(is_cured(miss, miss.weight._replace(op=Op(miss.op).dense)) for miss in misses[:2])
    assert {problem.k for problem, *_ in gpu.raced} == {256}


def test_a_servers_misses_leave_its_list_once_their_own_engine_has_raced(cli, gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_TOKEN", TOKEN)
    with running_server(tmp_path) as server:
        reported = [miss.to_json() for engine in ENGINES for miss in misses_of(engine)]
        httpx.post(f"{server.url}/v1/misses", json=reported, headers=bearer(HOST_TOKEN)).raise_for_status()

        def listed(engine):
            return httpx.get(f"{server.url}/v1/misses", params={"engine": engine}, headers=bearer(TOKEN)).json()

        page = html.unescape(httpx.get(server.url, headers=bearer(TOKEN)).text)
        assert {each["op"] for each in listed("sglang")} == set(KINDS)
        assert all(each["cure"] in page for each in listed("sglang"))
        gpu.install(vllm="1")
        assert cli("sweep", "--from-misses", server.url, "--engine", "vllm", "--push", "--trials", 2).status == 0
        assert listed("vllm") == []
        assert {each["op"] for each in listed("sglang")} == set(KINDS) - {"gated_bf16"}  # both engines call torch there
        gpu.install(vllm="1", sglang="1")
        for each in listed("sglang"):
            assert cli(*shlex.split(each["cure"])[1:], "--trials", 2).status == 0
        assert Client(server.url, TOKEN).misses() == []
