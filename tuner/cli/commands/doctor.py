"""`tuner doctor`."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from tuning_tables import GemmDispatchError, Index, Match, load_catalog
from tuning_tables.files import cache_dir, user_tables_dir

from .. import options
from ..output import JsonFlag, print_grid, print_json, say
from .tables import describe

_MOST_REASONS = 3


def command(device: options.Device = None, as_json: JsonFlag = False) -> None:
    """Show versions, cards, the search order, and rows that are stale or hidden by others.

    \b
    Examples:
      tuner doctor
      tuner doctor --device h200 --json
    """
    from dispatch.backends.versions import current_versions
    from dispatch.cuda import nvrtc
    from dispatch.settings import read_settings

    from ...measure.cards import usable_cards

    catalog = load_catalog(fetch=options.fetch_tables)
    faults, cards = list(catalog.faults), []
    for check in (lambda: cards.extend(usable_cards()), nvrtc.version, lambda: read_settings({})):
        try:
            check()
        except GemmDispatchError as error:
            faults.append(str(error))
    slug = options.default_device(device)
    limits = next((card.limits for card in cards if card.slug == slug), None)
    versions = current_versions()
    report: dict[str, Any] = {
        "versions": {"gemm-dispatch": version("gemm-dispatch"), "python": platform.python_version(), **versions},
        "cards": [{"index": card.index, "name": card.name, "device": card.slug, **dict(card.limits)} for card in cards],
        "device": slug,
        "user_tables": str(user_tables_dir()),
        "cache": str(cache_dir()),
        "tables": _health(Index(catalog.entries, slug, limits), versions),
        "faults": faults,
    }
    if as_json:
        print_json(report)
        return
    say(", ".join(f"{name} {number}" for name, number in report["versions"].items()))
    for card in cards:
        say(f"Card {card.index}: {card.name} ({card.slug}), sm_{card.limits.arch}, {card.limits.sm_count} SMs")
    if not cards:
        say("No usable NVIDIA card: calls go to torch, and sweeps replay recorded trials.")
    say(f"Sweeps write to {report['user_tables']}\nKernels are kept in {report['cache']}\n\nSearch order for {slug}:")
    keys = ("name", "device", "source", "rows", "serving", "hidden", "stale")
    print_grid(
        (*keys, "because"), ([*(each[key] for key in keys), "; ".join(each["because"])] for each in report["tables"])
    )
    if any(each["stale"] for each in report["tables"]):
        say("Stale rows still serve. On a card, `tuner verify TABLE --fix --renew` checks and refreshes them.")
    for fault in faults:
        say(f"Fault: {fault}")


def _health(index: Index, versions: Mapping[str, str]) -> list[dict[str, Any]]:
    serving = {id(match.row) for match in index.serving()}
    health = []
    for entry in index.entries:
        table = entry.table
        used = [row for row in table.rows if id(row) in serving]
        changes = [row.origin.changes(versions) for row in used]
        because = sorted({change for each in changes for change in each})
        hidden = (row for row in table.rows if id(row) not in serving)
        refusals = (index.refusal(Match(row, entry), *next(iter(table.weights_of(row)), ())) for row in hidden)
        because += list(dict.fromkeys(refusal or "other rows come first" for refusal in refusals))[:_MOST_REASONS]
        counts = {"serving": len(used), "hidden": len(table.rows) - len(used), "stale": sum(map(bool, changes))}
        health.append(
            describe(entry) | counts | {"because": because + ["rows from a later release"] * bool(table.foreign_rows)}
        )
    return health
