"""A real server process on loopback."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.waiting import wait_until

TOKEN, HOST_TOKEN = "publishers-secret", "hosts-secret"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@contextmanager
def running_server(data, *flags, program=(sys.executable, "-m", "tuner", "serve"), **variables):
    """Gives the process, with its `url`. When it ends, its log must hold no token and no traceback."""
    command = [*program, "--data", data, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        environment = os.environ | {"TUNER_TOKEN": TOKEN, "TUNER_HOST_TOKEN": HOST_TOKEN} | variables
        with subprocess.Popen(command, env=environment, stdout=file, stderr=file) as server:
            try:
                wait_until(lambda: "Serving at" in log.read_text() or server.poll() is not None)
                server.url = re.findall(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
                httpx.get(f"{server.url}/healthz", timeout=60).raise_for_status()
                yield server
            finally:
                server.terminate()
        assert not re.search("secret|Traceback", log.read_text()), log.read_text()
