"""A sweep's progress bar and final report, for `sweep` and for `verify --fix`."""

from collections.abc import Sequence
from typing import Any

from tuning_tables import Op, Row
from tuning_tables.catalog import is_url
from tuning_tables.files import expanded, user_tables_dir
from tuning_tables.keys import ENGINES, dims_of, dims_text, engine_of
from tuning_tables.miss_file import read_misses
from tuning_tables.rivals import baseline_names
from tuning_tables.workload import Workload

from ..measure.cases import tuning_of
from ..measure.rivals.installed import installed_engines
from ..measure.trials import trials_dir
from ..reports.summary import by_shape, geometric_mean, speedups_over_engines
from ..sweep.sweep import Sweep
from ..workloads import from_misses
from .options import connect
from .output import note, print_grid, progress, say


def missed_workload(
    source: str, device: str, ops: Sequence[Op], batch_invariant: bool, engine: str | None
) -> Workload | None:
    """Return the workload of the misses in a file or on a server, or None if there are no misses.

    With an `engine`, the other engine's misses are left out.
    """
    if is_url(source):
        # With none of its own, the others are read as a file's are: those of a CPU are tuned, and the rest named.
        client = connect(source)
        misses = client.misses(device)
        misses = misses if any(miss.tunable for miss in misses) else client.misses()
    else:
        misses = read_misses(expanded(source)).misses
    misses = [miss for miss in misses if engine is None or miss.caller in (None, engine)]
    absent = {miss.caller for miss in misses if miss.tunable and miss.device == device} - {None, *installed_engines()}
    for name in sorted(map(str, absent)):
        note(f"Some of the misses are {name}'s, which is not installed here. It may not use rows that never raced it.")
    return from_misses(misses, ops=ops, device=device, batch_invariant=batch_invariant) if misses else None


def run_sweep(sweep: Sweep, seconds: float | None) -> None:
    try:
        with progress("Tuning", sweep.tasks) as advance:
            sweep.run(seconds, lambda _: advance())
    except KeyboardInterrupt:
        note(f"Stopped after {len(sweep.finished)} of {sweep.tasks} buckets. The same command goes on from here.")
        raise SystemExit(130) from None


def report_of(sweep: Sweep) -> dict[str, Any]:
    """Return a finished sweep's report, as --json prints it."""
    table = sweep.table
    return {
        "table": table.name,
        "device": table.device,
        "path": str(sweep.path) if table.rows else None,
        "trials": str(trials_dir(table.device, table.name)),
        "replayed": sweep.hardware.replayed,
        "seconds": round(sweep.seconds, 1),
        "buckets": sweep.tasks,
        "resumed": sum(each.resumed for each in sweep.finished),
        "unfinished": sweep.tasks - len(sweep.finished),
        "faults": [each.fault for each in sweep.finished if each.fault],
        "rows": len(table.rows),
        "shapes": by_shape(table.rows, table.limits.arch),
    }


def print_report(sweep: Sweep, report: dict[str, Any]) -> None:
    _print_shapes(report["shapes"])
    if any("engine" in each for each in report["shapes"]):
        say("Where the op names an engine, the baseline is the config that the engine would choose itself.")
    for remark in filter(None, dict.fromkeys(tuning_of(row.op).report_note for row in sweep.table.rows)):
        say(remark)
    ours = (row for row in sweep.table.rows if not row.is_fallback and not engine_of(row.dims))
    raced = [row for row in ours if tuning_of(row.op).reports_rivals]
    for title in sorted({row.op.family.title for row in raced}):
        _print_races(title, [row for row in raced if row.op.family.title == title])
    for fault in report["faults"]:
        note(f"not tuned: {fault}")
    if report["resumed"]:
        say(f"{report['resumed']} buckets were already done; --fresh measures them again.")
    if report["unfinished"]:
        say(f"The budget ran out with {report['unfinished']} buckets left. The same command goes on from here.")
    if report["path"]:
        kind = "replayed rows" if report["replayed"] else "rows"
        say(f"{report['rows']} {kind} in {report['seconds']:.0f} s, merged into {report['path']}")
        say(f"Trials are in {report['trials']}")
        if sweep.hardware.emulated or sweep.folder.resolve() != user_tables_dir().resolve():
            say("Dispatch uses this table only if DISPATCH_TABLES names its file.")


def _print_shapes(shapes: Sequence[dict[str, Any]]) -> None:
    """Print each weight's speed-ups: over each engine that raced, and then over its baseline."""
    engines = [engine for engine in ENGINES if any(engine in each["engines"] for each in shapes)]
    titles = [title for name in (*engines, "baseline") for title in (f"over {name}, M <= 256", "M > 256")]

    def cells(shape: dict[str, Any]) -> list[object]:
        sides = [*(shape["engines"].get(engine, {}) for engine in engines), shape]
        speedups = [side.get(phase) for side in sides for phase in ("decode_speedup", "prefill_speedup")]
        return [shape["op"] + dims_text(dims_of(shape)), *map(shape.get, ("n", "k", "rows", "torch_rows")), *speedups]

    print_grid(("op", "N", "K", "rows", "torch's", *titles), map(cells, shapes))


def _print_races(subject: str, rows: Sequence[Row]) -> None:
    """Say what the speed-ups of these rows are over, and how they did against each engine's kernel that they raced."""
    races = [
        f"{rival}: {geometric_mean(speedups):.2f}x (geometric mean of {len(speedups)} of {len(rows)} rows)"
        for rival, speedups in speedups_over_engines(rows).items()
    ]
    raced = f"Over {'; over '.join(races)}." if races else "No engine's kernel raced them."
    say(f"For {subject}, the baseline is {baseline_names(row.key for row in rows)}. {raced}")
