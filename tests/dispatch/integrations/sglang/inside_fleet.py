"""Tests that run in SGLang's Python: counts on its own /metrics, and the fleet's switch."""

from tests.dispatch.integrations.sglang.models import check_layers, tuned_model  # before the rest of SGLang

# isort: split
from fastapi import FastAPI
from fastapi.testclient import TestClient

try:
    from sglang.srt.entrypoints.server_utils import add_prometheus_middleware
except ImportError:  # by release
    from sglang.srt.utils import add_prometheus_middleware

from tests.dispatch.integrations import fleet_checks


def test_replays_reach_sglangs_metrics_and_the_table_server(tmp_path, monkeypatch):
    def start():
        model, expected = tuned_model(tmp_path, "row", served_model_name=fleet_checks.MODEL)
        return lambda m: check_layers(model, expected, m)

    def scrape():
        add_prometheus_middleware(app := FastAPI())
        return TestClient(app).get("/metrics").text

    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))  # as --enable-metrics does
    fleet_checks.check_traffic("sglang", monkeypatch, start, scrape)


def test_a_fleet_that_is_switched_off_leaves_sglang_untouched():
    fleet_checks.check_switch(
        "from tests.dispatch.integrations.sglang import conftest, sglang_on_cpu;"
        " from sglang.srt import plugins; plugins.load_plugins();"
        "print(hasattr(sglang_on_cpu.ModelRunner.load_model, '__wrapped__'))"
    )
