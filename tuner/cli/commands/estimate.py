"""`tuner estimate`: predicting the time that the tables save on a model."""

from typing import Annotated

import typer

from tuning_tables import InputError, load_catalog
from tuning_tables.estimate import DEFAULT_MS, Estimate, Timing, estimate
from tuning_tables.keys import dims_text

from .. import options
from ..output import JsonFlag, note, note_skipped, print_grid, print_json, say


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
    as_json: JsonFlag = False,
) -> None:
    """Say how much time the tables would save on a model in a serving engine, and what is left to tune.

    It needs no GPU. The times are those of one rank's GEMMs.

    \b
    Examples:
      tuner estimate --model llama-8b-fp8
      tuner estimate --model llama-8b-fp8 --lora-rank 16 --loras 8
      tuner estimate --model Qwen/Qwen3-30B-A3B-FP8 --tp 2 --ep 2 --engine sglang --m 1,32 --json
    """
    from dispatch.settings import read_settings

    from ..workload_options import WorkloadOptions

    if model is None:
        raise InputError("name a model, such as --model llama-8b-fp8")
    source = WorkloadOptions.among(locals())
    ms, slug = options.parse_ms(m) or DEFAULT_MS, options.default_device(device)
    ops, adapters, workload = source.ops, source.adapters, source.load()
    catalog = load_catalog(fetch=options.fetch_tables)
    for fault in catalog.faults:
        note(f"left out: {fault}")
    given = {"--model": model, "--tp": tp, "--ep": ep, "--quantization": quantization, "--op": ",".join(ops)}
    given |= {"--redundant-experts": redundant_experts}
    given |= {"--lora-rank": adapters.lora_rank, "--loras": adapters.loras} if adapters else {}
    words = [str(word) for option in given.items() if option[1] for word in option]
    words += [word for folder in lora or () for word in ("--lora", str(folder))]
    fusion = read_settings({}).fusion
    result = estimate(workload, catalog.entries, slug, ms, ep=ep or 1, model_options=words, fusion=fusion)
    note_skipped(result.skipped)
    for text in result.notes[len(workload.notes) :]:
        note(text)
    print_json(result.model_dump(mode="json")) if as_json else _print(result)


def _print(result: Estimate) -> None:
    rival = f"{result.engine} µs"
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
        ("step", "calls that hit", rival, "ours µs", "saved µs", "measured", "estimated", "small kernels"),
        (
            (f"{step.phase}, M={step.m}", f"{step.hits} of {step.calls}", *step.whole_microseconds())
            for step in result.steps
        ),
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
    return timing.m, timing.status + ", fused" * timing.fused, *times, "measured" if timing.measured else "estimated"
