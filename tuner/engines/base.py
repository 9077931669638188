"""What both kinds of comparison share, and what step timing needs of an engine."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tuning_tables import GemmDispatchError
from tuning_tables.adapters import Adapters

PROMPT_TOKENS = 512
ROUNDS = 9
UNTIMED_STEPS, TIMED_STEPS = 2, 14
"""Of each round in decode."""
PREFILLS = 3
"""In each round."""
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
    folder: Path
    """It has config.json."""
    has_weights: bool
    """Without any, the engine gets seeded random ones."""
    tp: int
    vocabulary: int
    batches: tuple[int, ...]
    prefill: int
    """This and `batches` are the loads of step timing."""
    kv_bytes_per_token: int
    """On one rank."""
    adapters: Adapters | None = None
    """The requests take these in turn."""
    adapter_folders: tuple[Path, ...] = ()
    """Without any, the adapters are seeded random ones."""
    quantization: str | None = None
    flags: tuple[str, ...] = ()
    """The user's own flags for the engine."""
    context: int = 0
    """The longest request to allow where engines share the GPU. 0 leaves room for the loads of step timing."""

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model"))

    @property
    def step_tokens(self) -> int:
        """The most in one step."""
        return max(self.prefill, 4 * PROMPT_TOKENS)

    @property
    def decode_length(self) -> int:
        """The first request of a batch goes on decoding while the others' prompts are read."""
        return PROMPT_TOKENS + DECODE_TOKENS + max(self.batches) // 2 + 32

    @property
    def longest(self) -> int:
        return self.context or max(self.step_tokens + 256, self.decode_length + 1)

    @property
    def kv_tokens(self) -> int:
        return max(self.batches) * self.decode_length + 2 * self.longest


class Engine(Protocol):
    """It samples greedily, and lives in a process of its own."""

    version: str

    def score(self, prompts: Prompts, tokens: int, number: int) -> list[list[tuple[int, float]]]:
        """As `agreement.Scorer.score`."""

    def on_workers(self, task: str, *arguments: Any) -> list[Any]:
        """Run one of `worker.TASKS` in every worker, and return their results."""

    def warm_up(self, prompts: Prompts) -> None:
        """Generate a few tokens, so that whatever the engine compiles late is not timed."""

    def begin_decode(self, prompts: Prompts) -> None:
        """Read the prompts, so that each further step gives every request one token."""

    def time_decode(self) -> float:
        """The seconds of one step, over TIMED_STEPS after UNTIMED_STEPS. The card is idle afterwards."""

    def end_decode(self) -> None: ...

    def time_prefill(self, prompts: Prompts) -> float:
        """The seconds from a request to its first token."""

    def start_profile(self) -> None: ...

    def end_profile(self) -> float:
        """The seconds for which the first worker's card was busy since `start_profile`."""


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
