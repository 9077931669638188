"""The server under load, over loopback: `python -m benchmarks.server_load [lookups|uploads|refusals|limits]`.

Lookups need `wrk`.
"""

import io
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from benchmarks.lookup_time import large_table
from gemm_dispatch_server.settings import MAX_BATCH, MAX_TABLE_ROWS, Settings
from gemm_dispatch_server.storage.tables import MAX_TABLES
from tests.serving import TOKEN, bearer, running_server
from tuning_tables import codec

VARIED = """request = function()
  local query = "m=" .. math.random(128) .. "&n=" .. 16 * math.random(10000) .. "&k=4096&op=fp8_row&device=h100"
  return wrk.format("GET", "/v1/lookup?" .. query)
end"""
LOOKUP = "/v1/lookup?m=16&n=4096&k=4096&op=fp8_row&device=h100"
LARGE = "/v1/tables/h100-sxm/large"


def memory(pid: int) -> str:
    status = Path(f"/proc/{pid}/status").read_text()
    now, peak = (int(re.findall(rf"{name}:\s+(\d+)", status)[0]) >> 10 for name in ("VmRSS", "VmHWM"))
    return f"{now} MB, and {peak} MB at the peak"


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def beside_lookups(title: str, http: httpx.Client, request: Callable[[], httpx.Response]) -> None:
    """Times one request, and the slowest lookup that is made meanwhile."""
    slowest = 0.0
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(request)
        while not pending.done():
            slowest = max(slowest, http.get(LOOKUP).elapsed.total_seconds())
            time.sleep(0.01)
    answer = pending.result()
    print(f"{title}: {answer.status_code} in {answer.elapsed.total_seconds():.2f} s; slowest lookup {slowest:.2f} s")


async def bare_app(scope: dict[str, Any], _: object, send: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
    """Does no work, so it shows what uvicorn and the kernel take of a lookup's time."""
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"800")]})
    await send({"type": "http.response.body", "body": b" " * 800})


def load(title: str, url: str, pid: int, script: Path) -> None:
    command = ["wrk", "-t1", "-c32", "-d8s", "--latency", "-s", str(script), url]
    before, out = cpu_seconds(pid), subprocess.check_output(command, text=True)
    each = (cpu_seconds(pid) - before) / int(re.findall(r"(\d+) requests in", out)[0])
    figures = (line.strip() for line in out.splitlines() if re.search("99%|Requests/sec|Non-2xx|errors", line))
    print(title, *figures, f"{each * 1e6:.0f} µs of CPU each", sep="; ")


def lookups(http: httpx.Client, pid: int, folder: Path) -> None:
    large, script = large_table(100_000), folder / "varied.lua"
    http.put(LARGE, content=codec.dumps(large)).raise_for_status()
    script.write_text(VARIED)
    load("While 10,000 weights are first asked for", str(http.base_url), pid, script)
    every = [{"m": row.m_min, "n": row.n, "k": row.k} for row in large.rows if row.m_min <= 128]
    for start in range(0, len(every), MAX_BATCH):
        http.post("/v1/lookup", json=every[start : start + MAX_BATCH]).raise_for_status()
    load("Once all have been", str(http.base_url), pid, script)
    batch, began = random.sample(every, 1000), time.monotonic()
    for _ in range(200):
        http.post("/v1/lookup", json=batch).raise_for_status()
    print(f"{200 * len(batch) / (time.monotonic() - began):,.0f} lookups a second in batches of {len(batch)}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        flags = f"--fd {fd} --lifespan off --log-level warning --no-server-header benchmarks.server_load:bare_app"
        with subprocess.Popen([sys.executable, "-m", "uvicorn", *flags.split()], pass_fds=[fd]) as bare:
            try:
                http.get(url)
                load("An application that does nothing", url, bare.pid, script)
            finally:
                bare.terminate()


def uploads(http: httpx.Client, pid: int, _: Path) -> None:
    """Upload tables of ten rows until the server's limit on tables is reached."""
    small, shipped, times, before = large_table(10), len(http.get("/v1/tables").json()), [], 0.0
    for count in range(shipped + 1, MAX_TABLES + 1):
        before = cpu_seconds(pid) if count in (21, 251, MAX_TABLES - 49) else before
        text = codec.dumps(replace(small, name=f"t{count}", rows=tuple(replace(r, n=16 * count) for r in small.rows)))
        times.append(http.put(f"/v1/tables/h100-sxm/t{count}", content=text).raise_for_status().elapsed.total_seconds())
        if count in (70, 300, MAX_TABLES):
            wall, cpu = statistics.median(times[-50:]), (cpu_seconds(pid) - before) / 50
            print(f"A PUT with up to {count} tables: {wall * 1e3:.1f} ms, and {cpu * 1e3:.1f} ms of CPU")
    beside_lookups("The overview", http, lambda: http.get("/"))


def refusals(http: httpx.Client, _: int, __: Path) -> None:
    report = json.dumps({"state": {"revisions": dict.fromkeys(range(600_000), 0)}})
    beside_lookups("600,000 bad revisions", http, lambda: http.post("/v1/misses", content=report))
    empty = json.dumps([{}] * 2_000_000)
    beside_lookups("2,000,000 empty misses", http, lambda: http.post("/v1/misses", content=empty))
    stored = codec.to_json(large_table(10))
    for count in (MAX_TABLE_ROWS + 1, 500_001):
        text = json.dumps(stored | {"rows": stored["rows"][:1] * count}).encode()
        beside_lookups(f"{count:,} rows", http, lambda text=text: http.put(LARGE, content=io.BytesIO(text)))


def limits(http: httpx.Client, _: int, __: Path) -> None:
    large = large_table(MAX_TABLE_ROWS)
    slower = replace(large, rows=tuple(replace(row, time_us=2 * row.time_us) for row in large.rows))
    for channel, text in (("stable", codec.dumps(large)), ("canary", codec.dumps(slower))):
        title = f"{MAX_TABLE_ROWS:,} rows to {channel}"
        beside_lookups(title, http, lambda to=channel, text=text: http.put(f"{LARGE}?channel={to}", content=text))
    for path in ("/", "/", "/tables/h100-sxm/large?revision=2", f"{LARGE}?format=csv"):
        beside_lookups(f"GET {path}", http, lambda path=path: http.get(path))
    most = Settings.model_fields["max_misses"].default
    for start in range(0, most, MAX_BATCH):
        misses = [{"device": "h100", "op": "bf16", "m": 1, "n": 1 + start + at, "k": 8} for at in range(MAX_BATCH)]
        beside_lookups(f"{MAX_BATCH:,} new misses", http, lambda misses=misses: http.post("/v1/misses", json=misses))
    beside_lookups(f"The top of {most:,} misses", http, lambda: http.get("/v1/misses"))


PARTS = {part.__name__: part for part in (lookups, uploads, refusals, limits)}


def run(name: str, folder: Path) -> None:
    start, headers = time.monotonic(), bearer(TOKEN) | {"Content-Type": "application/json"}
    with running_server(folder, "--read-rate", "1000000") as server:
        print(f"{name}: ready in {time.monotonic() - start:.1f} s, at a load average of {os.getloadavg()[0]:.1f}")
        with httpx.Client(base_url=server.url, headers=headers, timeout=600, trust_env=False) as http:
            PARTS[name](http, server.pid, folder)
        print(f"Memory: {memory(server.pid)}\n")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            run(chosen, Path(scratch))
