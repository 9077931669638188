"""Deciding whether a starting worker tunes its missing rows, and doing so within the budget."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from tuning_tables import Entry, Index, Op
from tuning_tables.catalog import Tier, is_url
from tuning_tables.files import data_dir, user_tables_dir, write_atomically
from tuning_tables.misses import Miss
from tuning_tables.store import read_table, table_path

from ... import runtime
from ...cuda.cache import digest, kernel_folder
from ...runtime.control import resolve_device
from ...runtime.launch import Handler
from ..worker import WORKER
from . import process
from .messages import LONGEST_RIVAL_BUILD_SECONDS, TABLE, Request
from .needs import Needs, missing_buckets
from .ranks import once_among_ranks

DENSE_SECONDS, EXPERT_SECONDS = 60, 120
"""The default budgets of a model without MoE layers, and of one with them."""
_AFTERWARDS_SECONDS = 3
"""The part of the budget that is kept for ending the tuner, and for loading its rows' kernels."""
_LEAST_SECONDS = 15
"""A budget that has less than this left, after waiting or earlier tuning, is too short to start the tuner in."""
_RETRY_SECONDS = 24 * 3600
"""How long a bucket that could not be tuned is left alone, so that it does not slow every start."""
_PROGRESS_SECONDS = 10
_HUNG_SHARE = 0.25
"""A tuner that was silent for this share of the budget, up to its end, is reported as hung."""


def tune_missing(needs_of: Callable[[], Needs], log: logging.Logger) -> None:
    """Tune the buckets that the tables lack for these needs, and use the new rows. Any failure costs one warning.

    Call this before the engine measures its memory or captures a CUDA graph.
    """
    settings, started = runtime.current().settings, time.monotonic()
    if settings.disable or settings.batch_invariant:
        return
    try:
        if not (needs := needs_of()):
            return
        _Tuning(needs, log, started).run(tunes=not (reason := _skip_reason()))
        if reason and (misses := missing_buckets(_index(), needs)):
            log.info("gemm-dispatch does not tune the %d buckets that lack rows, since %s", len(misses), reason)
    except Exception as error:  # the engine must start all the same
        log.warning("gemm-dispatch could not tune, so the engine keeps its kernels where rows are missing: %s", error)
    WORKER.tuning_seconds += time.monotonic() - started


def record_misses(needs: Needs) -> None:
    """Count a miss for each missing bucket of layers whose calls will never reach the dispatcher to be counted."""
    for miss in missing_buckets(_index(), needs):
        tally = runtime.current().records.miss(miss)
        tally.count += miss.count - 1
        tally.captured += miss.count  # like a call in a CUDA graph, each stands for any number of calls
        Handler(tally).count()


def _index() -> Index:
    return runtime.current().library.index(resolve_device(None))


def _skip_reason() -> str | None:
    settings = runtime.current().settings
    if not settings.tune:
        return "DISPATCH_TUNE is off"
    if any(map(is_url, settings.tables)):
        return "this host takes its tables from a server, to which it reports its misses"
    if not process.is_installed():
        return "this install has no tuner. Set DISPATCH_MISS_FILE, and give that file to tuner sweep --from-misses"
    return None if isinstance(resolve_device(None), int) else "there is no GPU"


class _Tuning:
    """One worker's tuning of one set of needs."""

    def __init__(self, needs: Needs, log: logging.Logger, started: float) -> None:
        self._needs, self._log, self._started, self._device = needs, log, started, _index().device
        self._name = digest(self._device, _index().rival, sorted(map(str, needs)))
        has_experts = any(Op(need.weight.op).family.takes("engine") for need in needs)
        self._budget = runtime.current().settings.tune_seconds or (EXPERT_SECONDS if has_experts else DENSE_SECONDS)
        self._deadline = started + self._budget - WORKER.tuning_seconds
        self._longest_wait = self._budget + LONGEST_RIVAL_BUILD_SECONDS

    def run(self, *, tunes: bool) -> None:
        """Tune if `tunes`. In either case all ranks then have the same rows."""
        tune = self._once_among_replicas if tunes else lambda: None
        once_among_ranks(self._name, tune, self._needs, 2 * self._longest_wait, self._log)

    def _once_among_replicas(self) -> None:
        """Tune under a lock that the replicas of this model share. One that waited finds the other's rows."""
        if not missing_buckets(_index(), self._needs):
            return
        with self._folders() as (home, variables):
            lock = FileLock(_notes(home) / f"{self._name}.lock", timeout=self._longest_wait)
            with lock:
                self._reload(home)
                left = missing_buckets(_index(), self._needs)
                misses = [miss for miss in left if not _failed_lately(home, miss)]
                if misses and self._deadline - time.monotonic() >= min(_LEAST_SECONDS, self._budget / 2):
                    self._tune(misses, home, variables)
                elif left:
                    cause = "the next start goes on" if misses else f"they failed lately, as {_notes(home)} says"
                    self._log.info("gemm-dispatch leaves %d buckets without rows: %s", len(left), cause)

    @contextmanager
    def _folders(self) -> Iterator[tuple[Path, dict[str, str]]]:
        """Yield the tuner's home and its variables. A folder that cannot be written is replaced by a temporary one."""
        with ExitStack() as stack:
            home, cache = data_dir(), kernel_folder().parent
            if not _can_write(_notes(home), user_tables_dir()):
                message = "gemm-dispatch cannot write to %s, so every start will tune again. Set DISPATCH_HOME"
                self._log.warning(message, home)
                _notes(home := Path(stack.enter_context(tempfile.TemporaryDirectory()))).mkdir()
            if not _can_write(kernel_folder()):
                cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            yield home, {"DISPATCH_HOME": str(home), "DISPATCH_CACHE_DIR": str(cache)}

    def _tune(self, misses: Sequence[Miss], home: Path, variables: dict[str, str]) -> None:
        log, weights = self._log, len({miss.weight for miss in misses})
        opening = "gemm-dispatch tunes %d buckets of %d weights, for up to %.0f s. DISPATCH_TUNE=0 turns that off"
        log.info(opening, len(misses), weights, self._deadline - time.monotonic())
        request = Request(gpu=int(resolve_device(None)), deadline=self._deadline - _AFTERWARDS_SECONDS, misses=misses)
        finished: dict[tuple[object, ...], str | None] = {}
        fault, has_ended = None, False
        told = heard = time.monotonic()
        with closing(process.run_tuner(request, variables, _notes(home) / f"{self._name}.log")) as events:
            for event in events:
                fault, has_ended, heard = fault or event.fault, event.is_last, time.monotonic()
                if event.finished:
                    finished[event.finished.key] = event.fault
                if event.note:
                    log.info("gemm-dispatch: %s", event.note)
                if event.finished and time.monotonic() > told + _PROGRESS_SECONDS:
                    log.info("gemm-dispatch has tuned %d of %d buckets", len(finished), len(misses))
                    told = time.monotonic()
        if not has_ended and (silence := time.monotonic() - heard) > self._budget * _HUNG_SHARE:
            fault = fault or f"the tuner finished no bucket in its last {silence:.0f} s"
        self._reload(home)
        left = {miss.key: miss for miss in missing_buckets(_index(), self._needs)}
        for miss in (left[key] for key in finished.keys() & left.keys()):
            fault = fault or f"{miss.weight}: {miss.reason}"
            cause = f"{miss.weight} M={miss.seen}: {finished[miss.key] or miss.reason}\n"
            write_atomically(_failure_note(home, miss), cause.encode(), durable=False)
        self._sum_up(sum(miss.key not in left for miss in misses), len(misses), fault, home)

    def _sum_up(self, tuned: int, asked: int, fault: str | None, home: Path) -> None:
        summary = f"gemm-dispatch tuned {tuned} of {asked} buckets in {time.monotonic() - self._started:.0f} s"
        if fault:
            log = f". The tuner's log is in {_notes(home)}" if home == data_dir() else ""
            self._log.warning("%s, and the engine keeps its kernels for the rest: %s%s", summary, fault, log)
        else:
            self._log.info(
                "%s, into %s%s", summary, self._table_path(home), ". The next start goes on" * (tuned < asked)
            )

    def _reload(self, home: Path) -> None:
        """Read the tables again, with that of a temporary home."""
        path = self._table_path(home)
        is_temporary = home != data_dir() and path.exists()
        runtime.current().add_tables([Entry(read_table(path), str(path), Tier.USER)] if is_temporary else [])

    def _table_path(self, home: Path) -> Path:
        return table_path(home / user_tables_dir().name, self._device, TABLE)


def _notes(home: Path) -> Path:
    """Return the folder of the locks, the tuner's logs and the notes of buckets that failed."""
    return home / TABLE


def _failure_note(home: Path, miss: Miss) -> Path:
    return _notes(home) / f"failed-{digest(miss.key)}.txt"


def _failed_lately(home: Path, miss: Miss) -> bool:
    with suppress(OSError):
        return time.time() - _failure_note(home, miss).stat().st_mtime < _RETRY_SECONDS
    return False


def _can_write(*folders: Path) -> bool:
    """Return whether these folders can be written, and make them if they are absent."""
    with suppress(OSError):
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        return all(os.access(folder, os.W_OK) for folder in folders)
    return False
