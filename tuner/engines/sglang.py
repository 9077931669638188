"""An SGLang engine. Its scheduler runs in a process of its own and cannot be stepped, so it notes when steps start."""

import json
import os
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from tuning_tables.adapters import Adapters

from .adapters import SGLANG_TARGETS, adapter_folders, sglang_adapted_shapes
from .base import TIMED_STEPS, TOP_TOKENS, Prompts, Sampled, Setup
from .options import given_options
from .store import file_store

_ENVIRONMENT = {
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",  # each load runs untimed first
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",  # with these two, a crash is told only after a minute
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
}
_ROUND_TOKENS = 64
"""Requests may join the batch a few steps apart, so a round has many more steps than are timed."""

_decode_steps: deque[tuple[int, float]] = deque(maxlen=_ROUND_TOKENS)
"""In a scheduler's process: the batch size and start of the latest ones."""


class SglangEngine:
    def __init__(self, setup: Setup) -> None:
        given = given_options("TUNER_SGLANG_OPTIONS")
        os.environ.update(_ENVIRONMENT, SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file_store())
        import sglang
        from sglang.srt.entrypoints.engine import Engine

        options = {
            "model_path": str(setup.folder),
            "load_format": "auto" if setup.has_weights else "dummy",
            "quantization": setup.quantization,
            "skip_tokenizer_init": True,
            "grammar_backend": "none",
            "sampling_backend": "pytorch",  # sampling is greedy
            "tp_size": setup.tp,
            "context_length": setup.longest,
            "max_running_requests": max(setup.batches),
            "chunked_prefill_size": setup.step_tokens,
            "disable_radix_cache": True,
            "mem_fraction_static": 0.95,  # the cache's size is given, and the card is shared with the other engine
            "max_total_tokens": setup.kv_tokens,
            "cuda_graph_bs_decode": list(setup.batches),
            "disable_prefill_cuda_graph": True,
            "log_level": "info",
            **(lora_options(setup.adapters) if setup.adapters else {}),
        }
        engine_class = type("Engine", (Engine,), {"run_scheduler_process_func": staticmethod(_run_scheduler)})
        self.version = str(sglang.__version__)
        self._engine = engine_class(**options | given)
        if not setup.has_weights:
            self._engine.collective_rpc("tuner_fill")
        self._decoding: Prompts = []
        self._adapters = self._load_adapters(setup)

    def generate(self, prompts: Prompts, tokens: int) -> list[list[Sampled]]:
        answers = self._greedy(prompts, tokens, return_logprob=True, top_logprobs_num=TOP_TOKENS)
        return [
            [
                Sampled(token, {other: logprob for logprob, other, _ in top})
                for (_, token, _), top in zip(info["output_token_logprobs"], info["output_top_logprobs"], strict=True)
            ]
            for info in (answer["meta_info"] for answer in answers)
        ]

    def begin_decode(self, prompts: Prompts) -> None:
        """Each round reads the prompts again, since a scheduler with requests in hand would not leave the card idle."""
        self._decoding = prompts

    def time_decode(self) -> float:
        self._greedy(self._decoding, _ROUND_TOKENS)
        return step_seconds(self._ask_workers()[0]["steps"], len(self._decoding))

    def end_decode(self) -> None:
        self._decoding = []

    def time_prefill(self, prompts: Prompts) -> float:
        start = time.perf_counter()
        self._greedy(prompts, 1)
        seconds = time.perf_counter() - start
        self._ask_workers()  # a step that was scheduled ahead may still run
        return seconds

    def start_profile(self) -> None:
        self._engine.collective_rpc("tuner_profile")

    def end_profile(self) -> float:
        return float(self._ask_workers(profiled=True)[0]["busy"])

    def reports(self) -> list[dict[str, Any]]:
        return [worker["report"] for worker in self._ask_workers()]

    def expert_outputs(self, ms: list[int]) -> list[list[float]]:
        return list(self._ask_workers(ms)[0]["experts"])

    def _load_adapters(self, setup: Setup) -> list[str]:
        """It gives their names."""
        with tempfile.TemporaryDirectory() as scratch:
            folders = adapter_folders(setup, lambda: self._ask_workers()[0]["adapted"], Path(scratch))
            for at, folder in enumerate(folders):
                if not (answer := self._engine.load_lora_adapter(f"adapter-{at}", str(folder))).success:
                    raise RuntimeError(f"SGLang refused the adapter in {folder}: {answer.error_message}")
        return [f"adapter-{at}" for at in range(len(folders))]

    def _greedy(self, prompts: Prompts, tokens: int, **options: Any) -> Any:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        if self._adapters:
            options["lora_path"] = list(islice(cycle(self._adapters), len(prompts)))
        return self._engine.generate(input_ids=prompts, sampling_params=sampling, **options)

    def _ask_workers(self, expert_ms: Sequence[int] = (), *, profiled: bool = False) -> list[Any]:
        """SGLang's remote calls return nothing, so each worker answers in a file."""
        with tempfile.TemporaryDirectory() as folder:
            self._engine.collective_rpc("tuner_answer", folder=folder, expert_ms=list(expert_ms), profiled=profiled)
            return [json.loads(path.read_text()) for path in sorted(Path(folder).iterdir())]


def lora_options(adapters: Adapters) -> dict[str, Any]:
    from sglang.srt.server_args import ServerArgs

    slots = "max_device_loras" if hasattr(ServerArgs, "max_device_loras") else "max_loras_per_batch"
    sizes = {slots: adapters.loras, "max_lora_rank": adapters.lora_rank}
    return {"enable_lora": True, "lora_target_modules": list(SGLANG_TARGETS), **sizes}


def step_seconds(steps: list[tuple[int, float]], batch: int) -> float:
    """Over the last steps that served the whole batch. A step is scheduled ahead, so only a run of them tells."""
    starts = [start for size, start in steps if size == batch]
    if len(starts) < 2 * TIMED_STEPS:
        raise RuntimeError("too few steps served the whole batch")
    return (starts[-1] - starts[-1 - TIMED_STEPS]) / TIMED_STEPS


def replace_dummy_weights(runner: Any) -> None:
    """SGLang reads adapters in the model's load format, and cannot read any in the dummy one."""
    from sglang.srt.configs.load_config import LoadFormat

    from .weights import fill_randomly

    fill_randomly(runner.model)
    runner.load_config.load_format = LoadFormat.AUTO


def _run_scheduler(*arguments: Any, **options: Any) -> None:
    from sglang.srt.managers import scheduler

    _instrument(scheduler.Scheduler)
    scheduler.run_scheduler_process(*arguments, **options)


def _instrument(scheduler_class: Any) -> None:
    import torch

    from dispatch.integrations.coverage import report

    from .busy import end_profile, start_profile
    from .experts import sglang_outputs

    run_batch = scheduler_class.run_batch

    def note_and_run_batch(scheduler: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        if batch.forward_mode.is_decode():
            _decode_steps.append((batch.batch_size(), time.perf_counter()))
        return run_batch(scheduler, batch, *arguments, **options)

    def fill(scheduler: Any) -> None:
        replace_dummy_weights(scheduler.tp_worker.model_runner)
        torch.get_device_module(scheduler.device).synchronize()  # steps run on another stream

    def answer(scheduler: Any, folder: str, expert_ms: list[int], profiled: bool) -> None:
        torch.get_device_module(scheduler.device).synchronize()
        model = scheduler.tp_worker.model_runner.model
        found = {
            "steps": list(_decode_steps),
            "report": report(),
            "busy": end_profile() if profiled else 0.0,
            "adapted": sglang_adapted_shapes(model),
            "experts": sglang_outputs(model, expert_ms) if expert_ms else [],
        }
        Path(folder, f"{torch.distributed.get_rank():06}").write_text(json.dumps(found))
        _decode_steps.clear()

    scheduler_class.run_batch = note_and_run_batch
    scheduler_class.tuner_fill, scheduler_class.tuner_answer = fill, answer
    scheduler_class.tuner_profile = start_profile


start = SglangEngine
