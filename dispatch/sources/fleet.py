"""Following a table server in the background: fetching its tables, and reporting counts to it."""

import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from typing import Any

from tuning_tables import GemmDispatchError
from tuning_tables.errors import printable
from tuning_tables.keys import ENGINES
from tuning_tables.layering import Served
from tuning_tables.remote import Client, ServerError

from ..backends.versions import current_versions
from ..logs import log, warn_once
from ..settings import Settings
from ..telemetry.records import Records, Totals
from .switch import keep_switch
from .table_copy import TableCopy, folder_of

_REQUEST_SECONDS = 30
_CLOSING_SECONDS = 1.5
_LONGEST_BACKOFF = 16
_MISSES_IN_A_REPORT = 5000
_NEVER_ACCEPTED = (400, 413, 422)


@cache
def _identity() -> tuple[str, Iterator[int]]:
    """Return this process's id as a host, and the counter of its reports. Both survive `configure`."""
    return secrets.token_hex(8), count(1)


os.register_at_fork(after_in_child=_identity.cache_clear)


class Fleet:
    """A background thread that follows one table server. Only the first GEMM call waits for it, for a bounded time."""

    def __init__(self, url: str, settings: Settings, records: Records | None, on_change: Callable[[], object]) -> None:
        """Start the thread. It reports the counts in any `records`, and calls `on_change` when new tables arrive."""
        self._client = Client(url, settings.server_token, _REQUEST_SECONDS)
        self._settings, self._records, self._on_change = settings, records, on_change
        self._folder = folder_of(url, settings)
        self._copy = TableCopy(self._folder)
        self._wait_until = time.monotonic() + settings.startup_seconds * (not self._copy.tables)
        self._host, self._sequence = _identity()
        self._counted = records.totals() if records else None
        self._unsent: list[dict[str, Any]] = []
        self._running, self._running_digests = self._copy.revisions, self._copy.digests
        self._captures = self._counted.captured if self._counted else 0
        self._captured_under: dict[str, int] | None = None
        self._asked = self._has_answered = False
        self._polled, self._stopped, self._reporting = threading.Event(), threading.Event(), threading.Lock()
        threading.Thread(target=self._run, name="dispatch-fleet", daemon=True).start()

    def tables(self) -> list[Served]:
        """Return the server's tables. With no copy on disk, wait up to `startup_seconds` for the first poll."""
        self._polled.wait(max(0.0, self._wait_until - time.monotonic()))
        self._asked, tables = True, self._copy.tables
        if not self._has_answered and (self._polled.is_set() or not tables):
            self._warn_of_start()
        return tables

    def close(self) -> None:
        """Stop the thread, and send the last counts if that takes less than `_CLOSING_SECONDS`."""
        self._stopped.set()
        last = threading.Thread(target=self._attempt, args=[self._report], daemon=True)
        try:
            last.start()
        except RuntimeError:  # Python 3.12 and later start no thread while exiting
            self._client.hurry(_CLOSING_SECONDS / 2)
            last.run()
        else:
            last.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        failures = 0
        while True:
            delay = self._attempt(self._poll)
            self._polled.set()
            if not delay:  # a server that asks us to back off gets no report either
                delay = max((each for each in (delay, self._attempt(self._report)) if each is not None), default=None)
            failures = 0 if delay is None else failures + 1
            pause = self._settings.poll_seconds * min(2 ** min(failures // 2, 10), _LONGEST_BACKOFF)
            if self._stopped.wait(max(pause * random.uniform(0.8, 1.2), (delay or 0) * random.uniform(1, 1.2))):
                return

    def _attempt(self, step: Callable[[], None]) -> float | None:
        """Run a step. Return None if it succeeded, and otherwise the seconds that the server asks us to wait."""
        try:
            step()
        except Exception as error:  # whatever happens here, GEMMs must go on
            cause = str(error) if isinstance(error, GemmDispatchError) else f"{type(error).__name__}: {error}"
            warn_once(f"the table server is passed over for now: {cause}")
            return error.retry_after if isinstance(error, ServerError) else 0
        return None

    def _poll(self) -> None:
        try:
            self._copy.follow(self._client.revisions(), self._client.served)
            self._has_answered = True
        finally:
            digests, asked = self._copy.digests, self._asked
            self._polled.set()
            if self._asked and not self._has_answered:
                self._warn_of_start()
            if digests != self._running_digests and asked and not self._stopped.is_set():
                self._on_change()
                log.info("new tables from %s are in force", self._client.address.base)
                if self._records:
                    self._note_captures(self._records.totals())
            self._running, self._running_digests = self._copy.revisions, digests
        keep_switch(self._client.switch(), self._folder)

    def _warn_of_start(self) -> None:
        """Say that the host runs without the server's present rows. It is worth a warning since graphs keep kernels."""
        start, lack = ("with its last copy", "newer") if self._copy.tables else ("without them", "server's")
        warn_once(
            f"{self._client.address.base} has not sent its tables, so this host starts {start}. CUDA graphs "
            f"that are captured now lack the {lack} rows until the engine restarts; other calls get them as they arrive"
        )

    def _note_captures(self, totals: Totals) -> None:
        """Record that CUDA graphs captured since the last check hold kernels of the revisions in use until now."""
        if totals.captured > self._captures:
            self._captures, self._captured_under = totals.captured, self._running

    def _report(self) -> None:
        """Send the new counts. A report is resent unchanged until acknowledged, so the server can tell a retry."""
        if not self._reporting.acquire(timeout=_CLOSING_SECONDS / 2):
            return
        try:
            self._send()
            self._unsent = self._new_reports()
            self._send()
        finally:
            self._reporting.release()

    def _send(self) -> None:
        while self._unsent:
            try:
                self._client.report(self._unsent[0])
            except ServerError as error:
                if error.status not in _NEVER_ACCEPTED or not self._records:
                    raise
                calls = sum(miss["count"] for miss in self._unsent[0]["misses"])
                self._records.dropped += calls if error.dropped is None else min(calls, error.dropped)
                warn_once(f"a report was refused: {error}")
            del self._unsent[0]

    def _new_reports(self) -> list[dict[str, Any]]:
        if not self._records or not self._counted:
            return []
        totals = self._records.totals()
        new, self._counted = totals.since(self._counted), totals
        self._note_captures(totals)
        devices = sorted({device for device, _ in totals.hits} | {miss.device for miss in totals.misses.values()})
        state = {
            "name": f"{socket.gethostname()[:100]}:{os.getpid()}",
            "channel": self._client.address.channel,
            "model": printable(self._settings.model or "")[:200],
            "engine": self._settings.rival if self._settings.rival in ENGINES else "",
            "devices": devices,
            "versions": current_versions() if set(devices) - {"cpu", "meta"} else {},
            "revisions": self._running,
            "graph_revisions": self._captured_under,
            "dropped": self._records.stats().dropped,
        }
        misses = [miss.to_json() for miss in new.misses.values()]
        hits = [
            {"device": device, "op": op, "count": calls, "saved_seconds": new.saved[device, op]}
            for (device, op), calls in new.hits.items()
        ]
        reports = []
        for start in range(0, max(1, len(misses)), _MISSES_IN_A_REPORT):
            part = {"misses": misses[start : start + _MISSES_IN_A_REPORT], "hits": [] if start else hits}
            reports.append({"host": self._host, "sequence": next(self._sequence), "state": state} | part)
        return reports
