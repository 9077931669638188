"""`tuner renew`, on a made-up GPU with vLLM 2 installed, and with a real server."""

import json
from dataclasses import replace

import pytest

from tests.builders import CUBLASLT_13_1_0, row, sm90, table
from tests.serving import TOKEN, running_server
from tests.tuner.made_up_gpu import EngineMeasurer, plug_in
from tuner.measure import FINAL_ROUNDS, Status
from tuning_tables import Index, TorchConfig, load_catalog, read_table, write_table
from tuning_tables.files import user_tables_dir
from tuning_tables.keys import CHAINED, FALLBACK
from tuning_tables.remote import Client

OP, TODAY, BEFORE = "fp8_row_fast", {"driver": "1", "vllm": "2"}, {"driver": "1", "vllm": "1"}
RACED = {"vllm/cutlass": 20.0}


def tuned(n, m_min=1, m=8, versions=BEFORE, rivals_us=RACED, op=OP, **fields):
    return row(m_min, m, n, op=op, versions=versions, rivals_us=rivals_us, **fields)


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    monkeypatch.setattr("tuning_tables.catalog.SHIPPED_TABLES", folder := tmp_path / "shipped")
    return folder


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return plug_in(monkeypatch, EngineMeasurer(vllm="2"))


@pytest.fixture
def renew(cli, gpu):
    """Gives the report, and the N of the weights whose rows raced."""

    def run(*arguments, status=0):
        gpu.raced.clear()
        done = cli("renew", *arguments, "--json")
        assert done.status == status, done.err
        raced = {problem.n for problem, _, rounds in gpu.raced if rounds >= FINAL_ROUNDS}
        return json.loads(done.out) | {"notes": done.err}, raced

    return run


def in_vllm():
    return Index(load_catalog().entries, "h100-sxm", versions=TODAY, rival="vllm")


def test_only_outdated_rows_race_and_a_second_run_finds_none(renew, shipped):
    current = tuned(128, versions=TODAY), tuned(256, op="bf16", versions={"driver": "1"}, rivals_us={})
    unraced = tuned(640, versions={"driver": "1"}, rivals_us={"tensorwise": 20.0}, dims=(CHAINED,))
    old_driver = tuned(512, op="fp8_row", versions={"driver": "0"}, rivals_us={})
    path = write_table(table(*current, tuned(384), old_driver, unraced, name="startup"), user_tables_dir())
    write_table(table(tuned(128), tuned(768), name="shipped"), shipped)
    report, raced = renew()
    assert raced == {384, 512, 640, 768}
    assert {reason for each in report["outdated"] for reason in each["because"]} == {
        "vllm 1 is now 2",
        "driver 0 is now 1",
        "it has not raced vllm's kernel, cutlass",
    }
    assert all(map(read_table(path).rows.count, current))
    for n, dims in ((384, ()), (640, (CHAINED,)), (768, ())):
        decision = in_vllm().lookup(8, n, 256, OP, dims=dims)
        assert (decision.stale, decision.row.origin.rivals_us) == ((), {"vllm/cutlass": 1e5})
    assert renew()[1] == set()


def test_a_changed_kernel_makes_a_row_outdated(renew):
    digests = {"kernel_code": "old", "kernel_source": "old", "kernel_launch": "old"}
    write_table(table(tuned(128, versions=TODAY | digests)), user_tables_dir())
    report, raced = renew()
    assert (raced, report["outdated"][0]["because"]) == ({128}, ["its launch has changed"])


def test_a_row_is_renewed_only_where_it_comes_first(renew, shipped):
    mine = tuned(128, 17, 32, TODAY)
    write_table(table(mine), user_tables_dir())
    write_table(table(tuned(128, 1, 64), name="shipped"), shipped)
    renew()
    copies = read_table(user_tables_dir() / "h100-sxm/shipped.json").rows
    assert ([each.bucket for each in copies], in_vllm().lookup(20, 128, 256, OP).row) == ([(1, 16), (33, 64)], mine)
    assert renew()[1] == set()


def test_a_borrowed_row_becomes_this_gpus_own(renew, shipped):
    write_table(table(tuned(128), name="shipped", device="h200"), shipped)
    assert (renew()[1], renew()[1]) == ({128}, set())
    assert in_vllm().lookup(8, 128, 256, OP).matches[0].entry.table.device == "h100-sxm"


@pytest.mark.parametrize(("missing", "expected"), [(set(), {128, 256}), ({"vllm/flashinfer"}, {256})])
def test_a_row_must_have_raced_the_kernel_that_the_engine_can_run_here(renew, gpu, missing, expected):
    gpu.missing, block = missing, {"op": "fp8_block", "versions": TODAY}
    rows = tuned(128, rivals_us={"vllm/deep_gemm": 20.0}, **block), tuned(256, **block)
    write_table(table(*rows, tuned(384, 33, 64, rivals_us={"vllm/deep_gemm": 20.0}, **block)), user_tables_dir())
    assert (renew()[1], renew()[1]) == (expected, set())


def test_the_other_engines_libraries_do_not_keep_a_row_outdated(renew, gpu):
    gpu.install(sglang="5", flashinfer="9")
    old = tuned(128, op="fp8_block", versions=BEFORE | {"flashinfer": "8"}, rivals_us={"vllm/flashinfer": 20.0})
    path = write_table(table(old), user_tables_dir())
    assert (renew()[1], renew()[1]) == ({128}, set())
    assert set(read_table(path).rows[0].origin.rivals_us) == {"vllm/flashinfer", "sglang/deep_gemm"}


def test_a_margin_over_an_older_release_is_dropped_if_the_new_one_cannot_race(renew, gpu):
    gpu.missing = {"vllm/cutlass"}
    path = write_table(table(tuned(128)), user_tables_dir())
    assert (renew()[1], renew()[1], read_table(path).rows[0].origin.rivals_us) == ({128}, set(), {})


def test_a_fallback_in_use_is_renewed_and_its_cublaslt_row_is_kept(renew, gpu):
    gpu.install(vllm="2", cublaslt="13.2.0")
    tied = [tuned(n, config=CUBLASLT_13_1_0) for n in (128, 256)]
    path = write_table(table(*tied, tuned(128, dims=(FALLBACK,)), tuned(384, 1, 8, TODAY)), user_tables_dir())
    report, raced = renew()
    assert (raced, "2 rows of mine need another release" in report["notes"]) == ({128}, True)
    rows = read_table(path).rows
    assert all(map(rows.count, tied))
    assert [each.origin.versions["vllm"] for each in rows if each.is_fallback] == ["2"]


def test_a_wildcard_row_is_left_alone_with_a_note(renew):
    write_table(table(replace(tuned(128), n=-1, k=-1), shapes=((128, 256),)), user_tables_dir())
    report, raced = renew()
    assert (raced, "1 outdated rows are left alone" in report["notes"]) == (set(), True)


def test_a_row_that_fails_is_tuned_again(renew, gpu):
    bad = sm90(64, 8)
    gpu.status = lambda _, config: Status.WRONG if config == bad else Status.OK
    write_table(table(tuned(128, config=bad)), user_tables_dir())
    report, _ = renew()
    assert ([each["verdict"] for each in report["failed"]], report["unmended"]) == (["wrong"], 0)
    assert in_vllm().lookup(8, 128, 256, OP).row.config not in (bad, TorchConfig())
    assert renew()[1] == set()


def test_a_budget_stops_it_and_the_next_run_goes_on(renew, shipped):
    write_table(table(tuned(256), tuned(384)), user_tables_dir())
    write_table(table(tuned(128), name="shipped"), shipped)
    report, raced = renew("--budget", "0.000001s")
    assert (raced, report["unfinished"]) == ({256}, 2)
    assert renew()[1] == {128, 384}


def test_a_model_or_a_name_narrows_it(renew):
    qkv, gate_up = replace(tuned(6144), k=4096), replace(tuned(28672, op="gated_fp8_row_fast", dims=(CHAINED,)), k=4096)
    write_table(table(qkv, gate_up, tuned(128)), user_tables_dir())
    write_table(table(tuned(256), name="other"), user_tables_dir())
    assert renew("--model", "llama-8b-fp8", "--tp", 2)[1] == set()
    assert renew("--model", "llama-8b-fp8")[1] == {6144, 28672}
    assert renew("other")[1] == {256}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--push", "needs a server"),
        ("--channel canary", "needs a server"),
        ("--force", "goes with --push"),
        ("--tp 2", "go with --model"),
        ("--model llama-9b", "no such preset"),
        ("--budget soon", "length of time"),
        ("--server nowhere", "not a server's URL"),
        ("--device l40s", "only on l40s"),
        ("absent", "no table is named"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(cli, gpu, private_home, arguments, cause):
    status, _, err = cli("renew", *arguments.split())
    assert (status, cause in err, gpu.raced, list(private_home.iterdir())) == (2, True, [], [])


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def served(running, monkeypatch, request):
    """Publishes rows in a table of this test's own, and gives its name."""
    monkeypatch.setenv("TUNER_TOKEN", TOKEN)
    name = request.node.name[-40:].strip("_")

    def publish(*rows):
        Client(running.url, TOKEN).publish(table(*rows, name=name), force=True)
        return name

    return publish


def rows_on(url, name):
    return next(each.table.rows for each in Client(url, TOKEN).tables() if each.table.name == name)


def test_a_servers_rows_wait_here_until_they_are_pushed(renew, running, served, monkeypatch):
    name = served(old := tuned(1152), current := tuned(1280, versions=TODAY))
    monkeypatch.setenv("DISPATCH_TABLES", running.url)
    report, raced = renew(name)
    assert (raced, report["unpublished"], rows_on(running.url, name)) == ({1152}, 1, (old, current))
    assert not user_tables_dir().exists()
    report, raced = renew(name, "--push", "--channel", "canary")
    assert (raced, report["published"], report["unpublished"]) == (set(), {name: 2}, 0)
    renewed, kept = rows_on(f"{running.url}?channel=canary", name)
    assert (renewed.origin.versions["vllm"], renewed.config, kept) == ("2", old.config, current)
    assert rows_on(running.url, name) == (old, current)
    report, raced = renew(name, "--push", "--channel", "canary")
    assert (raced, report["published"]) == (set(), {})


def test_what_someone_published_meanwhile_is_not_replaced(renew, running, served):
    name = served(tuned(1408), tuned(1536))
    renew(name, "--server", running.url)
    served(theirs := tuned(1408, versions=TODAY, config=sm90(64, 32)))
    assert renew(name, "--server", running.url, "--push")[1] == set()
    first, second = rows_on(running.url, name)
    assert (first, second.origin.versions["vllm"]) == (theirs, "2")


def test_the_review_refuses_a_lost_race_until_it_is_forced(renew, gpu, running, served):
    name, gpu.engine_us = served(old := tuned(1664)), 0.01
    report, _ = renew(name, "--server", running.url, "--push", status=1)
    assert ("vllm slower" in report["refused"][name], rows_on(running.url, name)) == (True, (old,))
    assert renew(name, "--server", running.url, "--push", "--force")[1] == set()
    assert rows_on(running.url, name)[0].origin.rivals_us == {"vllm/cutlass": 0.01}


def test_a_servers_failed_row_is_mended_there(renew, gpu, running, served):
    name = served(tuned(1792, config=(bad := sm90(64, 8))))
    gpu.status = lambda _, config: Status.WRONG if config == bad else Status.OK
    assert renew(name, "--server", running.url, "--push")[0]["unmended"] == 0
    assert bad not in [each.config for each in rows_on(running.url, name)]
