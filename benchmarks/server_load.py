"""The server under load, over loopback, with 100,000 rows: `python -m benchmarks.server_load`. It needs `wrk`."""

import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks.lookup_time import large_table
from tests.serving import TOKEN, running_server
from tuning_tables.remote import Client

VARIED = """request = function()
  local query = "m=" .. math.random(128) .. "&n=" .. 16 * math.random(10000) .. "&k=4096&op=fp8_row&device=h100"
  return wrk.format("GET", "/v1/lookup?" .. query)
end"""


def memory(pid: int) -> str:
    status = Path(f"/proc/{pid}/status").read_text()
    now, peak = (int(re.findall(rf"{name}:\s+(\d+)", status)[0]) >> 10 for name in ("VmRSS", "VmHWM"))
    return f"{now} MB, and {peak} MB at the peak"


def main(folder: Path) -> None:
    start = time.monotonic()
    with running_server(folder, "--read-rate", "1000000") as server:
        print(f"Ready in {time.monotonic() - start:.1f} s from an empty folder")
        Client(server.url, TOKEN).publish(large_table(100_000))
        (folder / "varied.lua").write_text(VARIED)
        out = subprocess.check_output(
            ["wrk", "-t1", "-c32", "-d8s", "--latency", "-s", folder / "varied.lua", server.url], text=True
        )
        print(
            *(line.strip() for line in out.splitlines() if re.search("99%|Requests/sec|Non-2xx|errors", line)), sep="; "
        )
        batch = [{"m": random.randint(1, 128), "n": 16 * random.randint(1, 10_000), "k": 4096} for _ in range(1000)]
        with httpx.Client() as http:
            start = time.monotonic()
            for _ in range(200):
                http.post(f"{server.url}/v1/lookup", json=batch).raise_for_status()
        print(f"{200 * len(batch) / (time.monotonic() - start):,.0f} lookups a second in batches of {len(batch)}")
        print(f"Memory: {memory(server.pid)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
