"""Hosts' reports, and the list of misses."""

import pytest

from tests.builders import raced, row, table
from tests.server.uploads import MISS, put
from tuning_tables import Op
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


@pytest.mark.parametrize(
    ("fields", "engine"),
    [
        ({"rivals": ["sglang/cutlass"]}, "sglang"),
        ({"reason": "no row; its row has not raced sglang's kernel; run"}, "sglang"),  # from a host of release 0.2.0
    ],
)
def test_a_miss_stays_until_a_row_has_raced_its_own_engine(start, database_url, fields, engine):
    client, miss = start(database=database_url), MISS | {"op": "fp8_row_fast"}
    client.post("/v1/misses", json=[miss | fields, miss | {"rivals": ["vllm/cutlass"]}])

    def listed(**filters):
        return [each["count"] for each in client.get("/v1/misses", params=filters).json()]

    assert (listed(), listed(engine=engine)) == ([3, 3], [3])
    put(client, table(raced(vllm=12)))
    assert (listed(engine="vllm"), listed(engine=engine)) == ([], [3])
    put(client, table(raced(vllm=12, sglang=9)))  # no sweep cures a loss
    assert listed() == []


def test_a_miss_is_judged_by_the_kernel_that_its_engine_really_ran(start):
    client, miss = start(), MISS | {"op": "fp8_block"}
    client.post("/v1/misses", json=[miss | {"rivals": [f"vllm/{kernel}"]} for kernel in ("cutlass", "flashinfer")])
    put(client, table(row(op="fp8_block", rivals_us={"vllm/flashinfer": 12.0})))
    assert [each["rivals"] for each in client.get("/v1/misses").json()] == [["vllm/cutlass"]]


def test_a_cure_publishes_to_canary_while_other_cures_wait_there(start):
    client = start()
    client.post("/v1/misses", json=[MISS])
    assert client.get("/v1/misses").json()[0]["cure"].endswith("--name misses --push --server http://testserver")
    put(client, table(name="misses"), "/v1/tables/h100/misses?channel=canary")
    assert client.get("/v1/misses").json()[0]["cure"].endswith("--channel canary")


def test_no_engines_miss_breaks_the_list_whatever_its_op_and_dimensions(start):
    client = start()
    callers = ({"rivals": ["vllm"]}, {"rivals": ["sglang/x", "y"]}, {"reason": "has not raced vllm's kernel"})
    odd = (
        {},
        {"experts": 0, "engine": "sglang"},
        {"chained": 1, "loras": -1},
        {"batch_invariant": True, "device": "x1"},
    )
    sent = [MISS | {"op": op} | caller | dims for op in (*Op, "float32") for caller in callers for dims in odd]
    client.post("/v1/misses", json=sent).raise_for_status()
    assert (client.get("/v1/misses").headers["X-Total-Count"], client.get("/").status_code) == (str(len(sent)), 200)
