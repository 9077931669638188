"""Checking that an engine computes the same model with the plugin as without it, up to rounding.

Both engines get the same tokens, and their log-probabilities are compared. How far rounding alone moves those depends
on the format, the depth and the weights. So it is measured: the stock engine scores the tokens a second time, with the
last bit of each embedding value flipped, which makes the roundings in all later layers fall differently.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from .base import STOCK, TUNED, EngineError, Prompts
from .traffic import random_tokens

BOUND = 1.5
"""The RMS difference that is allowed, as a multiple of the one that flipping the embedding's last bits causes."""
_DECODE_PROMPT_TOKENS = 8

Scored = list[tuple[int, float]]
"""Each token of a request after its first, through to the end of the reply, and its log-probability."""
Scores = list[list[Scored]]
"""The scored tokens of each request of each probe."""


class Scorer(Protocol):
    def score(self, prompts: Prompts, tokens: int, number: int) -> list[Scored]:
        """Run the prompts as one batch, and generate `tokens` greedily for each. `number` chooses the adapter."""

    def on_workers(self, task: str, *arguments: Any) -> list[Any]:
        """Run one of `worker_tasks.TASKS` in every worker, and return their results."""


class Probe(NamedTuple):
    """Requests whose steps have one class of sizes, and so run one class of GEMM kernels."""

    name: str
    batches: list[Prompts]
    """The batches of prompts, which run one after another."""
    reply_tokens: int = 1
    first_compared: int = 0
    """The index of the first scored token that is compared."""


class Baseline(NamedTuple):
    """The stock engine's scores, as it is and with other rounding."""

    scores: Scores
    rerounded: Scores


class Check:
    """The agreement check. It collects each side's scores, in any order, and reports on them."""

    def __init__(self, vocabulary: int, text: Sequence[int] = (), wrong_scales: Sequence[float] = ()) -> None:
        """Each of `wrong_scales` is planted in the plugin's side afterwards, to show that the check can fail."""
        self._vocabulary, self._text, self._wrong_scales = vocabulary, text, wrong_scales
        self._probes: list[Probe] = []
        self._baseline: Baseline | None = None
        self._scores: Scores | None = None
        self._planted: dict[float, Scores] = {}

    def score(self, side: str, engine: Scorer, context: int) -> None:
        """Score the probes on one side. Do this last, since planted faults stay in the engine."""
        self._probes = self._probes or make_probes(self._vocabulary, context, self._text)
        if side == STOCK:
            self._baseline = score_baseline(engine, self._probes)
        elif side == TUNED:
            self._scores, applied = score(engine, self._probes), 1.0
            for factor in self._wrong_scales:
                engine.on_workers("scale_output_projections", factor / applied)
                self._planted[factor], applied = score(engine, self._probes), factor

    def report(self) -> dict[str, Any]:
        """Return the verdict. It is None until both sides have been scored."""
        if not self._baseline or not self._scores:
            return {"outputs_agree": None, "agreement": None, "planted": []}
        found = judge(self._probes, self._baseline, self._scores)
        planted = [{"scale": key, **judge(self._probes, self._baseline, own)} for key, own in self._planted.items()]
        return {"outputs_agree": found["agree"], "agreement": found, "planted": planted}


def make_probes(vocabulary: int, context: int, text: Sequence[int] = ()) -> list[Probe]:
    """Return probes of random tokens, or of pieces of `text`. No request is longer than `context`."""
    chance = random.Random(0)

    def prompt(length: int) -> list[int]:
        length = min(length, context - 8)
        if not text:
            return random_tokens(length, vocabulary, chance)
        start = chance.randrange(len(text))
        return [text[(start + at) % len(text)] for at in range(length)]

    def decode(batch: int, batches: int) -> Probe:
        prompts = [[prompt(_DECODE_PROMPT_TOKENS) for _ in range(batch)] for _ in range(batches)]
        return Probe(f"decode at batch {batch}", prompts, 4, _DECODE_PROMPT_TOKENS)

    def prefill(lengths: Sequence[int]) -> Probe:
        prompts = [prompt(length) for length in lengths]
        return Probe(f"prefill of {len(prompts[0])} to {len(prompts[-1])}", [[each] for each in prompts])

    prefills = (sorted(3 * [*range(2, 17)]), range(20, 257, 16), (400, 700, 1100, 2000))
    return [decode(1, 64), decode(16, 8), decode(64, 3), *map(prefill, prefills)]


def score(engine: Scorer, probes: Sequence[Probe]) -> Scores:
    return [[each for at in range(len(probe.batches)) for each in _score_batch(engine, probe, at)] for probe in probes]


def _score_batch(engine: Scorer, probe: Probe, at: int) -> list[Scored]:
    prompts = probe.batches[at]
    try:
        scores = engine.score(prompts, probe.reply_tokens, at)
    except (LookupError, TypeError, ValueError) as error:
        raise EngineError(f"the engine's log-probabilities for {probe.name} are unreadable: {error!r:.200}") from None
    if [len(each) for each in scores] != [len(each) - 1 + probe.reply_tokens for each in prompts]:
        raise EngineError(f"the engine left out log-probabilities for {probe.name}")
    return scores


def score_baseline(stock: Scorer, probes: Sequence[Probe]) -> Baseline:
    scores = score(stock, probes)
    stock.on_workers("flip_last_embedding_bits")
    rerounded = score(stock, probes)
    stock.on_workers("flip_last_embedding_bits")
    return Baseline(scores, rerounded)


def judge(probes: Sequence[Probe], baseline: Baseline, scores: Scores) -> dict[str, Any]:
    """Return the differences from the baseline for each probe, and whether all are within the bound."""
    classes = []
    for probe, stock, rerounded, ours in zip(probes, *baseline, scores, strict=True):
        found, rounding = (list(_differences(stock, other, probe.first_compared)) for other in (ours, rerounded))
        rms, rounding_rms = _rms(found), _rms(rounding)
        classes.append(
            {
                "steps": probe.name,
                "positions": len(found),
                "rms": rms,
                "worst": None if rms is None else max(found),
                "rounding_rms": rounding_rms,
                "rounding_worst": None if rounding_rms is None else max(rounding),
                "agree": rms is not None and rounding_rms is not None and rms <= BOUND * rounding_rms,
            }
        )
    return {"agree": all(each["agree"] for each in classes), "bound": BOUND, "classes": classes}


def _differences(theirs: Sequence[Scored], ours: Sequence[Scored], first: int) -> Iterator[float]:
    """Compare each request up to the first generated token that differs, after which the inputs differ.

    That position still counts. Each engine gives its largest log-probability there, and a near tie hardly moves that.
    """
    for request in zip(theirs, ours, strict=True):
        for at, ((their_token, their_logprob), (token, logprob)) in enumerate(zip(*request, strict=True)):
            if at >= first:
                yield math.nan if None in (logprob, their_logprob) else abs(logprob - their_logprob)  # JSON has no NaN
            if token != their_token:
                break


def _rms(differences: Sequence[float]) -> float | None:
    """Return None if there is nothing to compare, or if a value is not finite."""
    size = math.hypot(*differences)
    return size / math.sqrt(len(differences)) if differences and math.isfinite(size) else None
