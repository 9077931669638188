"""The sweep that a starting engine runs for its missing rows. The engine's plugin starts this module as a process.

It reads one `Request` from standard input and writes `Event` lines to standard output. The plugin then kills it.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from dispatch.integrations.startup.messages import LONGEST_RIVAL_BUILD_SECONDS, TABLE, Event, Request
from tuning_tables import GemmDispatchError, Op, Problem, TorchConfig, standard_bucket
from tuning_tables.files import user_tables_dir
from tuning_tables.misses import Miss
from tuning_tables.rivals import layer_key, packages_of
from tuning_tables.workload import Shape

from .measure.measurer import MeasureError, RaceOptions

if TYPE_CHECKING:  # each process that the sweep spawns imports this module again, and needs no Optuna
    from .sweep.jobs import Task
    from .sweep.sweep import Sweep

_SPARE_SECONDS = 2
"""No bucket starts this close to the deadline, so that the last ones can finish."""
_USUAL_START_SECONDS = 15
"""The time to start the measuring process and import an engine. Only a rival's time beyond that is its compiler's."""

Tell = Callable[[Event], None]


def main() -> None:
    request, events = Request.model_validate_json(sys.stdin.readline()), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print there too
    threading.Thread(target=_end_with_engine, daemon=True).start()
    with suppress(OSError):  # if the host runs out of memory, Linux ends the tuner's processes and not the engine
        Path("/proc/self/oom_score_adj").write_text("1000")

    def tell(event: Event) -> None:
        print(event.model_dump_json(), file=events)

    try:
        tune(request, tell)
    except GemmDispatchError as error:
        tell(Event(fault=str(error), is_last=True))


def tune(request: Request, tell: Tell) -> None:
    """Tune the request's buckets into the user's table, and tell of each. Raise if the GPU is busy or lost."""
    from .sweep.hardware import choose_backends, open_hardware

    misses = {(miss.weight, miss.bucket): miss for miss in request.misses}
    rivals = {(layer_key(weight), bucket): miss.rivals for (weight, bucket), miss in misses.items()}
    with open_hardware(None, gpus=str(request.gpu), races=RaceOptions(rivals, alone=True)) as hardware:
        from .search.scope import Scope  # these take seconds to import, while the measuring process starts
        from .sweep.job_runner import SweepSettings
        from .sweep.jobs import plan_jobs
        from .sweep.sweep import Sweep

        limits = hardware.environment.limits
        scope = Scope(choose_backends((), limits)).for_fallbacks(limits)
        settings = SweepSettings(TABLE, scope, races_again=True)
        jobs = [tuple(map(_up_to_largest_step, job)) for job in plan_jobs(_shapes(request.misses))]
        sweep = Sweep(jobs, hardware, settings, user_tables_dir())

        def miss_of(task: "Task") -> Miss:
            return misses[task.weight, standard_bucket(task.bucket.m_min)]

        notes = sweep.leave_out_optional()
        sweep.check()
        deadline, broken = _run_flashinfer_once(sweep, request, tell)
        working = (tuple(task for task in job if broken.isdisjoint(miss_of(task).rivals)) for job in sweep.jobs)
        sweep.jobs = list(filter(None, working))
        for miss in map(miss_of, {*chain(*jobs)} - {*chain(*sweep.jobs)}):
            failing = broken.intersection(miss.rivals)
            tell(Event(finished=miss, fault=f"{min(failing)} does not run in the tuner" if failing else notes[0]))
        seconds = max(1, deadline - _SPARE_SECONDS - time.monotonic())
        sweep.run(seconds, lambda finished: tell(Event(finished=miss_of(finished.task), fault=finished.fault)))
        tell(Event(is_last=True))


def _shapes(misses: Sequence[Miss]) -> list[Shape]:
    """Return the values of M to measure in each miss's bucket: its largest, and 1, which a lone request decodes at."""
    sizes = ((miss, m) for miss in misses for m in {miss.m, *[1] * miss.seen.holds(1)})
    return [Shape(Op(miss.op), miss.n, miss.k, m, miss.count, **dict(miss.weight.dims)) for miss, m in sizes]


def _up_to_largest_step(task: "Task") -> "Task":
    """Return the task with an open bucket closed at the engine's largest M, so that no larger GEMM is timed."""
    return task._replace(bucket=task.bucket._replace(m=task.bucket.m or max(task.wanted)))


def _run_flashinfer_once(sweep: "Sweep", request: Request, tell: Tell) -> tuple[float, set[str]]:
    """Run each FlashInfer kernel. Return the deadline without their compile time, and the names of those that fail.

    FlashInfer compiles a kernel at its first use, for minutes, and keeps it on disk. The engine would do that anyway.
    It may take as long to fail, and would do so again in every bucket.
    """
    by_cost = sorted(request.misses, key=lambda miss: -miss.cost_us)
    cheapest = {name: miss for miss in by_cost for name in miss.rivals if "flashinfer" in packages_of([name])}
    if not cheapest:
        return request.deadline, set()
    started, measurer = time.monotonic(), sweep.hardware.measurers[0]
    working: set[str] = set()
    sweep.compile_ahead()
    note = "the budget waits while FlashInfer compiles the kernels that the engine chose, if it has not yet"
    tell(Event(deadline=request.deadline + LONGEST_RIVAL_BUILD_SECONDS, note=note))
    for problem in (Problem.of(miss.weight, miss.seen.m_min) for miss in cheapest.values()):
        with suppress(MeasureError):
            measurer.prepare(problem, LONGEST_RIVAL_BUILD_SECONDS)
            working.update(measurer.race(problem, [TorchConfig()], 1)[0].rivals_us or ())
    deadline = request.deadline + max(0, time.monotonic() - started - _USUAL_START_SECONDS)
    tell(Event(deadline=deadline))
    return deadline, cheapest.keys() - working


def _end_with_engine() -> None:
    """Kill this process group once standard input closes, which it does when the engine's worker dies."""
    while os.read(0, 1):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
