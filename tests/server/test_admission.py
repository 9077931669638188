"""Tokens, limits, and the causes that refusals name."""

import json

import pytest

from tests.builders import row, sm90, table
from tests.server.uploads import ASKED, MINE, MISS, put
from tests.serving import HOST_TOKEN, bearer
from tuning_tables import codec


@pytest.mark.parametrize(
    ("settings", "token", "statuses"),
    [
        ({}, "wrong", [200, 401, 401]),
        ({}, HOST_TOKEN, [200, 200, 403]),
        ({"private_reads": True}, "wrong", [401, 401, 401]),
        ({"private_reads": True}, HOST_TOKEN, [200, 200, 403]),
        ({"token": None, "host_token": None}, "any", [200, 200, 403]),
    ],
)
def test_who_may_read_report_and_publish(start, settings, token, statuses):
    client = start(**settings)
    client.headers.update(bearer(token))
    answers = (
        client.get("/v1/lookup", params=ASKED),
        client.post("/v1/misses", json=[MISS]),
        put(client, table(row())),
    )
    assert [answer.status_code for answer in answers] == statuses
    assert (client.post(f"{MINE}/rollback").status_code, client.get("/healthz").status_code) == (statuses[2], 200)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("PUT", MINE, codec.dumps(table(row(config=sm90(num_pipeline_stages=30)))), 422, "row 1"),
        ("PUT", MINE, codec.dumps(table(row(kind="replayed"))), 422, "--allow-replayed"),
        ("PUT", MINE, codec.dumps(table(name="other")), 422, "the path says"),
        ("PUT", MINE, "[" * 100_000, 422, "limit of 16"),
        ("PUT", MINE, b"\xff\xff\xff\xff\xff", 422, "not valid JSON"),
        ("PUT", "/v1/tables/h100/..%5Cx", "{}", 422, "not a table name"),
        ("POST", "/v1/lookup", "[" * 300 + "]" * 300, 422, "limit of 200"),
        ("POST", "/v1/lookup", json.dumps([ASKED] * 10_001), 422, "limit of 10000"),
        ("POST", "/v1/lookup", '[{"m": NaN, "n": 1, "k": 1}]', 422, "m"),
        ("POST", "/v1/misses", " " * (9 << 20), 413, "limit of 8 MB"),
        ("POST", "/v1/misses", '{"host": "\\ud800"}', 422, "not JSON"),
        (
            "POST",
            "/v1/misses",
            json.dumps({"state": {"revisions": dict.fromkeys(range(10_001))}}),
            422,
            "limit of 10000",
        ),
        ("POST", "/v1/misses", json.dumps({"later": [0] * 300_000}), 422, "limit of 250000"),
        ("POST", "/v1/misses", json.dumps([{}] * 10_001), 422, "limit of 10000"),
        ("POST", "/v1/misses", json.dumps({"misses": [MISS, {}, {}]}), 422, "body.misses.1.device"),
        ("GET", "/v1/lookup?m=1&n=1&k=1&dims=experts", None, 422, "experts=8"),
        ("GET", "/v1/lookup?m=1&n=1&k=1&op=moe_bf16&device=h100", None, 422, "needs experts and top_k"),
        ("GET", "/v1/lookup?m=1&n=1&k=1&op=bf16&dims=engine=vllm", None, 422, "bf16 has no engine"),
        ("POST", "/v1/lookup", json.dumps([ASKED | {"op": "lora_bf16", "loras": 8}]), 422, "needs loras and lora_rank"),
        ("GET", "/v1/lookup?m=0&n=1&k=1", None, 422, "query.m"),
        ("GET", "/v1/lookup?m=1&m=1&n=1&op=bf16&device=h100", None, 422, "query.k"),
        ("GET", MINE, None, 404, "no table"),
    ],
    ids=range(22),
)
def test_a_refusal_names_its_cause(start, method, path, body, status, cause):
    client = start()
    answer = client.request(method, path, content=body, headers={"Content-Type": "application/json"})
    assert (answer.status_code, len(client.get("/v1/tables").json())) == (status, 1)
    assert cause in answer.json()["detail"]


def test_the_rate_has_a_limit(start):
    client = start(writes_per_second=1)
    *_, last = (client.post("/v1/misses", json=[]) for _ in range(30))
    assert (last.status_code, last.headers["Retry-After"], client.get("/v1/tables").status_code) == (429, "1", 200)


def test_guessing_tokens_is_limited_wherever_a_wrong_one_shows(start, monkeypatch):
    monkeypatch.setattr("gemm_dispatch_server.admission._REFUSALS_PER_SECOND", 1)
    client = start()
    assert client.head("/healthz").status_code == 200
    assert {client.get("/v1/access", headers=bearer("wrong")).status_code for _ in range(30)} == {200, 429}
    assert client.get("/v1/access").json()["publish"]
