"""The threads that run a sweep's jobs on its measurers."""

import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import closing, suppress

from dispatch.backends import get_backend

from ..measure import Measurer
from ..measure.measurer import GpuLostError
from ..search.weight_search import History
from .budget import Budget
from .job_queue import JobQueue
from .job_runner import Assignment, Finished, SweepSettings, run_job
from .jobs import Job

_THREADS = 3
"""Concurrent jobs for each measurer: while one uses the GPU, the others sample or wait for the compiler."""
_EXPECTED = 48
_GATHERING, _LONGEST_GATHERING = 30, 2.0

_Results = queue.Queue[Finished | BaseException | None]
"""The queue from the threads to the caller. None marks the end of a thread."""


def run_jobs(
    jobs: Sequence[Job],
    measurers: Sequence[Measurer],
    settings: SweepSettings,
    kernels: set[Hashable],
    seconds: float | None,
) -> Iterator[list[Finished]]:
    """Run the jobs, and yield finished tasks in batches. The unfinished tasks of a lost GPU go to the others.

    `kernels` holds the keys of the kernels that the table already uses. The winners' keys are added to it.
    """
    if seconds is None and len(measurers) > 1:  # short jobs last, so that the GPUs finish together
        jobs = sorted(jobs, key=lambda job: -sum(task.top.flops for task in job))
    threads_each = max(1, min(_THREADS, len(jobs) // len(measurers)))
    reserved = [task.reserved_seconds for job in jobs for task in job]
    budget = Budget(seconds, len(reserved), threads_each * len(measurers), sum(reserved), len(measurers))
    job_queue = JobQueue([Assignment(deque(job), History(kernels=kernels)) for job in jobs], measurers)
    results: _Results = queue.Queue()

    def work(measurer: Measurer) -> None:
        try:
            while assignment := job_queue.take(measurer):
                try:
                    with closing(run_job(assignment, measurer, settings, budget)) as tasks:
                        for finished in tasks:
                            results.put(finished)
                            if job_queue.is_overloaded(measurer) or finished.task.is_decode != assignment.in_decode:
                                break
                        else:
                            assignment.left.clear()
                except GpuLostError:
                    job_queue.retire(measurer)
                    raise
                finally:
                    job_queue.give_back(measurer, assignment)
        except BaseException as error:
            results.put(error)
        finally:
            results.put(None)

    threads = [
        threading.Thread(target=work, args=[each], daemon=True) for _ in range(threads_each) for each in measurers
    ]
    compile_ahead(jobs, measurers, settings, budget)
    for thread in threads:
        thread.start()
    try:
        loss = yield from _batches(results, len(threads))
        if loss and job_queue.waiting:
            raise loss
    finally:
        budget.stop()
        for measurer in measurers:
            measurer.close()
        for thread in threads:
            thread.join(5)


def _batches(results: _Results, running: int) -> Generator[list[Finished], None, GpuLostError | None]:
    """Yield batches until every thread has ended. Return the first loss of a GPU, and raise any other error.

    The caller's work on a batch holds the GIL and stalls the search, so the next batch waits for a multiple of that
    time.
    """
    batch: list[Finished] = []
    loss, due = None, 0.0
    while running:
        with suppress(queue.Empty):
            result = results.get(timeout=max(0, due - time.monotonic()) if batch else None)
            if result is None:
                running -= 1
            elif isinstance(result, Finished):
                batch.append(result)
            elif isinstance(result, GpuLostError):
                loss = loss or result
            else:
                yield batch
                raise result
        if batch and (not running or (time.monotonic() >= due and results.empty())):
            start = time.thread_time()
            yield batch
            batch, due = [], time.monotonic() + min(_LONGEST_GATHERING, _GATHERING * (time.thread_time() - start))
    return loss


def compile_ahead(jobs: Sequence[Job], measurers: Sequence[Measurer], settings: SweepSettings, budget: Budget) -> None:
    """Start a thread that has the tasks' likeliest kernels compiled, until the budget is spent."""
    threading.Thread(target=_compile_ahead, args=(jobs, measurers, settings, budget), daemon=True).start()


def _compile_ahead(jobs: Sequence[Job], measurers: Sequence[Measurer], settings: SweepSettings, budget: Budget) -> None:
    """Queue each task's best candidates for compilation, in the order that the tasks will run."""
    # The first jobs run side by side, so their tasks are taken in turn.
    places = {task: (at // _THREADS, step) for at, job in enumerate(jobs) for step, task in enumerate(job)}
    for task in sorted(places, key=lambda task: (not task.is_decode, places[task])):
        if budget.spent:
            return
        for measurer in (measurer for measurer in measurers if measurer.compiles):
            backends = map(get_backend, settings.scope.of_weight(task.weight).backends)
            for backend in (backend for backend in backends if not backend.space_needs_gpu()):
                space = backend.space(task.top, measurer.environment.limits)
                measurer.expect(task.top, [candidate.config for candidate in space[:_EXPECTED]])
