"""What the tests of a fleet share in both engines. The table server is a stand-in."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from dispatch import runtime
from dispatch.integrations.worker import WORKER
from dispatch.telemetry.graph_replays import count_replays
from tests.dispatch import graphs
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS

MODEL = 'my "model"'


@contextmanager
def table_server(on=True):
    """Gives its URL, and a list that gains each report."""
    reports = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self, body):
            self.send_response(200), self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.answer({"on": on} if self.path == "/v1/switch" else [])

        def do_POST(self):
            reports.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer({"accepted": True})

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", reports
        finally:
            runtime.reset()
            server.shutdown()


def check_traffic(engine, monkeypatch, start, scrape):
    """`start` loads a tuned model, and gives a function that runs each of its layers for some number of tokens."""
    count_replays(torch.cuda.CUDAGraph, lambda: runtime.current().records)  # this torch's own class has what it wraps
    graphs.install(monkeypatch)
    monkeypatch.setattr(WORKER, "metrics", None)
    with table_server() as (url, reports):
        monkeypatch.setenv("DISPATCH_TABLES", f"{url}?channel=canary")
        runtime.reset()
        run = start()
        graphs.capture(lambda: run(5), replays=100), graphs.capture(lambda: run(70), replays=10)
        WORKER.metrics.close()
        uses = runtime.current().records.stats().by_row
    samples = (each for family in text_string_to_metric_families(scrape()) for each in family.samples)
    labels = {"model": MODEL, "engine": engine, "channel": "canary"}
    found = {each.name.removeprefix("gemm_dispatch_host_"): each.value for each in samples if each.labels == labels}
    saved = 101 * sum(use.calls * (min(use.row.origin.rivals_us.values()) - use.row.time_us) for use in uses) / 1e6
    counts = {"hits_total": 101 * DENSE_LAYERS, "misses_total": 11 * DENSE_LAYERS, "saved_gpu_seconds_total": saved}
    assert saved > 0 and found == pytest.approx(counts)

    assert labels.items() <= reports[-1]["state"].items()
    hits, misses = ([each for report in reports for each in report[part]] for part in ("hits", "misses"))
    assert sum(each["saved_seconds"] for each in hits) == pytest.approx(saved)
    assert sum(each["count"] for each in misses if not each["captured"]) == 10 * DENSE_LAYERS
    assert {tuple(each["rivals"]) for each in misses} == {(f"{engine}/cutlass",), (f"{engine}/torch",)}


def check_switch(code):
    """`code` loads the engine's plugins in a new process, and prints whether ours has hooked in."""
    code += "; import os; print(os.environ['DISPATCH_SWITCH'])"
    for on, expected in ((True, ["True", "on"]), (False, ["False", "off"])):
        with table_server(on) as (url, _):
            settings = {"DISPATCH_TABLES": url, "DISPATCH_STARTUP_SECONDS": "60"}
            printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings, text=True)
        assert printed.split()[-2:] == expected
