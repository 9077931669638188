"""The plugin's hold on streamed tokens, with vLLM's own collector and outputs. The clocks are made up."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.dispatch.integrations.vllm import vllm_on_cpu  # noqa: F401  # before vLLM chooses a platform

# isort: split
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import RequestOutputCollector

from dispatch.integrations.vllm import hooks, streaming

VLLMS_PUT = getattr(RequestOutputCollector.put, "__wrapped__", RequestOutputCollector.put)


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(wall=0.0, cpu=0.0)
    monkeypatch.setattr(streaming, "time", SimpleNamespace(monotonic=lambda: now.wall, thread_time=lambda: now.cpu))
    monkeypatch.setattr(RequestOutputCollector, "put", VLLMS_PUT)
    return now


def output(token, finished=False):
    completion = CompletionOutput(0, f"{token} ", [token], None, None, finish_reason="length" if finished else None)
    return RequestOutput("request", None, [1], None, [completion], finished)


def load(clock, busy_share, outputs_a_second=10_000, seconds=1):
    """Sends other replies' outputs, as if that took this share of the thread's time."""
    for _ in range(int(outputs_a_second * seconds)):
        clock.wall, clock.cpu = clock.wall + 1 / outputs_a_second, clock.cpu + busy_share / outputs_a_second
        RequestOutputCollector(RequestOutputKind.DELTA, "other").put(output(0))


def events(*outputs, pause_after=None):
    """Returns what a reader gets for these outputs. Time passes for the event loop only in the pause."""

    async def run():
        collector, got, loop = (
            RequestOutputCollector(RequestOutputKind.DELTA, "request"),
            [],
            asyncio.get_running_loop(),
        )
        loop.time = lambda: now

        async def read():
            while True:
                got.append((collector.get_nowait() or await collector.get()).outputs[0].text)

        now, reader = 0.0, asyncio.create_task(read())
        for at, each in enumerate(outputs):
            collector.put(each)
            now += 0.051 * (at == pause_after)
            for _ in range(4):
                await asyncio.sleep(0)
        return got + ([repr(reader.exception())] if reader.done() else [])

    return asyncio.run(run())


REPLY = range(1, 7)


def reply():
    return [output(token, finished=token == REPLY[-1]) for token in REPLY]


ONE_BY_ONE = [f"{token} " for token in REPLY]


def test_a_busy_process_merges_only_the_middle_tokens_and_loses_none(clock):
    hooks._hold_streams()
    load(clock, 0.9)
    assert events(*reply()) == ["1 ", "2 3 4 5 6 "]
    assert events(*reply(), pause_after=2) == ["1 ", "2 3 ", "4 5 6 "]


def test_the_timer_of_a_reply_that_has_ended_wakes_nobody(clock):
    hooks._hold_streams()
    load(clock, 0.9)
    assert events(*reply(), pause_after=5) == ["1 ", "2 3 4 5 6 "]


def test_an_error_does_not_wait(clock):
    hooks._hold_streams()
    load(clock, 0.9)
    assert events(output(1), output(2), OSError("dead")) == ["1 ", "OSError('dead')"]


@pytest.mark.parametrize(
    "loads",
    [[(0.6, 10_000)], [(0.9, 1000)], [(0.9, 10_000), (0.3, 10_000, 1.5)], [(0.9, 10_000), (0.9, 10, 0.3)]],
    ids=["not busy", "busy with something else", "busy before", "quiet now"],
)
def test_each_token_is_an_event_unless_streaming_fills_the_process(clock, loads):
    hooks._hold_streams()
    for each in loads:
        load(clock, *each)
    assert events(*reply()) == ONE_BY_ONE


@pytest.mark.parametrize(("name", "value"), [("STREAM_HOLD_MS", "0"), ("ENABLE", "graphs"), ("DISABLE", "1")])
def test_it_can_be_turned_off(clock, monkeypatch, name, value):
    monkeypatch.setenv(f"DISPATCH_{name}", value)
    hooks._hold_streams()
    load(clock, 0.9)
    assert events(*reply()) == ONE_BY_ONE


def test_the_plugin_installs_it(clock):
    hooks.install.__wrapped__()
    load(clock, 0.9)
    assert len(events(*reply())) == 2
