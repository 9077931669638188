"""`tuner estimate`: forecasting what our kernels save on a model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from tuning_tables import InputError, load_catalog
from tuning_tables.catalog import Entry, Tier
from tuning_tables.estimate import DEFAULT_CONTEXT, DEFAULT_MS, Estimate, Timing, estimate
from tuning_tables.keys import dims_text
from tuning_tables.models.presets import find_preset
from tuning_tables.table import name_from
from tuning_tables.workload import Workload

from .. import options
from ..output import JsonFlag, note, note_skipped, print_grid, print_json, say

if TYPE_CHECKING:
    from ..workload_options import WorkloadOptions

_TABLES = ("all", "shipped", "none")
_PARTS = ("measured", "estimated", "forecast", "small kernels")


def command(
    model: options.Model = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    redundant_experts: options.RedundantExperts = 0,
    quantization: options.Quantization = None,
    engine: options.Engine = "vllm",
    op: options.Ops = None,
    m: Annotated[list[str] | None, typer.Option("--m", help="Tokens in a step, such as 1,16,2048.")] = None,
    device: options.Device = None,
    lora_rank: options.LoraRank = None,
    loras: options.Loras = None,
    lora: options.LoraFolders = None,
    context: Annotated[int, typer.Option(help="Each request's tokens in the KV cache.")] = DEFAULT_CONTEXT,
    layers: Annotated[int | None, typer.Option(min=1, help="Only this many layers, as in tuner bench.")] = None,
    tables: Annotated[str, typer.Option(help="The tables that count: all, shipped or none.")] = "all",
    as_json: JsonFlag = False,
) -> None:
    """Forecast how much faster a model would run in a serving engine, and say what is left to tune.

    It needs no GPU. The times are those of one rank.

    \b
    Examples:
      tuner estimate --model llama-8b-fp8
      tuner estimate --model llama-8b-fp8 --lora-rank 16 --loras 8
      tuner estimate --model config.json --layers 16 --tables shipped --context 4000
      tuner estimate --model Qwen/Qwen3-30B-A3B-FP8 --tp 2 --ep 2 --engine sglang --m 1,32 --json
    """
    from dispatch.settings import read_settings

    from ..workload_options import WorkloadOptions

    if model is None:
        raise InputError("name a model, such as --model llama-8b-fp8")
    source = WorkloadOptions.among(locals())
    ms, slug = options.parse_ms(m) or DEFAULT_MS, options.default_device(device)
    context, entries = options.dimension(context, "--context"), named_tables(tables)
    ops, adapters, workload = source.ops, source.adapters, load_workload(source, model, layers)
    given = {"--model": model, "--tp": tp, "--ep": ep, "--quantization": quantization, "--op": ",".join(ops)}
    given |= {"--redundant-experts": redundant_experts}
    given |= {"--lora-rank": adapters.lora_rank, "--loras": adapters.loras} if adapters else {}
    words = [str(word) for option in given.items() if option[1] for word in option]
    words += [word for folder in lora or () for word in ("--lora", str(folder))]
    fusion = read_settings({}).fusion
    result = estimate(workload, entries, slug, ms, ep=ep or 1, model_options=words, fusion=fusion, context=context)
    note_skipped(result.skipped)
    for text in result.notes[len(workload.notes) :]:
        note(text)
    print_json(result.model_dump(mode="json")) if as_json else _print(result)


def named_tables(tables: str) -> list[Entry]:
    """Return the tables that --tables names."""
    if tables not in _TABLES:
        raise InputError(f"--tables takes {', '.join(_TABLES)}, not {tables!r:.40}")
    if tables == "none":
        return []
    if tables == "shipped":
        return [entry for entry in load_catalog(sources=()).entries if entry.tier is Tier.SHIPPED]
    catalog = load_catalog(fetch=options.fetch_tables)
    for fault in catalog.faults:
        note(f"left out: {fault}")
    return catalog.entries


def load_workload(source: "WorkloadOptions", model: str, layers: int | None) -> Workload:
    """Return the model's workload. With `layers`, it is that of the config which `tuner bench --layers` serves."""
    if layers is None:
        return source.load()
    from ...engines.model_setup import setup_of
    from ...workloads.models import locate

    setup = setup_of(model, tp=source.tp, layers=layers)
    workload = replace(source, model=str(setup.folder), tp=setup.tp).load()
    return replace(workload, name=name_from((find_preset(model) or locate(model)).name))


def _print(result: Estimate) -> None:
    rival = f"{result.engine} µs"
    say(f"{result.summary}\n")
    say(f"{result.model} in {result.engine} on {result.device}. Each layer, for one call:")
    print_grid(
        ("layer", "op", "N", "K", "calls", "M", "tables", rival, "ours µs", "saved µs", "times are"),
        (
            (
                each.label,
                (each.format or each.op) + dims_text(tuple(each.dims.items())),
                each.n,
                each.k,
                each.calls,
                *_cells(at),
            )
            for each in result.layers
            for at in each.timings
        ),
    )
    say("\nAll the GEMMs of a step:")
    print_grid(
        ("step", "calls that hit", rival, "ours µs", "saved µs", *_PARTS),
        (
            (f"{step.phase}, M={step.m}", f"{step.hits} of {step.calls}", *step.whole_microseconds())
            for step in result.steps
        ),
    )
    if whole := [(step.m, step.step_us, step.saved_us, step.gain) for step in result.steps if step.step_us]:
        say(f"\nThe forecast for a whole decode step, at a context of {result.context} tokens:")
        print_grid(
            ("batch", rival, "saved µs", "gain"),
            ((m, round(step_us), round(saved_us), f"{gain:.3f}") for m, step_us, saved_us, gain in whole),
        )
    if any(at.fused for each in result.layers for at in each.timings):
        say("The times of a fused layer include the norm before it, and gate-up's its activation too.")
    if any(step.saved_small_kernels_us for step in result.steps):
        say(f"Fusion's saving on the small kernels between the GEMMs is estimated, and is part of {rival}.")
    say("A live step may gain more or less, most of all in prefill. tuner bench --engine measures it.")
    say(
        f"\nTo tune the rest, run this on the GPU:\n  {result.command}"
        if result.command
        else "\nNothing is left to tune."
    )


def _cells(timing: Timing) -> tuple[object, ...]:
    times = timing.rival_us, timing.ours_us, timing.rival_us - timing.ours_us
    return timing.m, timing.status + ", fused" * timing.fused, *times, timing.source
