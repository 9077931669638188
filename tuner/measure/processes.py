"""Ending child processes with their parent, even when the parent was killed."""

import multiprocessing
import os
import signal
import threading


def follow_parent(*, with_group: bool = False) -> None:
    """Leave Ctrl-C to the parent, and exit as soon as the parent is gone, with this process's group if asked."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if parent := multiprocessing.parent_process():

        def watch() -> None:
            parent.join()
            if with_group:
                os.killpg(0, signal.SIGKILL)
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()
