"""Step timing in vLLM: an engine in this process, stepped by hand."""

import os
import tempfile
import time
from functools import partial
from importlib import import_module
from itertools import count, cycle
from pathlib import Path
from typing import Any

from dispatch.integrations.vllm.graph_sizes import DEFAULT_TOKENS

from .agreement import Scored
from .base import TIMED_STEPS, UNTIMED_STEPS, WARM_UP_TOKENS, Prompts, Setup
from .engine_options import as_options, given_options
from .rendezvous import file_store

ENVIRONMENT = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # sampling is greedy, and this sampler takes minutes to compile
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
SHARED_GPU_ENVIRONMENT = {"DISPATCH_GRAPH_TOKENS": str(DEFAULT_TOKENS)}
"""The plugin adds no CUDA graphs beside a KV cache of fixed size unless told to. The user's own value comes first."""
_STEPPED_BY_HAND = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # each load runs untimed first
}
_SERVER_STEP_TOKENS, _SERVER_REQUESTS = 8192, 1024
"""The limits of one step in `vllm serve` on an H100. vLLM derives the sizes of its CUDA graphs from them."""


class VllmEngine:
    def __init__(self, setup: Setup) -> None:
        arguments = llm_arguments(setup)
        os.environ.update(SHARED_GPU_ENVIRONMENT | dict(os.environ) | ENVIRONMENT | _STEPPED_BY_HAND)
        import vllm

        use_file_store()
        self.version, self._sampling = str(vllm.__version__), vllm.SamplingParams
        self._llm = vllm.LLM(**arguments | _flags_as_options(setup.flags))
        if not setup.has_weights:
            self.on_workers("fill_randomly")
        self._setup, self._engine, self._numbers = setup, self._llm.llm_engine, count()
        self._decoding: list[str] = []
        self._adapters = self._load_adapters()

    def score(self, prompts: Prompts, tokens: int, number: int) -> list[Scored]:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        adapter = self._adapters[number % len(self._adapters)] if self._adapters else None
        sampling = self._greedy(tokens, logprobs=0, prompt_logprobs=0)
        return list(map(_scored, self._llm.generate(requests, sampling, use_tqdm=False, lora_request=adapter)))

    def on_workers(self, task: str, *arguments: Any) -> list[Any]:
        return list(self._llm.apply_model(partial(_run_task, task, arguments)))

    def warm_up(self, prompts: Prompts) -> None:
        self._add(prompts, WARM_UP_TOKENS)
        self._finish()

    def begin_decode(self, prompts: Prompts) -> None:
        self._decoding = self._add(prompts, self._setup.decode_length - len(prompts[0]))
        while len(self._engine.step()) < len(prompts):
            if self._engine.get_num_unfinished_requests() < len(prompts):
                raise RuntimeError("the KV cache does not hold the whole batch")

    def time_decode(self) -> float:
        """Return the mean time of a run of decode steps. vLLM may schedule ahead, so one alone is no guide."""
        for _ in range(UNTIMED_STEPS):
            self._engine.step()
        start = time.perf_counter()
        tokens = sum(len(self._engine.step()) for _ in range(TIMED_STEPS))
        seconds = time.perf_counter() - start
        self.on_workers("synchronize")
        if tokens != TIMED_STEPS * len(self._decoding):
            raise RuntimeError("some steps did not serve the whole batch")
        return seconds / TIMED_STEPS

    def end_decode(self) -> None:
        self._engine.abort_request(self._decoding)
        self._finish()

    def time_prefill(self, prompts: Prompts) -> float:
        self._add(prompts, 1)
        start = time.perf_counter()
        self._finish()
        return time.perf_counter() - start

    def _load_adapters(self) -> list[Any]:
        """Load the adapters, and return their requests. vLLM keeps them all, so their folders may then go."""
        if not self._setup.adapters:
            return []
        from vllm.lora.request import LoRARequest

        from .adapters import adapter_folders

        with tempfile.TemporaryDirectory() as scratch:
            folders = adapter_folders(self._setup, lambda: self.on_workers("vllm_adapted_shapes")[0], Path(scratch))
            requests = [LoRARequest(name, number, str(folders[name])) for number, name in enumerate(folders, 1)]
            for request in requests:
                self._engine.add_lora(request)
        return requests

    def _greedy(self, tokens: int, **options: Any) -> Any:
        return self._sampling(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)

    def _add(self, prompts: Prompts, tokens: int) -> list[str]:
        names = [f"load-{next(self._numbers)}" for _ in prompts]
        for name, prompt, adapter in zip(names, prompts, cycle(self._adapters or [None]), strict=False):
            self._engine.add_request(name, {"prompt_token_ids": prompt}, self._greedy(tokens), lora_request=adapter)
        return names

    def _finish(self) -> None:
        while self._engine.has_unfinished_requests():
            self._engine.step()


def model_options(setup: Setup) -> dict[str, Any]:
    """Return the arguments without which vLLM could not load the model and its adapters."""
    options = {"tensor_parallel_size": setup.tp, **setup.loading_options()}
    if setup.adapters:
        options |= {"enable_lora": True, "max_loras": setup.adapters.loras, "max_lora_rank": setup.adapters.lora_rank}
    return options


def shared_gpu_options(setup: Setup, kv_tokens: int) -> dict[str, Any]:
    """Return the arguments that leave room for other engines on the GPU."""
    return {
        "max_model_len": setup.longest,
        "kv_cache_memory_bytes": max(kv_tokens, 2 * setup.longest) * setup.kv_bytes_per_token,
        "gpu_memory_utilization": 0.02,  # with the cache's size given, only a check at start-up reads this
    }


def llm_arguments(setup: Setup) -> dict[str, Any]:
    """Return the arguments for step timing. The CUDA graphs are left to vLLM and the plugin, as in a server."""
    arguments = {
        "model": str(setup.folder),
        "skip_tokenizer_init": True,
        "max_num_seqs": _SERVER_REQUESTS,
        "max_num_batched_tokens": max(setup.step_tokens, _SERVER_STEP_TOKENS),
        "enable_prefix_caching": False,
    }
    arguments |= model_options(setup) | shared_gpu_options(setup, setup.kv_tokens)
    return arguments | given_options("TUNER_VLLM_OPTIONS")


def _flags_as_options(flags: tuple[str, ...]) -> dict[str, Any]:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return as_options(EngineArgs.add_cli_args(FlexibleArgumentParser()), flags) if flags else {}


def _scored(answer: Any) -> Scored:
    (reply,) = answer.outputs
    tokens, places = [*answer.prompt_token_ids, *reply.token_ids], [*answer.prompt_logprobs, *reply.logprobs]
    return [(token, place[token].logprob) for token, place in zip(tokens[1:], places[1:], strict=True)]


def _run_task(task: str, arguments: tuple[Any, ...], model: Any) -> Any:
    from .worker_tasks import run_task

    return run_task(model, task, *arguments)


def use_file_store() -> None:
    """Make vLLM's ranks rendezvous through a file.

    Newer releases do so anyway, and older ones have no option for it.
    """
    for kind in ("uniproc", "multiproc"):
        vars(import_module(f"vllm.v1.executor.{kind}_executor")).update(get_distributed_init_method=file_store)


start = VllmEngine
