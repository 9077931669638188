"""`tuner renew`: racing again the rows that an upgrade has left outdated."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuning_tables import Entry, InputError, Match, WeightKey, load_catalog
from tuning_tables.catalog import is_url, split_sources
from tuning_tables.keys import ENGINES

from .. import options
from ..output import JsonFlag, note, print_grid, print_json, say

if TYPE_CHECKING:
    from ...measure import Measurer
    from ...reports.tables_in_use import TablesInUse
    from ..sweep_plan import SweepPlan

_MOST_REASONS = 3
_NAMED_VERSIONS = (*ENGINES, "torch", "driver")
"""The versions that a published revision's message gives."""


def command(
    tables: Annotated[list[str] | None, typer.Argument(metavar="NAME", help="Only the tables of these names.")] = None,
    model: options.Model = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    redundant_experts: options.RedundantExperts = 0,
    quantization: options.Quantization = None,
    engine: options.Engine = None,
    lora_rank: options.LoraRank = None,
    loras: options.Loras = None,
    lora: options.LoraFolders = None,
    budget: options.Budget = None,
    device: options.Device = None,
    server: Annotated[
        str | None, typer.Option(help="A server whose tables come first; by default the one in DISPATCH_TABLES.")
    ] = None,
    push: Annotated[bool, typer.Option("--push", help="Publish the server's renewed rows to it.")] = False,
    channel: options.Channel = None,
    force: options.Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Race again every row in use that is outdated, and tune those that fail. Run it after an upgrade.

    A row is outdated if its engine, library, driver or kernel versions differ from today's, or if it has not raced the
    kernel that an installed engine runs. After a stop, the same command goes on where it was.

    \b
    Examples:
      tuner renew
      tuner renew --model Qwen/Qwen3-32B-FP8 --budget 10m
      tuner renew --server http://127.0.0.1:8642 --push --channel canary
    """
    from ...measure.gpus import choose_gpus, usable_gpus
    from ...reports.outdated import case_of
    from ...reports.tables_in_use import TablesInUse
    from ...reports.verify import weight_order
    from ...sweep.budget import parse_duration
    from ...sweep.hardware import open_hardware
    from ..publishing import publish_renewed, publisher, waiting_rows
    from ..row_checks import RowChecks
    from ..sweep_plan import SweepPlan
    from ..workload_options import WorkloadOptions

    source = WorkloadOptions.among(locals())
    seconds = math.inf if budget is None else parse_duration(budget)
    if force and not push:
        raise InputError("--force goes with --push")
    if model is None and source != WorkloadOptions():
        raise InputError("--engine, and the options that split a model or give it adapters, go with --model")
    sources, url = _sources(server, channel, push)
    client = publisher(url, None, "a URL in DISPATCH_TABLES") if push else None
    entries = _entries(sources, tables or ())
    plan = None if model is None else SweepPlan(source, source.load())
    (gpu,) = choose_gpus(usable_gpus(), device)
    with open_hardware(gpu.slug) as hardware:
        note(*hardware.notes)
        measurer = hardware.measurers[0]
        in_use = TablesInUse(entries, measurer.environment)
        outdated = _outdated(in_use, _chooser(tables, plan, measurer), measurer)
        listing = _by_table(outdated)
        if listing and not as_json:
            cells = ((each["table"], each["location"], each["rows"], "; ".join(each["because"])) for each in listing)
            print_grid(("table", "in", "outdated", "because"), cells)
        cases = sorted((case_of(match) for match, _ in outdated), key=weight_order)
        cases.sort(key=lambda case: case[0].entry.tier)  # the user's and the server's rows before the shipped ones
        checks = RowChecks(in_use.file_for, time.monotonic() + seconds)
        try:
            checks.check(cases, measurer, renew=True)
        except KeyboardInterrupt:
            note(f"Stopped after {len(checks.findings)} of {len(cases)} rows. The same command goes on from here.")
            raise SystemExit(130) from None
    if not as_json:
        checks.print_failed()
    checks.repair(gpu.slug)
    versions = measurer.environment.versions
    message = "Renewed under " + ", ".join(f"{key} {versions[key]}" for key in _NAMED_VERSIONS if key in versions)
    published, refused = publish_renewed(client, gpu.slug, message, force) if client else ({}, {})
    unfinished, waiting = len(cases) - len(checks.findings), waiting_rows(entries, gpu.slug)
    if as_json:
        counts = {"unfinished": unfinished, "unmended": checks.unmended, "unpublished": waiting}
        changes = {"renewed": checks.renewed, "fixed_in": checks.fixed_in, "published": published, "refused": refused}
        print_json({"outdated": listing, **counts, **changes, "failed": [each.to_json() for each in checks.failed]})
    else:
        checks.print_changes() if cases else say("No row in use is outdated.")
        if unfinished:
            say(f"The budget ran out with {unfinished} rows left. The same command goes on from here.")
        if waiting:
            say(f"{waiting} renewed rows of a server's tables serve only once --push has published them.")
    raise typer.Exit(1 if checks.unmended or refused else 0)


def _sources(server: str | None, channel: str | None, push: bool) -> tuple[list[str], str | None]:
    """Return the sources of tables in search order, and the URL of the server to renew, with its channel."""
    from tuning_tables.remote import Address

    sources = split_sources(os.environ.get("DISPATCH_TABLES", ""))
    followed = next(filter(is_url, sources), None)
    if not (named := server or followed or (os.environ.get("TUNER_SERVER") if push else None)):
        if channel is not None:
            raise InputError("--channel needs a server: --server URL, or a URL in DISPATCH_TABLES")
        return sources, None
    url = options.on_channel(named, channel)
    base = Address.parse(url).base
    listed = [url if is_url(each) and Address.parse(each).base == base else each for each in sources]
    return listed if url in listed else [url, *listed], url


def _entries(sources: Sequence[str], names: Sequence[str]) -> list[Entry]:
    """Return every table in search order. One that cannot be read is an error, since it may hide others' rows."""
    catalog = load_catalog(sources, options.fetch_tables)
    if catalog.faults:
        raise InputError(catalog.faults[0])
    known = sorted({entry.table.name for entry in catalog.entries})
    if unknown := next((name for name in names if name not in known), None):
        raise InputError(f"no table is named {unknown[:120]!r}; the tables are {', '.join(known)}")
    return catalog.entries


def _chooser(names: Sequence[str] | None, plan: "SweepPlan | None", measurer: "Measurer") -> Callable[[Match], bool]:
    """Return a test for the rows of the named tables that may serve the plan's model. Either may be None, for all."""

    def layer(weight: WeightKey) -> WeightKey:
        return weight.with_dim("chained", None).with_dim("engine", None)._replace(batch_invariant=False)

    environment = measurer.environment
    layers = plan and {layer(shape.weight) for shape in plan.on(environment.limits, environment.versions).shapes}
    return lambda match: (
        (not names or match.entry.table.name in names) and (not layers or layer(match.row.weight) in layers)
    )


def _outdated(
    in_use: "TablesInUse", is_chosen: Callable[[Match], bool], measurer: "Measurer"
) -> list[tuple[Match, tuple[str, ...]]]:
    """Return the chosen rows to race, each with its reasons. Print a note of those that cannot be renewed."""
    from ...reports.outdated import outdated_rows, rows_in_use, unrunnable_rows

    found = outdated_rows(list(filter(is_chosen, rows_in_use(in_use.index))), measurer)
    for cause, count in Counter(filter(None, (in_use.why_unrenewable(match) for match, _ in found))).items():
        note(f"{count} outdated rows are left alone: {cause}")
    for name, count in Counter(
        each.entry.table.name for each in unrunnable_rows(in_use.index) if is_chosen(each)
    ).items():
        note(f"{count} rows of {name} need another release of a library; `tuner verify {name} --fix` tunes them again")
    return [(match, reasons) for match, reasons in found if not in_use.why_unrenewable(match)]


def _by_table(outdated: Sequence[tuple[Match, tuple[str, ...]]]) -> list[dict[str, Any]]:
    """Return a record for each table: how many of its rows are outdated, and the commonest reasons."""
    tables: dict[tuple[str, str], list[tuple[str, ...]]] = {}
    for (_, entry), reasons in outdated:
        tables.setdefault((entry.table.name, entry.location), []).append(reasons)
    records = []
    for (name, location), rows in tables.items():
        because = Counter(reason for reasons in rows for reason in reasons).most_common(_MOST_REASONS)
        records.append({"table": name, "location": location, "rows": len(rows), "because": list(dict(because))})
    return records
