import os
import secrets

import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient

from gemm_dispatch_server import Settings, create_app
from tests.builders import row, table
from tests.serving import HOST_TOKEN, TOKEN, bearer
from tuning_tables import write_table


@pytest.fixture
def postgres():
    """The URL of a new, empty database."""
    if not (url := os.environ.get("TEST_POSTGRES_URL")):
        pytest.skip("the PostgreSQL half needs TEST_POSTGRES_URL")
    server, name = sa.make_url(url), f"test_{secrets.token_hex(6)}"
    engine = sa.create_engine(server.set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        yield server.set(database=name).render_as_string(hide_password=False)
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
    engine.dispose()


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    return request.getfixturevalue("postgres") if request.param == "postgres" else None


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a server in this process, with one small shipped table, and gives a client that may publish."""
    write_table(table(row(n=64), name="shipped"), tmp_path / "shipped")
    monkeypatch.setattr("gemm_dispatch_server.service.SHIPPED_TABLES", tmp_path / "shipped")
    apps = []

    def start(**settings):
        apps.append(create_app(Settings(**{"data": tmp_path, "token": TOKEN, "host_token": HOST_TOKEN} | settings)))
        return TestClient(apps[-1], headers=bearer(TOKEN))

    yield start
    for app in apps:
        app.state.service.close()
