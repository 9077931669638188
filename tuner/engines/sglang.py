"""Step timing in SGLang. Its scheduler is another process and cannot be stepped, so it notes when steps start."""

import os
import tempfile
import time
from argparse import ArgumentParser
from collections import deque
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from tuning_tables.families import Adapters

from .adapters import SGLANG_TARGETS, adapter_folders
from .agreement import Scored
from .base import TIMED_STEPS, WARM_UP_TOKENS, Prompts, Setup
from .engine_options import as_options, given_options
from .rendezvous import file_store
from .sglang_launch import leave_answer, run_task, take_answers

ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",  # with these two, a crash is told only after a minute
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
}
_ROUND_TOKENS = 64
"""Requests may join the batch a few steps apart, so a round has many more steps than are timed."""

_decode_steps: deque[tuple[int, float]] = deque(maxlen=_ROUND_TOKENS)
"""The batch size and start time of the latest decode steps, in a scheduler's process."""


class SglangEngine:
    def __init__(self, setup: Setup) -> None:
        given = given_options("TUNER_SGLANG_OPTIONS")
        os.environ.update(ENVIRONMENT, SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file_store())
        os.environ["SGLANG_JIT_DEEPGEMM_PRECOMPILE"] = "0"  # each load runs untimed first
        import sglang
        from sglang.srt.entrypoints.engine import Engine

        options = {
            "skip_tokenizer_init": True,
            "grammar_backend": "none",
            "sampling_backend": "pytorch",  # sampling is greedy
            "max_running_requests": max(setup.batches),
            "chunked_prefill_size": setup.step_tokens,
            "disable_radix_cache": True,
            "cuda_graph_bs_decode": list(setup.batches),
            "log_level": "info",
            **model_options(setup),
            **shared_gpu_options(setup, setup.kv_tokens),
        }
        engine_class = type("Engine", (Engine,), {"run_scheduler_process_func": staticmethod(_run_scheduler)})
        self.version = str(sglang.__version__)
        self._engine = engine_class(**options | given | _flags_as_options(setup.flags))
        if not setup.has_weights:
            self.on_workers("fill_randomly")
        self._decoding: Prompts = []
        self._adapters = self._load_adapters(setup)

    def score(self, prompts: Prompts, tokens: int, number: int) -> list[Scored]:
        adapter = self._adapters[number % len(self._adapters)] if self._adapters else None
        return list(map(scored, self._engine.generate(**scoring_request(prompts, tokens, adapter))))

    def on_workers(self, task: str, *arguments: Any) -> list[Any]:
        return self._ask_workers("tuner_task", call=[task, *arguments])

    def warm_up(self, prompts: Prompts) -> None:
        self._greedy(prompts, WARM_UP_TOKENS)

    def begin_decode(self, prompts: Prompts) -> None:
        """Keep the prompts. Each round sends them again, since a scheduler with requests never leaves the GPU idle."""
        self._decoding = prompts

    def time_decode(self) -> float:
        self._greedy(self._decoding, _ROUND_TOKENS)
        return step_seconds(self._ask_workers("tuner_steps")[0], len(self._decoding))

    def end_decode(self) -> None:
        self._decoding = []

    def time_prefill(self, prompts: Prompts) -> float:
        start = time.perf_counter()
        self._greedy(prompts, 1)
        seconds = time.perf_counter() - start
        self._ask_workers("tuner_steps")  # a step that was scheduled ahead may still run
        return seconds

    def _load_adapters(self, setup: Setup) -> list[str]:
        """Load the adapters, and return their names."""
        with tempfile.TemporaryDirectory() as scratch:
            folders = adapter_folders(setup, lambda: self.on_workers("sglang_adapted_shapes")[0], Path(scratch))
            for name, folder in folders.items():
                if not (answer := self._engine.load_lora_adapter(name, str(folder))).success:
                    raise RuntimeError(f"SGLang refused the adapter in {folder}: {answer.error_message}")
        return list(folders)

    def _greedy(self, prompts: Prompts, tokens: int) -> None:
        adapters = list(islice(cycle(self._adapters), len(prompts))) or None
        self._engine.generate(input_ids=prompts, sampling_params=greedy(tokens), lora_path=adapters)

    def _ask_workers(self, method: str, **arguments: Any) -> list[Any]:
        """Call a method on every worker, and return the answers. They come in files, as SGLang's RPC returns none."""
        with tempfile.TemporaryDirectory() as folder:
            self._engine.collective_rpc(method, folder=folder, **arguments)
            return take_answers(Path(folder))


def greedy(tokens: int) -> dict[str, Any]:
    return {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}


def scoring_request(prompts: Prompts, tokens: int, adapter: str | None) -> dict[str, Any]:
    """Return a request for the log-probability of every token. It reads nothing from the prefix cache."""
    request = {"input_ids": prompts, "sampling_params": greedy(tokens), "return_logprob": True, "logprob_start_len": 0}
    return request | ({"lora_path": [adapter] * len(prompts)} if adapter else {})


def scored(answer: dict[str, Any]) -> Scored:
    places = answer["meta_info"]["input_token_logprobs"][1:] + answer["meta_info"]["output_token_logprobs"]
    return [(token, logprob) for logprob, token, *_ in places]


def model_options(setup: Setup) -> dict[str, Any]:
    """Return the arguments without which SGLang could not load the model and its adapters."""
    options = {"model_path": str(setup.folder), "tp_size": setup.tp, **setup.loading_options()}
    return options | (lora_options(setup.adapters) if setup.adapters else {})


def shared_gpu_options(setup: Setup, kv_tokens: int) -> dict[str, Any]:
    """Return the arguments that leave room for other engines on the GPU."""
    return {
        "context_length": setup.longest,
        "max_total_tokens": max(kv_tokens, 2 * setup.longest),
        "mem_fraction_static": 0.95,  # or the memory that other engines take as they start leaves none for the cache
    }


def _flags_as_options(flags: tuple[str, ...]) -> dict[str, Any]:
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := ArgumentParser())
    return as_options(parser, flags, required=["--model-path", "."])


def lora_options(adapters: Adapters) -> dict[str, Any]:
    from sglang.srt.server_args import ServerArgs

    slots = "max_device_loras" if hasattr(ServerArgs, "max_device_loras") else "max_loras_per_batch"
    sizes = {slots: adapters.loras, "max_lora_rank": adapters.lora_rank}
    return {"enable_lora": True, "lora_target_modules": list(SGLANG_TARGETS), **sizes}


def step_seconds(steps: list[tuple[int, float]], batch: int) -> float:
    """Return the mean time of the last steps that served the whole batch. Steps overlap, so one alone is no guide."""
    starts = [start for size, start in steps if size == batch]
    if len(starts) < 2 * TIMED_STEPS:
        raise RuntimeError("too few steps served the whole batch")
    return (starts[-1] - starts[-1 - TIMED_STEPS]) / TIMED_STEPS


def replace_dummy_weights(runner: Any) -> None:
    """Fill the model with random weights, and leave the dummy load format, in which SGLang cannot read adapters."""
    from sglang.srt.configs.load_config import LoadFormat

    from . import worker_tasks

    worker_tasks.run_task(runner.model, "fill_randomly")
    runner.load_config.load_format = LoadFormat.AUTO


def _run_scheduler(*arguments: Any, **options: Any) -> None:
    from sglang.srt.managers import scheduler

    _instrument(scheduler.Scheduler)
    scheduler.run_scheduler_process(*arguments, **options)


def _instrument(scheduler_class: Any) -> None:
    import torch

    run_batch = scheduler_class.run_batch

    def note_and_run_batch(scheduler: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        if batch.forward_mode.is_decode():
            _decode_steps.append((batch.batch_size(), time.perf_counter()))
        return run_batch(scheduler, batch, *arguments, **options)

    def answer_task(scheduler: Any, folder: str, call: list[Any]) -> None:
        leave_answer(folder, run_task(scheduler, *call))

    def answer_steps(scheduler: Any, folder: str) -> None:
        torch.get_device_module(scheduler.device).synchronize()
        leave_answer(folder, list(_decode_steps))
        _decode_steps.clear()

    scheduler_class.run_batch = note_and_run_batch
    scheduler_class.tuner_task, scheduler_class.tuner_steps = answer_task, answer_steps


start = SglangEngine
