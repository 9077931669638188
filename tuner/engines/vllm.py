"""A vLLM engine in this process, stepped by hand."""

import os
import tempfile
import time
from functools import partial
from importlib import import_module
from itertools import count, cycle
from pathlib import Path
from typing import Any

from tuning_tables import InputError

from .base import TIMED_STEPS, TOP_TOKENS, UNTIMED_STEPS, Prompts, Sampled, Setup
from .options import given_options
from .store import file_store

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # sampling is greedy
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # each load runs untimed first
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
_LARGEST_GRAPH = 512
"""The most tokens of a step that `vllm serve` runs in a CUDA graph, unless told otherwise."""


class VllmEngine:
    def __init__(self, setup: Setup) -> None:
        arguments = llm_arguments(setup)
        os.environ.update(_ENVIRONMENT)
        import vllm

        from .weights import fill_randomly

        use_file_store()
        self.version, self._sampling = str(vllm.__version__), vllm.SamplingParams
        self._llm = vllm.LLM(**arguments)
        if not setup.has_weights:
            self._llm.apply_model(fill_randomly)
        self._setup, self._engine, self._numbers = setup, self._llm.llm_engine, count()
        self._decoding: list[str] = []
        self._adapters = self._load_adapters()

    def generate(self, prompts: Prompts, tokens: int) -> list[list[Sampled]]:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        adapters = [each for each, _ in zip(cycle(self._adapters), prompts, strict=False)] or None
        sampling = self._greedy(tokens, logprobs=TOP_TOKENS)
        answers = self._llm.generate(requests, sampling, use_tqdm=False, lora_request=adapters)
        return [
            [
                Sampled(token, {other: each.logprob for other, each in top.items()})
                for token, top in zip(answer.outputs[0].token_ids, answer.outputs[0].logprobs, strict=True)
            ]
            for answer in answers
        ]

    def begin_decode(self, prompts: Prompts) -> None:
        self._decoding = self._add(prompts, self._setup.decode_length - len(prompts[0]))
        while len(self._engine.step()) < len(prompts):
            if self._engine.get_num_unfinished_requests() < len(prompts):
                raise RuntimeError("the KV cache does not hold the whole batch")

    def time_decode(self) -> float:
        """vLLM may schedule a step ahead, so only a run of steps tells the time of one."""
        for _ in range(UNTIMED_STEPS):
            self._engine.step()
        start = time.perf_counter()
        tokens = sum(len(self._engine.step()) for _ in range(TIMED_STEPS))
        seconds = time.perf_counter() - start
        self._llm.apply_model(_synchronize)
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

    def start_profile(self) -> None:
        from .busy import start_profile

        self._llm.apply_model(start_profile)

    def end_profile(self) -> float:
        from .busy import end_profile

        return float(self._llm.apply_model(end_profile)[0])

    def reports(self) -> list[dict[str, Any]]:
        from dispatch.integrations.coverage import report

        return list(self._llm.apply_model(report))

    def expert_outputs(self, ms: list[int]) -> list[list[float]]:
        from .experts import vllm_outputs

        return list(self._llm.apply_model(partial(vllm_outputs, ms=ms))[0])

    def _load_adapters(self) -> list[Any]:
        """vLLM has room for them all, and so never reads their folders again."""
        if not self._setup.adapters:
            return []
        from vllm.lora.request import LoRARequest

        from .adapters import adapted_shapes, adapter_folders

        with tempfile.TemporaryDirectory() as scratch:
            folders = adapter_folders(self._setup, lambda: self._llm.apply_model(adapted_shapes)[0], Path(scratch))
            requests = [LoRARequest(f"adapter-{at}", at + 1, str(folder)) for at, folder in enumerate(folders)]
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


def llm_arguments(setup: Setup) -> dict[str, Any]:
    """Only the loads' own graphs are captured, and only those that a server would have."""
    given = given_options("TUNER_VLLM_OPTIONS")
    largest = given.pop("max_cudagraph_capture_size", _LARGEST_GRAPH)
    if not isinstance(largest, int) or largest < 1:
        raise InputError("max_cudagraph_capture_size in TUNER_VLLM_OPTIONS must be a whole number from 1 up")
    arguments = {
        "model": str(setup.folder),
        "load_format": "auto" if setup.has_weights else "dummy",
        "quantization": setup.quantization,
        "skip_tokenizer_init": True,
        "tensor_parallel_size": setup.tp,
        "max_model_len": setup.longest,
        "max_num_seqs": max(setup.batches),
        "max_num_batched_tokens": max(setup.step_tokens, *setup.batches),
        "enable_prefix_caching": False,
        "gpu_memory_utilization": 0.02,  # the cache's size is given, and the card is shared with the other engine
        "kv_cache_memory_bytes": setup.kv_tokens * setup.kv_bytes_per_token,
        "cudagraph_capture_sizes": [size for size in (*setup.batches, setup.prefill) if 0 < size <= largest] or [1],
    }
    if setup.adapters:
        arguments |= {"enable_lora": True, "max_loras": setup.adapters.loras, "max_lora_rank": setup.adapters.lora_rank}
    return arguments | given


def use_file_store() -> None:
    """Newer releases do so by themselves, and older ones have no option for it."""
    for kind in ("uniproc", "multiproc"):
        vars(import_module(f"vllm.v1.executor.{kind}_executor")).update(get_distributed_init_method=file_store)


def _synchronize(_: object) -> None:
    import torch

    torch.cuda.synchronize()


start = VllmEngine
