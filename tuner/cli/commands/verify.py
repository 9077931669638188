"""`tuner verify`."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuning_tables import Entry, InputError
from tuning_tables.catalog import Tier, is_url
from tuning_tables.files import user_tables_dir
from tuning_tables.store import table_path

from .. import options
from ..output import JsonFlag, note, print_grid, print_json, progress, say

if TYPE_CHECKING:
    from ...reports.verify import Finding
    from ...sweep.venue import Venue


def command(
    table: options.TableName,
    device: options.Device = None,
    op: options.Ops = None,
    fix: Annotated[bool, typer.Option("--fix", help="Tune the rows that fail again, and only those.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check and time a table's rows on this card. Run it after upgrading the driver or torch.

    It exits with 1 if a row is wrong, cannot run or is slower than torch, unless --fix has mended them all.

    \b
    Examples:
      tuner verify llama_8b_fp8
      tuner verify llama_8b_fp8 --op fp8_row --fix
    """
    from ...measure.cards import choose_cards, usable_cards
    from ...reports.verify import problems_of, verify_rows
    from ...sweep.venue import open_venue

    entry, ops = options.open_table(table, device), options.parse_ops(op)
    if not (cases := [case for case in problems_of(entry.table) if not ops or case[0].op in ops]):
        raise InputError(f"{entry.table.name} has no rows to check")
    cards = usable_cards()
    own = any(card.slug == entry.table.device for card in cards)
    (card,) = choose_cards(cards, entry.table.device if own else None)
    with ExitStack() as stack:
        venue = stack.enter_context(open_venue(card.slug))
        for line in venue.notes:
            note(line)
        findings = []
        with progress("Checking", len(cases)) as advance:
            for finding in verify_rows(cases, venue.measurers[0]):
                findings.append(finding)
                advance()
    failed = [finding for finding in findings if finding.verdict != "ok"]
    path, left = None, len(failed)
    for invariant in sorted({finding.row.batch_invariant for finding in failed}) if fix else ():
        group = [finding for finding in failed if finding.row.batch_invariant == invariant]
        with open_venue(card.slug) as venue:
            path, mended = _retune(entry, group, venue)
        left -= mended
    counts = Counter(finding.verdict for finding in findings)
    if as_json:
        print_json(
            {"counts": counts, "unmended": left, "fixed_in": path, "rows": [each.to_json() for each in findings]}
        )
    else:
        if failed:
            print_grid(("row", "verdict", "why"), ((each.row, each.verdict, each.message) for each in failed))
        say(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
        if path:
            say(f"{len(failed) - left} tuned again, and merged into {path}")
    raise typer.Exit(1 if left else 0)


def _retune(entry: Entry, failed: "Sequence[Finding]", venue: "Venue") -> tuple[str, int]:
    """Into the table's own file where that is the user's and for this card, and otherwise into the user's folder."""
    from ...search.scope import Scope
    from ...sweep.campaign import Campaign
    from ...sweep.job_runner import Settings
    from ...sweep.jobs import Task
    from ...sweep.venue import choose_backends
    from ..sweeping import run_campaign

    name, environment, file = entry.table.name, venue.environment, Path(entry.location).absolute()
    in_place = entry.tier is not Tier.SHIPPED and not is_url(entry.location)
    in_place = in_place and table_path(file.parent.parent, environment.device, name) == file
    tasks = [Task(each.row.op, each.problem.n, each.problem.k, each.row.bucket) for each in failed]
    jobs = [tuple(task for task in tasks if task[:3] == weight) for weight in dict.fromkeys(task[:3] for task in tasks)]
    scope = Scope(choose_backends((), environment.limits), failed[0].row.batch_invariant)
    campaign = Campaign(
        jobs, venue, Settings(name, scope, fresh=True), file.parent.parent if in_place else user_tables_dir()
    )
    run_campaign(campaign, None)
    return str(campaign.path), sum(bool(each.rows) for each in campaign.finished)
