"""Starting the server under uvicorn, with one worker or several."""

import os
import socket
from collections.abc import Callable
from typing import Any

import uvicorn

from tuning_tables import InputError

from .app import create_app, from_environment
from .service import Service
from .settings import Settings

_OPTIONS: dict[str, Any] = {
    "log_level": "warning",
    "access_log": False,
    "ws": "none",
    "server_header": False,
    "timeout_keep_alive": 75,  # longer than a client's, so that the client is the one to hang up
    "timeout_graceful_shutdown": 5,
}


def serve(settings: Settings, host: str, port: int, workers: int, on_ready: Callable[[str, Settings], object]) -> None:
    """Run the server until it is stopped. Port 0 takes any free port. Requests are never logged."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    settings = settings.listening_on(listener.getsockname()[0])
    if workers == 1:
        config = uvicorn.Config(create_app(settings), **_OPTIONS)
        on_ready(url, settings)
        uvicorn.Server(config).run([listener])
        return
    Service(settings).close()  # faults are told once, and the workers find the database set up
    os.environ.update(settings.to_environment())
    factory = f"{from_environment.__module__}:{from_environment.__name__}"
    on_ready(url, settings)
    listener.set_inheritable(True)
    uvicorn.run(factory, factory=True, fd=listener.fileno(), workers=workers, **_OPTIONS)
