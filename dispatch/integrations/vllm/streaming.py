"""Keeping vLLM's API process free for new requests when the engine makes more tokens than that process can stream.

One thread sends an event for each token of each reply, and also reads the new requests. A faster engine can fill that
thread, and every first token then waits. vLLM merges a reply's tokens into one event once the thread has fallen
behind. Here they are merged before it does, by waking a reply's sender a few milliseconds late. A reply that goes
through a tool-call or reasoning parser is never held.
"""

import asyncio
import logging
import time
from functools import wraps
from typing import Any

from ..preconditions import require_parameters
from .reply_parsers import ParserWatch

_WINDOW_SECONDS = 0.1
_BUSY_SHARE, _EASY_SHARE = 0.7, 0.5
"""The hold grows while the thread works for more than the first share of the time, and shrinks below the second."""
_LONGER_SECONDS, _SHORTER_SECONDS = 0.010, 0.005
_FEWEST_OUTPUTS_A_SECOND = 2000
"""A thread that is busy with fewer outputs than this is busy with something else, so merging them would not help."""
_STARTED = "gemm_dispatch_has_streamed"

_log = logging.getLogger("vllm.gemm_dispatch")


class StreamHold:
    """The time for which a reply's tokens are held, which follows the load on the calling thread."""

    def __init__(self, longest_seconds: float) -> None:
        self._longest, self._seconds, self._has_held = longest_seconds, 0.0, False
        self._outputs, self._wall, self._cpu = 0, time.monotonic(), time.thread_time()

    def for_next_output(self) -> float:
        """Count one output of the engine, and return the seconds for which it may be held."""
        self._outputs += 1
        if (elapsed := time.monotonic() - self._wall) >= _WINDOW_SECONDS:
            cpu = time.thread_time()
            self._adjust(self._outputs / elapsed, (cpu - self._cpu) / elapsed)
            self._outputs, self._wall, self._cpu = 0, self._wall + elapsed, cpu
        return self._seconds

    def _adjust(self, outputs_a_second: float, busy_share: float) -> None:
        if outputs_a_second < _FEWEST_OUTPUTS_A_SECOND:
            self._seconds = 0.0
        elif busy_share < _EASY_SHARE:
            self._seconds = max(0.0, self._seconds - _SHORTER_SECONDS)
        elif busy_share > _BUSY_SHARE:
            self._seconds = min(self._longest, self._seconds + _LONGER_SECONDS)
            if not self._has_held:
                self._has_held = True
                message = "gemm-dispatch: the API process is busy, so a streamed event may hold up to %.0f ms of tokens"
                _log.info(f"{message}. DISPATCH_STREAM_HOLD_MS=0 turns that off", 1e3 * self._longest)


def hold_when_busy(collector_class: Any, hold: StreamHold) -> None:
    """Patch vLLM's `RequestOutputCollector` to wake its reader late. A reply's first and last outputs never wait."""
    put = collector_class.put
    require_parameters(put, "self output")
    require_parameters(collector_class.get_nowait, "self")
    require_parameters(collector_class.__init__, "self output_kind request_id", more=True)
    parsers = ParserWatch()

    def may_hold(collector: Any) -> bool:
        return type(collector) is collector_class and parsers.is_plain_text(getattr(collector, "request_id", ""))

    @wraps(put)
    def put_or_hold(collector: Any, output: Any) -> None:
        seconds = hold.for_next_output()
        is_midway = getattr(collector, _STARTED, False) and not getattr(output, "finished", True)
        if is_midway and seconds and collector.output is None and may_hold(collector):
            collector.output = output  # vLLM's `put` merges later outputs into it
            asyncio.get_running_loop().call_later(seconds, _wake, collector)
            return
        put(collector, output)
        if not is_midway:
            setattr(collector, _STARTED, True)
            _wake(collector)

    collector_class.put = put_or_hold


def _wake(collector: Any) -> None:
    """Wake a collector's reader if an output waits. Woken with none, the reader would spin and block the thread."""
    if collector.output is not None:
        collector.ready.set()
