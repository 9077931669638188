import pytest
from fastapi.testclient import TestClient

from gemm_dispatch_server import Settings, create_app
from tests.builders import row, table
from tests.serving import HOST_TOKEN, TOKEN, bearer
from tuning_tables import write_table


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    return request.getfixturevalue("postgres") if request.param == "postgres" else None


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a server in this process, with one small shipped table, and gives a client that may publish."""
    write_table(table(row(n=64), name="shipped"), tmp_path / "shipped")
    monkeypatch.setattr("gemm_dispatch_server.upgrades.SHIPPED_TABLES", tmp_path / "shipped")
    apps = []

    def start(**settings):
        apps.append(create_app(Settings(**{"data": tmp_path, "token": TOKEN, "host_token": HOST_TOKEN} | settings)))
        return TestClient(apps[-1], headers=bearer(TOKEN))

    yield start
    for app in apps:
        app.state.service.close()
