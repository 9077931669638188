"""Programs written against each release keep working, and what it stored still opens."""

import io
import json
import pkgutil
import re
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from fastapi.testclient import TestClient
from packaging.version import Version

import dispatch
from gemm_dispatch_server import Settings, create_app
from tests import saved_models, surface
from tests.builders import sm90
from tuner.measure import Outcome, Status
from tuner.measure.replay import ReplayMeasurer
from tuner.measure.trials import by_problem, read_trials
from tuning_tables import Op, Problem, codec, read_table
from tuning_tables.files import user_tables_dir

FIXTURES = Path(__file__).with_name("fixtures")
PROMISED = {path.stem: json.loads(path.read_text()) for path in sorted(FIXTURES.glob("surface_*.json"))}

VARIABLES = {
    "TABLES": ("a,b", ("a", "b")),
    "DISABLE": ("1", True),
    "ON_MISS": ("heuristic", "heuristic"),
    "BATCH_INVARIANT": ("true", True),
    "BACKGROUND_COMPILE": ("yes", True),
    "ALLOW_REPLAYED": ("on", True),
    "RIVAL": ("vllm", "vllm"),
    "LOG": ("warning", "warning"),
    "MISS_FILE": ("/dev/null", Path("/dev/null")),
    "CACHE_DIR": ("/dev/null", Path("/dev/null")),
    "POLL_SECONDS": ("7", 7),
    "STARTUP_SECONDS": ("0.5", 0.5),
}


@pytest.mark.parametrize(("release", "name"), [(each, name) for each in PROMISED for name in PROMISED[each]["names"]])
def test_a_name_takes_the_arguments_that_it_took(release, name):
    thing, then = pkgutil.resolve_name(name), PROMISED[release]["names"][name]
    now = surface.parameters(thing)
    by_position = [[each for each, positional, _ in side if positional] for side in (then, now)]
    required = [{each for each, _, needed in side if needed} for side in (then, now)]
    assert by_position[1][: len(by_position[0])] == by_position[0]
    assert {each for each, *_ in then} <= {each for each, *_ in now}
    assert required[1] <= required[0]


def test_the_user_docs_show_every_name_that_is_promised():
    root = Path(__file__).parents[1]
    pages = [page for page in (root / "docs").glob("*.md") if page.name != "architecture.md"]
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", "".join(page.read_text() for page in pages)))))
    assert [name for name in surface.NAMES if name.partition(":")[2] not in shown] == []
    assert {name for release in PROMISED.values() for name in release["names"]} <= set(surface.NAMES)


def test_results_have_the_fields_that_the_docs_show():
    decision, stats = dispatch.lookup(16, 4096, 4096, device="h100"), dispatch.stats()
    assert (decision.status, int(decision)) == ("hit", dispatch.DISPATCH_HIT)
    assert all((decision.table, decision.row, decision.reason))
    assert not any((stats.hits, stats.misses, stats.torch_hits, stats.by_row, stats.by_miss, stats.dropped))


@pytest.mark.parametrize("archive", sorted(FIXTURES.glob("models_*.zip")), ids=lambda path: path.stem)
@pytest.mark.parametrize("quantize", saved_models.QUANTIZE)
@pytest.mark.parametrize("form", saved_models.LOADERS)
def test_a_saved_model_loads_and_gives_its_output(archive, quantize, form):
    assert dispatch.nn  # importing it registers the ops of saved graphs, as the docs ask
    with zipfile.ZipFile(archive) as files:
        example, saved = (io.BytesIO(files.read(f"{quantize}/{name}")) for name in ("example", form))
    x, expected = torch.load(example)
    torch.testing.assert_close(saved_models.LOADERS[form](saved, quantize)(x), expected)


def test_the_ops_of_saved_graphs_are_registered():
    assert dispatch.nn
    assert all(hasattr(torch.ops.gemm_dispatch, op) for op in ("linear", "scaled_mm", "mx_linear", "fp8_linear"))


def test_this_release_has_its_fixture():
    release = Version(metadata.version("gemm-dispatch"))
    assert release.is_devrelease or f"surface_{release}" in PROMISED
    assert release.is_devrelease or (FIXTURES / f"models_{release}.zip").exists()


@pytest.mark.parametrize("release", PROMISED)
@pytest.mark.parametrize("kind", ["flags", "routes"])
def test_every_flag_and_route_is_still_there(release, kind):
    now = getattr(surface, kind)()
    lost = {name: set(parts) - set(now[name]) for name, parts in PROMISED[release][kind].items()}
    assert {name: parts for name, parts in lost.items() if parts} == {}


def test_the_pages_are_still_there(tmp_path):
    with TestClient(create_app(Settings(data=tmp_path))) as client:
        pages = ("/", "/tables/h100-sxm/llama_8b_fp8", "/openapi.json")
        assert [client.get(path).status_code for path in pages] == [200] * 3


def test_every_variable_is_still_read(monkeypatch, private_home):
    for name, (text, _) in VARIABLES.items():
        monkeypatch.setenv(f"DISPATCH_{name}", text)
    monkeypatch.setenv("TUNER_TOKEN", "shared")
    settings = dispatch.configure()
    assert {name: getattr(settings, name.lower()) for name in VARIABLES} == {
        name: value for name, (_, value) in VARIABLES.items()
    }
    monkeypatch.setenv("DISPATCH_TOKEN", "own")
    assert (settings.server_token, dispatch.configure().server_token) == ("shared", "own")
    assert user_tables_dir() == private_home / "tables"


def test_the_first_releases_trials_open_whole():
    recording = ReplayMeasurer(read_trials([FIXTURES / "trials_format_1.parquet"]))
    assert recording.race(Problem(Op.FP8_ROW, 16, 512, 256), [sm90(), sm90(64, 8)], 1) == [
        Outcome(sm90(), Status.OK, 10.0, 12.5, 0.25, 0.5, 20, "", {"vllm": 11.0}),
        Outcome(sm90(64, 8), Status.WRONG, message="planted"),
    ]


def test_trials_with_dimensions_open_whole():
    trials = read_trials([FIXTURES / "trials_0.2.0.parquet"])
    problem = Problem(Op.MOE_FP8_BLOCK, 8, 768, 2048, (("experts", 128), ("top_k", 8)))
    assert {each: list(places) for each, places in by_problem(trials).items()} == {problem: [0, 1]}
    assert [round(each, 1) for each in trials.time_us] == [82.1, 79.7]


def test_rows_for_experts_adapters_and_fusion_open_whole():
    table = read_table(path := FIXTURES / "table_0.2.0.json")
    assert (len(table.rows), list(table.foreign_rows)) == (11, [])
    assert codec.dumps(table) == path.read_text()
