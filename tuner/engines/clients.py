"""The load generator: closed-loop clients that stream replies from a server, and the figures of one round.

While a round runs, a client only notes when bytes arrive. Requests are encoded before it and replies decoded after it,
so that one core keeps up with hundreds of clients.
"""

import asyncio
import json
import statistics
import time
from bisect import bisect_right
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import aiohttp

from .server import ANSWER_SECONDS, Server
from .traffic import Request


class Reply(NamedTuple):
    sent: float
    arrivals: list[float]
    """The time of each streamed event that held tokens. An event may hold several."""
    tokens: int


class _Stream(NamedTuple):
    sent: float
    reads: list[tuple[float, bytes]]


def run_round(server: Server, plan: Sequence[Sequence[Request]]) -> list[list[Reply]]:
    """Send each client's requests one after another, and return its replies."""
    numbers = count()
    bodies = [[json.dumps(server.stream_body(each, next(numbers))).encode() for each in own] for own in plan]
    try:
        streams = asyncio.run(_run_clients(server, bodies))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise server.failure(f"{type(error).__name__}: {error}") from None
    return [[_decode(server, *pair) for pair in zip(*own, strict=True)] for own in zip(plan, streams, strict=True)]


def figures(replies: Sequence[Sequence[Reply]]) -> dict[str, float | None]:
    """Return a round's throughput and latencies. With several clients, the opening burst of requests is left out."""
    flat = [reply for own in replies for reply in own]
    start = max(own[0].arrivals[0] for own in replies) if len(replies) > 1 else flat[0].sent
    # A server that admits fewer requests than there are clients may be sent its last one before the burst is over.
    timed = [each for each in flat if each.sent >= start] or [each for own in replies for each in own[1:]]
    waits = [each.arrivals[0] - each.sent for each in timed]
    decoded, decoding_seconds = 0.0, 0.0
    for each in flat:
        if (gaps := len(each.arrivals) - 1) and each.arrivals[-1] > start:
            first = max(0, bisect_right(each.arrivals, start) - 1)
            decoded += (each.tokens - 1) * (gaps - first) / gaps
            decoding_seconds += each.arrivals[-1] - each.arrivals[first]
    tokens = decoded + sum(each.arrivals[0] > start for each in flat)
    seconds = max(each.arrivals[-1] for each in flat) - start
    return {
        "tokens_per_s": tokens / seconds if seconds else None,
        "ttft_ms": 1e3 * statistics.mean(waits) if waits else None,
        "tpot_ms": 1e3 * decoding_seconds / decoded if decoding_seconds else None,
        "median_ttft_ms": 1e3 * statistics.median(waits) if waits else None,
        "requests": len(waits),
        "seconds": seconds,
    }


async def _run_clients(server: Server, bodies: list[list[bytes]]) -> list[list[_Stream]]:
    async def send(body: bytes) -> _Stream:
        sent = time.perf_counter()
        async with session.post(server.url + server.route, data=body) as response:
            if not response.ok:
                raise server.failure(f"it answered {response.status}: {await response.text():.300}")
            return _Stream(sent, [(time.perf_counter(), data) async for data in response.content.iter_any()])

    async def client(own: list[bytes]) -> list[_Stream]:
        return [await send(body) for body in own]

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=ANSWER_SECONDS),
        headers={"Content-Type": "application/json"},
    ) as session:
        return await asyncio.gather(*map(client, bodies))


def _decode(server: Server, request: Request, stream: _Stream) -> Reply:
    events: list[tuple[float, bytes]] = []
    rest = b""
    for arrival, data in stream.reads:
        *whole, rest = (rest + data).split(b"\n\n")
        events += [(arrival, each.removeprefix(b"data: ")) for each in whole if each.startswith(b"data: {")]
    last = events[-1][1] if events else b"{}"
    if server.tokens_sent(json.loads(last)) != request.reply_tokens:
        raise server.failure(f"a reply of {request.reply_tokens} tokens ended with {last.decode():.300}")
    arrivals = [arrival for arrival, _ in events[: len(events) - server.closing_events]]
    return Reply(stream.sent, arrivals, request.reply_tokens)
