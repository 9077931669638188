"""Appending counts to the miss file."""

import threading
from collections.abc import Iterable
from pathlib import Path

from tuning_tables.miss_file import MAX_FILE_BYTES, append_misses
from tuning_tables.misses import Miss

from ..logs import warn_once
from .records import Records

_PERIOD_SECONDS = 2.0


class MissWriter:
    """Appends misses to a file: a new miss before its call returns, and later counts every two seconds."""

    def __init__(self, path: Path, records: Records) -> None:
        self._path, self._records = path, records
        self._written = {key: miss.count for key, miss in records.totals().misses.items()}
        self._stopped, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self._run, name="dispatch-misses", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()
        self.flush()

    def flush(self) -> None:
        self.write(self._records.totals().misses.values())

    def write(self, totals: Iterable[Miss]) -> None:
        """Append the part of these cumulative counts that the file does not have yet."""
        with self._lock:
            grown = [(miss, count) for miss in totals if (count := miss.count - self._written.get(miss.key, 0)) > 0]
            new = [miss.model_copy(update={"count": count}) for miss, count in grown]
            try:
                if new and not append_misses(self._path, new):
                    self._records.dropped += sum(miss.count for miss in new)
                    warn_once(f"{self._path} has reached its limit of {MAX_FILE_BYTES >> 20} MB; misses are dropped")
                self._written.update((miss.key, miss.count) for miss, _ in grown)
            except OSError as error:
                warn_once(f"misses cannot be written to {self._path}: {error.strerror}")

    def _run(self) -> None:
        while not self._stopped.wait(_PERIOD_SECONDS):
            self.flush()
