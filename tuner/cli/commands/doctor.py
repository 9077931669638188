"""`tuner doctor`: reporting on the installation and its tables."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import typer

from tuning_tables import GemmDispatchError, Index, Match, load_catalog
from tuning_tables.files import cache_dir, user_tables_dir

from .. import options
from ..output import JsonFlag, print_grid, print_json, say
from .tables import describe

_MOST_REASONS = 3


def command(device: options.Device = None, as_json: JsonFlag = False) -> None:
    """Show versions, GPUs, the search order, and rows that are stale or hidden by others.

    It exits with 1 if it finds a fault, such as a table that cannot be read.

    \b
    Examples:
      tuner doctor
      tuner doctor --device h200 --json
    """
    from dispatch.backends.versions import current_versions
    from dispatch.cuda import nvrtc
    from dispatch.settings import read_settings

    from ...measure.gpus import usable_gpus

    catalog = load_catalog(fetch=options.fetch_tables)
    faults, gpus = list(catalog.faults), []
    for check in (lambda: gpus.extend(usable_gpus()), nvrtc.version, lambda: read_settings({})):
        try:
            check()
        except GemmDispatchError as error:
            faults.append(str(error))
    slug = options.default_device(device)
    limits = next((gpu.limits for gpu in gpus if gpu.slug == slug), None)
    versions = current_versions()
    report: dict[str, Any] = {
        "versions": {"gemm-dispatch": version("gemm-dispatch"), "python": platform.python_version(), **versions},
        "cards": [{"index": gpu.index, "name": gpu.name, "device": gpu.slug, **dict(gpu.limits)} for gpu in gpus],
        "device": slug,
        "user_tables": str(user_tables_dir()),
        "cache": str(cache_dir()),
        "tables": _health(Index(catalog.entries, slug, limits, versions), versions),
        "faults": faults,
    }
    if as_json:
        print_json(report)
    else:
        _print(report)
    raise typer.Exit(1 if faults else 0)


def _print(report: dict[str, Any]) -> None:
    say(", ".join(f"{name} {number}" for name, number in report["versions"].items()))
    for gpu in report["cards"]:
        say("GPU {index}: {name} ({device}), sm_{arch}, {sm_count} SMs".format_map(gpu))
    if not report["cards"]:
        say("No usable NVIDIA GPU: calls go to torch, and sweeps replay recorded trials.")
    say("Sweeps write to {user_tables}\nKernels are kept in {cache}\n\nSearch order for {device}:".format_map(report))
    keys = ("name", "device", "source", "rows", "serving", "hidden", "stale")
    cells = ([*map(each.get, keys), "; ".join(each["because"])] for each in report["tables"])
    print_grid((*keys, "because"), cells)
    if any(each["stale"] for each in report["tables"]):
        say("Stale rows are still used. On a GPU, `tuner renew` checks and refreshes them.")
    for fault in report["faults"]:
        say(f"Fault: {fault}")


def _health(index: Index, versions: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return a record for each table: how many of its rows serve, are hidden or are stale, and why."""
    from dispatch.backends.staleness import stale_rows

    matches = index.serving()
    serving = dict(zip((id(match.row) for match in matches), stale_rows(matches, versions), strict=True))
    health = []
    for entry in index.entries:
        table = entry.table
        used = [row for row in table.rows if id(row) in serving]
        changes = [serving[id(row)] for row in used]
        because = sorted({change for each in changes for change in each})
        hidden = [row for row in table.rows if id(row) not in serving and not row.is_fallback]
        refusals = (index.refusal(Match(row, entry), *next(iter(table.weights_of(row)), ())) for row in hidden)
        because += list(dict.fromkeys(refusal or "other rows come first" for refusal in refusals))[:_MOST_REASONS]
        counts = {"serving": len(used), "hidden": len(hidden), "stale": sum(map(bool, changes))}
        because += ["rows from a later release"] if table.foreign_rows else []
        health.append(describe(entry) | counts | {"because": because})
    return health
