"""`tuner bench --engine E --model M`: a live engine, without the plugin and with it."""

import shlex
import tempfile
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import dispatch
from dispatch.integrations import FUSED_ADAPTERS, remarks
from tuning_tables import InputError
from tuning_tables.adapters import Adapters
from tuning_tables.files import data_dir, expanded

from ..engines.comparison import compare
from ..engines.models import setup_of
from ..measure.cards import choose_cards, crowding_warnings, usable_cards
from ..measure.engines import installed_engines
from .output import note, print_grid, say

BATCHES = (1, 16, 64)
_MAX_BATCH = 1024


def run_engines(
    engine: str,
    model: str,
    name: str,
    *,
    tp: int | None,
    layers: int | None,
    batches: Sequence[int],
    prefill: int,
    adapters: Adapters | None = None,
    folders: Sequence[Path] = (),
    quantization: str | None = None,
) -> dict[str, Any]:
    """`name` is the workload's, which names the folder of logs."""
    if max(batches := sorted(batches or BATCHES)) > _MAX_BATCH:
        raise InputError(f"with an engine, --m gives batch sizes, up to {_MAX_BATCH}")
    with tempfile.TemporaryDirectory() as scratch:
        setup = setup_of(model, Path(scratch), tp=tp, layers=layers, batches=batches, prefill=prefill)
        paths = tuple(expanded(each).resolve() for each in folders)
        setup = setup._replace(adapters=adapters, adapter_folders=paths, quantization=quantization)
        if engine not in installed_engines():
            raise InputError(f"{engine} is not installed here; run this in its environment, or add --kernels")
        (card,) = choose_cards(usable_cards(), None)
        for warning in crowding_warnings([card]):
            note(warning)
        logs = data_dir() / "logs" / engine / name
        note(f"Starting {engine} twice, which takes a few minutes the first time. Its logs are in {logs}")
        found = compare(f"tuner.engines.{engine}", setup, logs, lambda: note("Timing."))
    options = dict(adapters.dims if adapters else ()) | {"tp": tp, "quantization": quantization}
    options["fusion"] = dispatch.configure().fusion
    return {"engine": engine, "model": model, "card": card.name, **options, **found}


def print_report(report: dict[str, Any]) -> None:
    say("{model} in {engine} {version} on {card}, with {weights} weights:".format_map(report))
    cells = [(each["load"], *_times(each), _outputs(each)) for each in report["loads"]]
    cells += [("the card's busy time in it", *_times(each["busy"]), "") for each in report["loads"] if "busy" in each]
    print_grid(("step", "ms without", "ms with", "speed-up", "outputs"), cells)
    first = report["workers"][0]
    counts = "{layers_hit} of {layers} dense layers"
    counts += " and {expert_layers_hit} of {expert_layers} expert layers" * bool(first.get("expert_layers"))
    say(f"{report['hit_share']:.0%} of the calls hit, in {counts.format_map(first)}.")
    for reason, layers in first["reasons"].items():
        say(f"  {layers} did not: {reason}")
    for line in remarks(first):
        say(f"  {line}")
    lora, named = first.get("lora"), ("engine", "model", "tp", "quantization")
    if report.get("fusion") and not first.get("fused", {}).keys() - {FUSED_ADAPTERS}:
        say("Fusion is on, but no step was fused. That needs Hopper and one rank, and in vLLM, Inductor.")
    if "loras" in report and (not lora or lora["misses"] or lora["layers_served"] < lora["layers"]):
        cure = _sweep(report, *named, "lora_rank", "loras")
        say(f"The engine's own kernels ran some or all of the adapters. To tune ours: {cure}")
    if not report["hit_share"] or any(each["misses"] and not each["hits"] for each in first["weights"]):
        say(f"To tune the rest: {_sweep(report, *named)}")


def _sweep(report: dict[str, Any], *names: str) -> str:
    given = ((f"--{name.replace('_', '-')}", str(report[name])) for name in names if report.get(name))
    return shlex.join(["tuner", "sweep", *chain.from_iterable(given)])


def _times(race: dict[str, float]) -> tuple[float, float, str]:
    return race["without_ms"], race["with_ms"], f"{race['speedup']:.3f} ± {race['noise']:.3f}"


def _outputs(load: dict[str, Any]) -> str:
    same = "the same tokens" if load["same_tokens"] == 1 else f"{load['same_tokens']:.0%} the same tokens"
    same += f"; experts differ by {load['experts_error']:.0%}" if "experts_error" in load else ""
    return f"{'agree' if load['agree'] else 'DISAGREE'}: {same}"
