"""Takes two packages and the notice from the root of the checkout, which pyproject.toml cannot express."""

from setuptools import find_packages, setup

ROOT = "../.."
KEPT = ("tuning_tables", "dispatch")

setup(
    packages=find_packages(ROOT, include=[pattern for name in KEPT for pattern in (name, f"{name}.*")]),
    package_dir={name: f"{ROOT}/{name}" for name in KEPT},
    data_files=[("share/gemm-dispatch", [f"{ROOT}/NOTICE"])],
)
