"""Rules that hold for the project as a whole."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import dispatch
import tuning_tables
from tuner.cli.app import app

ROOT = Path(__file__).parents[1]
OURS = {"tuning_tables", "dispatch", "tuner", "server", "gemm_dispatch_server"}
FORBIDDEN = {
    "tuning_tables": OURS - {"tuning_tables"} | {"torch", "triton", "cuda"},
    "dispatch": OURS - {"tuning_tables", "dispatch"} | {"optuna", "pandas", "fastapi"},
    "server": OURS - {"tuning_tables"} | {"torch", "triton", "cuda"},
    "tuner": {"server", "gemm_dispatch_server"},
}
COMMANDS = "sweep shapes tables show lookup bench verify diff plot misses warmup doctor import export serve push pull"
COMMANDS += " promote rollback estimate switch renew"


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", FORBIDDEN)
def test_a_package_imports_only_what_it_may(package):
    found = {(path.name, name) for path in (ROOT / package).rglob("*.py") for name in imported(path)}
    breaches = {(file, name) for file, name in found if name in FORBIDDEN[package]}
    assert breaches == ({("serve.py", "gemm_dispatch_server")} if package == "tuner" else set())


LAYERS = [
    {"errors", "logs", "settings"},
    {"cuda"},
    {"tensors"},
    {"formats"},
    {"backends"},
    {"telemetry"},
    {"sources"},
    {"runtime"},
    {"ops"},
    {"nn"},
    {"warming"},
    {"int4", "mx", "__init__"},  # only re-exports
    {"integrations"},
]


def parts_imported(path, text):
    """The parts of `dispatch` that a file of it imports, wherever in the file and however spelt."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(text)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{name}" for name in names]
        for top, part, *_ in (f"{name}.__init__".split(".") for name in names):
            if top == "dispatch":
                yield part if any(part in layer for layer in LAYERS) else "__init__"


def upward_imports(path, text):
    rank = {part: at for at, layer in enumerate(LAYERS) for part in layer}
    own = path.relative_to(ROOT / "dispatch").parts[0].removesuffix(".py")
    return [part for part in parts_imported(path, text) if rank[part] > rank[own]]


def test_no_import_in_dispatch_goes_up_a_layer():
    found = {str(path): upward_imports(path, path.read_text()) for path in (ROOT / "dispatch").rglob("*.py")}
    assert {path: parts for path, parts in found.items() if parts} == {}


@pytest.mark.parametrize(
    "planted", ["def f():\n from ..ops import dense", "from .. import nn", "import dispatch", "from .. import linear"]
)
def test_an_upward_import_would_be_seen(planted):
    assert upward_imports(ROOT / "dispatch/runtime/state.py", planted)


FAMILY_FLAGS = {"is_gated", "is_lora", "is_moe", "has_experts"}
FAMILY_CONSTANTS = {"DENSE", "GATED", "LORA", "MOE", "GROUPED"}
FAMILY_DIMENSIONS = {"experts", "top_k", "global_experts", "loras", "lora_rank", "lora_slices"}
OF_ONE_FAMILY = re.compile(r"families/|gated|lora|adapters|moe|experts|grouped")
"""A file with this in its path belongs to a family. Every other source file is generic."""


def asks_which_family(text):
    """Whether the source reads a family's flag, compares with a family, or asks for a dimension that only one has."""

    def names(node):
        return {getattr(each, "id", getattr(each, "attr", None)) for each in ast.walk(node)}

    def asks(node):
        if isinstance(node, ast.Compare):
            named = any(isinstance(each, ast.Constant) and isinstance(each.value, str) for each in ast.walk(node))
            return names(node) & FAMILY_CONSTANTS or (named and {"family", "name"} <= names(node))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "takes":
            return getattr(node.args[0], "value", None) in FAMILY_DIMENSIONS
        return isinstance(node, ast.Attribute) and node.attr in FAMILY_FLAGS

    return any(map(asks, ast.walk(ast.parse(text))))


def test_at_most_eight_generic_files_test_for_a_family():
    sources = (path.relative_to(ROOT) for package in FORBIDDEN for path in (ROOT / package).rglob("*.py"))
    generic = (path for path in sources if not OF_ONE_FAMILY.search(path.as_posix()))
    asking = sorted(str(path) for path in generic if asks_which_family((ROOT / path).read_text()))
    assert len(asking) <= 8, asking


@pytest.mark.parametrize(
    "planted", ["op.is_moe", "op.family is LORA", "op in ops_of(MOE)", "f.takes('experts')", "op.family.name == 'moe'"]
)
def test_a_test_for_a_family_would_be_seen(planted):
    assert asks_which_family(planted)
    assert not asks_which_family("op.family.takes('engine') and op.family is other.family")


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import gemm_dispatch_server, tuner.cli.app", "torch optuna pandas"),
        ("import dispatch; dispatch.lookup(1, 8, 16, device='h100')", "torch"),
        ("import dispatch.integrations.vllm as plugin; plugin.register()", "torch vllm tuning_tables"),
        ("import dispatch; dispatch.linear, dispatch.nn", "optuna pandas fastapi httpx"),
    ],
)
def test_heavy_libraries_stay_unloaded(code, absent):
    check = f"{code}; import sys; print(sorted(set({absent.split()}) & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"


def test_the_public_names_stay():
    promised = "linear matmul scaled_mm mx_linear lookup stats reset_stats warmup patch configure reload nn mx"
    promised += " moe grouped_mm gated_linear GemmDispatchError InputError MissError PatchReport Settings Stats Warmed"
    promised += " lora_linear int4 int4_linear"
    assert set(dir(dispatch)) == {*promised.split(), "DISPATCH_HIT", "DISPATCH_MISS"}
    assert all(hasattr(package, name) for package in (dispatch, tuning_tables) for name in package.__all__)
    assert (dispatch.DISPATCH_HIT, dispatch.DISPATCH_MISS) == (1, 0)
    assert {command.name for command in app.registered_commands} == set(COMMANDS.split())


@pytest.mark.parametrize("command", COMMANDS.split())
def test_each_command_has_examples(cli, command):
    status, out, _ = cli(command, "--help")
    assert status == 0
    assert re.search(rf"Examples:\n.*tuner {command}", out)


def test_docs_name_only_files_that_exist():
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    linked = [page.parent / link for page in pages for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    sources = [*pages, *(path for package in FORBIDDEN for path in (ROOT / package).rglob("*.py"))]
    cited = r"\b((?:docs|benchmarks|examples|tools|tests)/[\w/]+\.\w+)"
    named = [ROOT / name for source in sources for name in re.findall(cited, source.read_text())]
    assert linked
    assert [str(path) for path in linked + named if not path.exists()] == []
