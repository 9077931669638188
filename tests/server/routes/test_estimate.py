import json
import threading

import pytest

from tests.builders import row, table
from tuning_tables import codec
from tuning_tables.keys import CHAINED

CONFIG = {"model_type": "llama", "dtype": "bfloat16", "hidden_size": 256, "intermediate_size": 256, "vocab_size": 64}
CONFIG |= {"num_attention_heads": 2, "num_hidden_layers": 5}


@pytest.fixture
def client(start):
    client = start()
    assert client.put("/v1/tables/h100-sxm/mine", content=codec.dumps(table(row(op="bf16")))).is_success
    return client


@pytest.mark.parametrize(("model", "is_dynamic"), [("mixtral-8x7b-fp8", False), ("mixtral-8x7b-bf16", True)])
def test_listed_experts_are_served_with_either_kind_of_input_scales_unless_the_list_says_not(
    client, cli, model, is_dynamic
):
    listed = cli("shapes", "--model", model, *["--quantization", "fp8"] * is_dynamic, "--engine", "vllm", "--json")
    for mark, status in (({}, "untuned"), ({"not_served": "the engine keeps it"}, "not served")):
        shapes = [shape | mark for shape in json.loads(listed.out)]
        layers = client.post("/v1/estimate", json={"shapes": shapes, "m": [64]}).json()["layers"]
        found = [(each["op"], each["timings"][0]["status"]) for each in layers if each["label"] == "experts"]
        assert found == [("moe_fp8_tensor_fast", status)]


def test_a_config_and_its_shapes_get_the_same_estimate(client, cli, tmp_path):
    answer = client.post("/v1/estimate", json={"config": CONFIG, "m": [64]}).json()
    assert [(step["hits"], step["saved_measured_us"]) for step in answer["steps"]] == [(5, 12.5)]
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    shapes = json.loads(cli("shapes", "--model", tmp_path, "--engine", "vllm", "--json").out)
    listed = client.post("/v1/estimate", json={"shapes": shapes, "m": [64]}).json()
    assert (listed["layers"], listed["steps"]) == (answer["layers"], answer["steps"])


def test_an_awq_config_and_its_shapes_hit_rows_that_beat_machete(client, cli, tmp_path):
    rows = table(row(op="int4_bf16", dims=(("zero_points", 1),), rivals_us={"vllm/machete": 25.0}), name="awq")
    assert client.put("/v1/tables/h100-sxm/awq", content=codec.dumps(rows)).is_success
    config = CONFIG | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = json.loads(cli("shapes", "--model", tmp_path, "--engine", "vllm", "--json").out)
    for question in ({"config": config}, {"shapes": shapes}):
        for engine, saved in (("vllm", (5, 75)), ("sglang", (0, 0))):
            answer = client.post("/v1/estimate", json=question | {"engine": engine, "m": [64]}).json()
            assert [(step["hits"], step["saved_measured_us"]) for step in answer["steps"]] == [saved]


def test_a_preset_is_asked_for_by_name(client):
    answer = client.get(
        "/v1/estimate", params={"model": "llama-70b-fp8", "tp": 4, "engine": "sglang", "m": [1, 8]}
    ).json()
    assert (len(answer["steps"]), answer["layers"][0]["n"]) == (2, 2560)
    assert answer["command"] == "tuner sweep --model llama-70b-fp8 --tp 4 --engine sglang"


def test_a_model_may_be_quantised_as_it_loads(client):
    answer = client.get("/v1/estimate", params={"model": "llama-70b-bf16", "quantization": "fp8"}).json()
    assert {layer["op"] for layer in answer["layers"]} == {"fp8_row_fast", "bf16"}
    assert answer["command"] == "tuner sweep --model llama-70b-bf16 --quantization fp8 --engine vllm"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "give one of"),
        ({"model": "models/config.json"}, "the presets are"),
        ({"config": CONFIG, "tp": 3}, "does not divide"),
        ({"config": CONFIG | {"num_hidden_layers": 10**6}}, "limit of 2000"),
        ({"config": CONFIG | {"model_type": "new", "mamba_heads": 1}}, "list of shapes"),
        ({"config": CONFIG, "m": [0]}, "m.0"),
        ({"config": CONFIG, "context": 0}, "context"),
    ],
)
def test_a_bad_question_is_refused(client, body, cause):
    answer = client.post("/v1/estimate", json=body)
    assert (answer.status_code, cause in answer.json()["detail"]) == (422, True)


def test_an_estimate_is_a_read(start):
    for private, status in ((False, 200), (True, 401)):
        client = start(private_reads=private)
        del client.headers["Authorization"]
        assert client.post("/v1/estimate", json={"config": CONFIG}).status_code == status


def test_the_page_shows_the_estimate_and_keeps_text_as_text(client):
    assert 'href="estimate"' in client.get("/").text
    assert "tuner sweep --model llama-8b-fp8 --engine vllm" in client.get("/estimate").text
    page = client.get("/estimate", params={"config": json.dumps(CONFIG | {"model_type": "</textarea><b>x"})}).text
    assert ("5 of 21" in page, "a guess" in page, "<b>x" in page) == (True, True, False)
    for wrong, cause in (({"config": "{"}, "not valid JSON"), ({"tp": "two"}, "tp: ")):
        assert cause in client.get("/estimate", params=wrong).text


def test_fusions_rows_count_unless_fusion_is_off(client):
    chained = table(row(op="fp8_row_fast", n=4096, k=4096, dims=(CHAINED,), rivals_us={"vllm": 14.0}), name="chained")
    client.put("/v1/tables/h100-sxm/chained", content=codec.dumps(chained)).raise_for_status()
    asked = ({"fusion": False}, {})
    answers = (client.get("/v1/estimate", params={"model": "llama-8b-fp8", "m": 64} | each) for each in asked)
    off, on = (each.json()["steps"][0] for each in answers)
    assert (off["saved_us"], off["saved_measured_us"], on["saved_measured_us"]) == (off["saved_forecast_us"], 0, 32 * 4)
    assert on["saved_us"] == pytest.approx(32 * 4 + on["saved_forecast_us"] + on["saved_small_kernels_us"])


def test_the_route_and_the_page_give_the_forecast_at_the_context_asked_for(client):
    asked = {"model": "llama-70b-bf16", "context": 8000}
    usual, long = (client.get("/v1/estimate", params=each).json() for each in ({"model": asked["model"]}, asked))
    assert usual["steps"][2]["gain"] > long["steps"][2]["gain"] > 1
    page = client.get("/estimate", params=asked).text
    assert (long["summary"] in page, f"{long['steps'][2]['gain']:.3f}" in page) == (True, True)
    assert "No forecast for l40s" in client.get("/estimate", params=asked | {"device": "l40s"}).text


def test_a_pattern_that_needs_gigabytes_is_refused(client):
    scheme = {"quant_method": "fp8", "ignored_layers": ["re:(?x)b{9 9 9 9 9 9 9 9}"]}
    answer = client.post("/v1/estimate", json={"config": CONFIG | {"quantization_config": scheme}})
    assert (answer.status_code, "limit of 5 s or 256 MB" in answer.json()["detail"]) == (422, True)


def test_estimates_past_the_queue_are_refused_and_lookups_go_on(client, monkeypatch):
    monkeypatch.setattr("gemm_dispatch_server.routes.estimate._places", places := threading.Semaphore(1))
    assert client.post("/v1/estimate", json={}).status_code == 422  # which gives its place back
    assert places.acquire(blocking=False)
    assert [
        client.get(path, params={"model": "llama-8b-fp8"}).status_code for path in ("/v1/estimate", "/estimate")
    ] == [429] * 2
    assert client.get("/v1/lookup", params={"device": "h100", "op": "bf16", "m": 64, "n": 512, "k": 256}).is_success
