"""`tuner bench --engine E --model M`: a live engine, without the plugin and with it."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuning_tables import InputError
from tuning_tables.files import data_dir

from ..engines.comparison import compare
from ..engines.models import setup_of
from ..measure.cards import choose_cards, crowding_warnings, usable_cards
from ..measure.engines import installed_engines
from .output import note, print_grid, say

BATCHES = (1, 16, 64)
_MAX_BATCH = 1024


def run_engines(
    engine: str, model: str, name: str, *, tp: int | None, layers: int | None, batches: Sequence[int], prefill: int
) -> dict[str, Any]:
    """`name` is the workload's, which names the folder of logs."""
    if max(batches := sorted(batches or BATCHES)) > _MAX_BATCH:
        raise InputError(f"with an engine, --m gives batch sizes, up to {_MAX_BATCH}")
    with tempfile.TemporaryDirectory() as scratch:
        setup = setup_of(model, Path(scratch), tp=tp, layers=layers, batches=batches, prefill=prefill)
        if engine not in installed_engines():
            raise InputError(f"{engine} is not installed here; run this in its environment, or add --kernels")
        (card,) = choose_cards(usable_cards(), None)
        for warning in crowding_warnings([card]):
            note(warning)
        logs = data_dir() / "logs" / engine / name
        note(f"Starting {engine} twice, which takes a few minutes the first time. Its logs are in {logs}")
        found = compare(f"tuner.engines.{engine}", setup, logs, lambda: note("Timing."))
    return {"engine": engine, "model": model, "card": card.name, **found}


def print_report(report: dict[str, Any]) -> None:
    say("{model} in {engine} {version} on {card}, with {weights} weights:".format_map(report))
    cells = (
        (
            each["load"],
            each["without_ms"],
            each["with_ms"],
            f"{each['speedup']:.3f} ± {each['noise']:.3f}",
            _outputs(each),
        )
        for each in report["loads"]
    )
    print_grid(("step", "ms without", "ms with", "speed-up", "outputs"), cells)
    first = report["workers"][0]
    counts = "{layers_hit} of {layers} dense layers"
    counts += " and {expert_layers_hit} of {expert_layers} expert layers" * bool(first.get("expert_layers"))
    say(f"{report['hit_share']:.0%} of the calls hit, in {counts.format_map(first)}.")
    for reason, layers in first["reasons"].items():
        say(f"  {layers} did not: {reason}")
    if not report["hit_share"] or any(each["misses"] and not each["hits"] for each in first["weights"]):
        say("To tune the rest: tuner sweep --engine {engine} --model {model}".format_map(report))


def _outputs(load: dict[str, Any]) -> str:
    same = "the same tokens" if load["same_tokens"] == 1 else f"{load['same_tokens']:.0%} the same tokens"
    return f"{'agree' if load['agree'] else 'DISAGREE'}: {same}"
