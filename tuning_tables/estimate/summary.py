"""The sentence that opens an estimate."""

from collections.abc import Sequence
from math import ceil

from .report import Step


def summary(steps: Sequence[Step], tuning_seconds: float | None) -> str:
    """Return the forecast gain in one sentence. `tuning_seconds` is None if these steps need no tuning.

    Where no step has a gain, as in prefill, the sentence gives the µs that each saves.
    """
    if gains := [(step, step.gain - 1) for step in steps if step.gain is not None]:
        steps = [step for step, _ in gains]
        (first, first_gain), *later = gains
        parts = [f"{first_gain:.0%} more tokens a second at batch {first.m}"]
        parts += [f"{gain:.0%} at {step.m}" for step, gain in later]
    else:
        parts = [f"{steps[0].saved_us:.0f} µs saved in a step of {steps[0].m} tokens"]
        parts += [f"{step.saved_us:.0f} at {step.m}" for step in steps[1:]]
    wait = "with no tuning" if tuning_seconds is None else f"after {ceil(tuning_seconds)} s of tuning"
    return f"Forecast: about {', '.join(parts)}, {wait}{_sources(steps)}."


def summary_without_forecast(device: str) -> str:
    return f"No forecast for {device}: no races on a GPU like it were fitted, so only tuned layers show a saving."


def _sources(steps: Sequence[Step]) -> str:
    """Return which shares of these steps' saving are measured, estimated and forecast."""
    saved = sum(step.saved_us for step in steps)
    if saved <= 0:
        return ""
    measured = round(100 * sum(step.saved_measured_us for step in steps) / saved)
    forecast = min(round(100 * sum(step.saved_forecast_us for step in steps) / saved), 100 - measured)
    return f" (of the saving, {measured}% is measured, {100 - measured - forecast}% estimated and {forecast}% forecast)"
