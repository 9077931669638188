from tests.builders import CUBLASLT_13_1_0, row, table
from tuning_tables import write_table
from tuning_tables.keys import FALLBACK


def test_a_lookup_answers_for_the_release_of_cublaslt_that_it_names(start, tmp_path):
    write_table(table(row(config=CUBLASLT_13_1_0), row(dims=(FALLBACK,))), tmp_path / "shipped")
    client, problem = start(), {"m": 8, "n": 512, "k": 256}
    for host, backend in (({}, "cublaslt"), ({"cublaslt": "13.1.1"}, "sm90"), ({"cublaslt": "13.1.0"}, "cublaslt")):
        answer = client.get("/v1/lookup", params=problem | host).json()
        assert answer["row"]["config"]["backend"] == backend
        assert client.post("/v1/lookup", params=host | {"table": "mine"}, json=[problem]).json() == [answer]
    assert client.get("/v1/lookup", params=problem | {"cublaslt": "new"}).status_code == 422
