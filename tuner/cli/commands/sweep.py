"""`tuner sweep`: tuning a workload into a table."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuning_tables import InputError, device_slug
from tuning_tables.catalog import is_url
from tuning_tables.devices import DEFAULT_DEVICE, known_limits
from tuning_tables.files import expanded
from tuning_tables.table import check_name

from ... import DEFAULT_TRIALS
from .. import options
from ..output import JsonFlag, note, note_skipped, print_json, progress, say

if TYPE_CHECKING:
    from ...sweep.jobs import Job


_BACKENDS = "Only these of sm90, sm90_moe, triton and cublaslt. vllm_moe and sglang_moe tune that engine's own kernel."


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def command(
    model: options.Model = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    redundant_experts: options.RedundantExperts = 0,
    quantization: options.Quantization = None,
    engine: options.Engine = None,
    unfused: options.Unfused = False,
    shapes: options.ShapesFile = None,
    format: options.ListFormat = None,
    from_misses: Annotated[str | None, typer.Option(metavar="FILE_OR_URL", help="A miss file, or a server.")] = None,
    weight: options.Weights = None,
    op: options.Ops = None,
    dims: options.DimsText = None,
    m: options.Ms = None,
    trials: Annotated[int, typer.Option(min=1, max=10_000, help="Trials for each bucket.")] = DEFAULT_TRIALS,
    budget: options.Budget = None,
    device: options.Device = None,
    out: Annotated[Path | None, typer.Option(help="The folder of tables; by default the one dispatch reads.")] = None,
    name: Annotated[str | None, typer.Option(help="The table to merge into; by default the workload's.")] = None,
    backend: Annotated[list[str] | None, typer.Option(help=_BACKENDS)] = None,
    batch_invariant: Annotated[bool, _flag("--batch-invariant", "Rows that give the same bits at every M.")] = False,
    fusion: Annotated[
        bool | None,
        _flag("--fusion/--no-fusion", "Only the chained and gated rows of an engine's fusion, or none of them."),
    ] = None,
    max_compatible: Annotated[bool, _flag("--max-compatible", "Only configs that MAX can express.")] = False,
    fresh: Annotated[bool, _flag("--fresh", "Measure again what an earlier sweep finished.")] = False,
    compile_only: Annotated[bool, _flag("--compile-only", "Build the candidates for --device; no GPU needed.")] = False,
    emulate: Annotated[str | None, typer.Option(help="Build within this device's limits, and run here.")] = None,
    gpus: Annotated[str | None, typer.Option(help="all, or GPUs such as 0,2.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Measure on this Ray cluster.")] = None,
    storage: Annotated[str | None, typer.Option(metavar="URL", help="Keep the studies in this database.")] = None,
    push: Annotated[bool, _flag("--push", "Publish the rows to the server of --from-misses or --server.")] = False,
    server: Annotated[str | None, typer.Option(envvar="TUNER_SERVER", help="The server for --push.")] = None,
    channel: Annotated[str | None, typer.Option(help="The channel for --push: stable or canary.")] = None,
    lora_rank: options.LoraRank = None,
    loras: options.Loras = None,
    lora: options.LoraFolders = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the fastest config for each (op, M bucket, N, K), and merge the winners into a table.

    --model tunes every row that the plugins would use, fusion's too. Without --engine it adds those for direct calls.
    With no NVIDIA GPU, it replays recorded H100 trials. After a stop, the same command goes on where it was.

    \b
    Examples:
      tuner sweep --model llama-8b-fp8
      tuner sweep --model llama-70b-fp8 --tp 4 --op fp8_row --m 1,16,64 --budget 2m
      tuner sweep --model qwen3-30b-a3b-fp8
      tuner sweep --weight 768x2048 --op moe_bf16 --dims experts=128,top_k=8
      tuner sweep --model qwen3-30b-a3b-fp8 --backend vllm_moe
      tuner sweep --model llama-8b-fp8 --engine vllm
      tuner sweep --model llama-8b-fp8 --engine vllm --lora-rank 16 --loras 8
      tuner sweep --shapes engine.log
      tuner sweep --shapes tunableop_untuned0.csv
      tuner sweep --from-misses http://127.0.0.1:8642 --push
      tuner sweep --model llama-8b-fp8 --device l40s --compile-only
    """
    from ...measure.rivals.installed import installed_engines
    from ...search.scope import Scope
    from ...search.studies import open_database
    from ...sweep.budget import parse_duration
    from ...sweep.hardware import choose_backends, open_hardware
    from ...sweep.job_runner import SweepSettings
    from ...sweep.jobs import plan_jobs
    from ...sweep.moe_backends import engines_named
    from ...sweep.sweep import Sweep
    from .. import sweep_report
    from ..publishing import publish, publisher
    from ..sweep_plan import SweepPlan
    from ..workload_options import WorkloadOptions

    source = WorkloadOptions.among(locals())
    ops, ms, backends = source.ops, options.parse_ms(m), options.words(backend, "--backend")
    if len(named := engines_named(backends)) == 1 and not unfused:
        if engine not in (None, *named):
            raise InputError(f"--engine {engine} does not go with --backend {named[0]}_moe")
        source.engine = named[0]
    seconds = None if budget is None else parse_duration(budget)
    device = None if device is None else device_slug(device)
    name = None if name is None else check_name(name)
    if ray is not None and (gpus or emulate):
        raise InputError("--ray uses the cluster's GPUs, so it goes with neither --gpus nor --emulate")
    if from_misses is not None and (source.names_weights or compile_only):
        raise InputError("--from-misses is a whole workload, for the GPU that is here")
    restricted = batch_invariant or max_compatible
    if fusion and restricted:
        raise InputError("--fusion goes with neither --batch-invariant nor --max-compatible")
    if source.adapters and (from_misses is not None or fusion or restricted):
        raise InputError("adapters go with none of --from-misses, --fusion, --batch-invariant and --max-compatible")
    if compile_only and not (model or shapes or weight):
        source.model = "llama-8b-fp8"
    if channel is not None and not push:
        raise InputError("--channel goes with --push")
    url = from_misses if from_misses and is_url(from_misses) else server
    client = publisher(url, channel, "--from-misses URL") if push else None
    plan_for = partial(SweepPlan, source, fusion=fusion, backends=backends, ms=ms, restricted=restricted)

    with ExitStack() as stack:
        if from_misses is None:
            plan = plan_for(source.load())
            target = device if device and compile_only else DEFAULT_DEVICE
            # This refuses a bad workload before any GPU is opened.
            jobs = plan_jobs(plan.on(known_limits(target), installed_engines()).shapes, ms)
            if compile_only:
                return _compile(jobs, target, backends, trials, as_json)
        most = len(jobs) if from_misses is None else 1 << 16
        hardware = stack.enter_context(open_hardware(device, gpus=gpus, ray=ray, emulate=emulate, jobs=most))
        for line in hardware.notes:
            note(line) if as_json else say(line)
        environment = hardware.environment
        if from_misses is not None:
            missed = sweep_report.missed_workload(from_misses, environment.device, ops, batch_invariant, engine)
            if not missed:
                return print_json({"rows": 0}) if as_json else say("There are no misses to tune.")
            plan = plan_for(missed)
        workload, here = plan.workload, plan.on(environment.limits, environment.versions)
        wanted = here.shapes
        if hardware.replayed and fusion is None:  # few chained calls were recorded, and a plugin tries plain rows next
            wanted += replace(plan, fusion=False).on(environment.limits, environment.versions).shapes
        jobs = plan_jobs(dict.fromkeys(wanted), ms)
        note(*here.notes[len(workload.notes) :])
        note_skipped(here.skipped)
        scope = Scope(choose_backends(backends, environment.limits), batch_invariant, max_compatible)
        name = name or workload.name[:96] + "_max" * max_compatible
        settings = SweepSettings(name, scope, trials, fresh, on_wait=note)
        sweep = Sweep(jobs, hardware, settings, expanded(out or hardware.default_folder))
        left_out = sweep.leave_out_optional()
        if from_misses is not None or model is not None:
            left_out += sweep.leave_out_unrecorded()
        sweep.check()
        note(*left_out)
        if storage is not None:
            sweep.settings = replace(settings, database=open_database(storage))
        sweep_report.run_sweep(sweep, seconds)

    report = sweep_report.report_of(sweep)
    if not as_json:
        sweep_report.print_report(sweep, report)
    if client and report["rows"]:
        report["revision"] = publish(client, sweep.table)
    if as_json:
        print_json(report)
    raise typer.Exit(1 if report["faults"] else 0)


def _compile(jobs: "list[Job]", device: str, backends: list[str], trials: int, as_json: bool) -> None:
    from ...search.scope import Scope
    from ...sweep.compile_only import compile_candidates
    from ...sweep.hardware import choose_backends

    limits = known_limits(device)
    scope = Scope(choose_backends(backends, limits))
    with progress("Compiling", 1) as advance:
        report = {"device": device} | compile_candidates(jobs, scope, limits, trials, advance)
    if not report["compiled"] + report["rejected"]:
        raise InputError(f"no backend has a kernel to compile for this workload on {device}")
    if as_json:
        print_json(report)
    else:
        for rejection in dict.fromkeys(report["rejections"]):
            note(f"rejected: {rejection}")
        say(", ".join(f"{key} {report[key]}" for key in ("device", "compiled", "rejected", "max_shared_bytes")))
    raise typer.Exit(1 if report["faults"] or not report["compiled"] else 0)
