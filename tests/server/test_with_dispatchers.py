"""Real server processes, and real dispatchers that follow them."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import torch

import dispatch
from dispatch import runtime
from tests.builders import row, table
from tests.serving import HOST_TOKEN, TOKEN, bearer, running_server
from tests.waiting import wait_until
from tuning_tables import read_table, write_table
from tuning_tables.files import user_tables_dir
from tuning_tables.misses import Miss
from tuning_tables.remote import Client, ServerError


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_TOKEN", TOKEN)
    monkeypatch.setenv("DISPATCH_CACHE_DIR", str(tmp_path / "cache"))
    with running_server(tmp_path / "data", "--allow-replayed") as server:
        yield server
        runtime.reset()


def follow(url, **options):
    dispatch.configure(tables=url, token=HOST_TOKEN, poll_seconds=0.1, **options)


def served_m():
    found = dispatch.lookup(1, 512, 256, device="h100")
    return found.row and found.row.m


def test_the_whole_loop_on_replayed_trials(server, cli, monkeypatch):
    monkeypatch.setattr("tuner.measure.gpus.usable_gpus", list)
    client, x = Client(server.url, TOKEN), torch.ones(8, 8, dtype=torch.bfloat16)
    for device in ("h100-sxm", "h200"):  # or their rows would cure the miss below
        client.publish(table(name="llama_8b_fp8", device=device), merge=False, force=True)
    follow(server.url, allow_replayed=True)
    for _ in range(3):
        dispatch.linear(x, x)
    runtime.current().records.miss(Miss(device="h100", op="fp8_row", m=20, n=6144, k=4096)).count += 5
    wait_until(lambda: sorted(miss.count for miss in client.misses()) == [3, 5])
    client.publish(table(row(), name="misses"))
    assert cli("sweep", "--from-misses", server.url, "--push").status == 0
    wait_until(lambda: dispatch.lookup(20, 6144, 4096, device="h100").table == "misses")
    assert (served_m(), [miss.device for miss in client.misses()]) == (64, ["cpu"])


@pytest.mark.gpu
def test_the_whole_loop_on_the_gpu(server):
    follow(server.url)
    a, weight = (torch.randn(rows, 3072, device="cuda").to(torch.float8_e4m3fn) for rows in (12, 5136))
    operands = (a, weight.t(), torch.ones(12, 1, device="cuda"), torch.ones(1, 5136, device="cuda"))
    missed, client = dispatch.scaled_mm(*operands), Client(server.url)
    wait_until(client.misses)
    subprocess.run(
        [sys.executable, "-m", "tuner", "sweep", "--from-misses", server.url, "--push", "--trials", "6"], check=True
    )
    wait_until(lambda: dispatch.scaled_mm(*operands) is not None and dispatch.stats().hits)
    torch.testing.assert_close(dispatch.scaled_mm(*operands), missed, rtol=0.02, atol=0.5)
    assert (dispatch.stats().by_row[0].table, client.misses()) == ("misses", [])


def test_hosts_follow_channels_and_pins_and_outlive_the_server(server, cli, tmp_path):
    where = ("--server", server.url)
    for m, channel in ((8, "stable"), (16, "canary")):
        assert cli("push", write_table(table(row(1, m)), tmp_path), *where, "--channel", channel).status == 0
    for query, m in (("?channel=canary", 16), ("?pin=h100/mine@2", 16), ("", 8)):
        follow(server.url + query, startup_seconds=60)
        assert served_m() == m
    for command, m in (("promote", 16), ("rollback", 8)):
        assert cli(command, "mine", *where).status == 0
        wait_until(lambda m=m: served_m() == m)
    assert cli("rollback", "mine", *where).status == 2
    (pulled,) = json.loads(
        cli("pull", "mine", *where, "--channel", "canary", "--out", tmp_path / "pulled", "--json").out
    )
    assert read_table(pulled["path"]) == table(row(1, 8))
    server.kill()
    follow(server.url)
    assert served_m() == 8


def test_a_first_publication_can_be_withdrawn_and_brought_back(server, cli):
    Client(server.url, TOKEN).publish(table(row()))
    follow(server.url, startup_seconds=60)
    assert "--withdraw" in cli("rollback", "mine", "--server", server.url).err
    for flags, m in ((["--withdraw"], None), ([], 64)):
        assert cli("rollback", "mine", "--server", server.url, *flags).status == 0
        wait_until(lambda m=m: served_m() == m)


def test_a_host_answers_as_the_server_does_once_shipped_rows_are_taken_out(server, cli):
    def answers(channel):
        follow(f"{server.url}?channel={channel}", startup_seconds=60)
        asked = {"n": 6144, "k": 4096, "op": "fp8_row", "device": "h100", "channel": channel}
        theirs = [httpx.get(f"{server.url}/v1/lookup", params=asked | {"m": m}).json() for m in (8, 512)]
        wait_until(lambda: [dispatch.lookup(m, 6144, 4096, device="h100").to_json() for m in (8, 512)] == theirs)
        return ["borrowed" in answer["reason"] for answer in theirs]

    smaller = table(row(n=6144, k=4096), name="llama_8b_fp8")
    Client(f"{server.url}?channel=canary", TOKEN).publish(smaller, merge=False, force=True)
    assert (answers("stable"), answers("canary")) == ([False, False], [False, True])
    assert cli("rollback", "llama_8b_fp8", "--device", "h100", "--withdraw", "--server", server.url).status == 0
    assert answers("stable") == [True, True]


def test_a_sweep_of_a_servers_misses_says_what_it_skips_and_may_push_to_canary(server, cli, monkeypatch):
    monkeypatch.setattr("tuner.measure.gpus.usable_gpus", list)
    client, miss = Client(server.url, TOKEN), {"op": "fp8_row", "m": 20, "n": 6144, "k": 4096}
    sweep = ("sweep", "--from-misses", server.url, "--trials", "4", "--channel", "canary")
    client.report({"misses": [miss | {"device": "l40s"}]})
    assert "goes with --push" in cli(*sweep).err
    assert "missed on l40s" in cli(*sweep, "--push").err
    client.report({"misses": [miss | {"device": "cpu", "m_min": 17}]})
    assert "revision 1 on canary" in cli(*sweep, "--push").err
    assert httpx.get(f"{server.url}/v1/tables/h100/misses/revisions/1").json()["channels"] == ["canary"]
    asked = miss | {"m": 17, "table": "misses", "channel": "canary"}
    assert httpx.get(f"{server.url}/v1/lookup", params=asked).json()["status"] == "hit"


@pytest.mark.parametrize("rewritten", [None, 'W/"of-the-proxy"'])
def test_a_push_needs_no_etag_from_a_proxy(server, monkeypatch, rewritten):
    ask = Client._ask
    monkeypatch.setattr(Client, "_ask", lambda *given, **named: ask(*given, **named)._replace(etag=rewritten))
    client = Client(server.url, TOKEN)
    assert [client.publish(table(row(m, m), name="llama_8b_fp8")).revision for m in (1, 2)] == [2, 3]


def test_a_list_of_misses_says_that_it_is_cut_and_can_be_longer_than_a_page(server, cli):
    misses = [{"device": "h100", "op": "bf16", "m": 1, "n": n, "k": 8} for n in range(1, 1201)]
    Client(server.url, TOKEN).report({"misses": misses})
    for top, expected in ((1100, (1100, True)), (1300, (1200, False))):
        _, out, err = cli("misses", server.url, "--top", top, "--json")
        assert (len(json.loads(out)), "raise --top" in err) == expected


def test_a_pull_keeps_later_sweeps_and_copies_no_shipped_table(server, cli):
    path = write_table(mine := table(row(date="2999-01-01"), name="llama_8b_fp8"), user_tables_dir())
    Client(server.url, TOKEN).publish(table(row()))
    assert [each["name"] for each in json.loads(cli("pull", "--server", server.url, "--json").out)] == ["mine"]
    assert read_table(path) == mine


def test_a_pull_copies_only_the_users_rows_of_a_shipped_table(server, cli):
    Client(server.url, TOKEN).publish(table(row(), name="llama_8b_fp8"))
    (pulled,) = json.loads(cli("pull", "--server", server.url, "--json").out)
    assert read_table(pulled["path"]).rows == (row(),)


def test_other_rows_under_the_same_revision_number_are_swapped_in(server, monkeypatch):
    client, revisions = Client(server.url, TOKEN), Client.revisions
    monkeypatch.setattr(
        Client, "revisions", lambda self: [each.model_copy(update={"revision": 1}) for each in revisions(self)]
    )
    monkeypatch.setattr(Client, "table", lambda self, each: self._table(each.device, each.name, {})[0])
    follow(server.url)
    for m in (8, 16):
        client.publish(table(row(1, m)), merge=False)
        wait_until(lambda m=m: served_m() == m)


def test_a_process_is_one_host_and_its_graphs_keep_their_revision(server):
    client = Client(server.url, TOKEN)
    client.publish(table(row(1, 8)))
    for _ in range(3):
        dispatch.reset_stats()
        dispatch.configure(tables=server.url, token=HOST_TOKEN, poll_seconds=3600, startup_seconds=60)
    (fleet,) = runtime.current().fleets.values()
    assert served_m() == 8
    wait_until(lambda: httpx.get(f"{server.url}/v1/hosts").json())
    tally = runtime.current().records.miss(Miss(device="h100", op="bf16", m=1, n=8, k=8))
    tally.count = tally.captured = 1
    client.publish(table(row(1, 16)))
    fleet._poll(), fleet._report()
    (host,) = httpx.get(f"{server.url}/v1/hosts").json()
    assert (host["behind"], host["graphs_behind"]) == ([], ["h100-sxm/mine"])


def test_publishers_at_once_merge_and_what_was_acknowledged_survives_a_kill(tmp_path, database_url):
    flags = ("--database", database_url) if database_url else ()
    with running_server(tmp_path, *flags) as server, ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda m: Client(server.url, TOKEN).publish(table(row(m, m))), range(1, 6)))
        server.kill()
    with running_server(tmp_path, *flags, "--workers", "2") as server:
        assert len(httpx.get(f"{server.url}/v1/tables/h100/mine").json()["rows"]) == 5


def test_200_hosts_at_once_lose_no_count(server):
    start = threading.Barrier(200)
    with httpx.Client(headers=bearer(HOST_TOKEN), limits=httpx.Limits(max_connections=200), timeout=120) as http:

        def host(number):
            start.wait()
            for sequence in (1, 1, 2):
                misses = [{"device": "h100", "op": "bf16", "m": 1, "n": n, "k": 8, "count": 7} for n in (8, 16)]
                http.post(
                    f"{server.url}/v1/misses", json={"host": str(number), "sequence": sequence, "misses": misses}
                ).raise_for_status()

        with ThreadPoolExecutor(200) as pool:
            list(pool.map(host, range(200)))
    assert [miss.count for miss in Client(server.url).misses()] == [2800, 2800]


def test_a_host_reports_the_smallest_m_that_it_saw(server):
    follow(server.url)
    for m in (12, 16, 10):
        dispatch.linear(torch.ones(m, 8).bfloat16(), torch.ones(8, 8).bfloat16())
    wait_until(lambda: [(miss.seen, miss.count) for miss in Client(server.url).misses()] == [((10, 16), 3)])


def test_a_report_whose_answer_is_lost_counts_once(server, monkeypatch):
    real, sent = Client.report, []

    def lossy(self, report):
        real(self, report)
        sent.append(report)
        if len(sent) % 2:
            raise ServerError("the answer was lost")

    monkeypatch.setattr(Client, "report", lossy)
    follow(server.url)
    dispatch.linear(*[torch.ones(8, 8).bfloat16()] * 2)
    wait_until(lambda: sum(bool(report["misses"]) for report in sent) == 2)
    assert [miss.count for miss in Client(server.url).misses()] == [1]


def test_the_switch_turns_a_host_off_at_its_next_start_even_with_the_server_down(server, cli):
    def starts_off(**variables):
        settings = {"DISPATCH_TABLES": server.url, "DISPATCH_STARTUP_SECONDS": "60"} | variables
        code = "import dispatch; print(dispatch.lookup(16, 4096, 4096, device='h100').reason)"
        run = subprocess.run([sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True)
        return "disabled" in run.stdout, "switched off by" in run.stderr and "A drill" in run.stderr

    follow(server.url, startup_seconds=60)
    assert "switched off" in cli("switch", "off", "-m", "A drill", "--server", server.url).out
    assert (starts_off(), starts_off(DISPATCH_SWITCH="on")) == ((True, True), (False, False))
    assert not dispatch.configure(poll_seconds=0.2).disable  # a running host stays as it started
    cli("switch", "on", "--server", server.url)
    assert starts_off() == (False, False)

    cli("switch", "off", "-m", "A drill", "--server", server.url)
    (fleet,) = runtime.current().fleets.values()
    wait_until(lambda: "false" in (fleet._folder / "switch").read_text())
    server.kill()
    assert starts_off() == (True, True)


def test_a_host_that_starts_from_its_copy_says_that_its_graphs_may_lack_newer_rows(server, caplog):
    follow(server.url, startup_seconds=60)
    assert (served_m(), caplog.messages) == (None, [])
    server.kill(), server.wait()
    follow(server.url, startup_seconds=60)
    served_m()
    wait_until(lambda: "starts with its last copy" in caplog.text and "lack the newer rows" in caplog.text)


@pytest.mark.parametrize("manner", ["nonsense", "silence", "patience"])
def test_a_bad_server_never_breaks_a_gemm(manner, caplog):
    requests, done = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path.partition("?")[0])
            if manner == "silence":
                done.wait()
            self.send_response(429 if manner == "patience" else 200)
            self.send_header("Retry-After", "600")
            self.end_headers()
            self.wfile.write(b'[{"device": "../x"}]')

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        follow(f"http://127.0.0.1:{mock.server_port}", startup_seconds=0.2)
        x = torch.ones(8, 8).bfloat16()
        assert dispatch.linear(x, x).sum() == 512
        wait_until(lambda: requests and (manner == "silence" or caplog.records))
        done.wait(0.5)
        assert manner != "patience" or requests == ["/v1/switch", "/v1/tables"]
        starts = [each for each in caplog.messages if "lack the server's rows" in each]
        assert (len(starts), len(caplog.records) - len(starts) <= 2) == (1, True)
        done.set()
        runtime.reset()
        mock.shutdown()


def test_no_request_gives_a_server_error(server, tmp_path):
    command = [
        sys.executable,
        "-c",
        "from schemathesis.cli import schemathesis; schemathesis()",
        "run",
        f"{server.url}/openapi.json",
    ]
    command += ["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance", "--seed", "1"]
    command += ["--max-examples", "25", "--phases", "examples,coverage,fuzzing", "-H", f"Authorization: Bearer {TOKEN}"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-6000:]
