"""What the comparison needs of an engine."""

import random
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tuning_tables.adapters import Adapters

PROMPT_TOKENS = 512
ROUNDS = 9
UNTIMED_STEPS, TIMED_STEPS = 2, 14
"""Of each round in decode."""
PREFILLS = 3
"""In each round."""
DECODE_TOKENS = ROUNDS * (UNTIMED_STEPS + TIMED_STEPS)
TOP_TOKENS = 20

Prompts = list[list[int]]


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
    kv_bytes_per_token: int
    """On one rank."""
    adapters: Adapters | None = None
    """The requests take these in turn."""
    adapter_folders: tuple[Path, ...] = ()
    """Without any, the adapters are seeded random ones."""
    quantization: str | None = None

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
        return max(self.step_tokens + 256, self.decode_length + 1)

    @property
    def kv_tokens(self) -> int:
        return max(self.batches) * self.decode_length + 2 * self.longest


class Sampled(NamedTuple):
    """One generated token, and the log-probabilities of the likeliest at its place."""

    token: int
    top: dict[int, float]


class Engine(Protocol):
    """It samples greedily, and lives in a process of its own."""

    version: str

    def generate(self, prompts: Prompts, tokens: int) -> list[list[Sampled]]: ...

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

    def expert_outputs(self, ms: list[int]) -> list[list[float]]:
        """As `experts.py` gives them, from the first worker."""

    def reports(self) -> list[dict[str, Any]]:
        """Each worker's `dispatch.integrations.coverage.report`."""
