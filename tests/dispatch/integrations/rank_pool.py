"""Two processes that stay alive as the ranks of an engine on the CPU, so that many tests share their start."""

import multiprocessing
import os
from contextlib import ExitStack, contextmanager

import pytest
import torch

from dispatch import runtime
from dispatch.integrations.startup import ranks
from dispatch.integrations.worker import WORKER
from tests.dispatch import stand_in


@contextmanager
def two_processes():
    """Yield a function that calls another in both processes, with this one's variables, and lists the results.

    The other function gets its rank and a `MonkeyPatch` before the given arguments.
    """
    with ExitStack() as stack:
        pools = [stack.enter_context(multiprocessing.get_context("spawn").Pool(1)) for _ in range(2)]

        def on_ranks(function, *arguments):
            variables = {name: value for name, value in os.environ.items() if name.startswith(("DISPATCH_", "VLLM_"))}
            calls = [pool.apply_async(_run, (function, rank, variables, arguments)) for rank, pool in enumerate(pools)]
            return [each.get(400) for each in calls]

        yield on_ranks


def _run(function, rank, variables, arguments):
    with pytest.MonkeyPatch.context() as monkeypatch, torch.no_grad():
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        runtime.reset()
        WORKER.unknown_collectives, WORKER.tuning_seconds = None, 0.0
        stand_in.install(monkeypatch)
        if torch.distributed.is_initialized():  # each test is a new engine, whose ranks have shared no rows yet
            store = torch.distributed.distributed_c10d._get_default_store()
            own = torch.distributed.PrefixStore(variables["DISPATCH_HOME"], store)
            monkeypatch.setattr(ranks, "_store", lambda: own)
        return function(rank, monkeypatch, *arguments)
