"""`tuner bench`: timing the public calls against torch, or a live engine with and without the plugin."""

import math
import random
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tuning_tables import InputError, Op, Problem
from tuning_tables.devices import KNOWN_PEAKS
from tuning_tables.files import expanded
from tuning_tables.keys import dims_of, dims_text
from tuning_tables.models.serving import as_called_by

from ...reports.bench_results import GRID_MODELS, LOSS, off_edge_ms, summarise
from .. import options
from ..output import JsonFlag, note, print_grid, print_json, progress, say


def command(
    model: options.Model = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    quantization: options.Quantization = None,
    engine: options.Engine = None,
    unfused: options.Unfused = False,
    shapes: options.ShapesFile = None,
    format: options.ListFormat = None,
    weight: options.Weights = None,
    op: options.Ops = None,
    dims: options.DimsText = None,
    m: options.Ms = None,
    off_edge: Annotated[int, typer.Option(min=0, max=1000, help="Also this many random M for each weight.")] = 0,
    up_to: Annotated[int, typer.Option(min=3, max=1 << 20, help="The largest random M.")] = 4096,
    table: Annotated[list[str] | None, typer.Option(help="Tables to search first, by name or file.")] = None,
    heuristic: Annotated[bool, typer.Option("--heuristic", help="Run misses with an untuned kernel.")] = False,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="With --engine: time single GEMMs, and start no engine.")
    ] = False,
    layers: Annotated[int | None, typer.Option(min=1, help="With --engine: only this many layers.")] = None,
    clients: Annotated[
        list[str] | None, typer.Option(help="With --engine: numbers of clients, 1,16,64 by default. --m does the same.")
    ] = None,
    prompt_tokens: Annotated[
        str | None, typer.Option(help="Prompt lengths: N, LOW-HIGH, or log-normal MEDIAN:MOST. 600:2500 by default.")
    ] = None,
    reply_tokens: Annotated[str | None, typer.Option(help="Reply lengths, likewise. 50-200 by default.")] = None,
    load: Annotated[
        list[str] | None, typer.Option(help="A load as CLIENTSxPROMPTxREPLY, such as 16x8000x50-200. May be repeated.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(min=1, max=1000, help="Rounds of each load, 4 by default.")] = None,
    work: Annotated[
        float | None, typer.Option(min=0.01, max=100, help="The size of a round. 1 is about 3 s on an 8B model.")
    ] = None,
    together: Annotated[
        bool, typer.Option("--together", help="Run all servers at once, with small KV caches.")
    ] = False,
    same_graphs: Annotated[
        bool, typer.Option("--same-graphs", help="Also measure stock vLLM with the plugin's wider CUDA graphs.")
    ] = False,
    steps: Annotated[bool, typer.Option("--steps", help="With --engine: time single steps, not a server.")] = False,
    prefill: Annotated[
        int | None, typer.Option(min=0, max=1 << 15, help="The prefill's tokens, 2048 by default. Implies --steps.")
    ] = None,
    all_reduce_us: Annotated[
        float | None,
        typer.Option(
            min=0, max=1e4, help="With fewer GPUs than --tp: the µs that an all-reduce takes to start, 8 by default."
        ),
    ] = None,
    agreement_text: Annotated[
        Path | None, typer.Option(help="Check agreement on this text, in place of random tokens.")
    ] = None,
    plant_scale: Annotated[
        list[str] | None, typer.Option(help="At the end, plant this wrong scale and see the agreement check fail.")
    ] = None,
    logs: Annotated[Path | None, typer.Option(help="Make the folder of the engine's logs in this one.")] = None,
    device: options.Device = None,
    lora_rank: options.LoraRank = None,
    loras: options.Loras = None,
    lora: options.LoraFolders = None,
    as_json: JsonFlag = False,
    engine_flags: Annotated[list[str] | None, typer.Argument(metavar="[-- ENGINE FLAGS]", show_default=False)] = None,
) -> None:
    """Time the public dispatch calls against torch's on this GPU. It exits with 1 if a result is wrong.

    With no workload it runs the grid: the weights of Llama-3.1-8B, and of 405B at TP 8, in fp8_tensor and fp8_row.

    Experts are raced with uniform and with skewed routing. Their "torch" is the fallback.

    With --engine and --model it starts that engine's server without the plugin and with it, and loads each with the
    same requests. It compares tokens a second, TTFT, time per output token and log-probabilities. Flags after -- go to
    the engine. A model with no checkpoint here gets random weights. With fewer GPUs than --tp, it simulates: it times
    the steps of one rank's share, without communication.

    \b
    Examples:
      tuner bench --engine vllm --model llama-8b-fp8
      tuner bench --engine vllm --model llama-8b-fp8 --together --load 16x8000x100 -- --enforce-eager
      tuner bench --engine vllm --model llama-8b-fp8 --steps --lora-rank 16 --loras 8
      tuner bench --engine vllm --model llama-405b-fp8 --tp 8 --layers 16
      tuner bench
      tuner bench --model llama-8b-bf16 --off-edge 8
      tuner bench --model qwen3-30b-a3b-fp8
      tuner bench --weight 4096x4096 --op fp8_row --m 1,64 --json
    """
    from tuning_tables.workload import Workload, tunable, weights_only

    from ...measure.cases import tuning_of
    from ...measure.gpus import choose_gpus, crowding_warnings, environment_of, usable_gpus
    from ...workloads import from_model
    from ..workload_options import WorkloadOptions

    source = WorkloadOptions.among(locals())
    ops, ms, adapters = source.ops, options.parse_ms(m), source.adapters
    if source.names_weights or adapters:
        workload = source.load()
    else:
        grid = (from_model(name, ops=[Op.FP8_ROW]).shapes for name in GRID_MODELS)
        in_each_op = (replace(each, op=op) for part in grid for each in part for op in ops or _GRID_OPS)
        workload = Workload("grid", tuple(in_each_op))
        workload = as_called_by(engine, workload) if engine else workload
    for_serving: dict[str, object] = {
        "--prompt-tokens": prompt_tokens,
        "--reply-tokens": reply_tokens,
        "--load": load,
        "--rounds": rounds,
    }
    for_serving |= {"--work": work, "--together": together, "--same-graphs": same_graphs}
    if engine and model and not kernels:
        from tuning_tables.estimate.rest_of_step import ALL_REDUCE_START_US

        from ...engines.agreement import Check
        from ...engines.model_setup import setup_of, tokenize
        from ...engines.one_rank import with_all_reduces
        from ...engines.serving import Experiment
        from .. import engine_bench as live

        for_kernels = {"--op": op, "--ep": ep, "--unfused": unfused, "--off-edge": off_edge, "--table": table}
        _refuse(for_kernels | {"--heuristic": heuristic, "--device": device}, "needs --kernels, not a live engine")
        counts = sorted({*ms, *options.parse_ms(clients, "--clients")})
        if simulates := live.has_too_few_gpus(workload.tp):
            reason = f"needs {workload.tp} GPUs. With fewer, only the steps of one rank's share are timed"
            _refuse(for_serving | {"--lora": lora, "--agreement-text": agreement_text}, reason)
        live.check_all_reduce_time(all_reduce_us, simulates)
        setup = setup_of(model, tp=tp, layers=layers, simulated_in=engine if simulates else None)._replace(
            adapters=adapters,
            adapter_folders=tuple(expanded(each).resolve() for each in lora or ()),
            quantization=quantization,
            flags=live.check_flags(engine, engine_flags or ()),
        )
        if steps or simulates or prefill is not None:
            _refuse(for_serving, "is for a server under load, and does not go with --steps or --prefill")
            prefill = 2048 if prefill is None else prefill
            setup = setup._replace(batches=tuple(live.batch_sizes(counts)), prefill=prefill)
            experiment = None
        else:
            if work is not None and math.isnan(work):  # which passes the parser's limits
                raise InputError("--work must be a number")
            loads = live.parse_loads(counts, load, prompt_tokens, reply_tokens)
            experiment = Experiment(loads, rounds or 4, work or 1.0, live.sides_of(engine, same_graphs), together)
        text = tokenize(setup, expanded(agreement_text)) if agreement_text else ()
        check = Check(setup.vocabulary, text, live.parse_scales(plant_scale))
        found = live.run_engines(engine, model, setup, experiment, check, live.logs_folder(logs, engine, workload.name))
        if simulates:
            found = with_all_reduces(found, setup, ALL_REDUCE_START_US if all_reduce_us is None else all_reduce_us)
        print_json(found | {"tp": tp}) if as_json else live.print_report(found | {"tp": tp})
        raise typer.Exit(0 if live.succeeded(found) else 1)
    for_engines = {"--layers": layers, "--clients": clients, "--steps": steps, "--agreement-text": agreement_text}
    for_engines |= {"--plant-scale": plant_scale, "--logs": logs, f"{(engine_flags or [''])[0]!r:.40}": engine_flags}
    for_engines |= {"--all-reduce-us": all_reduce_us is not None}
    _refuse(for_engines | for_serving, "goes with --engine and --model")
    if any(shape.engine for shape in workload.shapes):
        raise InputError("bench races our own kernels; `tuner verify TABLE` races the configs of an engine's kernel")
    if any(shape.chained for shape in workload.shapes):
        raise InputError("only an engine runs chained rows; race them with `tuner verify TABLE`, or use --engine")
    workload, cases = weights_only(workload) if m else workload, []
    for shape in sorted(tunable(workload).shapes, key=lambda shape: (shape.n, shape.k)):
        drawn = off_edge_ms(off_edge, up_to, random.Random()) if off_edge else []
        sizes = [shape.m] if shape.m else ms or tuning_of(shape.op).bench_ms
        cases += [(Problem.of(shape.weight, size), False) for size in sizes]
        cases += [(Problem.of(shape.weight, size), True) for size in drawn]
    for name in table or ():
        options.open_tables(name, None)
    (gpu,) = choose_gpus(usable_gpus(), device)
    note(*crowding_warnings([gpu]))

    import dispatch

    from ...measure.racer import Racer
    from ...reports.bench import bench_case

    on_miss = "torch" if not heuristic else "guarded" if engine else "heuristic"
    if dispatch.configure(tables=table or None, on_miss=on_miss, rival=engine).disable:
        raise InputError("DISPATCH_DISABLE is set, so there is nothing to measure")
    dispatch.warmup(
        device=gpu.index, ops=[case[0].op for case in cases], weights=[case[0].weight.shape for case in cases]
    )
    bench, results = Racer(gpu.index), []
    with progress("Racing", len(cases)) as advance:
        for case in cases:
            results += bench_case(bench, *case)
            advance()
    report = {"card": gpu.name, "versions": environment_of(gpu).versions, **summarise(results)}
    report["cases"] = [result.to_json(KNOWN_PEAKS.get(gpu.slug)) for result in results]
    print_json(report) if as_json else _print(report)
    raise typer.Exit(1 if report["wrong"] else 0)


_GRID_OPS = (Op.FP8_TENSOR, Op.FP8_ROW)


def _refuse(values: Mapping[str, object], reason: str) -> None:
    """Raise for the first of these options that was given."""
    for option, value in values.items():
        if value:
            raise InputError(f"{option} {reason}")


def _title(record: dict[str, Any]) -> str:
    return f"{record['op']}{dims_text(dims_of(record))} {record.get('routing', '')}".rstrip()


def _print(report: dict[str, Any]) -> None:
    rivals = list(dict.fromkeys(name for case in report["cases"] for name in case["ratios"] if name != "control"))
    titles = [f"vs {name}" for name in rivals]
    keys = ("m", "n", "k", "time_us", "tflops", "gb_per_s", "roofline_share")
    cells = (
        [_title(case), *map(case.get, keys), *map(case["ratios"].get, rivals), case["fault"] or case["choice"]]
        for case in report["cases"]
    )
    print_grid(("op", "M", "N", "K", "µs", "TFLOP/s", "GB/s", "of roofline", *titles, "config"), cells)
    say(f"\nGeometric means on {report['card']}:")
    columns = ("phase", "cases", *rivals, "control", "worst")
    means = ([_title(mean), *map(mean.get, columns)] for mean in report["means"])
    print_grid(("op", "phase", "cases", *titles, "control", "worst"), means)
    say("\nfast_p: " + ", ".join(f"{share:.2f} at p = {p}" for p, share in report["fast_p"].items()))
    if guessed := report["guessed"]:
        worst = ", ".join(f"{ratio:.3f} of {name}" for name, ratio in guessed["worst"].items())
        say(f"An untuned kernel ran {guessed['cases']} cases. The worst were {worst}.")
    say(f"Wrong: {report['wrong']}. Misses: {report['misses']}.")
    say(f"Below {LOSS} of torch in three more races: {'; '.join(report['repeated_losses']) or 'none'}.")
