"""`vllm serve`: its command line and its HTTP API."""

import json
import os
from pathlib import Path
from typing import Any

from .agreement import Scored
from .base import Prompts
from .engine_options import as_flags, given_options
from .server import Server
from .traffic import Request
from .vllm import ENVIRONMENT, SHARED_GPU_ENVIRONMENT, model_options, shared_gpu_options
from .vllm_extension import STORE_VARIABLE, Extension


class VllmServer(Server):
    engine = "vllm"
    route = "/v1/completions"
    closing_events = 1  # the count of tokens

    def arguments(self, kv_tokens: int | None) -> list[str]:
        options = model_options(self.setup) | (shared_gpu_options(self.setup, kv_tokens) if kv_tokens else {})
        options["worker_extension_cls"] = f"{Extension.__module__}.{Extension.__name__}"
        flags = as_flags(options | given_options("TUNER_VLLM_OPTIONS"), negatable=True)
        return ["vllm.entrypoints.cli.main", "serve", str(self.setup.folder), *flags, *self.setup.flags]

    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
        own = {"VLLM_SERVER_DEV_MODE": "1", STORE_VARIABLE: str(self.scratch / "store")}  # for /collective_rpc
        if self.setup.adapters:
            own["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        return (SHARED_GPU_ENVIRONMENT if self.shares_gpu else {}) | inherited | ENVIRONMENT | own

    def stream_body(self, request: Request, number: int) -> dict[str, Any]:
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        return self._greedy(request.prompt, request.reply_tokens, number) | stream

    def tokens_sent(self, last_event: dict[str, Any]) -> int | None:
        return (last_event.get("usage") or {}).get("completion_tokens")

    def score(self, prompts: Prompts, tokens: int, number: int) -> list[Scored]:
        wanted = {"prompt_logprobs": 0, "logprobs": 0, "return_tokens_as_token_ids": True}
        choices = self.ask(self.route, self._greedy(prompts, tokens, number) | wanted).json()["choices"]
        return [_scored(*pair) for pair in zip(prompts, choices, strict=True)]

    def on_workers(self, task: str, *arguments: Any) -> list[Any]:
        call = {"method": Extension.tuner_task.__name__, "args": [json.dumps([task, *arguments])]}
        return [json.loads(each) for each in self.ask("/collective_rpc", call).json()["results"]]

    def describe(self) -> dict[str, Any]:
        sizes = self.ask("/collective_rpc", {"method": Extension.tuner_largest_graph.__name__}).json()["results"]
        return super().describe() | {"largest_graph_tokens": int(sizes[0])}

    def load_adapter(self, name: str, folder: Path) -> None:
        self.ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def _greedy(self, prompt: list[int] | Prompts, tokens: int, number: int) -> dict[str, Any]:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return body | ({"model": self.adapter(number)} if self.adapters else {})


def _scored(prompt: list[int], choice: dict[str, Any]) -> Scored:
    places = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    generated = zip(choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"], strict=True)
    return [
        *((token, place[str(token)]["logprob"]) for token, place in places),
        *((int(name.removeprefix("token_id:")), logprob) for name, logprob in generated),
    ]


SERVER = VllmServer
