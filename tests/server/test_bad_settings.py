"""Nothing about a server or its settings raises from a GEMM."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from pydantic import ValidationError

import dispatch
from tests.builders import row, table
from tests.waiting import wait_until
from tuning_tables import TableError, codec, remote
from tuning_tables.remote import Client, ServerError

NAMED = "http://127.0.0.2:1"
"""On loopback, but not among the hosts that never use a proxy."""


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@contextmanager
def answering(body, address="127.0.0.1"):
    """Gives a server's URL, and the paths that it has been asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer((address, 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://{address}:{mock.server_port}", asked
        mock.shutdown()


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"DISPATCH_TABLES": "http://127.0.0.1:port"}, "not a server's URL"),
        ({"DISPATCH_TABLES": "http://[::1"}, "not a server's URL"),
        ({"DISPATCH_TABLES": "http://127.0.0.1:1?channel=beta"}, "only channel"),
        ({"DISPATCH_TABLES": "http://me:secret@127.0.0.1:0"}, "no password"),
        ({"DISPATCH_TABLES": "http://127.0.0.1:1/\udcff"}, "passed over"),
        ({"DISPATCH_TOKEN": "secreté"}, "ASCII"),
        ({"TUNER_TOKEN": "secret\udcff"}, "ASCII"),
        ({"DISPATCH_POLL_SECONDS": "0", "DISPATCH_STARTUP_SECONDS": "soon"}, "DISPATCH_STARTUP_SECONDS is ignored"),
        ({"HTTP_PROXY": "gopher://me:secret@127.0.0.1:1"}, "HTTP_PROXY"),
        ({"ALL_PROXY": "http://127.0.0.1:port"}, "ALL_PROXY"),
        ({"DISPATCH_TABLES": "https://127.0.0.1:1", "SSL_CERT_FILE": "absent.pem"}, "SSL_CERT_FILE"),
    ],
)
def test_a_bad_variable_is_a_warning(variables, warning, monkeypatch, caplog):
    for name, value in ({"DISPATCH_TABLES": NAMED} | variables).items():
        monkeypatch.setenv(name, value)
    x = torch.ones(8, 8).bfloat16()
    assert dispatch.linear(x, x).sum() == 512
    assert dispatch.lookup(16, 4096, 4096, device="h100").hit
    wait_until(lambda: warning in caplog.text)
    assert "secret" not in caplog.text


def test_options_and_variables_name_the_token_in_order(monkeypatch):
    for name in ("TUNER_TOKEN", "DISPATCH_TOKEN"):
        monkeypatch.setenv(name, name.lower())
        assert dispatch.configure().server_token == name.lower()
    assert dispatch.configure(token="option").server_token == "option"


@pytest.mark.parametrize("ranges", ["fd00::/8", "[::1]", "10.0.0.0/8,::1"])
def test_a_proxy_is_used_or_bypassed_whatever_else_no_proxy_holds(ranges, monkeypatch):
    with answering(b"[]") as (proxy, proxied), answering(b"[]", "127.0.0.2") as (url, direct):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        for listed, expected in ((ranges, (1, 0)), (f"{ranges},127.0.0.2", (1, 1))):
            monkeypatch.setenv("NO_PROXY", listed)
            assert Client(url).revisions() == []
            assert (len(proxied), len(direct)) == expected


@pytest.mark.parametrize("ask", [Client.revisions, Client.misses])
def test_checking_an_answer_stops_at_its_first_wrong_item(ask, monkeypatch):
    monkeypatch.setattr(remote.codec, "explain", lambda error: f"{ValidationError.error_count(error)} faults")
    with answering(json.dumps([{}] * 5000).encode()) as (url, _), pytest.raises(ServerError, match=r": \d faults"):
        ask(Client(url))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_floods_in_a_table_are_refused_before_they_are_parsed(encoding, monkeypatch):
    stored = codec.to_json(table(row(1, 1), row(2, 2), row(3, 3)))
    assert len(codec.loads(json.dumps(stored).encode(encoding), max_rows=3).rows) == 3
    monkeypatch.setattr(codec.json, "loads", None)
    with pytest.raises(TableError, match="more rows than the limit of 2"):
        codec.loads(json.dumps(stored).encode(encoding), max_rows=2)
    with pytest.raises(TableError, match="outside rows"):
        codec.loads(json.dumps(stored | {"rows": [{}] * 300_000}).encode(encoding))
