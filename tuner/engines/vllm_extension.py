"""The class that `vllm serve --worker-extension-cls` mixes into each worker, so that the bench can reach its model."""

import json
import os
from typing import Any

STORE_VARIABLE = "TUNER_RANKS_STORE"


class Extension:
    def tuner_task(self: Any, call: str) -> str:
        """Run one of `worker_tasks.TASKS`. vLLM's /collective_rpc passes only strings, so both directions are JSON."""
        from .worker_tasks import run_task

        return json.dumps(run_task(self.get_model(), *json.loads(call)))

    def tuner_largest_graph(self: Any) -> int:
        return int(max(self.vllm_config.compilation_config.cudagraph_capture_sizes or [0]))

    @property
    def distributed_init_method(self) -> str:
        """The ranks' rendezvous: a file in place of older releases' TCP store, which listens on every interface."""
        return f"file://{os.environ[STORE_VARIABLE]}" if self._chosen_store.startswith("tcp:") else self._chosen_store

    @distributed_init_method.setter
    def distributed_init_method(self, chosen: str) -> None:
        self._chosen_store = chosen
