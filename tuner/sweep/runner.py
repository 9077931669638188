"""Spreading jobs over measurers."""

import queue
import threading
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from dispatch.backends import get_backend

from ..measure import Measurer
from ..measure.measurer import CardLostError
from .budget import Budget
from .job_runner import Finished, Settings, run_job
from .jobs import Job, Task

_LANES = 3
"""Jobs in hand for each measurer: while one is on the card, the others think or wait for the compiler."""
_EXPECTED = 48


def run_jobs(
    jobs: Sequence[Job], measurers: Sequence[Measurer], settings: Settings, seconds: float | None = None
) -> Iterator[Finished]:
    """Each task as it finishes. The unfinished tasks of a measurer that is lost go to the others."""
    lanes = max(1, min(_LANES, len(jobs) // len(measurers)))
    budget = Budget(seconds, sum(map(len, jobs)), lanes * len(measurers))
    board = _Board(jobs, settings, measurers)
    results: queue.Queue[Finished | BaseException | None] = queue.Queue()
    kernels: set[Hashable] = set()

    def work(measurer: Measurer) -> None:
        try:
            while taken := board.take(measurer):
                left = list(taken[0])
                try:
                    with closing(run_job(taken[0], measurer, taken[1], budget, kernels)) as tasks:
                        for finished in tasks:
                            left.remove(finished.task)
                            results.put(finished)
                            if board.is_overloaded(measurer):
                                break
                        else:
                            left = []
                except CardLostError:
                    board.retire(measurer)
                    raise
                finally:
                    board.give_back(measurer, left)
        except BaseException as error:
            results.put(error)
        finally:
            results.put(None)

    threads = [threading.Thread(target=work, args=[each], daemon=True) for _ in range(lanes) for each in measurers]
    threading.Thread(target=_compile_ahead, args=(jobs, measurers, settings, budget), daemon=True).start()
    for thread in threads:
        thread.start()
    try:
        running, loss = len(threads), None
        while running:
            if (result := results.get()) is None:
                running -= 1
            elif isinstance(result, CardLostError):
                loss = loss or result
            elif isinstance(result, BaseException):
                raise result
            else:
                yield result
        if loss and board.waiting:
            raise loss
    finally:
        budget.stop()
        for measurer in measurers:
            measurer.close()
        for thread in threads:
            thread.join(5)


class _Board:
    """The jobs that nobody has. Each goes to the measurer with the fewest, which may take one over near the end."""

    def __init__(self, jobs: Sequence[Job], settings: Settings, measurers: Sequence[Measurer]) -> None:
        self.waiting = deque((job, settings) for job in jobs)
        self._again = replace(settings, fresh=False)
        self._held = dict.fromkeys(measurers, 0)
        self._working = set(measurers)
        self._changed = threading.Condition()

    def take(self, measurer: Measurer) -> tuple[Job, Settings] | None:
        """It waits while another's job may yet come back."""

        def is_over() -> bool:
            return measurer not in self._working or not (self.waiting or any(self._held.values()))

        with self._changed:
            self._changed.wait_for(lambda: is_over() or (self.waiting and self._held[measurer] == self._fewest()))
            if is_over():
                return None
            self._held[measurer] += 1
            self._changed.notify_all()
            return self.waiting.popleft()

    def is_overloaded(self, measurer: Measurer) -> bool:
        with self._changed:
            return not self.waiting and self._held[measurer] >= self._fewest() + 2

    def give_back(self, measurer: Measurer, unfinished: Sequence[Task]) -> None:
        with self._changed:
            if unfinished:
                self.waiting.appendleft((tuple(unfinished), self._again))
            self._held[measurer] -= 1
            self._changed.notify_all()

    def retire(self, measurer: Measurer) -> None:
        with self._changed:
            self._working.discard(measurer)

    def _fewest(self) -> int:
        return min((self._held[measurer] for measurer in self._working), default=0)


def _compile_ahead(jobs: Sequence[Job], measurers: Sequence[Measurer], settings: Settings, budget: Budget) -> None:
    backends = [backend for backend in map(get_backend, settings.scope.backends) if not backend.space_needs_card()]
    # The first jobs run side by side, so their tasks are taken in turn.
    order = [((at // _LANES, step), task) for at, job in enumerate(jobs) for step, task in enumerate(job)]
    for _, task in sorted(order, key=lambda entry: entry[0]):
        if budget.spent:
            return
        for measurer in (measurer for measurer in measurers if measurer.compiles):
            for backend in backends:
                space = backend.space(task.top, measurer.environment.limits)
                measurer.expect(task.top, [candidate.config for candidate in space[:_EXPECTED]])
