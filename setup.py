"""Installs `server/` under the name `gemm_dispatch_server`, which pyproject.toml's discovery cannot express."""

from setuptools import find_packages, setup

KEPT = ("tuning_tables", "dispatch", "tuner")
SERVER = "gemm_dispatch_server"

setup(
    packages=[
        *find_packages(include=[pattern for name in KEPT for pattern in (name, f"{name}.*")]),
        SERVER,
        *(f"{SERVER}.{name}" for name in find_packages("server")),
    ],
    package_dir={**{name: name for name in KEPT}, SERVER: "server"},
)
