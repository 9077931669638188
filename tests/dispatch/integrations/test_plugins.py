"""The plugins against the engines' own code, on the CPU. `.ci/engines` makes the Pythons that these variables name."""

import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

from dispatch.integrations import sglang, vllm
from tests.dispatch.integrations.inner_pytest import WHOLE_FILE, run_cases

FOLDER = Path(__file__).parent
FILES = [
    pytest.param(engine, path, id=f"{engine}-{path.stem}")
    for engine in ("vllm", "sglang")
    for path in (*sorted(FOLDER.glob(f"{engine}/inside_*.py")), FOLDER / "engine_configs.py")
]
NEWEST_ONLY = {"inside_int4_experts", "inside_humming_layers", "inside_two_ranks"}
"""The files for a kernel that the oldest release does not choose, and the rehearsal of a GPU test."""


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("engine", "path"), FILES)
def test_inside_the_engine(engine, path, tmp_path, subtests):
    """The newest and the oldest release run the file side by side. Each case in each release is a subtest."""
    variables = {"newest": f"TEST_{engine.upper()}_PYTHON", "oldest": f"TEST_OLDEST_{engine.upper()}_PYTHON"}
    if path.stem in NEWEST_ONLY:
        del variables["oldest"]
    if not (pythons := {age: os.environ[name] for age, name in variables.items() if os.environ.get(name)}):
        pytest.skip(f"needs {' or '.join(variables.values())}")
    with ThreadPoolExecutor() as pool:
        runs = {age: pool.submit(run_cases, python, path, tmp_path / age) for age, python in pythons.items()}
    for age, run in runs.items():
        for name, (outcome, details) in run.result().items():
            with subtests.test(f"{age} {engine}: {name}"):
                if outcome == "skipped":
                    pytest.skip(details)
                if outcome != "passed":
                    pytest.fail(details, pytrace=False)


MIXED = """
import pytest
@pytest.mark.parametrize("n", [1, 2])
def test_one(n): assert n == 1
def test_later(): pytest.skip("not yet")
"""
FAILS_IN_TEARDOWN = """
import pytest
@pytest.fixture
def broken(): yield; raise OSError
def test_one(broken): pytest.skip("not yet")
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (MIXED, {"test_one[1]": "passed", "test_one[2]": "failed", "test_later": "skipped"}),
        (FAILS_IN_TEARDOWN, {"test_one": "failed"}),
        ("", {WHOLE_FILE: "failed"}),
        ("import absent_module", {"inside_planted": "failed"}),
        ("import os\ndef test_one(): os._exit(0)", {WHOLE_FILE: "failed"}),
    ],
    ids=["mixed", "teardown", "empty", "import", "crash"],
)
def test_each_inner_case_has_its_own_outcome_and_a_broken_file_fails(tmp_path, source, expected):
    (path := tmp_path / "inside_planted.py").write_text(source)
    cases = run_cases(sys.executable, path, tmp_path / "run")
    assert {name.rpartition(".")[2]: outcome for name, (outcome, _) in cases.items()} == expected


@pytest.mark.parametrize(("engine", "register"), [("vllm", vllm.register), ("sglang", sglang.register)])
def test_a_release_with_no_hooks_gets_one_warning(engine, register, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, engine, ModuleType(engine))
    import_module(f"dispatch.integrations.{engine}.hooks").install.cache_clear()
    register()
    assert not caplog.records
    monkeypatch.setenv("DISPATCH_ENABLE", "1")
    register(), register()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "leaves it unchanged" in caplog.text
