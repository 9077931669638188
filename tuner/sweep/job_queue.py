"""Which measurer has which jobs."""

import threading
from collections import deque
from collections.abc import Sequence

from ..measure import Measurer
from .job_runner import Assignment


class JobQueue:
    """The jobs that nobody has. Each goes to the measurer with the fewest, which may take one over near the end."""

    def __init__(self, assignments: Sequence[Assignment], measurers: Sequence[Measurer]) -> None:
        self.waiting = deque(assignments)
        self._held = dict.fromkeys(measurers, 0)
        self._working = set(measurers)
        self._changed = threading.Condition()

    def take(self, measurer: Measurer) -> Assignment | None:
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

    def give_back(self, measurer: Measurer, assignment: Assignment) -> None:
        with self._changed:
            if assignment.left:
                self.waiting.appendleft(assignment)
            self._held[measurer] -= 1
            self._changed.notify_all()

    def retire(self, measurer: Measurer) -> None:
        with self._changed:
            self._working.discard(measurer)
            self._changed.notify_all()

    def _fewest(self) -> int:
        return min((self._held[measurer] for measurer in self._working), default=0)
