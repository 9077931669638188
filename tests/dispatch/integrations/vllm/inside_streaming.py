"""The plugin's hold on streamed tokens, with vLLM's own collector, outputs and parsers. The clocks are made up."""

import asyncio
import inspect
import re
from types import SimpleNamespace

import pytest

from tests.dispatch.integrations.vllm import vllm_on_cpu  # noqa: F401  # before vLLM chooses a platform

# isort: split
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.parser.parser_manager import ParserManager
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from dispatch.integrations.vllm import hooks, streaming

VLLMS_PUT = getattr(RequestOutputCollector.put, "__wrapped__", RequestOutputCollector.put)


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(wall=0.0, cpu=0.0)
    monkeypatch.setattr(streaming, "time", SimpleNamespace(monotonic=lambda: now.wall, thread_time=lambda: now.cpu))
    monkeypatch.setattr(RequestOutputCollector, "put", VLLMS_PUT)
    for owner, name in ((OutputProcessor, "__init__"), (ParserManager, "get_parser")):
        monkeypatch.setattr(owner, name, vars(owner)[name])
    return now


def output(token, finished=False, text=None):
    reason = "length" if finished else None
    completion = CompletionOutput(0, text or f"{token} ", [token], None, None, finish_reason=reason)
    return RequestOutput("request", None, [1], None, [completion], finished)


def load(clock, busy_share, outputs_a_second=10_000, seconds=1):
    """Sends other replies' outputs, as if that took this share of the thread's time."""
    for _ in range(int(outputs_a_second * seconds)):
        clock.wall, clock.cpu = clock.wall + 1 / outputs_a_second, clock.cpu + busy_share / outputs_a_second
        RequestOutputCollector(RequestOutputKind.DELTA, "other").put(output(0))


def events(*outputs, pause_after=None, request_id="cmpl-1-0"):
    """Returns what a reader gets for these outputs. Time passes for the event loop only in the pause."""

    async def run():
        collector, got, loop = (
            RequestOutputCollector(RequestOutputKind.DELTA, request_id),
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


def make_output_processor():
    stats = next(name for name in inspect.signature(OutputProcessor).parameters if name.endswith("_stats"))
    OutputProcessor(None, **{stats: False})


def start_busy_server(clock, **parsers):
    """Makes what the API server makes as it starts, in its order, and returns the class of its parser."""
    hooks._hold_streams()
    make_output_processor()
    parser_class = ParserManager.get_parser(**parsers)
    load(clock, 0.9)
    return parser_class


TOOLS = {"tool_parser_name": "deepseek_v31", "enable_auto_tools": True}
REASONING = {"reasoning_parser_name": "deepseek_r1"}


@pytest.mark.parametrize(
    ("parsers", "held"), [({}, ["cmpl-1-0", "chatcmpl-1"]), (TOOLS, ["cmpl-1-0"]), (REASONING, ["cmpl-1-0"])]
)
def test_only_replies_that_meet_no_parser_are_held(clock, parsers, held):
    start_busy_server(clock, **parsers)
    names = ["cmpl-1-0", "chatcmpl-1", "resp_1", "generate-tokens-cmpl-1", "another front end's"]
    assert [name for name in names if events(*reply(), request_id=name) != ONE_BY_ONE] == held


def test_chats_are_not_held_unless_the_server_is_seen_to_choose_no_parser(clock, monkeypatch):
    hooks._hold_streams()
    monkeypatch.delattr(ParserManager, "get_parser")
    make_output_processor()
    load(clock, 0.9)
    assert events(*reply(), request_id="chatcmpl-1") == ONE_BY_ONE
    assert len(events(*reply())) == 2


def parse(parser_class, tokens, deltas):
    """Returns the reasoning, the content and the calls' arguments that a client puts together from these deltas."""
    vocabulary = {token: at for at, token in enumerate(dict.fromkeys(tokens))}
    tools = [{"type": "function", "function": {"name": "weather"}}]
    request = ChatCompletionRequest(messages=[], stream=True, tools=tools, tool_choice="auto")
    parser = parser_class(SimpleNamespace(get_vocab=lambda: vocabulary), request.tools)
    messages = []
    for at, text in enumerate(deltas, 1):
        ids = [vocabulary[token] for token in tokenize(text)]
        messages.append(parser.parse_delta(text, ids, request, [], finished=at == len(deltas)))
    messages = [each for each in messages if each]
    return (
        "".join(each.reasoning or "" for each in messages),
        "".join(each.content or "" for each in messages),
        "".join(call.function.arguments or "" for each in messages for call in each.tool_calls),
    )


def tokenize(text):
    return re.findall(r'(?s)<.*?>|\w+|"}|.', text)


BEGIN, SEPARATOR, END = (f"<\uff5ctool\u2581{name}\uff5c>" for name in ("call\u2581begin", "sep", "call\u2581end"))
CALL = f'{BEGIN}weather{SEPARATOR}{{"city": "Rome"}}{END}'
CALLS = BEGIN.replace("call", "calls") + CALL + END.replace("call", "calls")


@pytest.mark.parametrize(
    ("parsers", "text", "expected"),
    [
        (TOOLS, f"Let me look.{CALLS}", ("", "Let me look.", '{"city": "Rome"}')),
        (REASONING, "\n<think>It is May.</think>Warm.", ("\nIt is May.", "Warm.", "")),
    ],
    ids=["tool call", "reasoning"],
)
def test_a_busy_server_parses_a_chat_that_merging_would_garble(clock, parsers, text, expected):
    parser_class, tokens = start_busy_server(clock, **parsers), tokenize(text)

    def streamed(request_id):
        outputs = [output(at, at == len(tokens), token) for at, token in enumerate(tokens, 1)]
        return parse(parser_class, tokens, events(*outputs, pause_after=4, request_id=request_id))

    assert streamed("chatcmpl-1") == expected
    assert streamed("cmpl-1-0") != expected, "this release's parser takes merged tokens, so choose another"
