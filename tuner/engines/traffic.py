"""Loads of closed-loop clients, and the requests that each client sends in one round."""

import math
import random
import re
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from tuning_tables import InputError

MAX_CLIENTS = 1024
MAX_TOKENS = 1 << 20
_LOG_NORMAL_SIGMA = 0.8
_LEAST_REQUESTS = 4
_ROUND_SECONDS = 3.0
_STEP_SECONDS, _DECODED_TOKEN_SECONDS, _PROMPT_TOKEN_SECONDS = 4.5e-3, 6e-5, 2.5e-5
"""Rough costs for an 8B model on an H100. They only set the amount of work in a round."""
_STEP_TOKENS = 8192
"""The prompt tokens that an engine reads in one step by default, on an H100."""


class Lengths(NamedTuple):
    """A distribution of lengths in tokens: uniform from `low` to `high`, or log-normal with `low` as its median."""

    low: int
    high: int
    log_normal: bool = False

    @classmethod
    def parse(cls, text: str) -> "Lengths":
        if found := re.fullmatch(r"([0-9]{1,7})(?:([-:])([0-9]{1,7}))?", text.strip()):
            lengths = cls(int(found[1]), int(found[3] or found[1]), found[2] == ":")
            if 1 <= lengths.low <= lengths.high <= MAX_TOKENS:
                return lengths
        raise InputError(f"a length is N, LOW-HIGH or MEDIAN:MOST, from 1 to {MAX_TOKENS} tokens, not {text!r:.40}")

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}{':' if self.log_normal else '-'}{self.high}"

    def quantile(self, share: float) -> int:
        if not self.log_normal:
            return min(self.high, self.low + int(share * (self.high - self.low + 1)))
        length = self.low * math.exp(_LOG_NORMAL_SIGMA * statistics.NormalDist().inv_cdf(share))
        return max(1, min(self.high, round(length)))

    def typical(self) -> list[int]:
        """Return evenly spaced quantiles, whose mean and spread are the distribution's."""
        return [self.quantile((at + 0.5) / 200) for at in range(200)]

    def draw(self, count: int, chance: random.Random) -> list[int]:
        """Return a stratified sample in random order, so that even a few requests cover the distribution."""
        return [self.quantile((at + chance.uniform(0.01, 0.99)) / count) for at in chance.sample(range(count), count)]


PROMPTS, REPLIES = Lengths(600, 2500, log_normal=True), Lengths(50, 200)


class Request(NamedTuple):
    prompt: list[int]
    reply_tokens: int


class Traffic(NamedTuple):
    """A load: each client sends its next request as soon as its last reply ends."""

    clients: int
    prompts: Lengths = PROMPTS
    replies: Lengths = REPLIES

    @classmethod
    def parse(cls, text: str, prompts: Lengths, replies: Lengths) -> "Traffic":
        """Read CLIENTSxPROMPTxREPLY. `prompts` and `replies` stand in for the parts that are left off its end."""
        clients, *lengths = text.lower().split("x")
        if len(lengths) > 2 or not re.fullmatch("[0-9]{1,4}", clients) or not 1 <= int(clients) <= MAX_CLIENTS:
            raise InputError(f"a load is CLIENTSxPROMPTxREPLY, with 1 to {MAX_CLIENTS} clients, not {text!r:.40}")
        return cls(int(clients), *map(Lengths.parse, lengths), *(prompts, replies)[len(lengths) :])

    def __str__(self) -> str:
        return f"{self.clients}x{self.prompts}x{self.replies}"

    @property
    def longest(self) -> int:
        """The most tokens of one request, with its reply."""
        return self.prompts.high + self.replies.high + self._lead_in

    @property
    def kv_tokens(self) -> int:
        """A size of KV cache that holds all clients' requests, with three standard deviations to spare."""
        prompts = self.prompts.typical()
        usual = self.clients * (statistics.mean(prompts) + statistics.mean(self.replies.typical()) + self._lead_in)
        return int(usual + 3 * statistics.pstdev(prompts) * math.sqrt(self.clients)) + self.longest

    def plan(self, work: float, vocabulary: int, seed: str) -> list[list[Request]]:
        """Return each client's requests for one round. `work` of 1 takes about 3 s on an 8B model."""
        chance = random.Random(f"{self} {seed}")
        replies = self._reply_lengths(work, chance)
        openers, later = (self.prompts.draw(n, chance) for n in (self.clients, sum(map(len, replies)) - self.clients))
        if self.clients == 1:
            openers = later = self.prompts.draw(len(replies[0]), chance)

        def request(at: int, reply_tokens: int) -> Request:
            return Request(random_tokens((later if at else openers).pop(), vocabulary, chance), reply_tokens)

        return [[request(at, tokens) for at, tokens in enumerate(own)] for own in replies]

    @property
    def _lead_in(self) -> int:
        """The steps in which the engine reads every client's first prompt. No first reply ends before that."""
        burst = self.clients * statistics.mean(self.prompts.typical())
        return 2 + math.ceil(burst / _STEP_TOKENS) if self.clients > 1 else 0

    def _reply_lengths(self, work: float, chance: random.Random) -> list[list[int]]:
        """Cut a window out of steady traffic, so that a round needs no time to ramp up or to drain.

        Every client gets the same number of tokens. Its first reply is the rest of one that was under way when the
        window opened, and its last is cut off where the window closes.
        """
        typical = self.replies.typical()
        prompt, reply = statistics.mean(self.prompts.typical()), statistics.mean(typical)
        step_seconds = _STEP_SECONDS + self.clients * (_DECODED_TOKEN_SECONDS + _PROMPT_TOKEN_SECONDS * prompt / reply)
        steps = math.ceil(max(2, work * _ROUND_SECONDS / step_seconds, _LEAST_REQUESTS * reply / self.clients))
        if self.clients == 1:
            return [self.replies.draw(round(steps / reply), chance)]
        under_way, lead_in = chance.choices(typical, weights=typical, k=self.clients), self._lead_in
        rests = [math.ceil(length * (at + 0.5) / self.clients) for at, length in enumerate(under_way)]
        return [list(self._fill(lead_in + steps, lead_in + rest, chance)) for rest in chance.sample(rests, len(rests))]

    def _fill(self, tokens: int, first: int, chance: random.Random) -> Iterator[int]:
        length = first
        while tokens > 0:
            yield min(length, tokens)
            tokens, length = tokens - length, self.replies.draw(1, chance)[0]


def random_tokens(count: int, vocabulary: int, chance: random.Random) -> list[int]:
    """Return token ids away from both ends of the vocabulary, where models keep their special tokens."""
    return chance.choices(range(vocabulary // 100, vocabulary * 9 // 10), k=count)
