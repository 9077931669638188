"""Wheels of the checkout, and Pythons that have only what a wheel or a list of requirements declares."""

import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "-q", "--disable-pip-version-check")


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """By the folder that each is built from."""
    folder = tmp_path_factory.mktemp("wheels")
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests")
    source = shutil.copytree(ROOT, folder / "source", ignore=litter)
    found = {}
    for at, package in enumerate((".", "deploy/runtime")):
        flags = ["--no-deps", "--no-index", "--no-build-isolation", "-w", folder / str(at)]
        subprocess.run([*PIP, "wheel", *flags, source / package], check=True)
        (found[package],) = (folder / str(at)).glob("*.whl")
    return found


def needed_by(requirements, extras=("",), seen=None):
    """The installed distributions that pip would fetch for these."""
    seen = {} if seen is None else seen
    for each in map(Requirement, requirements):
        applies = not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras)
        if applies and (key := (each.name.lower(), *sorted(each.extras))) not in seen:
            seen[key] = metadata.distribution(each.name)
            needed_by(seen[key].requires or (), ("", *each.extras), seen)
    return seen.values()


@pytest.fixture(scope="session")
def install(wheels, tmp_path_factory):
    """Makes a Python with a wheel and its dependencies, or `requirements` in their place. It gives the bin folder."""

    def install(package, requirements=None):
        folder = tmp_path_factory.mktemp("python")
        venv.create(folder, symlinks=True)
        flags = ["--python", folder / "bin/python", "install", "--no-deps", "--no-index", "--no-compile"]
        subprocess.run([*PIP, *flags, wheels[package]], check=True)
        (site,) = folder.glob("lib/*/site-packages")
        (ours,) = metadata.distributions(path=[str(site)])
        for each in needed_by(ours.requires if requirements is None else requirements):
            for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(each.locate_file(top))
        return folder / "bin"

    return install


@pytest.fixture(scope="session")
def server_requirements():
    return [line for line in (ROOT / "deploy/server-requirements.txt").read_text().splitlines() if line[0] != "#"]
