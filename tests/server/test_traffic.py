"""Hits, misses and savings by model, engine and channel, and the fleet's switch."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.uploads import MISS
from tests.serving import HOST_TOKEN, bearer

ODD = 'a "model" \\ <b>'


@pytest.fixture
def client(start, database_url):
    return start(database=database_url)


def report(client, host, sequence=1, hits=97, saved=0.5, **state):
    state = {"model": "llama", "engine": "vllm", "devices": ["h100"]} | state
    counts = {"hits": [{"device": "h100", "op": "fp8_row", "count": hits, "saved_seconds": saved}], "misses": [MISS]}
    return client.post("/v1/misses", json={"host": host, "sequence": sequence, "state": state} | counts)


def samples(client, name):
    found = (each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples)
    labels = ("model", "engine", "channel")
    return {tuple(map(each.labels.get, labels)): each.value for each in found if each.name == f"gemm_dispatch_{name}"}


def test_the_metrics_count_by_model_engine_and_channel(client):
    for host, sequence in (("a", 1), ("a", 1), ("a", 2), ("b", 1)):
        report(client, host, sequence)
    report(client, "c", channel="canary", model=ODD, engine="sglang")
    stable, canary = ("llama", "vllm", "stable"), (ODD, "sglang", "canary")
    assert samples(client, "hits_total") == {stable: 291, canary: 97}
    assert samples(client, "misses_total") == {stable: 9, canary: 3}
    assert samples(client, "saved_gpu_seconds_total") == {stable: 1.5, canary: 0.5}
    assert "<b>" not in client.get("/").text.partition("traffic-list")[2].partition("</table>")[0]


def test_labels_have_a_limit(client, monkeypatch):
    monkeypatch.setattr("gemm_dispatch_server.storage.reports.MAX_MODELS", 2)
    for at, model in enumerate("abcda"):
        report(client, str(at), model=model, engine="made up")
    assert {key[:2]: hits for key, hits in samples(client, "hits_total").items()} == {
        ("a", "other"): 194,
        ("b", "other"): 97,
        ("other", "other"): 194,
    }
    assert [report(client, "x", saved=saved).status_code for saved in (-1, "inf", "nan")] == [422] * 3


def test_canary_stands_beside_stable_and_starts_again_with_a_new_revision(client):
    def listed():
        found = client.get("/v1/traffic").json()
        return [(each["channel"], each["hosts"], each["hit_rate"], each["saved_us_per_call"]) for each in found]

    report(client, "a"), report(client, "b"), report(client, "c", channel="canary")
    for sequence in (2, 3):
        report(client, "c", sequence, hits=1, saved=0, channel="canary", revisions={"h100-sxm/mine": 2})
    assert listed() == [("stable", 2, 0.97, 5000), ("canary", 1, 0.25, 0)]


def test_only_a_publisher_sets_the_switch_and_every_replica_follows(client, start, database_url):
    replica, off = start(database=database_url), {"on": False, "message": ODD}
    tokens = [bearer("wrong"), bearer(HOST_TOKEN), {}]
    assert [client.put("/v1/switch", json=off, headers=each).status_code for each in tokens] == [401, 403, 200]
    replica.app.state.service.refresh()
    assert off.items() <= replica.get("/v1/switch").json().items()
    assert "gemm_dispatch_switched_off 1.0" in replica.get("/metrics").text
    assert "The fleet is switched off" in start(database=database_url).get("/").text
    assert client.put("/v1/switch", json={"on": True}).json()["on"]
    assert "switched off" not in client.get("/").text
