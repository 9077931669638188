"""The Prometheus rules and the Grafana dashboard, checked with promtool."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from fastapi.testclient import TestClient

from gemm_dispatch_server import Settings, create_app

FOLDER = Path(__file__).parents[2] / "deploy" / "monitoring"
RULES = yaml.safe_load((FOLDER / "rules.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
QUERIES = [re.sub(r"\$\w+", ".*", target["expr"]) for panel in PANELS for target in panel["targets"]]
MINUTES = 420


@pytest.fixture
def promtool(tmp_path):
    if not (program := shutil.which("promtool") or shutil.which("promtool", path=Path(sys.executable).parent)):
        pytest.skip("needs promtool")

    def run(verb, content):
        (path := tmp_path / "input.yaml").write_text(yaml.safe_dump(content))
        done = subprocess.run([program, verb, "rules", path], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def counters(channel, early, late=None):
    """Two replicas' series. Each has hits, misses and saved seconds a minute, and `late` ones for the last hour."""
    for replica in "ab":
        labels = f'model="m", engine="vllm", channel="{channel}", device="h200", op="bf16", instance="{replica}"'
        for name, first, then in zip(("hits", "misses", "saved_gpu_seconds"), early, late or early, strict=True):
            values = f"0+{first}x{MINUTES - 61} {first * (MINUTES - 60)}+{then}x60"
            yield {"series": f"gemm_dispatch_{name}_total{{{labels}}}", "values": values}


def gauges(**changed):
    steady = {"tables": 17, "hosts": 4, "hosts_behind": 0, "switched_off": 0}
    series = {name: f"{value}+0x{MINUTES}" for name, value in steady.items()} | changed
    return [{"series": f"gemm_dispatch_{name}", "values": values} for name, values in series.items()]


HEALTHY = (54000, 6000, 6)
CASES = {
    None: [*counters("stable", HEALTHY), *counters("canary", HEALTHY), *gauges()],
    "HitRateFell": [*counters("stable", HEALTHY, (0, 60000, 0)), *gauges()],
    "CanaryHitsLess": [*counters("stable", HEALTHY), *counters("canary", (30000, 30000, 6)), *gauges()],
    "CanarySavesLess": [*counters("stable", HEALTHY), *counters("canary", (54000, 6000, 3)), *gauges()],
    "HostsBehind": gauges(hosts_behind=f"1+0x{MINUTES}"),
    "HostsSilent": gauges(hosts=f"4+0x300 0+0x{MINUTES - 300}"),
    "SwitchedOff": gauges(switched_off=f"1+0x{MINUTES}"),
    "ServerUnseen": gauges(tables="17+0x300"),
}


@pytest.mark.parametrize("alert", CASES)
def test_each_alert_fires_for_its_fault_alone(promtool, alert):
    def check(query, *samples):
        return {"expr": query, "eval_time": f"{MINUTES}m", "exp_samples": list(samples)}

    firing = [{"labels": f'{{alertname="GemmDispatch{alert}"}}', "value": 1}] if alert else []
    checks = [check('count by (alertname) (ALERTS{alertstate="firing"})', *firing)]
    if not alert:  # replicas are not added up, and every panel has data
        checks.append(check("round(sum(gemm_dispatch:saved_gpus:rate10m), 0.01)", {"labels": "{}", "value": 0.2}))
        checks += [check(f"absent({query})") for query in QUERIES]
    case = {"interval": "1m", "input_series": CASES[alert], "promql_expr_test": checks}
    promtool("test", {"rule_files": [str(FOLDER / "rules.yaml")], "evaluation_interval": "1m", "tests": [case]})


def test_the_rules_are_valid_and_each_alert_has_a_case(promtool):
    promtool("check", {"groups": [{"name": "all", "rules": RULES}]})
    assert {rule["alert"] for rule in RULES if "alert" in rule} == {f"GemmDispatch{name}" for name in CASES if name}


def test_every_series_that_they_name_is_exported_or_recorded(tmp_path):
    with TestClient(create_app(Settings(data=tmp_path))) as client:
        exported = set(re.findall(r"# TYPE (\w+)", client.get("/metrics").text))
    named = set(re.findall(r"gemm_dispatch[\w:]+", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])))
    assert named - {rule.get("record") for rule in RULES} == exported
