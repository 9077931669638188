"""What the serving and the step comparisons share: the sides, the model's setup, and the `Engine` interface."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dispatch.settings import read_settings
from tuning_tables import GemmDispatchError
from tuning_tables.families import Adapters

PROMPT_TOKENS = 512
ROUNDS = 9
UNTIMED_STEPS, TIMED_STEPS = 2, 14
"""The decode steps of each round."""
PREFILLS = 3
"""The prefills in each round."""
DECODE_TOKENS = ROUNDS * (UNTIMED_STEPS + TIMED_STEPS)
WARM_UP_TOKENS = 8
START_SECONDS = 3600
LOOPBACK_ONLY = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "no_proxy": "127.0.0.1",
}

Prompts = list[list[int]]


class EngineError(GemmDispatchError, RuntimeError):
    """An engine did not start, stopped, or refused a request."""


class Side(NamedTuple):
    """One way to run the engine."""

    switch: str
    """The value of DISPATCH_ENABLE."""
    title: str


STOCK, GRAPHS, TUNED = "without", "graphs", "with"
SIDES = {
    STOCK: Side("0", "without the plugin"),
    GRAPHS: Side("graphs", "with only the plugin's CUDA graphs"),
    TUNED: Side("1", "with the plugin"),
}


class Load(NamedTuple):
    """Decode steps of `batch` requests, or with `prefill` one request's first step."""

    batch: int = 1
    prefill: int = 0

    def prompts(self, vocabulary: int) -> Prompts:
        chance = random.Random(self.batch + self.prefill)
        return [chance.choices(range(vocabulary), k=self.prefill or PROMPT_TOKENS) for _ in range(self.batch)]

    def __str__(self) -> str:
        return f"prefill of {self.prefill}" if self.prefill else f"batch {self.batch}"


class Setup(NamedTuple):
    """The model, and the options that an engine is started with."""

    folder: Path
    """The model's folder, which has config.json."""
    has_weights: bool
    """Whether the folder has weights. If not, the engine gets seeded random ones."""
    tp: int
    vocabulary: int
    batches: tuple[int, ...]
    prefill: int
    """The tokens of the timed prefill. With `batches`, it gives the loads of step timing."""
    kv_bytes_per_token: int
    """The KV cache's bytes for one token on one rank."""
    adapters: Adapters | None = None
    """The pool of LoRA adapters, which requests take in turn."""
    adapter_folders: tuple[Path, ...] = ()
    """The user's adapters. With none, seeded random ones are used."""
    quantization: str | None = None
    flags: tuple[str, ...] = ()
    """The user's own flags for the engine."""
    context: int = 0
    """The longest request to allow where engines share the GPU. 0 leaves room for the loads of step timing."""
    simulated_tp: int = 0
    """If not 0, the folder has one rank's share of a model that is split among this many ranks."""

    def loading_options(self) -> dict[str, Any]:
        """Return the arguments for loading the model that both engines name alike."""
        options: dict[str, Any] = {"quantization": self.quantization}
        if not self.has_weights:
            options["load_format"] = "dummy"
        if not self.has_tokenizer:
            options["skip_tokenizer_init"] = True
        return options

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model"))

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step."""
        return max(self.prefill, 4 * PROMPT_TOKENS)

    @property
    def decode_length(self) -> int:
        """The most tokens of a decode request. The first keeps decoding while the others' prompts are read."""
        return PROMPT_TOKENS + DECODE_TOKENS + max(self.batches) // 2 + 32

    @property
    def longest(self) -> int:
        return self.context or max(self.step_tokens + 256, self.decode_length + 1)

    @property
    def kv_tokens(self) -> int:
        return max(self.batches) * self.decode_length + 2 * self.longest


class Engine(Protocol):
    """A serving engine in a process of its own, which samples greedily and can be timed step by step."""

    version: str

    def score(self, prompts: Prompts, tokens: int, number: int) -> list[list[tuple[int, float]]]:
        """Run the prompts as one batch, and return their tokens' log-probabilities. See `agreement.Scorer`."""

    def on_workers(self, task: str, *arguments: Any) -> list[Any]:
        """Run one of `worker_tasks.TASKS` in every worker, and return their results."""

    def warm_up(self, prompts: Prompts) -> None:
        """Generate a few tokens, so that whatever the engine compiles late is not timed."""

    def begin_decode(self, prompts: Prompts) -> None:
        """Read the prompts, so that each further step gives every request one token."""

    def time_decode(self) -> float:
        """Return the seconds of one step, over TIMED_STEPS after UNTIMED_STEPS. The GPU is idle afterwards."""

    def end_decode(self) -> None: ...

    def time_prefill(self, prompts: Prompts) -> float:
        """Return the seconds from a request to its first token."""


def starting_order(sides: Sequence[str]) -> list[Sequence[str]]:
    """Return the groups in which engines that share a GPU start. One that may tune starts first, to be alone there."""
    others = [side for side in sides if side != TUNED]
    return [[TUNED], others] if TUNED in sides and others and read_settings({}).tune else [sides]


def require_plugin(workers: Sequence[dict[str, Any]], log: Path) -> None:
    """Raise unless every worker's hit report shows that the plugin saw the model's layers."""
    if not workers or not all(each["layers"] or each["expert_layers"] for each in workers):
        raise EngineError(
            "the plugin did not load in the engine's workers. Check that gemm-dispatch is installed with its entry "
            f"points, and that VLLM_PLUGINS or SGLANG_PLUGINS does not leave it out. The engine's log is {log}"
        )


def summarise_workers(workers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    hits, misses = (sum(worker[name] for worker in workers) for name in ("hits", "misses"))
    return {"hit_share": hits / (hits + misses) if hits else 0.0, "workers": list(workers)}
