"""The queue that hands a sweep's jobs to its measurers."""

import threading
from collections import deque
from collections.abc import Sequence

from ..measure import Measurer
from .job_runner import Assignment


class JobQueue:
    """The jobs that wait for a measurer. Each goes to the measurer that holds the fewest.

    A GPU does its decode tasks before any others, since large GEMMs lower its clock for the races that follow.
    """

    def __init__(self, assignments: Sequence[Assignment], measurers: Sequence[Measurer]) -> None:
        self.waiting = deque(assignments)
        self._held: dict[Measurer, list[Assignment]] = {measurer: [] for measurer in measurers}
        self._working = set(measurers)
        self._changed = threading.Condition()

    def take(self, measurer: Measurer) -> Assignment | None:
        """Return the measurer's next job, or None once all are done.

        It blocks while another's job may be given back.
        """

        def is_over() -> bool:
            return measurer not in self._working or not (self.waiting or any(self._held.values()))

        with self._changed:
            self._changed.wait_for(lambda: is_over() or self._next_for(measurer))
            if is_over() or not (assignment := self._next_for(measurer)):
                return None
            self.waiting.remove(assignment)
            self._held[measurer].append(assignment)
            self._changed.notify_all()
            return assignment

    def is_overloaded(self, measurer: Measurer) -> bool:
        """Return whether the measurer should give a job back, because another has at least two fewer."""
        with self._changed:
            return not self.waiting and len(self._held[measurer]) >= self._fewest() + 2

    def give_back(self, measurer: Measurer, assignment: Assignment) -> None:
        with self._changed:
            if assignment.left:
                self.waiting.append(assignment)
            self._held[measurer].remove(assignment)
            self._changed.notify_all()

    def _next_for(self, measurer: Measurer) -> Assignment | None:
        if not self.waiting or len(self._held[measurer]) > self._fewest():
            return None
        decode = next((each for each in self.waiting if each.in_decode), None)
        return decode or (None if any(each.in_decode for each in self._held[measurer]) else self.waiting[0])

    def retire(self, measurer: Measurer) -> None:
        """Hand no more jobs to a measurer whose GPU was lost."""
        with self._changed:
            self._working.discard(measurer)
            self._changed.notify_all()

    def _fewest(self) -> int:
        return min((len(self._held[measurer]) for measurer in self._working), default=0)
