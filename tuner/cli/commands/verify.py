"""`tuner verify`: checking a table's rows on this GPU, and repairing or renewing them."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import typer

from tuning_tables import Entry, InputError, Match, Problem

from .. import options
from ..output import JsonFlag, note, print_json, progress, say


def command(
    table: options.TableName,
    device: options.Device = None,
    op: options.Ops = None,
    up_to: Annotated[int | None, typer.Option(min=1, help="Only the rows that start at this M or below.")] = None,
    fix: Annotated[bool, typer.Option("--fix", help="Tune the rows that fail again, and only those.")] = False,
    renew: Annotated[bool, typer.Option("--renew", help="Give the rows that pass today's times and versions.")] = False,
    fallbacks: Annotated[
        bool,
        typer.Option("--fallbacks", help="Only tune the fallbacks that cuBLASLt rows lack, which --renew also does."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check and time a table's rows on this GPU. After an upgrade, `tuner renew` races only the outdated ones.

    A name stands for every row in use under it: yours, and the shipped ones that yours leave in use.
    It exits with 1 if a row is wrong, cannot run or is slower than torch, unless --fix has mended them all.

    \b
    Examples:
      tuner verify llama_8b_fp8
      tuner verify llama_8b_fp8 --op fp8_row --fix --renew
      tuner verify qwen3_32b_fp8 --up-to 256 --renew
      tuner verify llama_8b_bf16 --fallbacks --up-to 2048
    """
    from ...measure.gpus import choose_gpus, usable_gpus
    from ...reports.fallbacks import Filled, fill_fallbacks, missing_fallbacks
    from ...reports.verify import cases_of
    from ...sweep.hardware import open_hardware
    from ..row_checks import RowChecks

    entries, ops = options.open_tables(table, device), options.parse_ops(op)
    first = entries[0].table

    def chosen_cases(tables: Sequence[Entry]) -> list[tuple[Match, Problem]]:
        of_ops = (case for case in cases_of(tables) if not ops or case[1].op in ops)
        return [case for case in of_ops if up_to is None or case[0].row.m_min <= up_to]

    if not (cases := chosen_cases(entries)):
        raise InputError(f"{first.name} has no rows to check")
    if fallbacks:
        cases = [case for case in cases if case[0].row.is_fallback and (fix or renew)]
    gpus = usable_gpus()
    (gpu,) = choose_gpus(gpus, first.device if any(gpu.slug == first.device for gpu in gpus) else None)
    checks = RowChecks()
    filled: list[Filled] = []
    with open_hardware(gpu.slug) as hardware:
        note(*hardware.notes)
        measurer = hardware.measurers[0]
        checks.check(cases, measurer, renew=renew)
        if renew or fallbacks:
            entries = options.open_tables(table, device) if checks.renewed else entries
            to_retune = [finding.row for finding in checks.failed if fix]
            kept = (match for match, _ in chosen_cases(entries) if match.row not in to_retune)
            missing = missing_fallbacks(kept, entries)
            with progress("Tuning fallbacks", len(missing)) as advance:
                for each in fill_fallbacks(missing, entries, measurer):
                    filled.append(each)
                    advance()
    added = Counter(str(each.path) for each in filled if each.path)
    unfilled = Counter(each.fault for each in filled if each.fault)
    for fault, count in unfilled.items():
        note(f"{count} ranges got no fallback: {fault}")
    if not as_json:  # before any repair, which may be stopped
        checks.print_failed()
    if fix:
        checks.repair(gpu.slug)
    counts = Counter(finding.verdict for finding in checks.findings)
    if as_json:
        rows = [each.to_json() for each in checks.findings]
        changes = {"fixed_in": checks.fixed_in, "renewed": checks.renewed, "fallbacks": added}
        print_json({"counts": counts, "unmended": checks.unmended, **changes, "rows": rows})
    else:
        if counts:
            say(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
        if fallbacks and not filled:
            say("No cuBLASLt row lacks a fallback.")
        for path, count in added.items():
            say(f"{count} ranges got a fallback, in {path}")
        checks.print_changes()
    raise typer.Exit(1 if checks.unmended or (fallbacks and unfilled) else 0)
