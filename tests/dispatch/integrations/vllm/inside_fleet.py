"""Tests that run in vLLM's Python: counts on its own /metrics, and the fleet's switch."""

from tests.dispatch.integrations.vllm.workers import check_layers, start  # before vLLM chooses a platform

# isort: split
import pytest
from prometheus_client import generate_latest
from vllm.v1.metrics.prometheus import get_prometheus_registry

from dispatch.integrations.worker import WORKER
from tests.dispatch.integrations import checkpoints, fleet_checks
from tests.dispatch.integrations.rows import tune


def tuned(folder):
    expected = checkpoints.write(folder, "row")
    tune(checkpoints.weights_of("row"), "vllm")
    worker = start(folder, served_model_name=fleet_checks.MODEL)
    return lambda m: check_layers(worker, expected, m)


@pytest.mark.parametrize("api_servers", ["one", "several"])
def test_replays_reach_vllms_metrics_and_the_table_server(tmp_path, monkeypatch, api_servers):
    def scrape():
        return generate_latest(get_prometheus_registry()).decode()  # which is what vLLM's route serves

    if api_servers == "several":
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    fleet_checks.check_traffic("vllm", monkeypatch, lambda: tuned(tmp_path), scrape)


def test_metrics_that_cannot_be_written_cost_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    monkeypatch.setattr(WORKER, "metrics", None)
    monkeypatch.delattr("prometheus_client.mmap_dict.mmap_key")
    tuned(tmp_path)(5)
    assert (caplog.text.count("leaves its /metrics unchanged"), WORKER.coverage.hits.total()) == (
        1,
        checkpoints.DENSE_LAYERS,
    )


def test_a_fleet_that_is_switched_off_leaves_vllm_untouched():
    fleet_checks.check_switch(
        "from tests.dispatch.integrations.vllm import vllm_on_cpu;"
        " from vllm import plugins; plugins.load_general_plugins();"
        "print(hasattr(vllm_on_cpu.WorkerBase.__init__, '__wrapped__'))"
    )
