"""A weight format is one folder: with no other edit, it is swept, stored, estimated and dispatched."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_made_up_format_works_from_sweep_to_dispatch(tmp_path):
    """A format cannot be unregistered, so the steps run in a new process, on a copy of `dispatch` with the folder."""
    shutil.copytree(ROOT / "dispatch", tmp_path / "dispatch")
    shutil.copytree(ROOT / "tests/dispatch/formats/made_up", tmp_path / "dispatch/formats/made_up")
    steps = ROOT / "tests/tuner/with_made_up_format.py"
    command = [sys.executable, "-P", "-m", "pytest", steps, "-q", "-o", f"pythonpath={tmp_path} {ROOT}"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    ran = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert (ran.returncode, "3 passed" in ran.stdout) == (0, True), ran.stdout + ran.stderr
