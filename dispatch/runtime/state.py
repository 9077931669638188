"""The dispatcher's state in this process: its settings, tables, records and selected kernels."""

import atexit
import multiprocessing.util
import os
import threading
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from tuning_tables import Entry, Index, InputError, Problem, WeightKey, policy
from tuning_tables.catalog import is_url
from tuning_tables.files import cache_dir
from tuning_tables.misses import Miss
from tuning_tables.rivals import Rivals

from .. import logs
from ..backends import Call
from ..backends.building import Job, build_all, distinct
from ..cuda import cache, driver
from ..settings import Settings, read_settings
from ..sources import is_switched_off
from ..sources.library import Library
from ..telemetry.miss_writer import MissWriter
from ..telemetry.records import Records

if TYPE_CHECKING:
    from ..sources.fleet import Fleet

SELECTORS: dict[Hashable, Any] = {}
"""The `Selector` of each problem, by its op's key. It is emptied whenever a decision may have changed."""
BINDINGS: dict[Hashable, Any] = {}
"""The `Binding` of each form of call to an engine's op. It is emptied likewise."""
INDEXES: dict[Hashable, Index] = {}
"""The index of each device, by whatever `lookup` was given as the device."""


class Runtime:
    """The settings in force, and all that follows from them. `configure` replaces it as a whole."""

    def __init__(self, options: dict[str, Any], earlier: "Runtime | None", records: Records | None) -> None:
        self.options = options
        settings = read_settings(options)
        self.settings: Settings = (
            settings.model_copy(update={"disable": True}) if is_switched_off(settings) else settings
        )
        self.lock = threading.RLock()
        self.records = records or Records(_write_at_once)
        self._pinned: dict[tuple[str, WeightKey], Index] = earlier._pinned if earlier else {}
        self.layer_rivals: dict[WeightKey, Rivals] = dict(earlier.layer_rivals) if earlier else {}
        """The kernels that an engine in this process chose for its layers."""
        self._added: dict[tuple[str, str], Entry] = dict(earlier._added) if earlier else {}
        self._replaced_shapes: frozenset[tuple[int, int]] = earlier._replaced_shapes if earlier else frozenset()
        self._library: Library | None = None
        self.writer: MissWriter | None = None
        self.fleets: dict[str, Fleet] = {}
        self.wanted: set[tuple[int, WeightKey, int, Call | None]] = set()
        """The GPU, weight, M and any known call of each problem so far. New tables are built for them first."""

    def start(self) -> None:
        settings = self.settings
        if settings.miss_file or any(map(is_url, settings.tables)):
            # A worker of `multiprocessing` ends without running what `atexit` holds.
            multiprocessing.util.Finalize(None, reset, exitpriority=0)
        logs.show(settings.log)
        cache.set_folder(settings.cache_dir or cache_dir())  # found once, since each new M asks the cache
        self.writer = MissWriter(settings.miss_file, self.records) if settings.miss_file else None
        for url in dict.fromkeys(filter(is_url, () if settings.disable else settings.tables)):
            from ..sources.fleet import Fleet

            try:
                self.fleets[url] = Fleet(url, settings, None if self.fleets else self.records, self.reload)
            except (InputError, RuntimeError) as error:  # a bad URL, or no thread to be had
                logs.warn_once(f"the table server is passed over: {error}")

    def stop(self) -> None:
        cache.set_folder(None)
        for part in filter(None, (self.writer, *self.fleets.values())):
            part.close()

    @property
    def reports_misses(self) -> bool:
        return bool(self.writer or self.fleets)

    @property
    def library(self) -> Library:
        with self.lock:
            self._library = self._library or self._load()
            return self._library

    def reload(self) -> None:
        """Read the tables again, build what the calls seen so far will need, and only then swap."""
        library = self._load()
        with self.lock:
            wanted = list(self.wanted)
        jobs = []
        for gpu, called, m, known in wanted:
            weight, decision, _ = policy.choose(library.index(gpu), called, m)
            if row := decision.row:
                # A call that missed never told its output's dtype, so each is built.
                calls = {known or Call.contiguous(Problem.of(weight, m), half_out=half) for half in (False, True)}
                jobs += [Job(row.config, form, driver.gpu(gpu).limits) for call in calls for form in self.forms(call)]
        build_all(distinct(jobs))
        with self.lock:
            self._library = library
            forget_selections()

    def add_rivals(self, layers: Iterable[tuple[WeightKey, Rivals]]) -> None:
        """Note an engine's kernels. Layers of one shape share their rows, which must then beat the kernels of all."""
        with self.lock:
            for key, rivals in layers:
                self.layer_rivals[key] = tuple(dict.fromkeys((*self.layer_rivals.get(key, ()), *rivals)))
            self.add_tables(())

    def add_tables(self, entries: Iterable[Entry], replaced_shapes: Iterable[tuple[int, int]] = ()) -> None:
        """Use tables that only this process holds, and read all others again at the next lookup.

        Each replaces any that was added with its location and name. The user's folder no longer gives rows for the
        N and K in `replaced_shapes`.
        """
        with self.lock:
            self._added |= {(each.location, each.table.name): each for each in entries}
            self._replaced_shapes |= frozenset(replaced_shapes)
            self._library = None
            forget_selections()

    @property
    def may_fuse(self) -> bool:
        """Whether calls may be chained. Only an engine's plugin chains them, and it sets the engine as the rival."""
        return self.settings.fusion and self.settings.rival is not None

    def forms(self, call: Call) -> list[Call]:
        """Return the call, and the same call with constant weights if an engine may make that."""
        return [call, call._replace(constant_weights=True)] if self.may_fuse else [call]

    def remember(self, ready: dict[Hashable, Any], key: Hashable, value: object) -> None:
        """Put what this runtime has decided into `SELECTORS` or `INDEXES`, unless another has replaced it meanwhile."""
        ready[key] = value
        if self is not _current:
            ready.pop(key, None)

    def choose(self, device: str | int, weight: WeightKey, m: int) -> tuple[Index, policy.Choice]:
        """Return what a call will run. A batch-invariant weight keeps the tables of its first hit, and so its bits."""
        index = self.library.index(device)
        if not weight.batch_invariant:
            return index, policy.choose(index, weight, m, self.settings.on_miss)
        index = self._pinned.get(key := (index.device, policy.keys_tried(weight)[-1]), index)
        if (choice := policy.choose(index, weight, m, self.settings.on_miss)).decision.hit:
            self._pinned[key] = index
        return index, choice

    def _load(self) -> Library:
        fleets, added = self.fleets, list(self._added.values())
        return Library(
            self.settings,
            lambda url: fleets[url].tables() if url in fleets else (),
            self.layer_rivals,
            added,
            self._replaced_shapes,
        )


_current: Runtime | None = None
_forked_from: Runtime | None = None
_lock = threading.RLock()


def current() -> Runtime:
    if runtime := _current:
        return runtime
    with _lock:
        return _current or replace(_forked_from.options if _forked_from else {})


def options() -> dict[str, Any]:
    """Return the options that `configure` has been given so far."""
    return dict(runtime.options) if (runtime := _current or _forked_from) else {}


def replace(options: dict[str, Any], *, keep_records: bool = True) -> Runtime:
    """Put a runtime with these options in force. Bad options change nothing."""
    global _current
    with _lock:
        runtime = Runtime(options, _current or _forked_from, _current.records if _current and keep_records else None)
        if _current:
            _current.stop()
        runtime.start()
        _current = runtime
        forget_selections()
        return runtime


def reset() -> None:
    """Go back to the state before the first call."""
    global _current, _forked_from
    with _lock:
        if _current:
            _current.stop()
        _current = _forked_from = None
        forget_selections()


def forget_selections() -> None:
    SELECTORS.clear()
    BINDINGS.clear()
    INDEXES.clear()


def _write_at_once(misses: Iterable[Miss]) -> None:
    """Write new misses now. A process pool ends its workers with a signal, so nothing can wait for their exit."""
    if _current and _current.writer:
        _current.writer.write(misses)


def _after_fork() -> None:
    """Start again in a forked child. Threads do not survive a fork, and the parent reports the counts so far."""
    global _current, _forked_from, _lock
    _current, _forked_from, _lock = None, _current or _forked_from, threading.RLock()
    forget_selections()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(reset)
