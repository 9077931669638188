import json
import zlib

import pytest

from gemm_dispatch_server.storage.schema import revisions
from tests.builders import row, sm90, table
from tests.serving import HOST_TOKEN, bearer
from tuning_tables import Index, codec, write_table
from tuning_tables.file_formats import import_tables
from tuning_tables.keys import CHAINED, parse_dims
from tuning_tables.remote import ServerError

MINE = "/v1/tables/h100-sxm/mine"
ASKED = {"m": 8, "n": 512, "k": 256, "op": "fp8_row", "device": "h100"}
MISS = ASKED | {"count": 3}


def put(client, content, path=MINE, **options):
    return client.put(path, content=codec.dumps(content), **options)


def test_an_upload_comes_back_in_every_format(start, tmp_path):
    client, mine = start(), table(row())
    assert [put(client, mine).status_code for _ in range(2)] == [201, 200]
    assert client.get("/v1/tables/H100/mine").text == codec.dumps(mine)
    for format in ("csv", "parquet", "mojo"):
        (tmp_path / "file").write_bytes(client.get(MINE, params={"format": format}).content)
        assert import_tables(tmp_path / "file").tables[0].rows[0].config == sm90()
    second = client.get("/v1/tables", params={"limit": 1, "offset": 1, "device": "h100"})
    assert ([each["name"] for each in second.json()], second.headers["X-Total-Count"]) == (["shipped"], "2")


def test_etags_make_polling_cheap_and_stop_overwrites(start):
    client = start()
    tag = put(client, table(row()), headers={"If-None-Match": "*"}).headers["ETag"]
    polls = [(path, {"If-None-Match": client.get(path).headers["ETag"]}) for path in (MINE, "/v1/tables")]
    assert [client.get(path, headers=known).status_code for path, known in polls] == [304, 304]
    assert [put(client, table(row(1, m)), headers={"If-Match": tag}).status_code for m in (8, 9)] == [201, 412]
    assert put(client, table(row()), headers={"If-None-Match": "*"}).status_code == 412
    assert [client.get(path, headers=known).status_code for path, known in polls] == [200, 200]
    assert client.get(f"{MINE}/diff?from=1&to=2").json()["counts"] == {"removed": 1}


def test_an_etag_that_a_proxy_has_marked_still_matches(start):
    client = start()
    marked = put(client, table(row())).headers["ETag"][:-1] + '-gzip"'
    assert [put(client, table(row(1, m)), headers={"If-Match": marked}).status_code for m in (8, 9)] == [201, 412]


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


def test_lookups_answer_as_the_command_line_does(start, cli, tmp_path):
    client, path = start(), write_table(table(row()), tmp_path)
    put(client, table(row()))
    for asked in (ASKED, ASKED | {"m": 99}, ASKED | {"device": "l40s"}):
        options = ("--op", asked["op"], "--device", asked["device"], "--table", path, "--json")
        expected = json.loads(cli("lookup", asked["m"], 512, 256, *options).out)
        answers = [client.get("/v1/lookup", params=asked | more).json() for more in ({}, {"channel": "stable"})]
        answers += [
            client.post("/v1/lookup", json=body).json()[1] for body in ([ASKED, asked], {"problems": [ASKED, asked]})
        ]
        assert answers == [expected] * 4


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


def test_a_shipped_table_follows_the_release_until_somebody_publishes_it(start, tmp_path):
    path = "/v1/tables/h100-sxm/shipped"
    start()
    write_table(table(row(n=72), name="shipped"), tmp_path / "shipped")
    put(client := start(), table(name="shipped"), path)
    assert [each["shipped"] for each in client.get(f"{path}/revisions").json()] == [False, True, True]
    write_table(table(row(n=80), name="shipped"), tmp_path / "shipped")
    assert start().get(path).json()["rows"] == []


def test_a_revision_that_cannot_be_read_costs_only_itself_and_can_be_rolled_back(start):
    client = start()
    put(client, table(row(1, 8))), put(client, table(row(1, 16)))
    later = zlib.compress(codec.dumps(table(row())).replace('"format": 1', '"format": 2').encode())
    with client.app.state.service.database.writing("tables") as connection:
        connection.execute(revisions.update().where(revisions.c.revision == 2).values(content=later))
    client = start()
    assert (client.get("/").status_code, client.get("/v1/lookup", params=ASKED).json()["status"]) == (200, "miss")
    assert client.get("/v1/lookup", params=ASKED | {"n": 64}).json()["table"] == "shipped"
    assert client.post(f"{MINE}/rollback").status_code == 200
    assert client.get("/v1/lookup", params=ASKED).json()["row"]["m"] == 8


def test_rows_are_arranged_before_any_lookup_for_any_number_of_devices(start, monkeypatch):
    client, made, make = start(), [], Index.__init__
    monkeypatch.setattr(Index, "__init__", lambda *arguments, **options: made.append(make(*arguments, **options)))
    devices = [*(f"card{number}" for number in range(40)), "h200", "l40s", "h100"]
    answers = client.post("/v1/lookup", json=[ASKED | {"n": 64, "device": device} for device in devices]).json()
    assert ([answer["status"] for answer in answers[-4:]], len(made)) == (["miss", "hit", "miss", "hit"], 0)


def test_guessing_tokens_is_limited_wherever_a_wrong_one_shows(start, monkeypatch):
    monkeypatch.setattr("gemm_dispatch_server.admission._REFUSALS_PER_SECOND", 1)
    client = start()
    assert client.head("/healthz").status_code == 200
    assert {client.get("/v1/access", headers=bearer("wrong")).status_code for _ in range(30)} == {200, 429}
    assert client.get("/v1/access").json()["publish"]


def test_a_report_past_the_limit_says_how_many_calls_it_lost(start):
    answer = start(max_misses=1).post("/v1/misses", json=[MISS | {"count": 900}, MISS | {"n": 1024}])
    assert (answer.status_code, ServerError("", 422, answer.headers).dropped) == (422, 3)


def test_a_batch_takes_dimensions_as_rows_and_misses_have_them(start):
    client, adapted = start(), row(op="lora_bf16", dims=parse_dims("loras=2,lora_rank=8"))
    rows = [row(), row(dims=(CHAINED,)), adapted]
    put(client, table(*rows))
    asked = [ASKED | {"op": each.op} | dict(each.dims) for each in rows]
    assert [each["row"] for each in client.post("/v1/lookup", json=asked).json()] == [each.to_json() for each in rows]
    page = client.get("/", params=ASKED | {"op": "lora_bf16", "dims": "loras=2,lora_rank=8"}).text
    assert ("1.25 times the PyTorch fallback" in page, "lora_bf16: speed-up over the PyTorch fallback" in page) == (
        True,
        True,
    )
