"""Running a sweep in front of the user, for `sweep` and for `verify --fix`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuning_tables import InputError, Op
from tuning_tables.catalog import is_url
from tuning_tables.files import user_tables_dir
from tuning_tables.miss_file import read_misses
from tuning_tables.ops import MX_BLOCK

from ..measure.trials import trials_dir
from ..reports.summary import by_shape
from ..sweep.campaign import Campaign
from ..workloads import Workload, from_misses
from .options import connect
from .output import note, print_grid, progress, say


def missed_workload(source: str, device: str, ops: Sequence[Op], batch_invariant: bool) -> Workload | None:
    """The misses of this device, and of runs on the CPU, costliest first. None if there are none at all."""
    misses = connect(source).misses(device) if is_url(source) else read_misses(os.path.expanduser(source)).misses
    others = Counter[str]()
    for miss in misses:
        if miss.device not in (device, "cpu"):
            others[f"missed on {miss.device}"] += miss.count
        elif miss.batch_invariant != batch_invariant:
            others[f"needs a sweep {'with' if miss.batch_invariant else 'without'} --batch-invariant"] += miss.count
    own = [miss for miss in misses if miss.device in (device, "cpu") and miss.batch_invariant == batch_invariant]
    workload = from_misses(own, ops=ops) if own else Workload("misses", ())
    return replace(workload, skipped={**workload.skipped, **others}) if misses else None


def tunable(workload: Workload) -> Workload:
    """Without the shapes that neither torch nor a kernel of ours can run."""
    skipped, shapes = Counter(workload.skipped), []
    for shape in workload.shapes:
        if shape.op.is_mx and shape.k % MX_BLOCK:
            skipped[f"MX needs K to be a multiple of {MX_BLOCK}"] += shape.count
        elif shape.op.is_fp8 and (shape.n % 16 or shape.k % 16):
            skipped["FP8 needs N and K to be multiples of 16"] += shape.count
        else:
            shapes.append(shape)
    if not shapes:
        causes = "; ".join(f"{count}: {cause}" for cause, count in skipped.most_common(5))
        raise InputError(f"nothing in this workload can be tuned ({causes})")
    return Workload(workload.name, tuple(shapes), skipped)


def run_campaign(campaign: Campaign, seconds: float | None) -> None:
    try:
        with progress("Tuning", campaign.tasks) as advance:
            campaign.run(seconds, lambda _: advance())
    except KeyboardInterrupt:
        note(f"Stopped after {len(campaign.finished)} of {campaign.tasks} buckets. The same command goes on from here.")
        raise SystemExit(130) from None


def report_of(campaign: Campaign) -> dict[str, Any]:
    table = campaign.table
    return {
        "table": table.name,
        "device": table.device,
        "path": str(campaign.path) if table.rows else None,
        "trials": str(trials_dir(table.device, table.name)),
        "replayed": campaign.venue.replayed,
        "seconds": round(campaign.seconds, 1),
        "buckets": campaign.tasks,
        "resumed": sum(each.resumed for each in campaign.finished),
        "unfinished": campaign.tasks - len(campaign.finished),
        "faults": [each.fault for each in campaign.finished if each.fault],
        "rows": len(table.rows),
        "shapes": by_shape(table.rows),
    }


def print_report(campaign: Campaign, report: dict[str, Any]) -> None:
    header = ("op", "N", "K", "rows", "torch's", "speed-up, M <= 256", "M > 256")
    print_grid(header, (shape.values() for shape in report["shapes"]))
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
        if campaign.folder.resolve() != user_tables_dir().resolve():
            say("Dispatch uses this table only if DISPATCH_TABLES names its file.")
