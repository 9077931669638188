"""A worker's hits, misses and savings on its engine's own /metrics.

Another process serves that page, so each worker writes a file in prometheus-client's multiprocess format. An engine
in that mode reads the file as one of its own. For vLLM with a single API server, `serve_workers_files` does so.
"""

import atexit
import os
import secrets
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Mapping

from tuning_tables.traffic import METRICS

from ..logs import warn_once
from .records import Totals

_FOLDER = "DISPATCH_METRICS_DIR"
_PERIOD_SECONDS = 5.0


def serve_workers_files() -> None:
    """Add the workers' counts to this process's default registry. Workers that start later inherit the folder."""
    from prometheus_client import REGISTRY
    from prometheus_client.multiprocess import MultiProcessCollector

    if _FOLDER not in os.environ:
        os.environ[_FOLDER] = tempfile.mkdtemp(prefix="gemm-dispatch-metrics-")
        atexit.register(_remove, os.environ[_FOLDER], os.getpid())
    if os.path.isdir(os.environ[_FOLDER]):  # on another node it is not
        MultiProcessCollector(REGISTRY, os.environ[_FOLDER])


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def metrics_folder() -> str | None:
    """Return the folder whose files the engine's /metrics shows, or None if it has none on this machine."""
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get(_FOLDER)
    return folder if folder and os.path.isdir(folder) else None


class MetricsWriter:
    """Writes a worker's counts to its file every few seconds, from a background thread."""

    def __init__(self, folder: str, labels: Mapping[str, str], totals: Callable[[], Totals]) -> None:
        from prometheus_client.mmap_dict import MmapedDict, mmap_key

        self._keys = {}
        for count, (name, meaning) in METRICS.items():
            name = name.replace("gemm_dispatch_", "gemm_dispatch_host_")  # or a sum would add the server's to them
            self._keys[count] = mmap_key(name, f"{name}_total", list(labels), list(labels.values()), meaning)
        self._file = MmapedDict(os.path.join(folder, f"counter_{secrets.token_hex(8)}.db"))
        self._totals, self._last = totals, totals()
        self._counts: Counter[str] = Counter()
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self.flush()
        threading.Thread(target=self._run, name="dispatch-metrics", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()
        self.flush()

    def flush(self) -> None:
        with self._lock:
            now = self._totals()
            new, self._last = now.since(self._last), now
            missed = sum(miss.count for miss in new.misses.values())
            self._counts.update({"hits": new.hits.total(), "misses": missed, "saved_seconds": new.saved.total()})
            for count, key in self._keys.items():
                self._file.write_value(key, self._counts[count], 0.0)

    def _run(self) -> None:
        try:
            while not self._stopped.wait(_PERIOD_SECONDS):
                self.flush()
        except Exception as error:  # the engine goes on without these metrics
            warn_once(f"the engine's /metrics gets no more counts: {error!r}")
