"""Lookups, one at a time and in batches."""

import json

from tests.builders import CUBLASLT_13_1_0, row, table
from tests.server.uploads import ASKED, put
from tuning_tables import Index, write_table
from tuning_tables.keys import CHAINED, FALLBACK, parse_dims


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


def test_rows_are_arranged_before_any_lookup_for_any_number_of_devices(start, monkeypatch):
    client, made, make = start(), [], Index.__init__
    monkeypatch.setattr(Index, "__init__", lambda *arguments, **options: made.append(make(*arguments, **options)))
    devices = [*(f"card{number}" for number in range(40)), "h200", "l40s", "h100"]
    answers = client.post("/v1/lookup", json=[ASKED | {"n": 64, "device": device} for device in devices]).json()
    assert ([answer["status"] for answer in answers[-4:]], len(made)) == (["miss", "hit", "miss", "hit"], 0)


def test_a_batch_takes_dimensions_as_rows_and_misses_have_them(start):
    client, adapted = start(), row(op="lora_bf16", dims=parse_dims("loras=2,lora_rank=8"))
    rows = [row(), row(dims=(CHAINED,)), adapted]
    put(client, table(*rows))
    asked = [ASKED | {"op": each.op} | dict(each.dims) for each in rows]
    assert [each["row"] for each in client.post("/v1/lookup", json=asked).json()] == [each.to_json() for each in rows]
    page = client.get("/", params=ASKED | {"op": "lora_bf16", "loras": 2, "lora_rank": 8}).text
    assert ("1.25 times the PyTorch fallback" in page, "lora_bf16: speed-up over the PyTorch fallback" in page) == (
        True,
        True,
    )


def test_a_lookup_answers_for_the_release_of_cublaslt_that_it_names(start, tmp_path):
    write_table(table(row(config=CUBLASLT_13_1_0), row(dims=(FALLBACK,))), tmp_path / "shipped")
    client, problem = start(), {"m": 8, "n": 512, "k": 256}
    for host, backend in (({}, "cublaslt"), ({"cublaslt": "13.1.1"}, "sm90"), ({"cublaslt": "13.1.0"}, "cublaslt")):
        answer = client.get("/v1/lookup", params=problem | host).json()
        assert answer["row"]["config"]["backend"] == backend
        assert client.post("/v1/lookup", params=host | {"table": "mine"}, json=[problem]).json() == [answer]
    assert client.get("/v1/lookup", params=problem | {"cublaslt": "new"}).status_code == 422
