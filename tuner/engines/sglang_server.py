"""`sglang serve`: its command line and its HTTP API."""

import json
import os
from pathlib import Path
from typing import Any

from .agreement import Scored
from .base import Prompts
from .engine_options import as_flags, given_options
from .server import Server
from .sglang import ENVIRONMENT, greedy, model_options, scored, scoring_request, shared_gpu_options
from .sglang_launch import ANSWERS_VARIABLE, TASK_PREFIX, take_answers
from .traffic import Request


class SglangServer(Server):
    engine = "sglang"
    route = "/generate"  # the OpenAI routes need a tokenizer

    def arguments(self, kv_tokens: int | None) -> list[str]:
        options = model_options(self.setup) | (shared_gpu_options(self.setup, kv_tokens) if kv_tokens else {})
        flags = as_flags(options | given_options("TUNER_SGLANG_OPTIONS"), negatable=False)
        return ["tuner.engines.sglang_launch", "serve", *flags, *self.setup.flags]

    def environment(self) -> dict[str, str]:
        (answers := self.scratch / "answers").mkdir()
        store = f"file://{self.scratch}/store"  # torch's TCP store listens on every interface
        own = {ANSWERS_VARIABLE: str(answers), "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": store}
        return dict(os.environ) | ENVIRONMENT | own

    def stream_body(self, request: Request, number: int) -> dict[str, Any]:
        body = {"input_ids": request.prompt, "sampling_params": greedy(request.reply_tokens), "stream": True}
        return body | ({"lora_path": self.adapter(number)} if self.adapters else {})

    def tokens_sent(self, last_event: dict[str, Any]) -> int | None:
        return (last_event.get("meta_info") or {}).get("completion_tokens")

    def score(self, prompts: Prompts, tokens: int, number: int) -> list[Scored]:
        return list(map(scored, self.ask(self.route, scoring_request(prompts, tokens, self.adapter(number))).json()))

    def on_workers(self, task: str, *arguments: Any) -> list[Any]:
        call = {"server_args": {TASK_PREFIX + json.dumps([task, *arguments]): 0}}
        if not all(self.ask("/set_internal_state", call).json()):
            raise self.failure(f"a worker could not run {task}")
        return take_answers(self.scratch / "answers")

    def load_adapter(self, name: str, folder: Path) -> None:
        self.ask("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})


SERVER = SglangServer
