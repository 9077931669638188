"""Hosts' reports, and the list of misses."""

from tests.builders import row, table
from tests.server.uploads import MISS, put
from tuning_tables.remote import ServerError


def test_a_miss_is_cured_only_when_every_m_that_it_saw_is_covered(start):
    client = start()
    for m, count in ((10, 9_000_000), (16, 1)):
        client.post("/v1/misses", json=[MISS | {"m": m, "count": count}])
    put(client, table(row(16, 16)))
    assert [(each["m_min"], each["m"], each["count"]) for each in client.get("/v1/misses").json()] == [
        (10, 16, 9_000_001)
    ]
    put(client, table(row(10, 16)))
    assert client.get("/v1/misses").json() == []


def test_a_cured_miss_leaves_the_list_and_captured_ones_rank_apart(start):
    client = start()
    client.post(
        "/v1/misses",
        json=[
            MISS,
            MISS | {"n": 4096},
            MISS | {"captured": True, "n": 16},
            MISS | {"op": 'x"}', "device": "a1", "count": 1},
        ],
    )
    assert [(each["n"], bool(each["cure"])) for each in client.get("/v1/misses").json()] == [
        (4096, True),
        (512, True),
        (512, False),
    ]
    put(client, table(row()))
    assert [
        [each["n"] for each in client.get(f"/v1/misses?device=h100&captured={kind}").json()] for kind in (0, 1)
    ] == [[4096], [16]]
    metrics = client.get("/metrics").text
    assert 'gemm_dispatch_misses_total{device="h100-sxm",op="fp8_row"} 9.0' in metrics
    assert 'gemm_dispatch_misses_total{device="other",op="other"} 1.0' in metrics


def test_a_report_past_the_limit_says_how_many_calls_it_lost(start):
    answer = start(max_misses=1).post("/v1/misses", json=[MISS | {"count": 900}, MISS | {"n": 1024}])
    assert (answer.status_code, ServerError("", 422, answer.headers).dropped) == (422, 3)
