"""Appending counts to the miss file in the background."""

import threading
from pathlib import Path

from tuning_tables.miss_file import MAX_FILE_BYTES, append_misses

from .logs import warn_once
from .records import Records

_PERIOD_SECONDS = 2.0
_SETTLE_SECONDS = 0.05


class MissWriter:
    """A new miss is written at once and further counts every two seconds, which is the most that a kill can lose."""

    def __init__(self, path: Path, records: Records) -> None:
        self._path, self._records = path, records
        self._written = records.totals()
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="dispatch-misses", daemon=True).start()

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._stopped.set()
        self._wake.set()
        self.flush()

    def flush(self) -> None:
        with self._lock:
            totals = self._records.totals()
            misses = totals.since(self._written).misses.values()
            try:
                if misses and not append_misses(self._path, misses):
                    self._records.dropped += sum(miss.count for miss in misses)
                    warn_once(f"{self._path} has reached its limit of {MAX_FILE_BYTES >> 20} MB; misses are dropped")
                self._written = totals
            except OSError as error:
                warn_once(f"misses cannot be written to {self._path}: {error.strerror}")

    def _run(self) -> None:
        while True:
            self._wake.wait(_PERIOD_SECONDS)
            if self._stopped.wait(_SETTLE_SECONDS):
                return
            self._wake.clear()
            self.flush()
