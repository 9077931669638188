"""`tuner bench --engine E --model M`: a live engine, without the plugin and with it."""

import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import dispatch
from dispatch.cuda import driver
from dispatch.integrations import FUSED_ADAPTERS, remarks
from tuning_tables import InputError
from tuning_tables.files import data_dir, expanded

from ..engines.agreement import Check
from ..engines.base import GRAPHS, SIDES, STOCK, TUNED, Setup
from ..engines.engine_options import given_options
from ..engines.model_setup import context_for
from ..engines.serving import MEASURES, Experiment, ServingComparison
from ..engines.step_timing import compare_steps
from ..engines.traffic import MAX_CLIENTS, PROMPTS, REPLIES, Lengths, Traffic
from ..measure.gpus import choose_gpus, crowding_warnings, spare_bytes, usable_gpus
from ..measure.rivals.installed import installed_engines
from .options import words
from .output import note, print_grid, say

SIZES = (1, 16, 64)
"""The usual numbers of clients, and the usual batch sizes of step timing."""
_OWN_FLAGS = {"host", "port", "uds", "api-key", "worker-extension-cls"}


def batch_sizes(given: Sequence[int]) -> list[int]:
    if max(sizes := sorted(given or SIZES)) > MAX_CLIENTS:
        raise InputError(f"with an engine, --clients and --m go up to {MAX_CLIENTS}")
    return sizes


def parse_loads(
    clients: Sequence[int], more: Sequence[str] | None, prompts: str | None, replies: str | None
) -> tuple[Traffic, ...]:
    """Return the loads of --clients and then those of --load. The usual clients apply only if neither is given."""
    lengths = Lengths.parse(prompts) if prompts else PROMPTS, Lengths.parse(replies) if replies else REPLIES
    loads = [Traffic(each, *lengths) for each in batch_sizes(clients)] if clients or not more else []
    return tuple(dict.fromkeys(loads + [Traffic.parse(text, *lengths) for text in words(more, "--load")]))


def parse_scales(texts: Sequence[str] | None) -> list[float]:
    given = words(texts, "--plant-scale")
    if not all(re.fullmatch(r"[0-9]*\.?[0-9]+", each) and 0.01 <= float(each) <= 100 for each in given):
        raise InputError("--plant-scale takes factors from 0.01 to 100, such as 1.5")
    return list(map(float, given))


def check_flags(engine: str, flags: Sequence[str]) -> tuple[str, ...]:
    """Return the user's flags for the engine, unless one of them would take the server away from the bench."""
    if flags and not flags[0].startswith("-"):
        raise InputError(f"unexpected argument {flags[0]!r:.40}; the engine's own flags go after --")
    names = [each[2:].partition("=")[0] for each in flags if each.startswith("--")]
    names += given_options(f"TUNER_{engine.upper()}_OPTIONS")
    if taken := _OWN_FLAGS.intersection(name.replace("_", "-") for name in names):
        raise InputError(f"the bench starts a private server on 127.0.0.1, so leave out --{min(taken)}")
    return tuple(flags)


def has_too_few_gpus(tp: int) -> bool:
    """Return whether this host has a GPU, but not one for each of `tp` ranks."""
    return tp > 1 and 0 < driver.gpu_count() < tp


def check_all_reduce_time(start_us: float | None, simulates: bool) -> None:
    """Raise unless --all-reduce-us is absent, or the run is simulated."""
    if start_us is not None and not simulates:
        raise InputError("--all-reduce-us is for a --tp above the number of GPUs")


def run_engines(
    engine: str, model: str, setup: Setup, experiment: Experiment | None, check: Check, logs: Path
) -> dict[str, Any]:
    """Measure serving, or single steps if there is no `experiment`. The logs go in a new folder in `logs`."""
    if engine not in installed_engines():
        raise InputError(f"{engine} is not installed here; run this in its environment, or add --kernels")
    (gpu,) = choose_gpus(usable_gpus(), None)
    note(*crowding_warnings([gpu]))
    if experiment and experiment.together:
        setup = setup._replace(context=context_for(setup, max(load.longest for load in experiment.loads)))
        needed = len(experiment.sides) * experiment.kv_tokens * setup.kv_bytes_per_token
        if not setup.flags and needed > (spare := spare_bytes(gpu)) > 0:
            raise InputError(
                f"the KV caches for these loads take {needed >> 30} GiB, and the GPU has {spare >> 30} GiB free; "
                "leave out --together, or use --layers"
            )
    (logs := logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}").mkdir(parents=True, exist_ok=True)
    tell = _timed_notes()
    tell(f"{engine} takes a few minutes to start. Its logs are in {logs}")
    if experiment:
        kind = import_module(f"tuner.engines.{engine}_server").SERVER
        found = ServingComparison(kind, setup, experiment, check, logs, tell).run()
    else:
        found = compare_steps(f"tuner.engines.{engine}", setup, check, logs, tell)
    tell("Done.")
    return {
        "engine": engine,
        "version": installed_engines()[engine],
        "model": model,
        "weights": "checkpoint" if setup.has_weights else "random",
        "card": gpu.name,
        **dict(setup.adapters.dims if setup.adapters else ()),
        "quantization": setup.quantization,
        "fusion": dispatch.configure().fusion,
        "engine_flags": list(setup.flags),
        "logs": str(logs),
        **found,
    }


def logs_folder(given: Path | None, engine: str, workload: str) -> Path:
    return expanded(given) if given else data_dir() / "logs" / engine / workload


def sides_of(engine: str, same_graphs: bool) -> tuple[str, ...]:
    if same_graphs and engine != "vllm":
        raise InputError("--same-graphs is for vLLM, since the plugin leaves SGLang's CUDA graphs as they are")
    return (STOCK, GRAPHS, TUNED) if same_graphs else (STOCK, TUNED)


def succeeded(report: dict[str, Any]) -> bool:
    """Return whether everything was measured, the outputs agree, and every planted fault was caught."""
    return report["outputs_agree"] and not report["failures"] and not any(each["agree"] for each in report["planted"])


def _timed_notes() -> Callable[[str], None]:
    start = time.monotonic()
    return lambda text: note(f"[{time.monotonic() - start:4.0f} s] {text}")


def print_report(report: dict[str, Any]) -> None:
    say("{model} in {engine} {version} on {card}, with {weights} weights:".format_map(report))
    if simulated := report.get("simulated"):
        say("Simulated: one rank's share at TP {tp}, on one GPU and with no communication.".format_map(simulated))
    (_print_serving if report["mode"] == "serving" else _print_steps)(report["loads"])
    if simulated:
        _print_with_all_reduces(simulated, report["loads"])
    if report["agreement"]:
        say("\nDifferences of log-probabilities from the stock engine's:")
        _print_agreement(report["agreement"])
    for planted in report["planted"]:
        verdict = "MISSED" if planted["agree"] else "caught"
        say(f"\nWith a planted scale of {planted['scale']}, which the check {verdict}:")
        _print_agreement(planted)
    say()
    if report["workers"]:
        _print_hits(report)
    for failure in report["failures"]:
        say(f"FAILED: {failure}")


def _print_serving(loads: Sequence[dict[str, Any]]) -> None:
    header = ["clients x prompt x reply", "side", *chain.from_iterable((title, "gain") for title in MEASURES.values())]
    rows = [
        [load["load"], SIDES[side].title, *chain(*((own[name], _gain(own["gains"].get(name))) for name in MEASURES))]
        for load in loads
        for side, own in load["sides"].items()
    ]
    print_grid(header, rows)


def _gain(gain: dict[str, Any] | None) -> str:
    return f"{gain['ratio']:.3f}" + (f" ± {gain['noise']:.3f}" if gain["noise"] else "") if gain else ""


def _print_steps(loads: Sequence[dict[str, Any]]) -> None:
    cells = [(each["load"], *_times(each)) for each in loads]
    cells += [("the GPU's busy time in it", *_times(each["busy"])) for each in loads if "busy" in each]
    print_grid(("step", "ms without", "ms with", "speed-up"), cells)


def _print_with_all_reduces(assumed: dict[str, Any], loads: Sequence[dict[str, Any]]) -> None:
    heading = "\nSimulated, with {all_reduces} all-reduces added to each step. "
    say((heading + "Each is assumed to take {start_us:g} µs, and its bytes at {gb_per_s:g} GB/s:").format_map(assumed))
    steps = ((load["load"], load["with_all_reduces"]) for load in loads)
    cells = ((name, own["each_us"], own["without_ms"], own["with_ms"], f"{own['speedup']:.3f}") for name, own in steps)
    print_grid(("step", "µs per all-reduce", "ms without", "ms with", "speed-up"), cells)


def _print_agreement(found: dict[str, Any]) -> None:
    def row(each: dict[str, Any]) -> list[object]:
        sizes = (each[name] for name in ("rms", "worst", "rounding_rms", "rounding_worst"))
        texts = ["-" if size is None else f"{size:.4f}" for size in sizes]
        return [each["steps"], each["positions"], *texts, "agree" if each["agree"] else "DISAGREE"]

    verdict = f"RMS within {found['bound']:g}x rounding's"
    print_grid(
        ("steps", "positions", "RMS", "worst", "rounding's RMS", "its worst", verdict), map(row, found["classes"])
    )


def _print_hits(report: dict[str, Any]) -> None:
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
        say("Fusion is on, but no step was fused. That needs Hopper, and with several ranks DISPATCH_FUSION=1.")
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
