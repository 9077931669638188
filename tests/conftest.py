"""Every test gets folders of its own, and none sees the user's settings."""

import os
import secrets
from collections import namedtuple

import pytest
from hypothesis import HealthCheck, settings

from dispatch import logs, runtime
from dispatch.cuda import cache

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

Result = namedtuple("Result", "status out err")


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing:
        from dispatch.cuda.driver import gpu_count

        if not gpu_count():
            for item in needing:
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    """One cache for the whole run, so that each kernel compiles once. TEST_KERNEL_CACHE keeps it between runs."""
    return os.environ.get("TEST_KERNEL_CACHE") or str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch, kernel_cache):
    for name in list(os.environ):
        if name.startswith(("DISPATCH_", "TUNER_")):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("DISPATCH_HOME", str(home))
    monkeypatch.setenv("DISPATCH_CACHE_DIR", kernel_cache)
    yield home
    runtime.reset()
    cache.set_folder(None)
    logs.warn_once.cache_clear()
    logs.log.setLevel(0)


@pytest.fixture
def cli(capsys):
    """Runs `tuner` in this process, and gives its exit status, standard output and standard error."""
    from tuner.cli.app import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Result(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def postgres():
    """The URL of a new, empty database."""
    if not (url := os.environ.get("TEST_POSTGRES_URL")):
        pytest.skip("the PostgreSQL half needs TEST_POSTGRES_URL")
    import sqlalchemy as sa

    server, name = sa.make_url(url), f"test_{secrets.token_hex(6)}"
    engine = sa.create_engine(server.set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        yield server.set(database=name).render_as_string(hide_password=False)
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
    engine.dispose()
